"""Lookups in an embedding table that is also the output projection."""

from typing import Any

import torch
from torch import Tensor


class DensifyGradient(torch.autograd.Function):
    """Returns an alias of `weight` that accepts sparse gradients, and passes on their dense sum.

    A dense lookup fills and adds a gradient [V, D] for the few rows that it reads. A sparse lookup
    adds only those rows to the output projection's gradient.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.to_dense()
