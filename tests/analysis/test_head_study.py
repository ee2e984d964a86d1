from collections import Counter
from functools import cache
from statistics import mean, median_low

import pytest

from fairseq_ext.analysis.head_study import RANK_BINS, HeadStudy
from fairseq_ext.corpus.vocabulary import EOS, UNK
from fairseq_ext.search.options import SearchOptions
from tests.analysis.conftest import (
    DIRECTORY,
    HEADS,
    VOCABULARY,
    run_reference_greedy,
    run_reference_step,
)

# For each sentence, the word of each token.
WORDS = {
    "w3 sub@@ w7 w3 w20 .": ["w3", "sub@@ w7", "sub@@ w7", "w3", "w20", None, None],
    "w9 w1": ["w9", "w1", None],
    "w5 unknown w30": ["w5", None, "w30", None],
}


def run_study(searcher, *groups):
    study = HeadStudy(searcher, DIRECTORY, beam=2)
    for sentences in groups:
        study.add_sentences(VOCABULARY.encode(sentences))
    return study.get_result()


def assert_candidate_stats(actual, ranks_and_nlls):
    ranks, nlls = zip(*ranks_and_nlls, strict=True)
    histogram = Counter(max(low for low in RANK_BINS if low <= rank) for rank in ranks)
    assert (actual.count, actual.median_rank) == (len(ranks), median_low(ranks))
    assert actual.ranks == [histogram[low] for low in RANK_BINS]
    assert actual.nll == pytest.approx(mean(nlls), abs=1e-4)


def test_study_matches_reference(transformer, searcher):
    @cache
    def get_candidate(word):
        (source,) = VOCABULARY.encode([word])
        tokens = run_reference_greedy(transformer, source, limit=3)
        gains = [
            run_reference_step(transformer, source, tokens[:position])[1][token]
            - run_reference_step(transformer, [UNK, EOS], tokens[:position])[1][token]
            for position, token in enumerate(tokens)
        ]
        return tokens[gains.index(max(gains))]

    def get_rank_and_nll(word, log_probs):
        rank = log_probs.argsort(descending=True).tolist().index(get_candidate(word)) + 1
        return rank, -float(log_probs[get_candidate(word)])

    by_head, steered, changed = ([[] for _ in range(HEADS)] for _ in range(3))
    control, agreeing, by_rank = [], [], []
    for text, words in WORDS.items():
        (source,) = VOCABULARY.encode([text])
        target = searcher([source], SearchOptions(beam=2))[0][0].tokens
        for position in range(len(target)):
            attention, log_probs = run_reference_step(transformer, source, target[:position])
            positions = attention.argmax(1).tolist()
            agreeing.append(max(Counter(positions).values()))
            by_rank.append(sorted((-log_probs).tolist()))
            control += [get_rank_and_nll(word, log_probs) for word in set(words) if word]
            for head, source_index in enumerate(positions):
                forced = int(
                    run_reference_step(transformer, source, target[:position], head)[1].argmax()
                )
                changed[head].append(forced != int(log_probs.argmax()))
                if words[source_index]:
                    by_head[head].append(get_rank_and_nll(words[source_index], log_probs))
                    steered[head].append(forced == get_candidate(words[source_index]))

    actual = run_study(searcher, list(WORDS))
    assert (actual.sentences, actual.steps) == (3, len(agreeing))
    for head, stats in enumerate(actual.heads):
        assert_candidate_stats(stats.candidates, by_head[head])
        assert stats.on_word == pytest.approx(len(by_head[head]) / actual.steps)
        assert stats.first == pytest.approx(mean(rank == 1 for rank, _ in by_head[head]))
        assert stats.first_if_forced == pytest.approx(mean(steered[head]))
        assert stats.changes_if_forced == pytest.approx(mean(changed[head]))
    assert any(map(any, changed))
    assert_candidate_stats(actual.all_heads, [pair for pairs in by_head for pair in pairs])
    assert_candidate_stats(actual.any_word, control)
    columns = list(zip(*by_rank, strict=True))[:10]
    assert actual.nll_by_rank == pytest.approx(list(map(mean, columns)), abs=1e-4)
    assert actual.agreement == pytest.approx([mean(n <= k for n in agreeing) for k in (1, 2, 3, 4)])


def test_result_is_independent_of_batching(searcher):
    together, apart = run_study(searcher, list(WORDS)), run_study(searcher, [], *zip(WORDS))
    assert apart.all_heads.ranks == together.all_heads.ranks
    assert apart.any_word.nll == pytest.approx(together.any_word.nll, abs=1e-4)


def test_punctuation_has_no_candidates(searcher):
    actual = run_study(searcher, [". ."])
    assert (actual.all_heads.count, actual.all_heads.nll, actual.heads[0].first) == (0, None, None)
