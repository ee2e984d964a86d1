"""Variable-length id sequences in one flat array, so that a whole corpus is edited at once."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor


class Sequences(torch.utils.data.Dataset):
    """The concatenated `ids` of rows whose lengths are `sizes`."""

    def __init__(self, ids: np.ndarray, sizes: np.ndarray) -> None:
        self.ids = ids
        self.sizes = sizes
        self.ends = sizes.cumsum(dtype=np.int64)

    @classmethod
    def from_rows(cls, rows: Iterable[Sequence[int] | np.ndarray]) -> Sequences:
        arrays = [np.asarray(row, np.int64) for row in rows]
        sizes = np.fromiter(map(len, arrays), np.int64)
        return cls(np.concatenate([np.empty(0, np.int64), *arrays]), sizes)

    @classmethod
    def concatenate(cls, parts: Sequence[Sequences]) -> Sequences:
        """Return the rows of all `parts`, in order."""
        ids = np.concatenate([part.ids for part in parts])
        return cls(ids, np.concatenate([part.sizes for part in parts]))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Tensor:
        end = self.ends[index]
        return torch.from_numpy(self.ids[end - self.sizes[index] : end]).long()

    def take(self, indices: np.ndarray) -> Sequences:
        """Return the rows at `indices`, which may repeat."""
        sizes = self.sizes[indices]
        shifts = self.ends[indices] - sizes.cumsum()
        return Sequences(self.ids[np.arange(sizes.sum()) + shifts.repeat(sizes)], sizes)

    def join(self, group_sizes: np.ndarray) -> Sequences:
        """Return one row for each group of consecutive rows, given each group's row count."""
        ends = np.concatenate([[0], self.ends])[group_sizes.cumsum()]
        return Sequences(self.ids, np.diff(ends, prepend=0))

    def replace(self, mask: np.ndarray, other: Sequences) -> Sequences:
        """Return the rows of `other` where `mask` is true, and otherwise these."""
        indices = np.arange(len(self)) + len(self) * mask
        return Sequences.concatenate([self, other]).take(indices)

    def surround(self, prefix: Sequence[int], suffix: Sequence[int]) -> Sequences:
        """Return each row between `prefix` and `suffix`."""
        count = len(self)
        pool = Sequences.concatenate([self, Sequences.from_rows([prefix, suffix])])
        indices = np.stack(np.broadcast_arrays(count, np.arange(count), count + 1), axis=1)
        return pool.take(indices.ravel()).join(np.full(count, 3))

    def compact(self) -> Sequences:
        """Return these rows in the smallest integer type that holds their ids."""
        dtype = np.min_scalar_type(-self.ids.max(initial=1) - 1)
        return Sequences(self.ids.astype(dtype), self.sizes)
