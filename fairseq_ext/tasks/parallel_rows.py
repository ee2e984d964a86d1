"""One direction's sentence pairs as ids, before the directory's template is added."""

from dataclasses import dataclass
from itertools import batched

import numpy as np
from fairseq.data import FairseqDataset, LanguagePairDataset

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import EOS
from fairseq_ext.tasks.sequences import Sequences

_CHUNK_ROW_COUNT = 50_000  # bounds the memory of one array object for each row


@dataclass
class ParallelRows:
    """The rows of `directory`'s direction, without EOS and reserved symbols."""

    directory: DataFolder
    source: Sequences
    target: Sequences

    @classmethod
    def read(cls, directory: DataFolder, dataset: LanguagePairDataset) -> ParallelRows:
        return cls(directory, read_rows(dataset.src), read_rows(dataset.tgt))

    def __len__(self) -> int:
        return len(self.source)

    @property
    def lengths(self) -> np.ndarray:
        """The length of each pair's longer side, counting EOS and every symbol of the template."""
        directory = self.directory
        template = directory.source_prefix, directory.source_suffix, directory.target_prefix
        return np.maximum(self.source.sizes, self.target.sizes) + sum(map(len, template)) + 1

    def take(self, indices: np.ndarray) -> ParallelRows:
        return ParallelRows(self.directory, self.source.take(indices), self.target.take(indices))

    def join(self, group_sizes: np.ndarray) -> ParallelRows:
        source, target = self.source.join(group_sizes), self.target.join(group_sizes)
        return ParallelRows(self.directory, source, target)

    def apply_template(self) -> tuple[Sequences, Sequences]:
        """Return the source and the target as the model reads them."""
        target = self.target.surround(self.directory.target_prefix, [EOS])
        return add_source_template(self.source, self.directory), target


def add_source_template(rows: Sequences, directory: DataFolder) -> Sequences:
    """Return each of `rows` as `DataFolder.add_source_template` would complete it."""
    prefix = directory.source_prefix
    return rows.surround(prefix, directory.add_source_template([EOS])[len(prefix) :])


def read_rows(side: FairseqDataset) -> Sequences:
    """Return one side of a fairseq dataset, without the EOS that ends each row."""
    if getattr(side, "supports_prefetch", False):  # --dataset-impl cached
        side.prefetch(range(len(side)))
    chunks = [
        Sequences.from_rows(side[index].numpy()[:-1] for index in indices).compact()
        for indices in batched(range(len(side)), _CHUNK_ROW_COUNT, strict=False)
    ]
    return Sequences.concatenate(chunks or [Sequences.from_rows([])])
