"""Tune a model's length penalty, minimum length and repetition control on validation data."""

import logging
import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fairseq_ext import translator as translator_module
from fairseq_ext.checkpoints import State
from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.pair_selection import Pair
from fairseq_ext.errors import UserError
from fairseq_ext.metrics.tokenizers import select_tokenizer
from fairseq_ext.metrics.validation import (
    VALIDATION_METRICS,
    collect_statistics,
    compute_score,
    get_base_metric,
)
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.translator import Translator

Settings = dict[str, Any]

_FALLBACK_METRIC = "chrf++"  # for a run that was selected by its loss
_SPLIT = "valid"
_LENGTH_PENALTIES = 0.6, 1.0, 1.4, 2.0, 3.0
_NGRAM_SIZES = 0, 4, 3, 2
_MIN_LENGTH_FRACTIONS = 0.0, 0.6, 0.8, 1.0  # of the references' tokens for each source token
_MAX_PASSES = 2
_MIN_IMPROVEMENT = 0.05  # in points; a smaller gain does not justify changing a setting


@dataclass(frozen=True)
class ValidationSample:
    """Aligned validation lines of one direction."""

    directory: DataFolder
    sources: list[str]
    references: list[str]
    tags: dict[str, list[str]]

    def compute_length_ratio(self) -> float:
        """Return the number of reference tokens for each source token."""
        source_count = sum(map(len, self.directory.source.encode(self.sources)))
        return sum(map(len, self.directory.target.encode(self.references))) / source_count

    def score_translator(
        self, translator: Translator, metric: str, settings: Settings
    ) -> tuple[float, float]:
        """Return `metric` and the length ratio in characters, under the decoding `settings`."""
        target_lang = self.directory.target_lang
        hypotheses = translator.translate(
            self.sources,
            factors=self.tags,
            source_lang=self.directory.source_lang,
            target_lang=target_lang,
            **settings,
        )
        pairs = list(zip(self.references, hypotheses, strict=True))
        tokenize = select_tokenizer(target_lang, self.references)
        length_ratio = sum(map(len, hypotheses)) / max(sum(map(len, self.references)), 1)
        return compute_score(metric, collect_statistics(pairs, tokenize)), length_ratio


def penalize_excess_length(score: float, length_ratio: float) -> float:
    """Return `score`, reduced for long output as BLEU's brevity penalty reduces it for short.

    chrF weights recall above precision, so it would otherwise reward padded translations.
    """
    return score * math.exp(min(1 - length_ratio, 0))


def get_run_metric(state: State) -> str:
    """Return the metric that selected the checkpoint `state`, if it scores translations."""
    checkpoint_cfg = state["cfg"].get("checkpoint") or {}
    metric = get_base_metric(checkpoint_cfg.get("best_checkpoint_metric") or "")
    return metric if metric in VALIDATION_METRICS else _FALLBACK_METRIC


def sample_validation_data(
    directory: DataFolder, pairs: Sequence[Pair] | None, max_line_count: int
) -> list[ValidationSample]:
    """Return a seeded sample of each direction's validation split, `max_line_count` in all.

    `pairs` are the model's directions; by default, those of `directory`.
    """
    is_prepared = bool(directory.manifest and directory.manifest.splits)
    views = [directory.select(*pair) for pair in pairs or directory.pairs] if is_prepared else []
    views = [view for view in views if view.get_text_path(_SPLIT, view.target_lang).is_file()]
    if not views:
        raise UserError(
            f"--tune-generation needs validation text, which {directory.path} does not store; "
            "export from the directory that `fairseq-ext prepare` wrote"
        )
    return [_sample_direction(view, max(max_line_count // len(views), 1)) for view in views]


def _sample_direction(directory: DataFolder, max_line_count: int) -> ValidationSample:
    factor_names = directory.factor_set.user_factor_names
    names = [directory.source_lang, directory.target_lang, *factor_names]
    paths = [directory.get_text_path(_SPLIT, name) for name in names]
    columns = [list(read_lines(path)) for path in paths]
    if len(set(map(len, columns))) > 1 or not columns[0]:
        raise UserError(
            f"{' and '.join(map(str, paths))} are empty or differ in length; run prepare again"
        )
    line_count = len(columns[0])
    indices = random.Random(0).sample(range(line_count), min(line_count, max_line_count))
    sources, references, *tags = ([column[index] for index in indices] for column in columns)
    tag_lines = dict(zip(factor_names, tags, strict=True))
    return ValidationSample(directory, sources, references, tag_lines)


def tune_generation(
    translator: Translator, samples: Sequence[ValidationSample], metric: str, initial: Settings
) -> Settings:
    """Return `initial` with the tuned options that maximize the mean `metric` over `samples`.

    Each trial is reported on standard error.
    """
    length_ratio = min(sample.compute_length_ratio() for sample in samples)
    grid = {
        "lenpen": _LENGTH_PENALTIES,
        "no_repeat_ngram_size": _NGRAM_SIZES,
        "min_len_a": [round(length_ratio * fraction, 2) for fraction in _MIN_LENGTH_FRACTIONS],
    }

    def score_settings(settings: Settings) -> float:
        results = [sample.score_translator(translator, metric, settings) for sample in samples]
        score, ratio = map(fmean, zip(*results, strict=True))
        message = f"{metric} {score:6.2f}  length {ratio:.2f}  {_format_settings(settings)}"
        print(message, file=sys.stderr)
        return fmean(penalize_excess_length(*result) for result in results)

    line_count = sum(len(sample.sources) for sample in samples)
    print(f"Tuning the decoding options on {line_count:,} validation lines", file=sys.stderr)
    start = {name: initial.get(name, getattr(SearchOptions, name)) for name in grid}
    with _suppress_length_warnings():
        best = maximize_by_coordinate(score_settings, grid, start)
    print(f"Chose {_format_settings(best)}", file=sys.stderr)
    return initial | best


def maximize_by_coordinate(
    score_settings: Callable[[Settings], float], grid: Mapping[str, Sequence[Any]], start: Settings
) -> Settings:
    """Return the best settings found by varying one option of `grid` at a time, from `start`.

    `score_settings` is called once for each distinct combination.
    """
    scores: dict[tuple, float] = {}

    def get_score(settings: Settings) -> float:
        key = tuple(settings.values())
        if key not in scores:
            scores[key] = score_settings(settings)
        return scores[key]

    best = start
    for _ in range(_MAX_PASSES):
        for name, values in grid.items():
            threshold = get_score(best) + _MIN_IMPROVEMENT
            candidate = max((best | {name: value} for value in values), key=get_score)
            if get_score(candidate) > threshold:
                best = candidate
    return best


def _format_settings(settings: Settings) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


@contextmanager
def _suppress_length_warnings() -> Iterator[None]:
    """Hide the warnings about truncated output, which rejected trials cause in large numbers."""
    logger = translator_module.logger
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
