"""The sizes of a data directory that decide how to train on it."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from fairseq import utils
from fairseq.data import indexed_dataset

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.tasks.splits import select_directions
from fairseq_ext.tasks.subword_dropout import has_subwords


@dataclass(frozen=True)
class CorpusStatistics:
    """Counts over the training splits of all selected directions."""

    pair_count: int
    source_tokens: int
    target_tokens: int
    sentence_length: float  # the mean length of the sentence that a source token is in
    direction_count: int
    vocabulary_size: int  # of the target
    has_joint_vocabulary: bool
    has_subwords: bool
    valid_pair_count: int
    valid_tokens: int  # of the source
    # The mean length of a validation source over that of a training source: the highest of
    # any direction.
    valid_length_ratio: float

    @classmethod
    def read(cls, task: dict[str, Any], dataset: dict[str, Any]) -> CorpusStatistics:
        """Read the data that the config sections `task` and `dataset` name."""
        if not task.get("data"):
            raise UserError("pass task.data=DIR, a directory from `fairseq-ext prepare`")
        langs = task.get("source_lang"), task.get("target_lang")
        directory = DataFolder.open(utils.split_paths(str(task["data"]))[0], *langs)
        train_split = dataset.get("train_subset", "train")
        valid_split = dataset.get("valid_subset", "valid").split(",")[0]
        views = select_directions(directory, *langs)
        sources = [_read_lengths(view, train_split, view.source_lang) for view in views]
        targets = [_read_lengths(view, train_split, view.target_lang) for view in views]
        valid_sources = [_read_lengths(view, valid_split, view.source_lang) for view in views]
        if not any(map(len, targets)):
            raise UserError(f"{directory.path} has no binarized split {train_split} to train on")
        ratios = [
            valid.mean() / train.mean()
            for valid, train in zip(valid_sources, sources, strict=True)
            if len(valid) and len(train)
        ]
        all_sources = np.concatenate(sources)
        return cls(
            pair_count=sum(map(len, sources)),
            source_tokens=_sum_lengths(sources),
            target_tokens=_sum_lengths(targets),
            sentence_length=float(np.average(all_sources, weights=all_sources)),
            direction_count=len(views),
            vocabulary_size=len(directory.target),
            has_joint_vocabulary=directory.source.symbols == directory.target.symbols,
            has_subwords=has_subwords(directory),
            valid_pair_count=sum(map(len, valid_sources)),
            valid_tokens=_sum_lengths(valid_sources),
            valid_length_ratio=float(max(ratios, default=1)),
        )


def _sum_lengths(arrays: list[np.ndarray]) -> int:
    return sum(int(lengths.sum()) for lengths in arrays)


def _read_lengths(directory: DataFolder, split: str, lang: str) -> np.ndarray:
    """Return the token counts of one side of `split`, `split`1 and so on, in either direction."""
    arrays = [np.empty(0, np.int64)]
    langs = directory.source_lang, directory.target_lang
    for index in count():
        stem = directory.path / f"{split}{index or ''}"
        prefixes = [f"{stem}.{'-'.join(pair)}.{lang}" for pair in (langs, langs[::-1])]
        prefixes = list(filter(indexed_dataset.MMapIndexedDataset.exists, prefixes))
        if not prefixes:
            break
        implementation = indexed_dataset.infer_dataset_impl(prefixes[0])
        # `sizes` is a view of a memory map, which the dataset closes when it is collected.
        dataset = indexed_dataset.make_dataset(prefixes[0], implementation)
        arrays.append(np.array(dataset.sizes))
    return np.concatenate(arrays)
