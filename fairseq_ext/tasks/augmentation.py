"""The training data of each epoch: language pairs sampled by temperature, and then augmented.

An epoch depends only on the seed and its number, so a resumed run rebuilds the same one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from fairseq.data import LanguagePairDataset

from fairseq_ext.corpus.codes import pack
from fairseq_ext.corpus.factors.taggers import UNKNOWN_TAG
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag, option
from fairseq_ext.tasks.dataset import TranslationDataset
from fairseq_ext.tasks.parallel_rows import ParallelRows
from fairseq_ext.tasks.sequences import Sequences
from fairseq_ext.tasks.subword_dropout import SubwordDropout, has_subwords

BIDIRECTIONAL_BATCH_KEY = "bidirectional_batch"

_CHUNK_ROW_COUNT = 50_000  # bounds the memory of temporary arrays


@dataclass
class AugmentationOptions:
    """The task's options for the training split."""

    subword_dropout: float = option(0.0, "probability of undoing each subword merge, every epoch")
    bidirectional_fraction: float = option(
        0.0, "initial fraction of training in which half of the pairs swap source and target"
    )
    max_concatenated_pairs: int = option(1, "join up to this many random pairs into one")
    max_concatenated_tokens: int = option(128, "leave pairs unjoined if a side would be longer")
    pair_temperature: float = option(
        5.0, "sample a language pair of n sentences in proportion to n^(1/T)"
    )


def is_augmented(cfg: AugmentationOptions) -> bool:
    """Return whether `cfg` enables any augmentation. Raise `UserError` if a value is invalid."""
    for name, is_valid, expected in (
        ("subword_dropout", 0 <= cfg.subword_dropout <= 1, "from 0 to 1"),
        ("bidirectional_fraction", 0 <= cfg.bidirectional_fraction <= 1, "from 0 to 1"),
        ("max_concatenated_pairs", cfg.max_concatenated_pairs >= 1, "1 or more"),
        ("max_concatenated_tokens", cfg.max_concatenated_tokens >= 1, "1 or more"),
        ("pair_temperature", cfg.pair_temperature >= 1, "1 or more"),
    ):
        if not is_valid:
            raise UserError(f"{format_flag(name)} must be {expected}, not {getattr(cfg, name)}")
    return bool(cfg.subword_dropout or cfg.bidirectional_fraction or cfg.max_concatenated_pairs > 1)


def compute_sample_counts(row_counts: Sequence[int], temperature: float) -> list[int]:
    """Return the rows of each language pair in an epoch that is as long as the corpus."""
    weights = [count ** (1 / temperature) if count else 0 for count in row_counts]
    return [math.ceil(round(sum(row_counts) * weight / sum(weights), 6)) for weight in weights]


class AugmentedDataset(TranslationDataset):
    """A training split that `set_epoch` samples and augments anew.

    With `bidirectional_fraction`, each batch holds under `BIDIRECTIONAL_BATCH_KEY` a second one,
    in which half of the rows are swapped. The task chooses between them by the update number,
    which a data loader does not know.
    """

    can_reuse_epoch_itr_across_epochs = False

    def __init__(
        self, dataset: LanguagePairDataset, corpora: Sequence[ParallelRows], cfg: Any
    ) -> None:
        """Take the padding and shuffling options from `dataset`, and the rows from `corpora`.

        `cfg` is the task's config, with the fields of `AugmentationOptions`.
        """
        super().__init__(dataset, None)
        _check_directory(corpora[0].directory, cfg)
        self.corpora = corpora
        self.cfg = cfg
        self.epoch: int | None = None
        self.max_length = min(cfg.max_source_positions, cfg.max_target_positions)
        self._dropouts: list[SubwordDropout] = []
        if cfg.subword_dropout:
            source, target = corpora[0].directory.source, corpora[0].directory.target
            dropout = SubwordDropout(source, cfg.subword_dropout)
            is_joint = source.symbols == target.symbols
            self._dropouts = [
                dropout,
                dropout if is_joint else SubwordDropout(target, cfg.subword_dropout),
            ]
        self.set_epoch(1)

    def set_epoch(self, epoch: int) -> None:
        if epoch == self.epoch:
            return
        self.epoch = epoch
        rng = np.random.default_rng([self.cfg.seed % 2**32, epoch])
        counts = compute_sample_counts(list(map(len, self.corpora)), self.cfg.pair_temperature)
        chunks = []
        for corpus, count in zip(self.corpora, counts, strict=True):
            # No row recurs before all have been drawn, and no row is concatenated with itself.
            while count:
                indices = rng.permutation(len(corpus))[:count]
                count -= len(indices)
                for part in np.array_split(indices, math.ceil(len(indices) / _CHUNK_ROW_COUNT)):
                    chunks.append(self._build_columns(corpus.take(part), rng))
        source, target, *self._bidirectional_columns = map(
            Sequences.concatenate, zip(*chunks, strict=True)
        )
        self.set_sides(source, target)

    def _build_columns(self, rows: ParallelRows, rng: np.random.Generator) -> list[Sequences]:
        """Return the augmented source and target and, if enabled, their half-swapped variants."""
        if self._dropouts:
            rows = self._drop_subwords(rows, rng)
        if self.cfg.max_concatenated_pairs > 1:
            rows = self._concatenate_pairs(rows, rng)
        columns = list(rows.apply_template())
        if self.cfg.bidirectional_fraction:
            is_swapped = (rng.random(len(rows)) < 0.5) & (rows.lengths <= self.max_length)
            swapped_columns = _swap_sides(rows).apply_template()
            columns += [
                column.replace(is_swapped, swapped)
                for column, swapped in zip(columns, swapped_columns, strict=True)
            ]
        return [column.compact() for column in columns]

    def _drop_subwords(self, rows: ParallelRows, rng: np.random.Generator) -> ParallelRows:
        """Segment `rows` anew, except those that would then exceed the model's positions."""
        source_dropout, target_dropout = self._dropouts
        source = source_dropout(rows.source, rng, rows.directory.factor_set.factors)
        target = target_dropout(rows.target, rng)
        is_too_long = ParallelRows(rows.directory, source, target).lengths > self.max_length
        return ParallelRows(
            rows.directory,
            source.replace(is_too_long, rows.source),
            target.replace(is_too_long, rows.target),
        )

    def _concatenate_pairs(self, rows: ParallelRows, rng: np.random.Generator) -> ParallelRows:
        """Join groups of 1 to `max_concatenated_pairs` rows, except groups that are too long."""
        row_count = len(rows)
        ends = rng.integers(1, self.cfg.max_concatenated_pairs, row_count, endpoint=True).cumsum()
        sizes = np.diff([0, *ends[ends < row_count], row_count])
        max_length = min(self.max_length, self.cfg.max_concatenated_tokens)
        is_too_long = rows.join(sizes).lengths > max_length
        return rows.join(np.where(is_too_long, 1, sizes).repeat(np.where(is_too_long, sizes, 1)))

    def collater(self, samples: list[dict[str, Any]], pad_to_length: Any = None) -> dict[str, Any]:
        batch = super().collater(samples, pad_to_length)
        if batch and self._bidirectional_columns:
            source, target = self._bidirectional_columns
            indices = [sample["id"] for sample in samples]
            samples = [{"id": i, "source": source[i], "target": target[i]} for i in indices]
            batch[BIDIRECTIONAL_BATCH_KEY] = super().collater(samples, pad_to_length)
        return batch


def _swap_sides(rows: ParallelRows) -> ParallelRows:
    """Return `rows` in the other direction. The new source's factors have the unknown tag."""
    directory = rows.directory
    vocabulary_size = len(directory.source)
    tag_ids = [factor.table.index(UNKNOWN_TAG) for factor in directory.factor_set.factors]
    source_ids = pack(
        [rows.target.ids.astype(np.int64), *tag_ids], [vocabulary_size, *directory.factors.values()]
    )
    return ParallelRows(
        directory.select(directory.target_lang, directory.source_lang),
        Sequences(source_ids, rows.target.sizes),
        Sequences(rows.source.ids.astype(np.int64) % vocabulary_size, rows.source.sizes),
    )


def _check_directory(directory: DataFolder, cfg: Any) -> None:
    if cfg.subword_dropout and not has_subwords(directory):
        raise UserError(
            f"--subword-dropout needs subwords, and the dictionaries of {directory.path} mark none "
            "with ▁ or @@; remove it"
        )
    if cfg.bidirectional_fraction and directory.source.symbols != directory.target.symbols:
        raise UserError(
            f"--bidirectional-fraction needs one vocabulary for both languages, and "
            f"{directory.path} has two; prepare it with a joint vocabulary"
        )
    if cfg.bidirectional_fraction and not (cfg.max_update or cfg.max_epoch):
        raise UserError("--bidirectional-fraction needs --max-update or --max-epoch")
