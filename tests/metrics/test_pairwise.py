import numpy as np
import pytest
from sacrebleu import sentence_bleu, sentence_chrf

from fairseq_ext.metrics import pairwise_bleu, pairwise_chrf

PAIRS = [(pairwise_chrf, sentence_chrf), (pairwise_bleu, sentence_bleu)]


@pytest.mark.parametrize(("pairwise", "score_sentence"), PAIRS)
def test_pairwise_scores_match_sacrebleu(pairwise, score_sentence, sentences):
    candidates = [*sentences(12), "", "a", "a", "a b", "ab", "我们 🐕 走", "a a a a a a"]
    expected = [[score_sentence(a, [b]).score / 100 for b in candidates] for a in candidates]
    np.testing.assert_allclose(pairwise(candidates), expected, atol=1e-12)


@pytest.mark.parametrize("pairwise", [pairwise_chrf, pairwise_bleu])
def test_empty_and_single_candidates_are_scored(pairwise):
    assert pairwise([]).shape == (0, 0)
    assert pairwise(["", " "]).tolist() == [[0, 0], [0, 0]]
    assert pairwise(["one"]).tolist() == [[1]]
