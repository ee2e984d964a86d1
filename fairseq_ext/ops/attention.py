"""Multi-head attention (Vaswani et al. 2017) on packed rows, after the projections.

Shapes: N queries, P keys, H heads, embedding dimension D, B sentences of at most S keys.
  queries [N, D]; key_values [P, 2D], keys then values; weights [N, H, S]
Self-attention passes one matrix [N, 3D] as both `queries` and `key_values`.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq_ext.kernels import attention as kernels
from fairseq_ext.kernels.dispatch import Operation
from fairseq_ext.ops.dropout_layer_norm import dropout
from fairseq_ext.ops.packing import PackedLayout


@dataclass
class VarlenPattern:
    """Each query attends to the keys of its sentence or, if `causal`, to those up to itself."""

    queries: PackedLayout
    keys: PackedLayout
    head_count: int
    causal: bool = False

    @cached_property
    def key_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """The first key row and the key count of each query."""
        sentence_indices = self.queries.sentence_indices.numpy()
        counts = self.keys.lengths.numpy()[sentence_indices]
        if self.causal:
            counts = counts.clip(max=self.queries.positions.numpy() + 1)
        return self.keys.offsets.numpy()[sentence_indices], counts

    @cached_property
    def key_mask(self) -> Tensor:
        """[B, 1, 1, S]: true for the non-padding keys."""
        positions = torch.arange(self.keys.max_length, device=self.keys.lengths.device)
        return (positions < self.keys.lengths[:-1, None])[:, None, None]


@Operation
def attend_varlen(
    queries: Tensor, key_values: Tensor, pattern: VarlenPattern, dropout_probability: float = 0.0
) -> Tensor:
    """Return the attention output [N, D], with dropout on the weights."""
    output = _call_sdpa(
        *_pad_inputs(queries, key_values, pattern),
        attn_mask=None if pattern.causal else pattern.key_mask,
        dropout_p=dropout_probability,
        is_causal=pattern.causal,
    )
    return pattern.queries.unpad(output.transpose(1, 2)).flatten(1)


@attend_varlen.register("cpu")
def _attend_varlen_cpu(
    queries: Tensor, key_values: Tensor, pattern: VarlenPattern, dropout_probability: float = 0.0
) -> Tensor:
    mask = None
    if dropout_probability:
        column_count = pattern.keys.max_length * kernels.round_up_head_count(pattern.head_count)
        mask = dropout(torch.ones(len(queries), column_count), dropout_probability)
    if torch.is_grad_enabled():
        return _Attend.apply(queries, None if key_values is queries else key_values, pattern, mask)
    return _run_kernel(queries, key_values, pattern, mask)[0]


@Operation
def compute_weights(queries: Tensor, key_values: Tensor, pattern: VarlenPattern) -> Tensor:
    """Return float32 cross-attention weights for inference, zero past each sentence's end."""
    q, k, _ = _pad_inputs(queries, key_values, pattern)
    scores = (q @ k.mT).float() * q.shape[-1] ** -0.5
    weights = scores.masked_fill(~pattern.key_mask, -torch.inf).softmax(-1)
    return pattern.queries.unpad(weights.transpose(1, 2))


@compute_weights.register("cpu")
def _compute_weights_cpu(queries: Tensor, key_values: Tensor, pattern: VarlenPattern) -> Tensor:
    _, weights = _run_kernel(queries, key_values, pattern, None)
    return weights.unflatten(1, (pattern.keys.max_length, -1))[:, :, : pattern.head_count].mT


@Operation
def apply_weights(key_values: Tensor, weights: Tensor, pattern: VarlenPattern) -> Tensor:
    """Return the attention output [N, D] for the caller's `weights`."""
    values = pattern.keys.pad(key_values[:, key_values.shape[1] // 2 :])
    padded_weights = pattern.queries.pad(weights).transpose(1, 2).to(values.dtype)
    output = padded_weights @ _split_heads(values, pattern.head_count)
    return pattern.queries.unpad(output.transpose(1, 2)).flatten(1)


@apply_weights.register("cpu")
def _apply_weights_cpu(key_values: Tensor, weights: Tensor, pattern: VarlenPattern) -> Tensor:
    output = key_values.new_empty(len(weights), key_values.shape[1] // 2)
    padding_heads = kernels.round_up_head_count(pattern.head_count) - pattern.head_count
    flat_weights = F.pad(weights.mT, (0, padding_heads)).contiguous().flatten(1)
    shape = _encode_shape(output.shape[1], pattern.head_count)
    kernels.apply_weights(flat_weights, key_values, *pattern.key_ranges, *shape, output)
    return output


@Operation
def attend_cached(queries: Tensor, key_values: Tensor, indices: Tensor, head_count: int) -> Tensor:
    """Return the output [N, D] of query n over the rows `indices[n]` of the cache `key_values`."""
    embed_dim = key_values.shape[1] // 2
    keys, values = key_values[indices].split(embed_dim, dim=2)
    inputs = queries[:, None, :embed_dim], keys, values
    return _call_sdpa(*(_split_heads(x, head_count) for x in inputs)).flatten(1)


@attend_cached.register("cpu")
def _attend_cached_cpu(
    queries: Tensor, key_values: Tensor, indices: Tensor, head_count: int
) -> Tensor:
    row_count, step_count = indices.shape
    embed_dim = key_values.shape[1] // 2
    counts = np.full(row_count, step_count)
    weights = np.empty((row_count, step_count * kernels.round_up_head_count(head_count)), "float32")
    output = queries.new_empty(row_count, embed_dim)
    shape = _encode_shape(embed_dim, head_count)
    kernels.attend(queries, key_values, counts, counts, indices, *shape, None, weights, output)
    return output


def _get_embed_dim(queries: Tensor, key_values: Tensor) -> int:
    return key_values.shape[1] // (3 if queries is key_values else 2)


def _split_heads(x: Tensor, head_count: int) -> Tensor:
    """Convert `x` [B, T, D] to [B, H, T, D / H]."""
    return x.unflatten(2, (head_count, -1)).transpose(1, 2)


def _pad_inputs(queries: Tensor, key_values: Tensor, pattern: VarlenPattern) -> list[Tensor]:
    """Return the queries, keys and values, each [B, H, T, D / H]."""
    inputs = pattern.keys.pad(key_values).split(_get_embed_dim(queries, key_values), dim=2)
    if queries is not key_values:
        inputs = pattern.queries.pad(queries), *inputs
    return [_split_heads(x, pattern.head_count) for x in inputs]


def _call_sdpa(*inputs: Any, **options: Any) -> Tensor:
    # cuDNN is excluded: it compiles for each new *shape, which takes as long as ten updates.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(*inputs, **options)


@cache
def _encode_shape(embed_dim: int, head_count: int) -> kernels.Shape:
    return (0,) * head_count, (0,) * (embed_dim // head_count)


def _run_kernel(
    queries: Tensor, key_values: Tensor, pattern: VarlenPattern, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the output and the flattened weights, given the dropout `mask`."""
    embed_dim = _get_embed_dim(queries, key_values)
    column_count = pattern.keys.max_length * kernels.round_up_head_count(pattern.head_count)
    weights = torch.empty(queries.shape[0], column_count)
    output = queries.new_empty(queries.shape[0], embed_dim)
    shape = _encode_shape(embed_dim, pattern.head_count)
    kernels.attend(queries, key_values, *pattern.key_ranges, None, *shape, mask, weights, output)
    return output, weights


class _Attend(torch.autograd.Function):
    """The attention kernel and its gradient. `key_values` is None for self-attention."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, key_values: Tensor | None, pattern: VarlenPattern, mask: Tensor
    ) -> Tensor:
        attended = queries if key_values is None else key_values
        output, weights = _run_kernel(queries, attended, pattern, mask)
        ctx.pattern = pattern
        ctx.save_for_backward(queries, key_values, mask, weights)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, key_values, mask, weights = ctx.saved_tensors
        grad_queries = torch.empty_like(queries)
        grad_key_values = None if key_values is None else torch.empty_like(key_values)
        kernels.attend_backward(
            grad.contiguous(),
            queries,
            queries if key_values is None else key_values,
            *ctx.pattern.key_ranges,
            ctx.pattern.queries.offsets,
            ctx.pattern.keys.offsets,
            *_encode_shape(grad.shape[1], ctx.pattern.head_count),
            mask,
            weights,
            torch.empty_like(weights),
            grad_queries,
            grad_queries if grad_key_values is None else grad_key_values,
        )
        return grad_queries, grad_key_values, None, None
