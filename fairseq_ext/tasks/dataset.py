"""fairseq's `LanguagePairDataset` with source factors, references and faster collation."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import ConcatDataset, LanguagePairDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset
from torch.nn.utils.rnn import pad_sequence

from fairseq_ext.corpus.codes import pack
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import EOS, PAD
from fairseq_ext.errors import UserError
from fairseq_ext.tasks.sequences import Sequences


class TranslationDataset(LanguagePairDataset):
    """A copy of `dataset` that adds the raw target lines `references`, if any, to each batch."""

    pair_indices: np.ndarray | None = None  # each row's index in the task's `directories`

    def __init__(self, dataset: LanguagePairDataset, references: list[str] | None) -> None:
        self.__dict__.update(vars(dataset))
        self.references = references

    def set_sides(self, source: Sequences, target: Sequences | None) -> None:
        """Replace the rows."""
        self.src, self.src_sizes = source, source.sizes
        self.tgt, self.tgt_sizes = target, None if target is None else target.sizes
        self.sizes = source.sizes if target is None else np.stack([source.sizes, target.sizes], 1)

    def collater(self, samples: list[dict[str, Any]], pad_to_length: Any = None) -> dict[str, Any]:
        needs_fairseq = self.align_dataset or self.buckets or self.left_pad_target or pad_to_length
        has_plain_items = samples and samples[0].keys() == {"id", "source", "target"}
        is_standard = self.tgt is not None and self.input_feeding and self.pad_to_multiple <= 1
        if needs_fairseq or not (has_plain_items and is_standard):
            batch = super().collater(samples, pad_to_length)
        else:
            batch = self._collate(samples)
        if batch and self.references is not None:
            batch["references"] = [self.references[index] for index in batch["id"].tolist()]
        if batch and self.pair_indices is not None:
            batch["pair_indices"] = self.pair_indices[batch["id"].numpy()].tolist()
        return batch

    def _collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Return fairseq's batch, without its six tensor operations for each sentence."""
        lengths = torch.tensor([sample["source"].shape[0] for sample in samples])
        lengths, order = lengths.sort(descending=True)
        samples = [samples[index] for index in order.tolist()]
        side = "left" if self.left_pad_source else "right"
        source = pad_sequence([sample["source"] for sample in samples], True, PAD, side)
        target = pad_sequence([sample["target"] for sample in samples], True, PAD)
        prev_tokens = target.roll(1, dims=1).masked_fill_(target == PAD, PAD)
        prev_tokens[:, 0] = EOS
        return {
            "id": torch.tensor([int(sample["id"]) for sample in samples]),
            "nsentences": len(samples),
            "ntokens": int((target != PAD).sum()),
            "net_input": {
                "src_tokens": source,
                "src_lengths": lengths,
                "prev_output_tokens": prev_tokens,
            },
            "target": target,
        }


class FactoredDataset(Sequences):
    """A binarized source side, with the factor ids packed into each token id."""

    def __init__(self, tokens: MMapIndexedDataset, directory: DataFolder) -> None:
        path = Path(tokens._path)
        split = path.name.removesuffix(f".{directory.source_lang}").rpartition(".")[0]
        columns = [tokens]
        for name in directory.factors:
            prefix = str(path.with_name(directory.get_factor_prefix(split, name).name))
            tags = MMapIndexedDataset(prefix) if MMapIndexedDataset.exists(prefix) else None
            if tags is None or not np.array_equal(tags.sizes, tokens.sizes):
                raise UserError(
                    f"{prefix}.bin is missing or does not match {path}; run prepare again"
                )
            columns.append(tags)
        flat = [np.frombuffer(column._bin_buffer, column._index.dtype) for column in columns]
        sizes = [len(directory.source), *directory.factors.values()]
        packed_ids = pack([column.astype(np.int64) for column in flat], sizes)
        super().__init__(packed_ids, tokens.sizes.copy())


def add_factors(dataset: Any, directory: DataFolder) -> Any:
    """Replace each mmap dataset inside fairseq's wrapper `dataset` by a `FactoredDataset`."""
    if isinstance(dataset, MMapIndexedDataset):
        return FactoredDataset(dataset, directory)
    if isinstance(dataset, ConcatDataset):
        dataset.datasets = [add_factors(part, directory) for part in dataset.datasets]
    else:
        dataset.dataset = add_factors(dataset.dataset, directory)
    return dataset
