"""The metrics of validation, as one vector of statistics that adds up over batches and ranks."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fairseq_ext.metrics import quality
from fairseq_ext.metrics.ngrams import map_batches
from fairseq_ext.metrics.tokenizers import build_word_splitter

VALIDATION_METRICS = ("bleu", "chrf", "chrf++")

# The vector holds BLEU's statistics, and then those of chrF++, which include chrF's.
BLEU_STATISTIC_COUNT = 2 * quality.BLEU_ORDER + 2
_CHRF_SHAPE = 3, quality.CHRF_ORDER + quality.CHRF_WORD_ORDER
STATISTIC_COUNT = BLEU_STATISTIC_COUNT + _CHRF_SHAPE[0] * _CHRF_SHAPE[1]


def collect_statistics(pairs: Sequence[tuple[str, str]], tokenize: str) -> np.ndarray:
    """Return the statistics of a corpus, without the sentences whose reference is blank.

    Args:
        pairs: The reference and the hypothesis of each sentence, as plain text.
        tokenize: The name of sacreBLEU's tokenizer for BLEU.
    """
    rows = [pair for pair in pairs if pair[0].strip()]
    if not rows:
        return np.zeros(STATISTIC_COUNT, np.int64)
    split_words = build_word_splitter(tokenize)
    word_rows = [list(map(split_words, row)) for row in rows]
    bleu = map_batches(partial(quality.collect_bleu_statistics, reference_count=1), word_rows)
    chrf = map_batches(quality.collect_chrf_plus_plus_statistics, rows)
    return np.concatenate([bleu.sum(0).ravel(), chrf.sum(0).ravel()])


def compute_score(metric: str, statistics: np.ndarray) -> float:
    """Return `metric`, one of `VALIDATION_METRICS`, for a sum of `collect_statistics` results."""
    if metric == "bleu":
        return float(quality.compute_bleu(statistics[:BLEU_STATISTIC_COUNT]))
    chrf = statistics[BLEU_STATISTIC_COUNT:].reshape(_CHRF_SHAPE)
    if metric == "chrf":
        chrf = chrf[:, : quality.CHRF_ORDER]
    return float(quality.compute_chrf(chrf))


def format_pair_metric(pair: str, metric: str) -> str:
    """Return the log key of `metric` for one `pair` of a multilingual run, as in "es-hch:chrf"."""
    return f"{pair}:{metric}"


def get_base_metric(key: str) -> str:
    """Return the log `key` without its language pair, if it has one."""
    return key.rpartition(":")[2]
