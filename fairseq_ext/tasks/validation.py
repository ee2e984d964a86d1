"""Scoring the translations of the validation data during training."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from fairseq.criterions import FairseqCriterion
from fairseq.data import data_utils
from fairseq.logging import metrics
from fairseq.logging.meters import AverageMeter, MetersDict
from fairseq.models import BaseFairseqModel
from fairseq.tasks import translation
from sacrebleu.metrics import BLEU, BLEUScore
from torch import Tensor

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.metrics.quality import BLEU_ORDER
from fairseq_ext.metrics.tokenizers import select_tokenizer
from fairseq_ext.metrics.validation import (
    BLEU_STATISTIC_COUNT,
    VALIDATION_METRICS,
    collect_statistics,
    compute_score,
    format_pair_metric,
)

logger = logging.getLogger(__name__)

# The key of all pairs' statistics in a logging output. Its underscore keeps it out of the log.
_STATISTICS_KEY = "_score_statistics"
# fairseq's keys of BLEU's statistics in a logging output, in the order of `collect_statistics`.
_BLEU_KEYS = (
    *(f"_bleu_{name}_{order}" for name in ("counts", "totals") for order in range(BLEU_ORDER)),
    "_bleu_sys_len",
    "_bleu_ref_len",
)
# Each is one word to BLEU's tokenizers, and the two share no character, so they never match.
_UNKNOWN_IN_HYPOTHESIS = "\ufffd"
_UNKNOWN_IN_REFERENCE = "\ufffc"
_SCORE_DECIMALS = 2
_SCORE_PRIORITY = 30  # The log lists lower priorities first; the perplexity has 20.
_PAIR_SCORE_PRIORITY = 1000


@dataclass
class ValidationOptions:
    """The task's options for validation, in addition to fairseq's `eval_bleu` options."""


class ValidatingTask(translation.TranslationTask):
    """The validation of `TranslationTask`: with --eval-bleu, it logs BLEU, chrF and chrF++.

    With several language pairs it logs each pair's scores, as "es-hch:chrf++", and their
    unweighted means under the metrics' own names.
    """

    # [pairs, statistics] of the last batch. fairseq's `valid_step` passes on only BLEU's.
    _batch_statistics: np.ndarray | None = None

    @cached_property
    def directories(self) -> list[DataFolder]:
        """A view of the data directory for each direction. The first is `data_directory`."""
        return [self.data_directory]

    def valid_step(
        self, sample: dict[str, Any], model: BaseFairseqModel, criterion: FairseqCriterion
    ) -> tuple[Tensor, int, dict[str, Any]]:
        self._batch_statistics = None
        loss, sample_size, log = super().valid_step(sample, model, criterion)
        if self._batch_statistics is not None:
            statistics = torch.tensor(self._batch_statistics, dtype=torch.int32)
            if len(statistics) == 1:  # A subclass may have changed the batch's BLEU.
                bleu = [log[key] for key in _BLEU_KEYS]
                statistics[0, :BLEU_STATISTIC_COUNT] = torch.tensor(bleu)
            log[_STATISTICS_KEY] = statistics
        return loss, sample_size, log

    def reduce_metrics(self, logs: list[dict[str, Any]], criterion: FairseqCriterion) -> None:
        tensors = [log[_STATISTICS_KEY].cpu() for log in logs if _STATISTICS_KEY in log]
        if not tensors:
            super().reduce_metrics(logs, criterion)
            return
        pairs = [f"{view.source_lang}-{view.target_lang}" for view in self.directories]
        meter_keys = [f"{_STATISTICS_KEY}:{pair}" for pair in pairs]
        statistics = torch.stack(tensors).sum(0).long().numpy()
        for key, row in zip(meter_keys, statistics, strict=True):
            metrics.log_scalar(key, row)
        # The first meter of a name wins. fairseq's BLEU pools the pairs, and omits a batch of empty
        # hypotheses from the brevity penalty; a criterion's own "chrf" is kept.
        _log_score("bleu", partial(_compute_mean_score, "bleu", meter_keys), _SCORE_PRIORITY)
        super().reduce_metrics(logs, criterion)
        for metric in VALIDATION_METRICS:
            _log_score(metric, partial(_compute_mean_score, metric, meter_keys), _SCORE_PRIORITY)
        if len(pairs) == 1:
            return
        for index in np.flatnonzero(statistics.any(axis=1)):
            for position, metric in enumerate(VALIDATION_METRICS):
                _log_score(
                    format_pair_metric(pairs[index], metric),
                    partial(_compute_mean_score, metric, [meter_keys[index]]),
                    _PAIR_SCORE_PRIORITY + position * len(pairs) + int(index),
                )

    def _inference_with_bleu(
        self, generator: Any, sample: dict[str, Any], model: BaseFairseqModel
    ) -> BLEUScore:
        """Translate a validation batch, record the statistics of all metrics, and return BLEU."""
        directories = self.directories
        batch = {key: value for key, value in sample.items() if key != "references"}
        hypotheses = self.inference_step(generator, [model], batch, prefix_tokens=None)
        pair_indices = sample.get("pair_indices", [0] * len(hypotheses))
        texts_by_pair: list[list[tuple[str, str]]] = [[] for _ in directories]
        for row, pair_index in enumerate(pair_indices):
            directory = directories[pair_index]
            output = self._decode(hypotheses[row][0]["tokens"], directory, _UNKNOWN_IN_HYPOTHESIS)
            if "references" in sample:
                reference = self._detokenize(sample["references"][row], directory)
            else:
                reference = self._decode(sample["target"][row], directory, _UNKNOWN_IN_REFERENCE)
            texts_by_pair[pair_index].append((reference, output))
            if self.cfg.eval_bleu_print_samples and row == 0:
                logger.info("example hypothesis: %s", output)
                logger.info("example reference: %s", reference)
        self._batch_statistics = np.stack(
            list(map(collect_statistics, texts_by_pair, self._bleu_tokenizers, strict=True))
        )
        bleu_statistics = self._batch_statistics[:, :BLEU_STATISTIC_COUNT].sum(0)
        *counts, output_length, reference_length = bleu_statistics.tolist()
        return BLEU.compute_bleu(
            counts[:BLEU_ORDER], counts[BLEU_ORDER:], output_length, reference_length, "exp"
        )

    @cached_property
    def _bleu_tokenizers(self) -> list[str]:
        """The name of sacreBLEU's tokenizer for the target language of each pair."""
        names = []
        for directory in self.directories:
            if self.cfg.eval_tokenized_bleu:
                names.append("none")
            elif references := directory.text("valid", directory.target_lang):
                # A multilingual dictionary does not show the script of one language.
                names.append(select_tokenizer(directory.target_lang, references))
            else:
                names.append(self.tgt_dict.bleu_tokenizer)
        return names

    def _decode(self, tokens: Tensor, directory: DataFolder, unknown: str) -> str:
        """Return `tokens` as plain text, with the string `unknown` for each unknown token."""
        symbols = self.target_dictionary.string(tokens[tokens != PAD], unk_string=unknown)
        return self._detokenize(directory.target.join(symbols), directory)

    def _detokenize(self, text: str, directory: DataFolder) -> str:
        """Apply --eval-bleu-remove-bpe and --eval-bleu-detok to `text`."""
        vocabulary = directory.target
        if not vocabulary.takes_raw_text:
            style = self.cfg.eval_bleu_remove_bpe or vocabulary.subword_style
            text = data_utils.post_process(text, style)
        return self.tokenizer.decode(text) if self.tokenizer else text


class _ScoreMeter(MetersDict._DerivedMeter):
    """A derived meter that reports a subclass's values instead, if one logs the same name."""

    def __init__(self, compute: Callable[[MetersDict], float]) -> None:
        super().__init__(compute)
        self._logged_values = AverageMeter()

    def update(self, value: float, weight: float = 1) -> None:
        self._logged_values.update(value, weight)
        self.fn = lambda meters: self._logged_values.smoothed_value


def _log_score(name: str, compute: Callable[[MetersDict], float], priority: int) -> None:
    for meters in metrics.get_active_aggregators():
        if name not in meters:
            meters.add_meter(name, _ScoreMeter(compute), priority)


def _compute_mean_score(metric: str, meter_keys: Sequence[str], meters: MetersDict) -> float:
    """Return the mean of `metric` over the pairs of `meter_keys` that have any reference."""
    sums = [meters[key].sum for key in meter_keys]
    scores = [compute_score(metric, statistics) for statistics in sums if np.any(statistics)]
    return round(fmean(scores or [0]), _SCORE_DECIMALS)
