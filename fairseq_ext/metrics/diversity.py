"""Diversity of a system's hypotheses. Shapes: N sentences, M hypotheses of each."""

from collections.abc import Iterable, Sequence

import numpy as np

from fairseq_ext.metrics.ngrams import Rows, count_ngrams
from fairseq_ext.metrics.quality import BLEU_ORDER, compute_bleu


def compute_rfb(statistics: np.ndarray) -> np.ndarray:
    """Return the mean of M corpus BLEU scores (Sun et al. 2020), for `statistics` [..., M, 10]."""
    return compute_bleu(statistics).mean(-1)


def collect_pwb_statistics(rows: Rows) -> np.ndarray:
    """Return BLEU statistics [N, 10], summed over the ordered pairs of each row's M word lists."""
    other_count = len(rows[0]) - 1
    # Of M sorted counts, the k-th is the smaller one in two ordered pairs with each later count.
    pairs = 2 * np.arange(other_count, -1, -1)[None]
    orders = list(count_ngrams(rows, BLEU_ORDER))
    matches = [counts.sum_by_sentence(pairs @ np.sort(counts.table, axis=0)) for counts in orders]
    totals = [other_count * counts.totals.sum(1, keepdims=True) for counts in orders]
    return np.hstack([*matches, *totals, totals[0], totals[0]])


def compute_deq(rfb: float, pwb: float, beam_bleu: float, beam_pwb: float) -> float | None:
    """Return the diversity gained per BLEU point lost (Sun et al. 2020), or None if none is."""
    lost = beam_bleu - rfb
    # The mean of M equal scores can differ from them in the last bit.
    return (beam_pwb - pwb) / lost if lost > 1e-9 else None


def count_distinct_outputs(outputs: Sequence[Sequence[str]]) -> float:
    """Return the mean number of distinct strings among the M hypotheses of a sentence."""
    return sum(len(set(row)) for row in outputs) / len(outputs)


def compute_repetition_rate(outputs: Iterable[Sequence[str]], order: int) -> float:
    """Return the percentage of n-grams that repeat an earlier one in the same word list."""
    sentences = [_list_ngrams(words, order) for words in outputs]
    total = sum(map(len, sentences))
    return 100 * (total - sum(len(set(ngrams)) for ngrams in sentences)) / max(total, 1)


def compute_distinct_n(outputs: Iterable[Sequence[str]], order: int) -> float:
    """Return distinct-n (Li et al. 2016): distinct n-grams per 100, over all the word lists."""
    seen: set[tuple[str, ...]] = set()
    total = 0
    for words in outputs:
        seen.update(_list_ngrams(words, order))
        total += max(0, len(words) - order + 1)
    return 100 * len(seen) / total if total else 0.0


def _list_ngrams(words: Sequence[str], order: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[i:] for i in range(order)), strict=False))
