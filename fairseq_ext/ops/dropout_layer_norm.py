"""Dropout, and the fused dropout, residual sum and layer norm that end a Transformer sublayer."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.kernels import dropout_layer_norm as kernels
from fairseq_ext.kernels.dispatch import Operation

_GRADIENT_BLOCK_COUNT = 64


class LayerNormWeights(NamedTuple):
    weight: Tensor  # [1, D]
    bias: Tensor  # [1, D]
    eps: float

    def normalize(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight[0], self.bias[0], self.eps)


def _sample_seed(probability: float) -> int:
    """Return a seed from torch's generator, so that `torch.manual_seed` determines the masks."""
    return int(torch.randint(1 << 62, ())) if probability else 0


@Operation
def dropout(x: Tensor, probability: float) -> Tensor:
    """Apply dropout regardless of the training mode. Pass a `probability` of 0 to disable it."""
    return F.dropout(x, probability) if probability else x


@dropout.register("cpu")
def _dropout_cpu(x: Tensor, probability: float) -> Tensor:
    return _Dropout.apply(x, probability, _sample_seed(probability)) if probability else x


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, probability: float, seed: int) -> Tensor:
        ctx.mask_arguments = probability, seed
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        output = x.new_empty(x.shape)
        kernels.dropout(rows, probability, seed, output.view_as(rows))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, *ctx.mask_arguments), None, None


@Operation
def add_layer_norm(
    residual: Tensor, update: Tensor, probability: float, norm: LayerNormWeights, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return `residual + dropout(update, probability)` [N, D], and its layer norm in `dtype`."""
    summed = residual + dropout(update, probability)
    return summed, norm.normalize(summed).to(dtype)


@add_layer_norm.register("cpu")
def _add_layer_norm_cpu(
    residual: Tensor, update: Tensor, probability: float, norm: LayerNormWeights, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    run = _AddLayerNorm.apply if torch.is_grad_enabled() else _run_kernel
    return run(dtype, residual, update, probability, _sample_seed(probability), *norm)


def _run_kernel(dtype: torch.dtype, residual: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    summed, normed = torch.empty_like(residual), torch.empty_like(residual, dtype=dtype)
    kernels.add_layer_norm(residual, *inputs, summed, normed)
    return summed, normed


class _AddLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *inputs: Any) -> tuple[Tensor, Tensor]:
        _, update, probability, seed, weight, _, ctx.eps = inputs
        summed, normed = _run_kernel(dtype, *inputs)
        ctx.mask_arguments = probability, seed
        ctx.update_dtype = update.dtype
        ctx.save_for_backward(summed, weight)
        ctx.set_materialize_grads(False)
        return summed, normed

    @staticmethod
    def backward(ctx: Any, grad_summed: Tensor | None, grad_normed: Tensor) -> tuple:
        summed, weight = ctx.saved_tensors
        if grad_summed is not None:
            grad_summed = grad_summed.contiguous()
        grad_residual = torch.empty_like(summed)
        grad_update = torch.empty_like(summed, dtype=ctx.update_dtype)
        block_grads = torch.zeros(2, _GRADIENT_BLOCK_COUNT, summed.shape[1])
        inputs = grad_summed, grad_normed.contiguous(), summed, *ctx.mask_arguments, weight, ctx.eps
        kernels.add_layer_norm_backward(*inputs, grad_residual, grad_update, *block_grads)
        grad_weight, grad_bias = block_grads.sum(1, keepdim=True)
        return None, grad_residual, grad_update, None, None, grad_weight, grad_bias, None
