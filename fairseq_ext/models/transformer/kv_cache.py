"""The self-attention key-value cache of incremental decoding."""

import torch
from torch import Tensor

from fairseq_ext.ops.attention import attend_cached


class KVCache:
    """An append-only cache for a tree of N prefixes. Reordering a beam moves no key or value.

    Each layer has a buffer [capacity, 2D] with one row per prefix and step. `indices` [N, steps]
    lists the rows of each prefix's ancestors and then its own.
    """

    def __init__(self, like: Tensor, layer_count: int, head_count: int, row_count: int) -> None:
        """Allocate `row_count` rows per layer, with the width, dtype and device of `like`."""
        self.buffers = [like.new_empty(row_count, like.shape[1]) for _ in range(layer_count)]
        self.head_count = head_count
        self.indices = like.new_empty(0, 0, dtype=torch.long)
        self._new_rows = slice(0, 0)

    def extend(self, parents: Tensor) -> None:
        """Begin a step: reserve a row for each child of the previous prefixes `parents` [N]."""
        start = self._new_rows.stop
        stop = start + parents.shape[0]
        if stop > self.buffers[0].shape[0]:
            for layer, previous in enumerate(self.buffers):
                self.buffers[layer] = previous.new_empty(2 * stop, previous.shape[1])
                self.buffers[layer][:start] = previous[:start]
        self._new_rows = slice(start, stop)
        rows = torch.arange(start, stop, device=parents.device)[:, None]
        self.indices = (
            torch.cat([self.indices.index_select(0, parents), rows], 1) if start else rows
        )

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """Store this step's keys and values from `qkv` [N, 3D], and return the attention [N, D]."""
        buffer = self.buffers[layer]
        buffer[self._new_rows] = qkv[:, -buffer.shape[1] :]
        return attend_cached(qkv, buffer, self.indices, self.head_count)
