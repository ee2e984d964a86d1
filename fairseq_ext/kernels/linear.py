"""Linear layers for decoding, on prepacked float32 or int8 weights.

Shapes: `x` [N, D]; `out` [N, V]; `panels` as `tiles.multiply_tile` reads them. `terms` [3, V] holds
each output's bias, then for int8 weights its scale and the sum of its dequantized weights. A row's
result does not depend on the other rows.
"""

import math

import numpy as np
from numba import prange

from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.kernels import simd, tiles
from fairseq_ext.kernels.dispatch import kernel
from fairseq_ext.kernels.simd import WIDTH, Array, inline, load, store
from fairseq_ext.kernels.tiles import INTEGER_TILE_ROWS, TILE_COLUMNS, TILE_ROWS

BYTES_PER_VECTOR = 4 * WIDTH
# A block of input rows stays in the L2 cache while every panel passes over it. Each block reads all
# of the weights, so a narrow input has larger blocks.
_MIN_BLOCK_ROWS = 96
_BLOCK_BYTES = 384 << 10


@inline
def _get_block_rows(x: Array) -> int:
    return _MIN_BLOCK_ROWS * max(_BLOCK_BYTES // (_MIN_BLOCK_ROWS * x.strides[0]), 1)


@inline
def _quantize_row(x: Array, n: int, quantized: Array, ranges: Array) -> None:
    """Fill row `n` so that x is about `quantized * ranges[n, 0] + ranges[n, 1]`."""
    width = x.shape[1]
    maxima = negated_minima = zeros = simd.broadcast(0.0)
    for c in range(0, width, WIDTH):
        values = load(x, n, c, width)
        zeros += values * 0.0  # NaN if a value is not finite, so that the output is too
        maxima = simd.maximum(values, maxima)
        negated_minima = simd.maximum(0.0 - values, negated_minima)
    min_value = simd.reduce_sum(zeros) - simd.reduce_max(negated_minima)
    scale = (simd.reduce_max(maxima) - min_value + np.float32(1e-12)) * np.float32(1 / 255)
    inverse_scale = np.float32(1) / scale
    zero_point = np.float32(0.5) - min_value * inverse_scale
    for c in range(0, width, WIDTH):
        store(quantized, n, c, c + WIDTH, load(x, n, c, width) * inverse_scale + zero_point)
    ranges[n, 0] = scale
    ranges[n, 1] = min_value


@inline
def _multiply_block(
    x: Array, ranges: Array | None, panels: Array, terms: Array, relu: bool, task: int, out: Array
) -> None:
    """Fill the outputs of one panel for one block of rows. `ranges` is None for float32."""
    block, panel = divmod(task, len(panels))
    block_rows = _get_block_rows(x)
    stop = min(len(x), (block + 1) * block_rows)
    tile_rows = TILE_ROWS if ranges is None else INTEGER_TILE_ROWS
    min_value = np.float32(0 if relu else -math.inf)
    for first in range(block * block_rows, stop, tile_rows):
        count = min(tile_rows, stop - first)
        tile = tiles.multiply_tile(x, first, count, panels, panel)
        for c in range(0, TILE_COLUMNS, WIDTH):
            column = panel * TILE_COLUMNS + c
            bias = load(terms, 0, column, column + WIDTH)
            scales = load(terms, 1, column, column + WIDTH)
            weight_sums = load(terms, 2, column, column + WIDTH)
            for i in range(count):
                n = np.uint64(first + i)
                y = tile[i * (TILE_COLUMNS // WIDTH) + c // WIDTH]
                if ranges is not None:
                    y = y * scales * ranges[n, 0] + weight_sums * ranges[n, 1]
                store(out, n, column, out.shape[1], simd.maximum(min_value, y + bias))


@kernel
def apply_float32(out: Array, x: Array, panels: Array, terms: Array, relu: bool) -> None:
    """Compute out = x @ weight.T + bias, then its ReLU if `relu`."""
    for task in prange(-(-len(x) // _get_block_rows(x)) * len(panels)):
        _multiply_block(x, None, panels, terms, relu, np.int64(task), out)


@kernel
def apply_int8(out: Array, x: Array, panels: Array, terms: Array, relu: bool) -> None:
    """Compute out = x @ weight.T + bias with `x` quantized by row, then its ReLU if `relu`."""
    quantized = np.empty((len(x), 4 * panels.shape[1] // TILE_COLUMNS), np.uint8)
    ranges = np.empty((len(x), 2), np.float32)
    for row in prange(len(x)):
        _quantize_row(x, np.int64(row), quantized, ranges)
    for task in prange(-(-len(x) // _get_block_rows(quantized)) * len(panels)):
        _multiply_block(quantized, ranges, panels, terms, relu, np.int64(task), out)


@kernel
def gather_float32(
    out: Array, x: Array, weight: Array, terms: Array, shortlists: Array, sentences: Array
) -> None:
    """Compute out[n, k] with the row `shortlists[sentences[n], k]` of `weight`, or -inf for PAD."""
    for row in prange(len(x)):
        n = np.int64(row)
        out[n] = -math.inf
        for k in range(shortlists.shape[1]):
            token = shortlists[sentences[n], k]
            if token == PAD and k != PAD:
                break
            out[n, k] = simd.dot_rows(x, n, weight, token) + terms[0, token]


@kernel
def gather_int8(
    out: Array, x: Array, weight: Array, terms: Array, shortlists: Array, sentences: Array
) -> None:
    """Compute `gather_float32` for an int8 `weight`, with `x` quantized by row."""
    quantized = np.empty((len(x), weight.shape[1]), np.uint8)
    ranges = np.empty((len(x), 2), np.float32)
    for row in prange(len(x)):
        n = np.int64(row)
        _quantize_row(x, n, quantized, ranges)
        sentence, scale, min_value = np.uint64(sentences[n]), ranges[n, 0], ranges[n, 1]
        out[n] = -math.inf
        for k in range(shortlists.shape[1]):
            token = np.uint64(shortlists[sentence, k])
            if token == PAD and k != PAD:
                break
            y = tiles.dot_byte_rows(quantized, n, weight, token) * terms[1, token] * scale
            out[np.uint64(n), k] = y + terms[2, token] * min_value + terms[0, token]
