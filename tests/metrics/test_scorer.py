import random
from itertools import islice, permutations
from statistics import mean

import pytest
from pytest import approx
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.metrics.lib_ter import translation_edit_rate
from sacrebleu.significance import PairedTest

from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.errors import UserError
from fairseq_ext.metrics import Scorer, ngrams
from fairseq_ext.metrics.ter import count_edits


def assert_agrees(scorer, outputs, references, **metrics):
    scores = scorer.score(outputs)
    for name, metric in metrics.items():
        assert scores.get_value(name) == approx(metric.corpus_score(outputs, references).score)
        assert scorer.signatures[name] == str(metric.get_signature())


@pytest.mark.parametrize(
    ("count", "tokenize", "lowercase"),
    [
        (1, "13a", False),
        (3, "13a", True),
        (2, "intl", False),
        (2, "none", True),
        (1, "char", False),
    ],
)
def test_scores_and_signatures_match_sacrebleu(sentences, monkeypatch, count, tokenize, lowercase):
    monkeypatch.setattr(ngrams, "_BATCH_TEXTS", 28)
    references, outputs = [sentences(30, min_length=1) for _ in range(count)], sentences(30)
    scorer = Scorer(references, tokenize=tokenize, lowercase=lowercase)
    bleu = BLEU(lowercase, tokenize=tokenize)
    assert_agrees(scorer, outputs, references, bleu=bleu, chrf=CHRF(lowercase=lowercase), ter=TER())
    assert scorer.score(outputs).length_ratio == approx(
        bleu.corpus_score(outputs, references).ratio
    )


@pytest.mark.parametrize(("count", "lowercase"), [(1, False), (3, True)])
def test_chrf_plus_plus_matches_sacrebleu(count, lowercase):
    rng = random.Random(count)
    words = ["(hi)", "Hi,", "'a", "a", "+", "ne+", "...", "¿qué?", "ka'", "b", "A"]
    outputs, *references = (
        [" ".join(rng.choices(words, k=rng.randint(min(index, 1), 6))) for _ in range(60)]
        for index in range(count + 1)
    )
    scorer = Scorer(references, lowercase=lowercase, metrics=["chrf++"])
    expected = {"chrf++": CHRF(word_order=2, lowercase=lowercase)}
    assert_agrees(scorer, outputs, references, **expected)


@pytest.mark.parametrize(("output", "reference"), [("", "a b"), ("a b c", "a b c"), ("x", "y")])
def test_tiny_and_blank_test_sets_score_as_in_sacrebleu(output, reference):
    assert_agrees(Scorer([reference]), [output], [[reference]], bleu=BLEU(), chrf=CHRF(), ter=TER())


@pytest.mark.parametrize(("code", "chinese"), [("deu", False), ("mon", False), ("zho-CN", True)])
def test_news_scores_match_sacrebleu(shared, code, chinese):
    news = islice(read_lines(shared / f"data/ntrex/newstest2019-ref.{code}.txt"), 60)
    lines = [line for line in news if len(line.encode()) < 120][:13]
    references = lines[:-1]
    outputs = [
        a[len(a) // 2 :] + b[:9] + a[: len(a) // 3]
        for a, b in zip(references, lines[1:], strict=True)
    ]
    bleu = BLEU(tokenize="zh" if chinese else "13a")
    ter = TER(normalized=chinese, asian_support=chinese)
    assert_agrees(Scorer(references), outputs, [references], bleu=bleu, chrf=CHRF(), ter=ter)


def test_chinese_ter_splits_latin_words_as_sacrebleu_does():
    references, outputs = (
        ["他在 McDonald's（麦当劳）等了 3.5 小时。"],
        ["她在 McDonald's 等了 3 小时。"],
    )
    ter = TER(normalized=True, asian_support=True)
    assert_agrees(Scorer(references, lang="zh"), outputs, [references], ter=ter)


@pytest.mark.parametrize("seed", range(12))
def test_ter_edits_match_sacrebleu_where_its_beam_is_inexact(seed):
    rng = random.Random(seed)
    reference = [str(rng.randrange(150)) for _ in range(rng.choice([0, 1, 12, 36]))]
    # Leading insertions push the best alignment to the edge of the beam, or beyond it.
    offset = rng.randint(18, 32)
    hypothesis = ["x"] * offset + reference[: rng.choice([-offset, None])]
    hypothesis = hypothesis[:-5] + hypothesis[-2:] + hypothesis[-5:-2]
    for pair in (hypothesis, reference), (reference, hypothesis):
        assert count_edits(*pair) == translation_edit_rate(*pair)[0]


def test_ter_counts_phrase_shift_as_one_edit():
    assert Scorer(["a b c d e f"]).score(["d e f a x c"]).ter == approx(200 / 6)


def test_ter_counts_characters_in_other_languages_without_spaces():
    scorer = Scorer(["あしたいきます"])
    assert scorer.score(["あしたいきまた"]).ter == approx(100 / 7)
    assert "tok:char" in scorer.signatures["ter"]


def test_ter_keeps_pretokenized_words():
    assert Scorer(["我们 明天 去 北京"], tokenize="none").score(["我们 明天 去 南京"]).ter == 25


def test_unigram_scores_clip_repeats_and_take_the_best_reference():
    scores = Scorer([["x y z", "d e"], ["a b c c c", "f"]]).score(["a a b", "d"])
    assert (scores.precision, scores.recall, scores.f1) == approx((300 / 4, 300 / 7, 600 / 11))


def test_rfb_and_pwb_equal_their_definitions(sentences):
    references = [sentences(20, min_length=1) for _ in range(2)]
    systems = [sentences(20) for _ in range(3)]
    systems.append(systems[0])
    scores = Scorer(references).score(list(zip(*systems, strict=True)))

    bleu_scores = [BLEU().corpus_score(system, references).score for system in systems]
    left, right = (
        [line for system in side for line in system]
        for side in zip(*permutations(systems, 2), strict=True)
    )
    assert (scores.bleu, scores.rfb) == approx((bleu_scores[0], mean(bleu_scores)))
    assert scores.pwb == approx(BLEU().corpus_score(left, [right]).score)


def test_distinct_counts_run_over_all_outputs():
    scores = Scorer(["a", "b"]).score([["a b a", "a b a"], ["b c", ""]])
    assert scores.distinct_outputs == 1.5
    assert (scores.distinct_1, scores.distinct_2) == approx((300 / 8, 300 / 5))


def test_repeats_are_counted_within_each_sentence():
    assert Scorer(["a", "b"]).score(["a b a b a", "a b"]).repeated_2 == approx(200 / 5)


def test_deq_definition():
    best = "a b c d e f"
    beam, varied, same = Scorer([best]).compare(
        [[best, "a b c d e g", "a b c d e h"]], [[best, "a b x d e f", "f e"]], [[best] * 3]
    )
    assert varied.deq == approx((beam.pwb - varied.pwb) / (100 - varied.rfb))
    assert beam.deq is None and same.deq is None


def test_intervals_and_p_values_match_sacrebleu(sentences):
    references = [sentences(45, 8, min_length=1)]
    baseline, system = sentences(45, 8), sentences(45, 8)
    _, scores = Scorer(references, resamples=70).compare(baseline, system)
    metrics = {"BLEU": BLEU(references=references), "chrF2": CHRF(references=references)}
    named = [("baseline", baseline), ("system", system)]
    _, tests = PairedTest(named, metrics, None, test_type="ar", n_samples=700)()
    for name, (title, metric) in zip(["bleu", "chrf"], metrics.items(), strict=True):
        low, high = scores.intervals[name]
        assert (high - low) / 2 == approx(metric.corpus_score(system, None, 70)._ci, abs=1e-4)
        assert scores.p_values[name] == approx(tests[title][1].p_value)


@pytest.mark.parametrize("blank", ["", " ", None, float("nan")])
def test_sentences_with_blank_references_change_no_score_or_test(sentences, blank):
    references = sentences(20, min_length=1)
    systems = [list(zip(sentences(20), sentences(20), strict=True)) for _ in range(2)]
    expected = Scorer(references, resamples=50).compare(*systems)
    for index in 0, 7, 22:
        references.insert(index, blank)
        for outputs in systems:
            outputs.insert(index, sentences(2))
    scorer = Scorer(references, resamples=50)
    assert scorer.compare(*systems) == expected
    assert scorer.skipped_count == 3


def test_blank_among_several_references_scores_as_none_in_sacrebleu(sentences):
    references = [sentences(30, 4), sentences(30, min_length=1), sentences(30, 3)]
    with_none = [[line or None for line in lines] for lines in references]
    scorer = Scorer(references)
    assert_agrees(scorer, sentences(30, 5), with_none, bleu=BLEU(), chrf=CHRF(), ter=TER())
    assert scorer.signatures["bleu"].startswith("nrefs:var|")


def test_p_values_of_identical_and_perfect_systems(sentences):
    references, outputs = sentences(30), sentences(30)
    _, same, perfect = Scorer(references, resamples=100).compare(outputs, outputs, references)
    assert set(same.p_values.values()) == {1}
    assert max(perfect.p_values.values()) < 0.01


def test_unrequested_metrics_are_none():
    scorer = Scorer(["a b"], metrics=["bleu"], resamples=0)
    _, scores = scorer.compare(["a"], ["b"])
    assert (scores.chrf, scores.ter, scores.intervals, scores.p_values) == (None, None, {}, {})
    assert list(scorer.signatures) == ["bleu"]


@pytest.mark.parametrize(
    ("references", "outputs", "message"),
    [
        ([], [], "no references"),
        (["", None, " "], ["a", "b", "c"], "no references to score against: all 3 are blank"),
        (["a", 7], ["a", "b"], "a reference of sentence 2 is 7"),
        (["a", ["b"]], ["a", "b"], "not a mixture"),
        (["a", "b"], ["a", None], "an output of sentence 2 is None"),
        (["a", "b"], [["a"], [float("nan")]], "an output of sentence 2 is nan"),
        ("ab", ["a", "b"], "not one string"),
        (["a", "b"], "ab", "not one string"),
        ([["a"], ["a", "b"]], ["a"], "differ in length"),
        (["a"], ["a", "b"], "outputs for 2 sentences, and references for 1"),
        (["a", "b"], [["a"], ["a", "b"]], "equally many"),
        (["a"], ["a " * 2001], "sentence 1 has 2,001 words"),
    ],
)
def test_invalid_input_is_rejected(references, outputs, message):
    with pytest.raises(UserError, match=message):
        Scorer(references).score(outputs)
