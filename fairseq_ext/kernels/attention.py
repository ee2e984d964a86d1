"""Multi-head attention over short, unpadded sentences.

Shapes: N queries, P keys, H heads of dimension d, D = H * d, and L >= every `count`.
  queries [N, >=D]    the query is in the first D columns
  kv      [P, >=2D]   the key and the value are in the last 2D columns
  weights [N, L * H'] heads are adjacent, so that one vector operation covers them all
  mask                the scaled attention-dropout mask, shaped like `weights`, or None
Query n attends to `count[n]` rows of `kv`: those from `start[n]`, or those in `indices[n]`.
H and d are encoded as the lengths of tuples, which makes them compile-time constants.
"""

import math
from typing import Any

import numpy as np
from numba import prange

from fairseq_ext.kernels import simd
from fairseq_ext.kernels.dispatch import kernel
from fairseq_ext.kernels.simd import (
    WIDTH,
    Array,
    Vector,
    add_pairs,
    broadcast,
    exp,
    inline,
    load,
    store,
)

ConstantInt = tuple[int, ...]
Shape = tuple[ConstantInt, ConstantInt]
Segment = tuple[Array, int, int, int]  # a matrix, a row, head 0's first column, and the length
Sums = tuple[Vector, Vector, Vector, Vector]

# The heads that are summed together. A single sum would wait for each of its own additions.
_HEAD_BLOCK = 4


def round_up_head_count(heads: int) -> int:
    """Return H', the weight columns per key. Partial vectors would stall the CPU."""
    return -(-heads // WIDTH) * WIDTH


_get_stride = inline(round_up_head_count)


@inline
def _get_key_row(start: Array, indices: Array | None, n: int, j: int) -> int:
    if indices is None:
        return start[n] + j
    return indices[n, j]


@inline
def _get_weight(weights: Array, mask: Array | None, n: int, column: int) -> float:
    if mask is None:
        return weights[n, np.uint64(column)]
    return weights[n, np.uint64(column)] * mask[n, np.uint64(column)]


@inline
def _multiply_head(operands: Any, h: int, shape: Shape) -> Vector:
    """Return a vector that sums to head h's dot product of a[n] and b[row, first:]."""
    a, n, b, row, first = operands
    head_dim = len(shape[1])
    if h >= len(shape[0]):
        return broadcast(0.0)
    left, right = h * head_dim, first + h * head_dim
    sums = load(a, n, left, left + head_dim) * load(b, row, right, right + head_dim)
    for c in range(WIDTH, head_dim, WIDTH):
        sums += load(a, n, left + c, left + head_dim) * load(b, row, right + c, right + head_dim)
    return sums


@inline
def _reduce_four_heads(operands: Any, h: int, shape: Shape) -> Vector:
    return add_pairs(
        add_pairs(_multiply_head(operands, h, shape), _multiply_head(operands, h + 1, shape)),
        add_pairs(_multiply_head(operands, h + 2, shape), _multiply_head(operands, h + 3, shape)),
    )


@inline
def _store_dots(
    a: Array, n: int, b: Array, row: int, first: int, shape: Shape, out: Array, j: int
) -> None:
    """Store each head's dot product of a[n] and b[row, first:] as key j of out[n]."""
    heads, operands = len(shape[0]), (a, n, b, row, first)
    # Reducing many heads together takes a third of the instructions.
    for h in range(0, heads, WIDTH):
        low = add_pairs(
            _reduce_four_heads(operands, h, shape), _reduce_four_heads(operands, h + 4, shape)
        )
        high = add_pairs(
            _reduce_four_heads(operands, h + 8, shape), _reduce_four_heads(operands, h + 12, shape)
        )
        _store_vector(out, n, j * _get_stride(heads) + h, add_pairs(low, high))


@inline
def _load_vector(matrix: Array, n: int, column: int) -> Vector:
    return load(matrix, n, column, column + WIDTH)


@inline
def _store_vector(matrix: Array, n: int, column: int, value: Vector) -> None:
    store(matrix, n, column, column + WIDTH, value)


@inline
def _softmax(weights: Array, n: int, count: int, shape: Shape) -> None:
    """Scale and normalize the first `count` scores of each head, and zero the rest."""
    stride, scale = _get_stride(len(shape[0])), len(shape[1]) ** -0.5
    for first in range(0, stride, WIDTH):
        maxima, sums = broadcast(-math.inf), broadcast(0.0)
        for c in range(first, count * stride, stride):
            maxima = simd.maximum(maxima, _load_vector(weights, n, c))
        for c in range(first, count * stride, stride):
            exponentials = exp((_load_vector(weights, n, c) - maxima) * scale)
            _store_vector(weights, n, c, exponentials)
            sums += exponentials
        inverse = 1.0 / sums
        for c in range(first, count * stride, stride):
            _store_vector(weights, n, c, _load_vector(weights, n, c) * inverse)
    for c in range(count * stride, weights.shape[1], WIDTH):
        _store_vector(weights, n, c, broadcast(0.0))


@inline
def _create_sums() -> Sums:
    zero = broadcast(0.0)
    return zero, zero, zero, zero


@inline
def _add_product(
    total: Vector,
    value: Segment,
    weights: Array,
    mask: Array | None,
    n: int,
    j: int,
    h: int,
    shape: Shape,
) -> Vector:
    """Add head h's part of `value`, times query n's weight of key j, if the head exists."""
    heads, head_dim = len(shape[0]), len(shape[1])
    if heads % _HEAD_BLOCK and h >= heads:
        return total
    matrix, row, column, length = value
    column += h * head_dim
    weight = _get_weight(weights, mask, n, j * _get_stride(heads) + h)
    return total + load(matrix, row, column, column + length) * weight


@inline
def _add_products(
    sums: Sums,
    value: Segment,
    weights: Array,
    mask: Array | None,
    n: int,
    j: int,
    h: int,
    shape: Shape,
) -> Sums:
    """Apply `_add_product` to the block of heads that starts at h."""
    return (
        _add_product(sums[0], value, weights, mask, n, j, h, shape),
        _add_product(sums[1], value, weights, mask, n, j, h + 1, shape),
        _add_product(sums[2], value, weights, mask, n, j, h + 2, shape),
        _add_product(sums[3], value, weights, mask, n, j, h + 3, shape),
    )


@inline
def _store_sums(destination: Segment, sums: Sums, h: int, shape: Shape) -> None:
    matrix, row, column, length = destination
    for index in range(min(_HEAD_BLOCK, len(shape[0]) - h)):
        first = column + (h + index) * len(shape[1])
        store(matrix, row, first, first + length, sums[index])


@inline
def _sum_values(
    weights: Array,
    mask: Array | None,
    n: int,
    key_ranges: Any,
    kv: Array,
    first: int,
    shape: Shape,
    out: Array,
) -> None:
    """Set out[n, :D] to each head's weighted sum of `kv`, from column `first`."""
    start, count, indices = key_ranges
    heads, head_dim = len(shape[0]), len(shape[1])
    for h in range(0, heads, _HEAD_BLOCK):
        for c in range(0, head_dim, WIDTH):
            sums = _create_sums()
            for j in range(count[n]):
                value = kv, _get_key_row(start, indices, n, j), first + c, head_dim - c
                sums = _add_products(sums, value, weights, mask, n, j, h, shape)
            _store_sums((out, n, c, head_dim - c), sums, h, shape)


@kernel
def attend(
    queries: Array,
    kv: Array,
    start: Array,
    count: Array,
    indices: Array | None,
    heads: ConstantInt,
    head_dim: ConstantInt,
    mask: Array | None,
    weights: Array,
    out: Array,
) -> None:
    """Fill `weights` and `out` [N, D]."""
    width = out.shape[1]
    keys = kv.shape[1] - 2 * width
    for index in prange(len(queries)):
        n = np.int64(index)
        shape = heads, head_dim
        for j in range(count[n]):
            _store_dots(queries, n, kv, _get_key_row(start, indices, n, j), keys, shape, weights, j)
        _softmax(weights, n, count[n], shape)
        _sum_values(weights, mask, n, (start, count, indices), kv, keys + width, shape, out)


@kernel
def apply_weights(
    weights: Array,
    kv: Array,
    start: Array,
    count: Array,
    heads: ConstantInt,
    head_dim: ConstantInt,
    out: Array,
) -> None:
    """Fill `out` [N, D] from the caller's `weights`."""
    values = kv.shape[1] - out.shape[1]
    for n in prange(len(out)):
        key_ranges = start, count, None
        shape = heads, head_dim
        _sum_values(weights, None, np.int64(n), key_ranges, kv, values, shape, out)


@inline
def _softmax_backward(
    grad: Array, n: int, count: int, weights: Array, mask: Array | None, shape: Shape
) -> None:
    """Turn the gradient of the weights into that of the scores, in place."""
    stride, scale = _get_stride(len(shape[0])), len(shape[1]) ** -0.5
    for first in range(0, stride, WIDTH):
        mean = broadcast(0.0)
        for c in range(first, count * stride, stride):
            weighted = _load_vector(grad, n, c) * _load_vector(weights, n, c)
            if mask is not None:
                weighted *= _load_vector(mask, n, c)
            _store_vector(grad, n, c, weighted)
            mean += weighted
        for c in range(first, count * stride, stride):
            _store_vector(
                grad, n, c, (_load_vector(grad, n, c) - _load_vector(weights, n, c) * mean) * scale
            )


@inline
def _sum_queries(
    weights: Array,
    mask: Array | None,
    key: Any,
    source: Array,
    shape: Shape,
    out: Array,
    first: int,
) -> None:
    """Sum `source` over the queries that attend to key j: the transpose of `_sum_values`."""
    row, j, begin, end = key
    heads, head_dim = len(shape[0]), len(shape[1])
    for h in range(0, heads, _HEAD_BLOCK):
        for c in range(0, head_dim, WIDTH):
            sums = _create_sums()
            for n in range(begin, end):
                value = source, n, c, head_dim - c
                sums = _add_products(sums, value, weights, mask, np.uint64(n), j, h, shape)
            _store_sums((out, row, first + c, head_dim - c), sums, h, shape)


@kernel
def attend_backward(
    grad: Array,
    queries: Array,
    kv: Array,
    start: Array,
    count: Array,
    query_offsets: Array,
    key_offsets: Array,
    heads: ConstantInt,
    head_dim: ConstantInt,
    mask: Array | None,
    weights: Array,
    scores: Array,
    grad_queries: Array,
    grad_kv: Array,
) -> None:
    """Fill the gradients; `scores` is scratch space. The offsets are each sentence's first row."""
    width = grad.shape[1]
    keys = kv.shape[1] - 2 * width
    for sentence in prange(len(query_offsets) - 1):
        shape = heads, head_dim
        begin, end = query_offsets[sentence], query_offsets[sentence + 1]
        for n in range(begin, end):
            for j in range(count[n]):
                _store_dots(grad, n, kv, start[n] + j, keys + width, shape, scores, j)
            _softmax_backward(scores, n, count[n], weights, mask, shape)
            _sum_values(scores, None, n, (start, count, None), kv, keys, shape, grad_queries)
        for row in range(key_offsets[sentence], key_offsets[sentence + 1]):
            j = row - key_offsets[sentence]
            while begin < end and count[begin] <= j:  # counts never decrease within a sentence
                begin += 1
            _sum_queries(scores, None, (row, j, begin, end), queries, shape, grad_kv, keys)
            _sum_queries(weights, mask, (row, j, begin, end), grad, shape, grad_kv, keys + width)
