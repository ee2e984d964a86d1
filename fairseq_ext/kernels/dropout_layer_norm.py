"""Dropout, and the dropout, residual sum and layer norm that end a Transformer sublayer.

Masks are a hash of a seed and the position, so the backward pass recomputes them instead of storing
them. Matrices are [N, D]; `weight` and `bias` are [1, D].
"""

import numpy as np
from numba import prange

from fairseq_ext.kernels import simd
from fairseq_ext.kernels.dispatch import kernel
from fairseq_ext.kernels.simd import WIDTH, Array, Vector, inline, load, store


@inline
def _dropout(x: Vector, probability: float, seed: int, position: int) -> Vector:
    if probability == 0:
        return x
    return simd.where_above(
        probability, simd.sample_uniform(seed, position), 0.0, x * (1 / (1 - probability))
    )


@kernel
def dropout(x: Array, probability: float, seed: int, out: Array) -> None:
    width = x.shape[1]
    for n in prange(len(x)):
        for c in range(0, width, WIDTH):
            dropped = _dropout(load(x, n, c, width), probability, seed, np.int64(n) * width + c)
            store(out, n, c, width, dropped)


@kernel
def add_layer_norm(
    residual: Array,
    update: Array,
    probability: float,
    seed: int,
    weight: Array,
    bias: Array,
    eps: float,
    summed: Array,
    normed: Array,
) -> None:
    """Compute summed = residual + dropout(update) and normed = layer_norm(summed)."""
    width = residual.shape[1]
    for row in prange(len(residual)):
        n = np.int64(row)
        for c in range(0, width, WIDTH):
            dropped = _dropout(load(update, n, c, width), probability, seed, n * width + c)
            store(summed, n, c, width, load(residual, n, c, width) + dropped)
        mean, scale = _compute_moments(summed, n, eps)
        for c in range(0, width, WIDTH):
            standardized = (load(summed, n, c, width) - mean) * scale
            scaled = standardized * load(weight, 0, c, width)
            store(normed, n, c, width, scaled + load(bias, 0, c, width))


@inline
def _compute_moments(x: Array, n: int, eps: float) -> tuple[float, float]:
    """Return the mean and the reciprocal standard deviation of `x[n]`."""
    width = x.shape[1]
    sums, squares = simd.broadcast(0.0), simd.broadcast(0.0)
    for c in range(0, width, WIDTH):
        sums += load(x, n, c, width)
    mean = simd.reduce_sum(sums) / width
    for c in range(0, width, WIDTH):
        centered = load(x, n, c, width, mean) - mean
        squares += centered * centered
    return mean, 1 / np.sqrt(simd.reduce_sum(squares) / width + eps)


@kernel
def add_layer_norm_backward(
    grad_summed: Array | None,
    grad_normed: Array,
    summed: Array,
    probability: float,
    seed: int,
    weight: Array,
    eps: float,
    grad_residual: Array,
    grad_update: Array,
    grad_weight: Array,
    grad_bias: Array,
) -> None:
    """Add to `grad_weight` and `grad_bias` [blocks, D], one row per block of input rows.

    A fixed number of blocks makes the sums the same with any number of threads.
    """
    rows, width = summed.shape
    blocks = len(grad_weight)
    for index in prange(blocks):
        block = np.int64(index)
        for n in range(block * rows // blocks, (block + 1) * rows // blocks):
            mean, scale = _compute_moments(summed, n, eps)
            sums, products = simd.broadcast(0.0), simd.broadcast(0.0)
            for c in range(0, width, WIDTH):
                grad = load(grad_normed, n, c, width)
                product = grad * (load(summed, n, c, width) - mean) * scale
                simd.accumulate(grad_weight, block, c, product)
                simd.accumulate(grad_bias, block, c, grad)
                sums += grad * load(weight, 0, c, width)
                products += product * load(weight, 0, c, width)
            offset = simd.reduce_sum(sums) / width
            slope = simd.reduce_sum(products) / width * scale
            for c in range(0, width, WIDTH):
                grad = load(grad_normed, n, c, width) * load(weight, 0, c, width)
                grad = (grad - offset - (load(summed, n, c, width) - mean) * slope) * scale
                grad = _add_optional(grad, grad_summed, n, c, width)
                store(grad_residual, n, c, width, grad)
                store(grad_update, n, c, width, _dropout(grad, probability, seed, n * width + c))


@inline
def _add_optional(x: Vector, matrix: Array | None, n: int, c: int, width: int) -> Vector:
    if matrix is None:
        return x
    return x + load(matrix, n, c, width)
