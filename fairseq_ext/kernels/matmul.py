"""Matrix operations whose torch versions are dominated by overhead."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from fairseq_ext.kernels import simd
from fairseq_ext.kernels.dispatch import kernel
from fairseq_ext.kernels.simd import WIDTH, Array

_INDEX = ir.IntType(64)
_HALF = WIDTH // 2
# The shuffle masks that interleave the low halves of two vectors, and their high halves.
_INTERLEAVING_MASKS = [
    ir.Constant(
        ir.VectorType(ir.IntType(32), WIDTH),
        [first + lane + offset for lane in range(_HALF) for offset in (0, WIDTH)],
    )
    for first in (0, _HALF)
]


def _locate_tile(builder: ir.IRBuilder, matrix: Any, row: Any, column: Any) -> list[ir.Value]:
    """Return the addresses of the vectors at `column` in the `WIDTH` rows from `row`."""
    width = builder.extract_value(matrix.shape, 1)
    pointer_type = ir.VectorType(matrix.data.type.pointee, WIDTH).as_pointer()
    rows = (builder.add(row, _INDEX(index)) for index in range(WIDTH))
    offsets = (builder.add(builder.mul(index, width), column) for index in rows)
    return [builder.bitcast(builder.gep(matrix.data, [offset]), pointer_type) for offset in offsets]


@intrinsic
def _transpose_tile(_: Any, x: Any, row: Any, column: Any, out: Any) -> Any:
    """Transpose the `WIDTH` by `WIDTH` values from `x[row, column]` into `out`, in registers."""

    def emit(builder: ir.IRBuilder, x: Any, row: Any, column: Any, out: Any) -> None:
        vectors = [builder.load(p, align=1) for p in _locate_tile(builder, x, row, column)]
        for _ in range(_HALF.bit_length()):  # log2(WIDTH) perfect shuffles are a transposition.
            pairs = zip(vectors[:_HALF], vectors[_HALF:], strict=True)
            vectors = [
                builder.shuffle_vector(*pair, mask)
                for pair in pairs
                for mask in _INTERLEAVING_MASKS
            ]
        for vector, pointer in zip(vectors, _locate_tile(builder, out, column, row), strict=True):
            builder.store(vector, pointer, align=1)

    return simd.define(types.void, emit, x, row, column, out)


@kernel
def transpose(x: Array, out: Array) -> None:
    """Fill `out` [M, N] with the transpose of `x` [N, M]."""
    rows, columns = x.shape
    row_tiles, column_tiles = -(-rows // WIDTH), -(-columns // WIDTH)
    for task in prange(row_tiles * column_tiles):
        # The inner loop covers the shorter dimension, so that it stays in the cache.
        if rows <= columns:
            column_tile, row_tile = divmod(np.int64(task), row_tiles)
        else:
            row_tile, column_tile = divmod(np.int64(task), column_tiles)
        row, column = row_tile * WIDTH, column_tile * WIDTH
        if row + WIDTH <= rows and column + WIDTH <= columns:
            _transpose_tile(x, row, column, out)
        else:
            for j in range(column, min(column + WIDTH, columns)):
                for i in range(row, min(row + WIDTH, rows)):
                    out[j, i] = x[i, j]
