"""Confidence intervals and paired tests for scores computed from sums over sentences.

A resampled test set is a row of weights, so many of them are one matmul. The random draws
are sacreBLEU's, and give its figures.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

SEED = 12345

# numpy draws bits 32 at a time, so batches of this size draw what one large batch would.
_BATCH_SIZE = 32


@dataclass(frozen=True)
class MetricStatistics:
    """A metric on one system: statistics [N, ...], and the formula that scores their sum."""

    statistics: np.ndarray
    formula: Callable[[np.ndarray], np.ndarray]

    @property
    def value(self) -> float:
        return float(self.formula(self.statistics.sum(0)))


def compute_confidence_intervals(
    measures: Mapping[str, MetricStatistics], resamples: int, seed: int = SEED
) -> dict[str, tuple[float, float]]:
    """Return 95% percentile intervals by bootstrap resampling of sentences (Koehn 2004)."""
    random = np.random.default_rng(seed)

    def sample_weights(rows: int, sentences: int) -> np.ndarray:
        indices = random.integers(sentences, size=(rows, sentences))
        return np.stack([np.bincount(row, minlength=sentences) for row in indices])

    statistics = {name: measure.statistics for name, measure in measures.items()}
    tail = resamples // 40
    intervals = {}
    for name, sums in _compute_weighted_sums(statistics, sample_weights, resamples):
        scores = np.sort(measures[name].formula(sums))
        intervals[name] = (float(scores[tail]), float(scores[-tail - 1]))
    return intervals


def compute_p_values(
    system: Mapping[str, MetricStatistics],
    baseline: Mapping[str, MetricStatistics],
    trials: int,
    seed: int = SEED,
) -> dict[str, float]:
    """Return two-sided p-values of the metrics that both `system` and `baseline` have.

    The test is paired approximate randomization (Riezler and Maxwell 2005).
    Each trial swaps the two systems' outputs for a random half of the sentences. A sentence whose
    statistics are all zero, as for a blank reference, takes no part.
    """
    return compute_mean_p_values([(system, baseline)], trials, seed)


def compute_mean_p_values(
    test_sets: Sequence[tuple[Mapping[str, MetricStatistics], Mapping[str, MetricStatistics]]],
    trials: int,
    seed: int = SEED,
) -> dict[str, float]:
    """Return `compute_p_values` for the unweighted mean of the scores on several test sets.

    Each of `test_sets` holds the statistics of the system and of the baseline.
    """
    random = np.random.default_rng(seed)
    observed: dict[str, float] = defaultdict(float)
    randomized: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(trials))
    for system, baseline in test_sets:
        for name, differences in _randomize_differences(system, baseline, trials, random):
            observed[name] += system[name].value - baseline[name].value
            randomized[name] += differences
    values = {}
    for name, differences in randomized.items():
        # Ties count, or a system would differ significantly from itself.
        is_as_large = np.abs(differences) >= abs(observed[name]) - 1e-9
        values[name] = (int(is_as_large.sum()) + 1) / (trials + 1)
    return values


def _randomize_differences(
    system: Mapping[str, MetricStatistics],
    baseline: Mapping[str, MetricStatistics],
    trials: int,
    random: np.random.Generator,
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each metric's score differences [trials] after random swaps of sentences."""

    def sample_weights(rows: int, sentences: int) -> np.ndarray:
        return random.integers(2, size=(rows, sentences), dtype=bool)

    is_scored = np.any(
        [
            measure.statistics.reshape(len(measure.statistics), -1).any(axis=1)
            for measure in (*system.values(), *baseline.values())
        ],
        axis=0,
    )
    is_scored[0] |= not is_scored.any()  # Resampling needs at least one sentence.
    differences = {
        name: (baseline[name].statistics - measure.statistics)[is_scored]
        for name, measure in system.items()
        if name in baseline and baseline[name].statistics.shape == measure.statistics.shape
    }
    for name, swapped in _compute_weighted_sums(differences, sample_weights, trials):
        first, second = system[name], baseline[name]
        first_scores = first.formula(first.statistics.sum(0) + swapped)
        second_scores = second.formula(second.statistics.sum(0) - swapped)
        yield name, first_scores - second_scores


def _compute_weighted_sums(
    statistics: Mapping[str, np.ndarray],
    sample_weights: Callable[[int, int], np.ndarray],
    count: int,
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each array [N, ...] summed to [count, ...], weighted by `sample_weights(rows, N)`."""
    flat = [array.reshape(len(array), -1) for array in statistics.values()]
    joined = np.hstack(flat, dtype=np.float64)
    sizes = [min(_BATCH_SIZE, count - done) for done in range(0, count, _BATCH_SIZE)]
    sums = np.vstack(
        [sample_weights(size, len(joined)).astype(np.float64) @ joined for size in sizes]
    )
    parts = np.hsplit(sums, np.cumsum([array.shape[1] for array in flat[:-1]], dtype=int))
    for (name, array), part in zip(statistics.items(), parts, strict=True):
        yield name, part.reshape(count, *array.shape[1:])
