"""Counting the n-grams of many short texts at once.

Shapes: N sentences, K texts of each sentence (its references and outputs), U distinct n-grams.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count

import numpy as np

# A string is counted by characters, and a list of strings by words.
Text = Sequence[str]
Rows = Sequence[Sequence[Text]]

# Batches of this many texts keep the tables in the processor's cache.
_BATCH_TEXTS = 512


@dataclass(frozen=True)
class NgramCounts:
    """The n-grams of one order. The same n-gram in two sentences has two columns."""

    table: np.ndarray  # [K, U] how often each text has each n-gram
    bounds: np.ndarray  # [N + 1] sentence i owns the columns from bounds[i] to bounds[i + 1]
    totals: np.ndarray  # [N, K] n-grams in each text

    def sum_by_sentence(self, values: np.ndarray) -> np.ndarray:
        """Sum the columns of `values` [k, U] for each sentence, to [N, k]."""
        cumulative = np.zeros((len(values), values.shape[1] + 1), np.int64)
        np.cumsum(values, axis=1, out=cumulative[:, 1:])
        return np.diff(cumulative[:, self.bounds]).T

    def count_overlaps(self) -> np.ndarray:
        """Return [K, K]: the clipped matches between every two texts, over all sentences."""
        # min(a, b) is the number of levels that both exceed, which makes it a matmul.
        max_counts = self.table.max(axis=0, initial=0)
        levels = np.arange(max_counts.sum()) - np.repeat(
            np.cumsum(max_counts) - max_counts, max_counts
        )
        above = (np.repeat(self.table, max_counts, axis=1) > levels).astype(np.float32)
        return above @ above.T


def count_ngrams(rows: Rows, max_order: int) -> Iterator[NgramCounts]:
    """Yield the counts of orders 1 to `max_order` for N rows of K texts."""
    texts = list(chain.from_iterable(rows))
    width = len(texts) // len(rows)
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    symbols = _encode_symbols(texts)
    base = int(symbols.max(initial=0)) + 1

    starts = np.arange(len(symbols))
    remaining = np.repeat(np.cumsum(lengths), lengths) - starts
    # Each n-gram is numbered from its prefix's number, and the empty prefix has its row's.
    ids, text_indices = np.divmod(np.repeat(np.arange(len(texts)), lengths), width)
    bounds = np.arange(len(rows) + 1)
    for last in range(max_order):
        fits = remaining[starts] > last
        starts = starts[fits]
        keys, ids = np.unique(ids[fits] * base + symbols[starts + last], return_inverse=True)
        bounds = np.searchsorted(keys, bounds * base)
        table = np.bincount(text_indices[starts] * len(keys) + ids, minlength=width * len(keys))
        totals = np.maximum(lengths - last, 0)
        yield NgramCounts(table.reshape(width, len(keys)), bounds, totals.reshape(len(rows), width))


def map_batches[T: Text](
    statistics: Callable[[Sequence[Sequence[T]]], np.ndarray], rows: Sequence[Sequence[T]]
) -> np.ndarray:
    """Return `statistics(rows)`, computed in batches to bound the memory."""
    size = max(1, _BATCH_TEXTS // len(rows[0]))
    return np.concatenate([statistics(rows[i : i + size]) for i in range(0, len(rows), size)])


def divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the ratio of two counts, or 0 where `denominator` is 0."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def _encode_symbols(texts: Sequence[Text]) -> np.ndarray:
    if isinstance(texts[0], str):
        joined = "".join(map(str, texts))
        return np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
    numbers: dict[str, int] = defaultdict(count().__next__)
    return np.fromiter(map(numbers.__getitem__, chain.from_iterable(texts)), np.int64)
