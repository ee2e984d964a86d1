"""BLEU (Papineni et al. 2002), chrF and chrF++ (Popović 2015, 2017), TER and unigram F1.

Each metric has statistics that add up over sentences, and a function that scores their sum as
sacreBLEU does. BLEU's 10 statistics are the matches of orders 1 to 4, the hypothesis's n-grams of
those orders, its length and the reference's length. Shapes: N sentences, M hypotheses of each.
"""

import string
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from fairseq_ext.metrics.ngrams import NgramCounts, Rows, count_ngrams, divide
from fairseq_ext.metrics.ter import count_edits
from fairseq_ext.metrics.tokenizers import build_word_splitter

BLEU_ORDER = 4
CHRF_ORDER = 6
CHRF_WORD_ORDER = 2  # of chrF++
_CHRF_RECALL_WEIGHT = 2**2


def compute_bleu(statistics: np.ndarray, effective_order: bool = False) -> np.ndarray:
    """Return BLEU, from 0 to 100 and with exponential smoothing, for `statistics` [..., 10].

    `effective_order` omits the orders that the hypothesis is too short for, as in sentence BLEU.
    """
    matches = statistics[..., :BLEU_ORDER]
    totals = statistics[..., BLEU_ORDER : 2 * BLEU_ORDER]
    present = totals > 0
    smoothed = np.where(matches > 0, matches, 0.5 ** np.cumsum(matches == 0, axis=-1))
    logs = np.log(np.where(present, divide(smoothed, totals), 1))
    brevity = np.minimum(0, 1 - divide(statistics[..., -1], statistics[..., -2]))
    scored = (matches[..., 0] > 0) & (present[..., -1] | effective_order)
    return scored * 100 * np.exp(brevity + divide(logs.sum(-1), present.sum(-1)))


def compute_length_ratio(statistics: np.ndarray) -> np.ndarray:
    """Return the hypothesis's length over the reference's, for BLEU `statistics` [..., 10]."""
    return divide(statistics[..., -2], statistics[..., -1])


def collect_bleu_statistics(rows: Rows, reference_count: int) -> np.ndarray:
    """Return [N, M, 10] for `rows` of word lists: the references, then the M hypotheses."""
    orders = list(count_ngrams(rows, BLEU_ORDER))
    matches = [
        counts.sum_by_sentence(
            np.minimum(counts.table[reference_count:], counts.table[:reference_count].max(0))
        )
        for counts in orders
    ]
    totals = [counts.totals[:, reference_count:] for counts in orders]
    # The reference closest in length counts; sorting lets the shorter one win a tie.
    lengths = np.sort(orders[0].totals[:, :reference_count])
    closest = np.abs(lengths[:, None, :] - totals[0][:, :, None]).argmin(-1)
    return np.stack([*matches, *totals, totals[0], np.take_along_axis(lengths, closest, 1)], -1)


def collect_unigram_statistics(rows: Rows) -> np.ndarray:
    """Return [N, 3]: matches, hypothesis length and reference length, for the best reference by F1.

    Each of `rows` holds word lists: the references, then one hypothesis.
    """
    (counts,) = count_ngrams(rows, 1)
    matches = counts.sum_by_sentence(np.minimum(counts.table[:-1], counts.table[-1]))
    statistics = np.stack(
        np.broadcast_arrays(matches, counts.totals[:, -1:], counts.totals[:, :-1]), -1
    )
    return statistics[np.arange(len(rows)), compute_f1(statistics).argmax(1)]


def compute_precision(statistics: np.ndarray) -> np.ndarray:
    return 100 * divide(statistics[..., 0], statistics[..., 1])


def compute_recall(statistics: np.ndarray) -> np.ndarray:
    return 100 * divide(statistics[..., 0], statistics[..., 2])


def compute_f1(statistics: np.ndarray) -> np.ndarray:
    return 200 * divide(statistics[..., 0], statistics[..., 1] + statistics[..., 2])


def pairwise_bleu(candidates: Sequence[str], tokenize: str = "13a") -> np.ndarray:
    """Return sentence BLEU, from 0 to 1, where [i, j] scores candidate i against candidate j."""
    if not candidates:
        return np.zeros((0, 0))
    orders = list(count_ngrams([list(map(build_word_splitter(tokenize), candidates))], BLEU_ORDER))
    matches = [counts.count_overlaps() for counts in orders]
    totals = [counts.totals.T for counts in orders]
    statistics = np.stack(np.broadcast_arrays(*matches, *totals, totals[0], totals[0].T), -1)
    return compute_bleu(statistics, effective_order=True) / 100


def remove_spaces(line: str) -> str:
    """Return the characters of `line` that chrF counts."""
    return "".join(line.split())


def split_chrf_words(line: str) -> list[str]:
    """Return the words of chrF++, detaching a final or else an initial punctuation mark."""
    words: list[str] = []
    for word in line.split():
        if len(word) > 1 and word[-1] in string.punctuation:
            words += word[:-1], word[-1]
        elif len(word) > 1 and word[0] in string.punctuation:
            words += word[0], word[1:]
        else:
            words.append(word)
    return words


def compute_chrf(statistics: np.ndarray) -> np.ndarray:
    """Return chrF for `statistics` [..., 3, 6], or chrF++ for [..., 3, 8], from 0 to 100."""
    return 100 * _compute_f_score(*np.moveaxis(statistics, (-2, -1), (0, 1)))


def collect_chrf_statistics(rows: Rows) -> np.ndarray:
    """Return [N, 3, 6]: matches, hypothesis n-grams and reference n-grams, for the best reference.

    Each of `rows` holds texts without spaces: the references, then one hypothesis.
    """
    return _collect_best_reference_statistics(count_ngrams(rows, CHRF_ORDER))


def collect_chrf_plus_plus_statistics(rows: Sequence[Sequence[str]]) -> np.ndarray:
    """Return [N, 3, 8]: the character orders of chrF, followed by the word orders of chrF++.

    Each of `rows` holds plain text: the references, then one hypothesis.
    """
    characters = [list(map(remove_spaces, row)) for row in rows]
    words = [list(map(split_chrf_words, row)) for row in rows]
    return _collect_best_reference_statistics(
        chain(count_ngrams(characters, CHRF_ORDER), count_ngrams(words, CHRF_WORD_ORDER))
    )


def _collect_best_reference_statistics(counts_by_order: Iterable[NgramCounts]) -> np.ndarray:
    """Return [N, 3, orders] for the reference that gives each hypothesis its highest F-score."""
    orders = []
    for counts in counts_by_order:
        matches = counts.sum_by_sentence(np.minimum(counts.table[:-1], counts.table[-1]))
        expected = counts.totals[:, :-1]
        # An order that the reference is too short for does not count against the hypothesis.
        actual = counts.totals[:, -1:] * (expected > 0)
        orders.append(np.stack([matches, actual, expected], -1))
    statistics = np.stack(orders, -1)
    return statistics[np.arange(len(statistics)), compute_chrf(statistics).argmax(1)]


def pairwise_chrf(candidates: Sequence[str]) -> np.ndarray:
    """Return sentence chrF, from 0 to 1, where [i, j] scores candidate i against candidate j."""
    if not candidates:
        return np.zeros((0, 0))
    distinct: dict[str, int] = {}
    index = [distinct.setdefault(remove_spaces(line), len(distinct)) for line in candidates]
    orders = list(count_ngrams([list(distinct)], CHRF_ORDER))
    matches = np.stack([counts.count_overlaps() for counts in orders])
    totals = np.stack([counts.totals for counts in orders])
    return _compute_f_score(matches, totals.swapaxes(1, 2), totals)[np.ix_(index, index)]


def _compute_f_score(matches: np.ndarray, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return chrF, from 0 to 1, for counts whose first axis is the n-gram order."""
    orders = ((actual > 0) & (expected > 0)).sum(0)
    precision = divide(divide(matches, actual).sum(0), orders)
    recall = divide(divide(matches, expected).sum(0), orders)
    weight = _CHRF_RECALL_WEIGHT
    return divide((1 + weight) * precision * recall, weight * precision + recall)


def compute_ter(statistics: np.ndarray) -> np.ndarray:
    """Return the edits per 100 words, for `statistics` [..., 2]: edits and reference length."""
    edits, length = statistics[..., 0], statistics[..., 1]
    return 100 * np.where(length > 0, divide(edits, length), edits > 0)


def collect_ter_statistics(hypothesis: list[str], references: list[list[str]]) -> tuple[int, float]:
    """Return the fewest edits from `hypothesis` to any of `references`, and their mean length."""
    edits = min(count_edits(hypothesis, reference) for reference in references)
    return edits, sum(map(len, references)) / len(references)
