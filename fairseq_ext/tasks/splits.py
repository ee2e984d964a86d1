"""Building a split's dataset from the binarized data of each of the task's directions."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from fairseq.data import LanguagePairDataset

from fairseq_ext.corpus.folder import DataFolder, resolve_language
from fairseq_ext.errors import UserError
from fairseq_ext.tasks.augmentation import AugmentedDataset, is_augmented
from fairseq_ext.tasks.dataset import TranslationDataset, add_factors
from fairseq_ext.tasks.parallel_rows import ParallelRows, add_source_template, read_rows
from fairseq_ext.tasks.sequences import Sequences

Part = tuple[DataFolder, LanguagePairDataset]  # one direction's share of a split


def select_directions(
    directory: DataFolder, source_lang: str | None, target_lang: str | None
) -> list[DataFolder]:
    """Return a view of each of the directory's pairs that has the given languages, if any."""
    if not directory.has_several_pairs or (source_lang and target_lang):
        return [directory]
    source_lang = source_lang and resolve_language(directory.path, source_lang)
    target_lang = target_lang and resolve_language(directory.path, target_lang)
    views = [
        directory.select(source, target)
        for source, target in directory.pairs
        if source == (source_lang or source) and target == (target_lang or target)
    ]
    return views or [directory]


def build_training_dataset(parts: Sequence[Part], cfg: Any) -> TranslationDataset:
    """Return the training split, which changes every epoch if it is sampled or augmented."""
    if not (is_augmented(cfg) or len(parts) > 1):
        return _build_fixed_dataset(parts, None)
    _add_factors(parts)
    _check_editable(parts[0][1])
    return AugmentedDataset(parts[0][1], [ParallelRows.read(*part) for part in parts], cfg)


def build_evaluation_dataset(
    parts: Sequence[Part], split: str | None, directories: Sequence[DataFolder]
) -> TranslationDataset:
    """Return all rows of `parts` with their indices in `directories`.

    The references are the stored text of `split`, which is None if several splits are combined.
    """
    texts = [_read_references(*part, split) if split else None for part in parts]
    references = None if None in texts else list(chain.from_iterable(filter(None, texts)))
    dataset = _build_fixed_dataset(parts, references)
    if len(directories) > 1:
        indices = [directories.index(directory) for directory, _ in parts]
        dataset.pair_indices = np.repeat(indices, [len(rows) for _, rows in parts])
    return dataset


def _build_fixed_dataset(parts: Sequence[Part], references: list[str] | None) -> TranslationDataset:
    _add_factors(parts)
    directory, first = parts[0]
    dataset = TranslationDataset(first, references)
    has_template = directory.source_prefix or directory.source_suffix or directory.target_prefix
    if not (has_template or len(parts) > 1):
        return dataset
    _check_editable(first)
    if any(rows.tgt is None for _, rows in parts):
        sources = [add_source_template(read_rows(rows.src), view) for view, rows in parts]
        dataset.set_sides(Sequences.concatenate(sources), None)
    else:
        sides = zip(*(ParallelRows.read(*part).apply_template() for part in parts), strict=True)
        source, target = (Sequences.concatenate(side).compact() for side in sides)
        dataset.set_sides(source, target)
    return dataset


def _add_factors(parts: Sequence[Part]) -> None:
    for directory, dataset in parts:
        if directory.factors:
            dataset.src = add_factors(dataset.src, directory)


def _check_editable(dataset: LanguagePairDataset) -> None:
    for flag, value in (
        ("--load-alignments", dataset.align_dataset),
        ("--num-batch-buckets", dataset.buckets),
    ):
        if value is not None:
            raise UserError(f"{flag} does not work with augmentation or language tokens; remove it")


def _read_references(
    directory: DataFolder, dataset: LanguagePairDataset, split: str
) -> list[str] | None:
    references = directory.text(split, directory.target_lang)
    if references is not None and len(references) != len(dataset):
        raise UserError(
            f"{directory.get_text_path(split, directory.target_lang)} has {len(references):,} "
            f"lines but the split has {len(dataset):,} sentences; run prepare again"
        )
    return references
