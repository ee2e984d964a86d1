"""The output projection fused with softmax cross-entropy.

The logits [N, V] are the largest matrix in training. Here they exist one chunk at a time, and each
chunk's gradient is computed immediately, while it is still in the CPU cache.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.kernels import softmax as kernels
from fairseq_ext.kernels.dispatch import Operation
from fairseq_ext.ops.matmul import (
    compute_weight_gradient,
    get_matmul_dtype,
    matmul,
    round_up_row_count,
)

# Logits per chunk. A wide model gets more rows, because each chunk adds to a gradient [V, D].
_CPU_CHUNK_SIZE = 1 << 22
_GPU_CHUNK_SIZE = 1 << 27


class Readout(NamedTuple):
    """A model's final states, and the output projection that the loss applies to them."""

    states: Tensor  # [N, D], one row per non-padding target token, sorted by sentence
    weight: Tensor  # [V, D]
    bias: Tensor | None = None


def compute_cross_entropy(
    readout: Readout, targets: Tensor, smoothing: float = 0.0, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the loss summed over `targets` [N] with constant `weights` [N], and the NLLs [N]."""
    dtype = torch.promote_types(readout.weight.dtype, torch.float32)
    weights = torch.ones_like(targets, dtype=dtype) if weights is None else weights.to(dtype)
    return _FusedLoss.apply(*readout, targets, weights, smoothing, 0.0, torch.is_grad_enabled())


def compute_rdrop_loss(
    readout: Readout, targets: Tensor, smoothing: float, rdrop_alpha: float
) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy plus `rdrop_alpha` times the mean KL of two passes, and the NLLs.

    `readout` and `targets` hold the first pass over a batch and then the second.
    """
    order = torch.arange(len(targets), device=targets.device).view(2, -1).T.flatten()
    states, weight, bias = readout
    ones = torch.ones_like(targets, dtype=torch.promote_types(weight.dtype, torch.float32))
    interleaved = states.index_select(0, order), weight, bias, targets[order], ones
    return _FusedLoss.apply(*interleaved, smoothing, rdrop_alpha, torch.is_grad_enabled())


def _split_target_mass(smoothing: float, vocabulary_size: int) -> tuple[float, float]:
    """Return a and b of the smoothed target distribution `a * one_hot + b`."""
    uniform_mass = smoothing / (vocabulary_size - 1)  # fairseq smooths over the wrong tokens only
    return 1 - smoothing - uniform_mass, uniform_mass


@Operation
def _compute_row_losses(
    logits: Tensor, targets: Tensor, weights: Tensor, smoothing: float, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Return each row's loss and NLL. The gradient of the weighted loss overwrites `logits`."""
    target_mass, uniform_mass = _split_target_mass(smoothing, logits.shape[1])
    log_probs = logits.log_softmax(1, dtype=weights.dtype)
    nlls = -log_probs.gather(1, targets[:, None])[:, 0]
    losses = target_mass * nlls - uniform_mass * log_probs.sum(1)
    if with_gradient:
        gradient = log_probs.exp_().sub_(uniform_mass)
        gradient.scatter_add_(1, targets[:, None], torch.full_like(nlls[:, None], -target_mass))
        logits.copy_(gradient.mul_(weights[:, None]))
    return losses, nlls


@_compute_row_losses.register("cpu")
def _compute_row_losses_cpu(
    logits: Tensor, targets: Tensor, weights: Tensor, smoothing: float, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    losses, nlls = torch.empty(2, len(logits))
    masses = _split_target_mass(smoothing, logits.shape[1])
    kernels.cross_entropy(logits, targets, weights, *masses, with_gradient, losses, nlls)
    return losses, nlls


@Operation
def _compute_symmetric_kl(logits: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """Return each row's KL from the other of its pair, and their sum's gradient, times `weight`."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    log_p = logits.log_softmax(1, dtype=dtype).unflatten(0, (-1, 2))
    p = log_p.exp()
    log_ratios = log_p - log_p.flip(1)
    divergences = torch.linalg.vecdot(p, log_ratios)
    gradient = log_ratios.sub_(divergences[..., None] - 1).mul_(p).sub_(p.flip(1)).mul_(weight)
    return weight * divergences.flatten(), gradient.flatten(0, 1)


@_compute_symmetric_kl.register("cpu")
def _compute_symmetric_kl_cpu(logits: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    divergences, gradient = torch.empty(len(logits)), torch.empty_like(logits)
    kernels.symmetric_kl(logits, weight, divergences, gradient)
    return weight * divergences, gradient


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        smoothing: float,
        rdrop_alpha: float,
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        row_count = len(states)
        if row_count != len(targets):  # The kernels do not check their indices.
            raise ValueError(f"the readout has {row_count} states for {len(targets)} targets")
        max_rows = (_CPU_CHUNK_SIZE if weight.is_cpu else _GPU_CHUNK_SIZE) // len(weight)
        chunk_count = math.ceil(row_count / max(max_rows, 2 * weight.shape[1]))
        chunk_rows = 2 * round_up_row_count(math.ceil(row_count / chunk_count / 2))  # whole pairs
        padding = 0, -row_count % chunk_rows
        dtype = get_matmul_dtype(weight)
        states = F.pad(states.to(dtype), (0, 0, *padding))
        targets, weights = F.pad(targets, padding), F.pad(weights, padding)
        weight = weight.to(dtype)
        bias = bias if bias is None else bias.to(dtype)

        results, grad_states = [], []
        grad_weight = grad_bias = None
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        for start in range(0, row_count, chunk_rows):
            rows = slice(start, start + chunk_rows)
            logits = matmul(states[rows], weight, bias)
            if rdrop_alpha:
                divergences, kl_gradient = _compute_symmetric_kl(logits, rdrop_alpha / 2)
            losses, nlls = _compute_row_losses(
                logits, targets[rows], weights[rows], smoothing, with_gradient
            )
            if rdrop_alpha:
                losses.add_(divergences)
                logits.add_(kl_gradient)
                del kl_gradient
            results.append((losses, nlls))
            if with_gradient:
                grad_states.append(matmul(logits, weight.T))
                if trains_weight:
                    grad_weight = _accumulate(
                        grad_weight, compute_weight_gradient(states[rows], logits), weights.dtype
                    )
                if trains_bias:
                    grad_bias = _accumulate(grad_bias, logits.sum(0), weights.dtype)
            del logits  # or two chunks would exist at once
        if with_gradient:
            ctx.save_for_backward(torch.cat(grad_states)[:row_count], grad_weight, grad_bias)
        losses, nlls = (torch.cat(chunks)[:row_count] for chunks in zip(*results, strict=True))
        ctx.mark_non_differentiable(nlls)
        return (losses * weights[:row_count]).sum(), nlls

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.saved_tensors
        if not (grad.is_cpu and grad == 1):  # On a GPU, the comparison would synchronize.
            grads = [saved if saved is None else saved * grad for saved in grads]
        return *grads, None, None, None, None, None


def _accumulate(total: Tensor | None, term: Tensor, dtype: torch.dtype) -> Tensor:
    return term.to(dtype) if total is None else total.add_(term)
