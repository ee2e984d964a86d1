"""Packed batches: the non-padding tokens of B sentences as the N rows of one matrix."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.corpus.vocabulary import EOS, PAD
from fairseq_ext.ops.matmul import count_padding_rows


@dataclass
class PackedLayout:
    """Rows sorted by sentence. Padding rows, which nothing reads, come last as sentence B."""

    sentence_indices: Tensor  # [N]
    batch_size: int  # B
    max_length: int  # an upper bound on the rows of one sentence

    @cached_property
    def offsets(self) -> Tensor:
        """[B + 2]: the first row of each sentence, then the first padding row, then N."""
        sentences = torch.arange(self.batch_size + 2, device=self.sentence_indices.device)
        return torch.searchsorted(self.sentence_indices, sentences)

    @cached_property
    def lengths(self) -> Tensor:
        """[B + 1]: the row count of each sentence, then 0 for the padding rows."""
        return F.pad(self.offsets[:-1].diff(), (0, 1))

    @cached_property
    def positions(self) -> Tensor:
        """[N]: each row's position in its sentence."""
        sentences = self.sentence_indices
        rows = torch.arange(len(sentences), device=sentences.device)
        return (rows - self.offsets[sentences]) * (sentences < self.batch_size)

    @cached_property
    def _flat_indices(self) -> Tensor:
        """[N]: each row's index in the flattened batch. A single index saves a GPU a sort."""
        return self.sentence_indices * self.max_length + self.positions

    def pad(self, rows: Tensor) -> Tensor:
        """Convert `rows` [N, ...] to [B, max_length, ...], with zeros on the right."""
        padded = rows.new_zeros((self.batch_size + 1) * self.max_length, *rows.shape[1:])
        padded.index_copy_(0, self._flat_indices, rows)
        return padded.unflatten(0, (-1, self.max_length))[:-1]

    def unpad(self, padded: Tensor) -> Tensor:
        """Convert `padded` [B, max_length, ...] to [N, ...]."""
        indices = self._flat_indices % (self.batch_size * self.max_length)
        return padded.flatten(0, 1).index_select(0, indices)


def pack_tokens(tokens: Tensor, padding_index: int, like: Tensor) -> tuple[Tensor, PackedLayout]:
    """Pack `tokens` [B, T], padded on either side, for a model with weights such as `like`."""
    non_padding_mask = tokens != padding_index
    sentence_indices = non_padding_mask.nonzero()[:, 0]
    packed = tokens[non_padding_mask]
    if padding_rows := count_padding_rows(like, len(packed)):
        sentence_indices = F.pad(sentence_indices, (0, padding_rows), value=len(tokens))
        packed = F.pad(packed, (0, padding_rows), value=padding_index)
    return packed, PackedLayout(sentence_indices.contiguous(), *tokens.shape)


def unpack_to_padded(rows: Tensor, non_padding_mask: Tensor) -> Tensor:
    """Scatter `rows` [N, D] into zeros [B, T, D] at the positions of `non_padding_mask` [B, T]."""
    padded = rows.new_zeros(*non_padding_mask.shape, rows.shape[1])
    return padded.index_put_((non_padding_mask,), rows)


def move_eos_to_beginning(tokens: Tensor) -> Tensor:
    """Return the decoder input that predicts `tokens` [B, T], padded on either side."""
    non_padding_mask = tokens != PAD
    is_first = non_padding_mask & (non_padding_mask.cumsum(1) == 1)
    return tokens.roll(1, dims=1).masked_fill(is_first, EOS).masked_fill(~non_padding_mask, PAD)
