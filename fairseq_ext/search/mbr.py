"""Diverse minimum-Bayes-risk selection (Jinnai et al. 2024)."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fairseq_ext.metrics import pairwise_bleu, pairwise_chrf, select_tokenizer

# Alone, chrF selects translations that are too long, and BLEU ones that are too short. At this
# weight, they are about as long as beam search's on validation data.
_CHRF_WEIGHT = 0.25


def select_texts(pool: Sequence[str], count: int, weight: float) -> list[int]:
    """Return the indices in `pool` of `count` good and diverse texts, best first.

    A text's utility is its mean similarity to the whole pool, in which repeats count.
    """
    repeats = Counter(pool)
    texts = list(repeats)
    similarity = compute_similarities(texts)
    utility = np.average(similarity, axis=1, weights=list(repeats.values()))
    return [pool.index(texts[i]) for i in select_diverse(utility, similarity, count, weight)]


def compute_similarities(texts: Sequence[str]) -> np.ndarray:
    """Return at [i, j] a mix of sentence chrF and BLEU, from 0 to 1, with j as the reference."""
    bleu = pairwise_bleu(texts, select_tokenizer(None, texts))
    return _CHRF_WEIGHT * pairwise_chrf(texts) + (1 - _CHRF_WEIGHT) * bleu


def select_diverse(
    utility: np.ndarray, similarity: np.ndarray, count: int, weight: float
) -> list[int]:
    """Select `count` indices to maximize mean `utility` [C] - `weight` * mean `similarity` [C, C].

    The selection is greedy, then improved by swaps, and sorted by utility.
    """
    count = min(count, len(utility))
    # With the objective times `count`, this is what each pair of selected candidates costs.
    cost = weight * (similarity + similarity.T) / max(count - 1, 1)

    def compute_gains(others: list[int]) -> np.ndarray:
        gain = utility - cost[others].sum(0)
        gain[others] = -np.inf
        return gain

    selected: list[int] = []
    for _ in range(count):
        selected.append(int(compute_gains(selected).argmax()))
    improved = True
    while improved:
        improved = False
        for index, current in enumerate(selected):
            gain = compute_gains(selected[:index] + selected[index + 1 :])
            if gain.max() > gain[current] + 1e-9:
                selected[index] = int(gain.argmax())
                improved = True
    return sorted(selected, key=lambda candidate: -utility[candidate])
