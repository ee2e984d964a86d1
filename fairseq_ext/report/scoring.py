"""Scores over a system's K seeds and N sentences, and significance tests between systems."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
lazy from scipy.stats import ttest_ind_from_stats

from fairseq_ext.metrics import Scorer, Scores, select_tokenizer
from fairseq_ext.metrics.scorer import RESAMPLES, TRIALS_PER_RESAMPLE
from fairseq_ext.metrics.significance import MetricStatistics, compute_mean_p_values
from fairseq_ext.metrics.tokenizers import build_word_splitter
from fairseq_ext.report.systems import NBestLists

RANDOMIZATION_TRIALS = RESAMPLES * TRIALS_PER_RESAMPLE

_MAX_BUCKETS = 5
_MIN_BUCKET_SIZE = 20  # sentences


class SeedScorer(Scorer):
    def score_seeds(self, outputs: Sequence[NBestLists]) -> SystemResult:
        scores, measures = zip(*map(self._evaluate, outputs), strict=True)
        return SystemResult(outputs, scores, measures)


@dataclass(frozen=True)
class Difference:
    delta: float  # between the means over seeds
    p_sentences: float
    p_seeds: float | None  # None without two seeds on each side


@dataclass
class SystemResult:
    """A system's outputs, scores and sentence statistics, with one item for each seed."""

    outputs: Sequence[NBestLists]
    scores: Sequence[Scores]
    measures: Sequence[dict[str, MetricStatistics]]

    def get_values(self, metric: str) -> list[float]:
        values = (scores.get_value(metric) for scores in self.scores)
        return [value for value in values if value is not None]

    def pool_seeds(self, metrics: Sequence[str]) -> dict[str, MetricStatistics]:
        """Average each sentence's statistics over the seeds, as these are not independent."""
        return {
            metric: MetricStatistics(
                np.mean([seed[metric].statistics for seed in self.measures], axis=0),
                self.measures[0][metric].formula,
            )
            for metric in metrics
        }

    def score_subset(self, metric: str, indices: np.ndarray) -> list[float]:
        """Return each seed's corpus-level `metric` on the sentences at `indices`."""
        measures = (seed[metric] for seed in self.measures)
        return [MetricStatistics(m.statistics[indices], m.formula).value for m in measures]

    @cached_property
    def sentence_chrf(self) -> np.ndarray:
        """The chrF [K, N] of each seed and sentence."""
        return np.stack([seed["chrf"].formula(seed["chrf"].statistics) for seed in self.measures])

    def get_typical_output(self, index: int) -> str:
        """Return the translation of sentence `index` whose chrF is nearest to the seeds' mean."""
        scores = self.sentence_chrf[:, index]
        return self.outputs[int(np.abs(scores - scores.mean()).argmin())][index][0]

    def find_largest_changes(self, baseline: SystemResult, count: int) -> list[tuple[int, float]]:
        """Return (index, chrF gain) of the `count` largest gains, and then the largest losses."""
        gains = self.sentence_chrf.mean(0) - baseline.sentence_chrf.mean(0)
        changes = []
        for sign in 1, -1:
            order = np.argsort(-sign * gains, kind="stable")[:count]
            changes += [(int(i), float(gains[i])) for i in order if sign * gains[i] > 1e-9]
        return changes


def average_over_pairs(results: Sequence[SystemResult], metric: str) -> list[float]:
    """Return each seed's unweighted mean of `metric` over `results`, one for each language pair."""
    return np.mean([result.get_values(metric) for result in results], axis=0).tolist()


def compare_results(
    results: Sequence[SystemResult], baselines: Sequence[SystemResult], metrics: Sequence[str]
) -> dict[str, Difference]:
    """Test the difference in each metric's mean over language pairs.

    Args:
        results: A system's result on each pair.
        baselines: The baseline's results on the same pairs.
        metrics: The names of metrics with sentence statistics.
    """
    test_sets = [
        (result.pool_seeds(metrics), baseline.pool_seeds(metrics))
        for result, baseline in zip(results, baselines, strict=True)
    ]
    p_sentences = compute_mean_p_values(test_sets, RANDOMIZATION_TRIALS)
    differences = {}
    for metric in metrics:
        values = average_over_pairs(results, metric)
        baseline_values = average_over_pairs(baselines, metric)
        delta = float(np.mean(values) - np.mean(baseline_values))
        p_seeds = _run_welch_test(values, baseline_values)
        differences[metric] = Difference(delta, p_sentences[metric], p_seeds)
    return differences


def _run_welch_test(first: list[float], second: list[float]) -> float | None:
    """Return the p-value of Welch's t-test, or None where it is undefined."""
    if min(len(first), len(second)) < 2 or not (np.ptp(first) or np.ptp(second)):
        return None
    a, b = ((np.mean(sample), np.std(sample, ddof=1), len(sample)) for sample in (first, second))
    return float(ttest_ind_from_stats(*a, *b, equal_var=False).pvalue)


def count_words(lines: Sequence[str]) -> np.ndarray:
    """Return each line's number of words, or of characters in a script without spaces."""
    tokenizer = select_tokenizer(None, lines)
    split = str.split if tokenizer == "13a" else build_word_splitter(tokenizer)
    return np.array([len(split(line)) for line in lines])


def bucket_by_length(lengths: np.ndarray) -> dict[str, np.ndarray]:
    """Return the indices of `lengths` by range, with about equally many in each range."""
    count = min(_MAX_BUCKETS, max(len(lengths) // _MIN_BUCKET_SIZE, 1))
    bounds = np.unique(np.quantile(lengths, np.linspace(0, 1, count + 1)[1:], method="lower"))
    buckets = {}
    for previous_high, high in pairwise([-1, *bounds]):
        indices = np.flatnonzero((lengths > previous_high) & (lengths <= high))
        low = lengths[indices].min()
        buckets[str(high) if low == high else f"{low}–{high}"] = indices
    return buckets
