"""Search with shortlists, against a model whose other tokens are masked."""

import numpy as np
import pytest
import torch

from fairseq_ext.corpus.shortlist import Shortlist
from fairseq_ext.corpus.tokenizers import WhitespaceTokenizer
from fairseq_ext.corpus.vocabulary import Vocabulary
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.ops import packed_linear
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.search.searcher import Precision
from fairseq_ext.tasks.target_prefix import force_target_prefix
from tests.models.rnn_helpers import build_from_flags
from tests.search.helpers import build_model

SENTENCES = [[9, 30, 12, 12, 21, 2], [15, 2], [33, 8, 2]]
PREFIXES = [[35], [], [6, 18]]
COMMON_TOKENS = range(7)


def build_shortlist(models, unknown_token=None):
    """Give source token t the candidates t - 1 and t - 2."""
    size = len(models[0].decoder.dictionary)
    vocabulary = Vocabulary(map(str, range(4, size)), WhitespaceTokenizer())
    rows = [[] if t == unknown_token else [max(t - 1, 0), max(t - 2, 0)] for t in range(size)]
    offsets = np.cumsum([0, *map(len, rows)])
    candidates = np.array([token for row in rows for token in row])
    return Shortlist(vocabulary, vocabulary, np.array(COMMON_TOKENS), offsets, candidates)


def search_with_masked_logits(models, sentence, prefix, options):
    allowed = {*COMMON_TOKENS, *prefix, *(t - shift for t in sentence for shift in range(3))}
    mask = torch.full([len(models[0].decoder.dictionary)], -torch.inf)
    mask[list(allowed)] = 0
    searcher = ModelSearcher(models, str)
    for decoder in searcher.decoders:

        def start(*args, start=decoder.start):
            state = start(*args)

            def step(*args, step=state.step):
                output = step(*args)
                return output._replace(logits=output.logits + mask)

            state.step = step
            return state

        decoder.start = start
    return searcher([sentence], options, [prefix])[0]


def compare_scores(actual, expected):
    return [abs(a[0].score - b[0].score) < 1e-4 for a, b in zip(actual, expected, strict=True)]


def assert_matches_masked_search(models, **options):
    options = SearchOptions(max_len_b=7, beam=3, nbest=3, **options)
    actual = ModelSearcher(models, str)(
        SENTENCES, options, PREFIXES, shortlist=build_shortlist(models)
    )
    for sentence, prefix, nbest in zip(SENTENCES, PREFIXES, actual, strict=True):
        expected = search_with_masked_logits(models, sentence, prefix, options)
        assert [h.tokens for h in nbest] == [h.tokens for h in expected]
        assert [h.score for h in nbest] == pytest.approx([h.score for h in expected], abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"no_repeat_ngram_size": 2, "min_len_a": 1.0},
        {"sampling": True, "sampling_topp": 0.8},
        {"sampling_heads": True},
        {"diverse_beam_groups": 3},
    ],
    ids=str,
)
def test_strategies_match_masked_search(backend, options):
    assert_matches_masked_search([build_model()], **options)


def test_ensemble_of_architectures_matches_masked_search():
    fallback_model = build_model(scale_fc=True)
    assert_matches_masked_search([build_model(), build_from_flags("gru_attention"), fallback_model])


@pytest.mark.skipif(not packed_linear.is_supported(torch.device("cpu")), reason="needs AVX2")
@pytest.mark.parametrize("sampling", [False, True])
def test_int8_result_is_independent_of_batch(sampling):
    models = [build_model()]
    searcher = ModelSearcher(models, str, Precision(int8=True))
    options = SearchOptions(max_len_b=7, sampling=sampling)
    shortlist = build_shortlist(models)
    batched = searcher(SENTENCES, options, shortlist=shortlist)
    for sentence, nbest in zip(SENTENCES, batched, strict=True):
        assert searcher([sentence], options, shortlist=shortlist)[0][0].tokens == nbest[0].tokens


def test_looping_sentence_is_searched_again_with_whole_vocabulary():
    models = [build_model()]
    searcher = ModelSearcher(models, str)
    options = SearchOptions(beam=1, max_len_b=18, unkpen=-100)  # Every token is <unk>.
    exact = searcher(SENTENCES, options)
    actual = searcher(SENTENCES, options, shortlist=build_shortlist(models))
    assert [len(nbest[0].tokens) for nbest in actual] == [19] * 3
    assert compare_scores(actual, exact) == [False, True, True]


def test_shortlist_works_after_target_prefix(backend):
    models = [build_model()]
    searcher = force_target_prefix(ModelSearcher(models, str), [30, 20])
    shortlist = build_shortlist(models)
    ((hypothesis,),) = searcher(
        SENTENCES[:1], SearchOptions(beam=1, max_len_b=5), shortlist=shortlist
    )
    options = SearchOptions(beam=1, max_len_b=7)
    (expected,) = search_with_masked_logits(models, SENTENCES[0], [30, 20], options)
    assert hypothesis.tokens == expected.tokens[2:]


def test_sentence_with_unseen_token_gets_whole_vocabulary():
    models = [build_model()]
    searcher, options = ModelSearcher(models, str), SearchOptions(max_len_b=7)
    exact = searcher(SENTENCES, options)
    actual = searcher(SENTENCES, options, shortlist=build_shortlist(models, unknown_token=15))
    assert compare_scores(actual, exact) == [False, True, False]
