"""Additive attention (Bahdanau et al. 2015): score j is vector · tanh(query + key j).

Shapes: N queries of dimension A; B sentences with P non-padding tokens in all and at most S each;
values of dimension C. An `AttentionFunction` takes queries [N, A] and their sentence indices [N].
It returns the context [N, C] and the weights [N, S], indexed from each sentence's first token.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fairseq_ext.kernels import additive_attention as kernels
from fairseq_ext.kernels.dispatch import Operation
from fairseq_ext.ops.matmul import DeferGradients
from fairseq_ext.ops.packing import PackedLayout

AttentionFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@Operation
def bind_attention(
    keys: Tensor, values: Tensor, vector: Tensor, layout: PackedLayout
) -> AttentionFunction:
    """Attend to `keys` [P, A] and `values` [P, C]. Gradients need one query per sentence."""
    keys, values = layout.pad(keys), layout.pad(values)
    padding_mask = torch.arange(layout.max_length, device=keys.device) >= layout.lengths[:, None]

    def attend(queries: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
        scores = (queries[:, None] + keys.index_select(0, sentences)).tanh() @ vector
        weights = scores.masked_fill(padding_mask.index_select(0, sentences), -torch.inf).softmax(1)
        return (weights[:, None] @ values.index_select(0, sentences)).squeeze(1), weights.detach()

    return attend


@bind_attention.register("cpu")
def _bind_attention_cpu(
    keys: Tensor, values: Tensor, vector: Tensor, layout: PackedLayout
) -> AttentionFunction:
    tape = _AttentionTape(keys, values, vector, layout)
    proxy = DeferGradients.apply(tape.pop_gradients, keys, values, vector)
    return lambda queries, sentences: _Attend.apply(queries, sentences, proxy, tape)


class _AttentionTape:
    """The kernel inputs that all steps share, and their gradients accumulated so far."""

    def __init__(self, keys: Tensor, values: Tensor, vector: Tensor, layout: PackedLayout) -> None:
        values = values.detach().to(keys.dtype)
        self.inputs = layout.offsets, keys.detach(), values, vector.detach()[None]
        self.max_length = layout.max_length
        self.context_dim = values.shape[1]
        self._gradient_shapes = keys.shape, values.shape, (layout.batch_size, keys.shape[1])
        self._gradients: list[Tensor] = []

    def get_gradients(self) -> list[Tensor]:
        self._gradients = self._gradients or [torch.zeros(shape) for shape in self._gradient_shapes]
        return self._gradients

    def pop_gradients(self) -> tuple[Tensor, ...]:
        grad_keys, grad_values, grad_vectors = self.get_gradients()
        self._gradients = []
        return grad_keys, grad_values, grad_vectors.sum(0)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, sentences: Tensor, proxy: Tensor, tape: _AttentionTape
    ) -> tuple[Tensor, Tensor]:
        weights = torch.empty(queries.shape[0], tape.max_length)
        context = queries.new_empty(queries.shape[0], tape.context_dim)
        kernels.attend(queries, sentences, *tape.inputs, weights, context)
        ctx.tape = tape
        ctx.save_for_backward(queries, sentences, weights)
        ctx.mark_non_differentiable(weights)
        return context, weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        queries, sentences, weights = ctx.saved_tensors
        grad_scores, grad_queries = torch.empty_like(weights), torch.empty_like(queries)
        inputs = queries, sentences, *ctx.tape.inputs, weights, grad.contiguous()
        kernels.attend_backward(*inputs, grad_scores, grad_queries, *ctx.tape.get_gradients())
        return grad_queries, None, None, None
