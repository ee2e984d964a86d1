from itertools import combinations, permutations
from statistics import mean

import numpy as np
import pytest
from sacrebleu import sentence_bleu, sentence_chrf

from fairseq_ext.errors import UserError
from fairseq_ext.search.mbr import compute_similarities, select_diverse, select_texts
from fairseq_ext.search.options import SearchOptions
from tests.search.helpers import SOURCES, build_model, generate, get_tokens

POOL = [
    "A dog runs on the grass.",
    "A dog is running on the grass.",
    "A dog runs on the grass.",
    "The dog runs across a lawn.",
    "A dog runs over the grass.",
    "Purple.",
    "",
]


def naive_similarity(text, reference, tokenize="13a"):
    bleu = sentence_bleu(text, [reference], tokenize=tokenize)
    return (sentence_chrf(text, [reference]).score + 3 * bleu.score) / 400


def compute_objective(chosen, utility, similarity, weight):
    pairs = [similarity[pair] for pair in permutations(chosen, 2)]
    return mean(utility[i] for i in chosen) - weight * mean(pairs or [0])


def generate_problem(seed):
    """Generate nine candidates whose similarity falls with distance, and is not symmetric."""
    random = np.random.default_rng(seed)
    points = random.normal(size=(9, 3))
    similarity = np.exp(-np.linalg.norm(points[:, None] - points, axis=2))
    similarity *= random.uniform(0.8, 1, similarity.shape)
    return similarity.mean(1), similarity, random.uniform(0, 1)


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_selection_is_near_optimal_and_swap_stable(count):
    gaps = []
    for seed in range(30):
        utility, similarity, weight = generate_problem(seed)
        chosen = select_diverse(utility, similarity, count, weight)
        values = {
            frozenset(subset): compute_objective(subset, utility, similarity, weight)
            for subset in combinations(range(9), count)
        }
        value = values[frozenset(chosen)]
        assert all(v <= value + 1e-9 for s, v in values.items() if len(s - set(chosen)) == 1)
        assert list(utility[chosen]) == sorted(utility[chosen], reverse=True)
        gaps.append(max(values.values()) - value)
    assert np.median(gaps) < 1e-9
    assert max(gaps) < 0.02


def test_swap_corrects_greedy_choice():
    similarity = np.array([[1, 0.8, 0.8], [0.8, 1, 0], [0.8, 0, 1]])
    utility = np.array([0.9, 0.7, 0.8])
    assert select_diverse(utility, similarity, 2, 0) == [0, 2]
    assert select_diverse(utility, similarity, 2, 0.5) == [2, 1]


@pytest.mark.parametrize(
    ("texts", "tokenize"), [(POOL, "13a"), (["狗在草地上跑。", "一只狗在草地上奔跑。"], "zh")]
)
def test_similarity_matches_sacrebleu(texts, tokenize):
    expected = [[naive_similarity(a, b, tokenize) for b in texts] for a in texts]
    np.testing.assert_allclose(compute_similarities(texts), expected, atol=1e-6)


def test_duplicates_add_weight_but_are_selected_once():
    assert select_texts(POOL, 1, 0.25) == [0]
    assert select_texts([*POOL, *POOL[3:4] * 5], 1, 0.25) == [3]
    assert sorted(select_texts(POOL, 9, 0.25)) == [0, 1, 3, 4, 5, 6]


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_single_output_is_plain_mbr(temperature):
    models, sources = [build_model()], SOURCES[1:4]
    beams = get_tokens(generate(models, sources, beam=4, temperature=temperature))
    samples = get_tokens(
        generate(models, sources, sampling=True, nbest=6, temperature=0.9 * temperature)
    )
    options = {"beam": 2, "diverse_mbr_samples": 6, "temperature": temperature}
    actual = get_tokens(generate(models, sources, diverse_mbr=True, **options))
    for (chosen,), beam, sampled in zip(actual, beams, samples, strict=True):
        pool = [" ".join(map(str, ids)) for ids in beam + sampled]
        utility = {text: mean(naive_similarity(text, other) for other in pool) for text in pool}
        assert utility[" ".join(map(str, chosen))] == pytest.approx(max(utility.values()))


def test_mbr_depends_on_seed_not_batch(backend):
    models, options = [build_model()], {"diverse_mbr": True, "nbest": 3, "diverse_mbr_samples": 8}
    batched = get_tokens(generate(models, **options))
    assert {len(set(map(tuple, nbest))) for nbest in batched} == {3}
    assert batched == [get_tokens(generate(models, [source], **options))[0] for source in SOURCES]
    assert batched != get_tokens(generate(models, seed=2, **options))


def test_higher_lambda_lowers_similarity():
    def similarity(weight):
        actual = get_tokens(
            generate([build_model()], diverse_mbr=True, nbest=3, diverse_mbr_lambda=weight)
        )
        return mean(
            compute_similarities([" ".join(map(str, t)) for t in nbest]).mean() for nbest in actual
        )

    assert similarity(0.0) > similarity(0.25) > similarity(2.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"diverse_mbr_lambda": 0.5}, "no effect without --diverse-mbr"),
        ({"diverse_mbr": True, "diverse_mbr_lambda": -1}, "must be from 0"),
        ({"diverse_mbr": True, "diverse_mbr_lambda": float("nan")}, "must be from 0"),
        ({"diverse_mbr": True, "diverse_mbr_samples": 5000}, "5,010 candidates"),
    ],
)
def test_invalid_mbr_options_raise(options, message):
    with pytest.raises(UserError, match=message):
        SearchOptions(**options)
