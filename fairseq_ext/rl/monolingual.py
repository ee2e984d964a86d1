"""Random batches of the monolingual text that `prepare --source-mono` stores.

Sampling uses numpy's global generator, which the trainer seeds for each batch of each update.
"""

from collections.abc import Iterable

import numpy as np
from fairseq.data import data_utils
from fairseq.data.indexed_dataset import MMapIndexedDataset
from torch import Tensor

from fairseq_ext.corpus.folder import DataFolder, get_monolingual_path
from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.errors import UserError
from fairseq_ext.search.batching import pad_rows


class MonolingualSources:
    """The monolingual source sentences of `data` that have at most `max_length` tokens.

    Args:
        left_pad: Whether batches are padded on the left.
        flags: The flags of `prepare` that the error for missing text recommends.
    """

    def __init__(self, data: DataFolder, max_length: int, left_pad: bool, flags: str) -> None:
        prefix = get_monolingual_path(data.path, data.source_lang) / "train"
        if not MMapIndexedDataset.exists(str(prefix)):
            raise UserError(
                f"{data.path} has no monolingual {data.source_lang} text: run `fairseq-ext "
                f"prepare` with {flags}, and --vocab-from this directory"
            )
        self.dataset = MMapIndexedDataset(str(prefix))
        self.left_pad = left_pad
        sizes = self.dataset.sizes.astype(np.int64)
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(sizes <= max_length))
        if not len(shuffled):
            raise UserError(f"every sentence of {prefix.parent} has over {max_length} tokens")
        self.indices = shuffled[sizes[shuffled].argsort(kind="stable")]  # by increasing length
        self.lengths = sizes[self.indices]

    def build_batches(self, max_tokens: int | None, batch_size: int | None) -> list[np.ndarray]:
        """Return the indices of all sentences, in batches of similar length."""
        return data_utils.batch_by_size(
            self.indices, self.dataset.sizes.__getitem__, self.lengths, max_tokens, batch_size
        )

    def sample_batch(self, batches: list[np.ndarray], _parallel_source: Tensor) -> Tensor:
        """Return the tokens [B, S] of a random one of `batches`."""
        return self._collate(batches[np.random.randint(len(batches))])

    def sample_matching_lengths(self, parallel_source: Tensor) -> Tensor:
        """Return, for each row of `parallel_source` [B, S], a random sentence of its length.

        If there is none, the next greater length is used, or else the greatest.
        """
        requested = (parallel_source != PAD).sum(1).cpu().numpy()
        starts = self.lengths.searchsorted(requested.clip(max=self.lengths[-1]))
        ends = self.lengths.searchsorted(self.lengths[starts], side="right")
        return self._collate(self.indices[np.random.randint(starts, ends)])

    def _collate(self, indices: Iterable[int]) -> Tensor:
        return pad_rows([self.dataset[index].tolist() for index in indices], self.left_pad)
