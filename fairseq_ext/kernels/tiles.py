"""The register-blocked inner loops of matrix multiplication, as Numba intrinsics.

Both operands are read in 32-bit words. A word is one float32, or four 8-bit integers: unsigned in
`x` and signed in the weights. Indices are not checked.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from fairseq_ext.kernels import simd
from fairseq_ext.kernels.simd import WIDTH

_FEATURES = frozenset((numba.config.CPU_FEATURES or get_host_cpu_features()).split(","))  # type: ignore[attr-defined]
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _FEATURES

# A tile's sums fill the vector registers: 24 of 32 with AVX-512, and 12 of 16 with AVX2.
TILE_COLUMNS = 4 * WIDTH if HAS_AVX512 else WIDTH
TILE_ROWS = 6
# Without VNNI, an integer product needs two more registers.
INTEGER_TILE_ROWS = TILE_ROWS if HAS_AVX512 or HAS_VNNI else 4

_INT, _INDEX, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_INTS, _FLOATS = ir.VectorType(_INT, WIDTH), ir.VectorType(_FLOAT, WIDTH)


def _multiply_add(builder: ir.IRBuilder, sums: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """Return `sums` plus the product of each lane's floats, or the dot product of its bytes."""
    if sums.type == _FLOATS:
        return simd.call_intrinsic(builder, f"fmuladd.v{WIDTH}f32", _FLOATS, x, y, sums)
    if HAS_AVX512:
        return _multiply_add_bytes(builder, sums, x, y)
    half_type = ir.VectorType(_INT, WIDTH // 2)
    halves = []
    for first in (0, WIDTH // 2):
        lanes = ir.Constant(half_type, list(range(first, first + WIDTH // 2)))
        operands = (builder.shuffle_vector(value, value, lanes) for value in (sums, x, y))
        halves.append(_multiply_add_bytes(builder, *operands))
    return builder.shuffle_vector(*halves, ir.Constant(_INTS, list(range(WIDTH))))


def _multiply_add_bytes(builder: ir.IRBuilder, sums: ir.Value, *operands: ir.Value) -> ir.Value:
    """Apply the x86 instructions for `_multiply_add` to vectors of one register."""
    lane_count = sums.type.count
    x, y = (builder.bitcast(v, ir.VectorType(ir.IntType(8), 4 * lane_count)) for v in operands)
    if HAS_VNNI:
        name = f"x86.avx512.vpdpbusd.{32 * lane_count}"
        return simd.call_intrinsic(builder, name, sums.type, sums, x, y)
    names = "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"
    if HAS_AVX512:
        names = "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"
    shorts = ir.VectorType(ir.IntType(16), 2 * lane_count)
    pairs = simd.call_intrinsic(builder, names[0], shorts, x, y)
    ones = ir.Constant(shorts, [1] * shorts.count)
    return builder.add(sums, simd.call_intrinsic(builder, names[1], sums.type, pairs, ones))


def _locate_row(builder: ir.IRBuilder, matrix: Any, row: ir.Value, word: ir.Type) -> ir.Value:
    """Return the address of `matrix[row]`, as a pointer to `word`."""
    offset = builder.mul(row, builder.extract_value(matrix.shape, 1))
    return builder.bitcast(builder.gep(matrix.data, [offset]), word.as_pointer())


def _load(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    return builder.load(builder.gep(pointer, [index]), align=4)


def _emit_tile(
    builder: ir.IRBuilder, rows: list[ir.Value], panel: ir.Value, depth: ir.Value, tile: ir.Value
) -> None:
    """Store in `tile` the products of the `depth` words at each of `rows` with `panel`."""
    vector_type = panel.type.pointee
    vector_count = TILE_COLUMNS // WIDTH
    zeros = ir.Constant(vector_type, None)
    sums = [cgutils.alloca_once_value(builder, zeros) for _ in range(len(rows) * vector_count)]
    with cgutils.for_range(builder, depth) as loop:
        weights = builder.gep(panel, [builder.mul(loop.index, _INDEX(vector_count))])
        vectors = [_load(builder, weights, _INDEX(index)) for index in range(vector_count)]
        for row_index, row in enumerate(rows):
            x = simd.splat(builder, _load(builder, row, loop.index))
            for index, vector in enumerate(vectors, row_index * vector_count):
                total = _multiply_add(builder, builder.load(sums[index]), x, vector)
                builder.store(total, sums[index])
    for index, pointer in enumerate(sums):
        total = builder.load(pointer)
        total = total if vector_type == _FLOATS else builder.sitofp(total, _FLOATS)
        builder.store(total, builder.gep(tile, [_INDEX(index)]))


@intrinsic
def multiply_tile(_: Any, x: Any, row: Any, row_count: Any, panels: Any, panel: Any) -> Any:
    """Multiply `row_count` rows of `x`, from `row`, by the `TILE_COLUMNS` weight rows of a panel.

    `panels[panel]` holds the first word of each of its weight rows, then the second, and so on.
    The result points to the vectors of the product, row after row, in the caller's stack frame.
    """
    is_float = x.dtype == types.float32
    vector_type = _FLOATS if is_float else _INTS

    def emit(builder: ir.IRBuilder, x: Any, row: Any, count: Any, panels: Any, panel: Any) -> Any:
        tile = cgutils.alloca_once(builder, _FLOATS, TILE_ROWS * TILE_COLUMNS // WIDTH)
        depth = builder.udiv(builder.extract_value(panels.shape, 1), _INDEX(TILE_COLUMNS))
        weights = _locate_row(builder, panels, panel, vector_type)
        rows = []
        for index in range(TILE_ROWS if is_float else INTEGER_TILE_ROWS):
            position = builder.add(row, _INDEX(index))
            rows.append(_locate_row(builder, x, position, vector_type.element))
            with builder.if_then(builder.icmp_signed("==", count, _INDEX(len(rows)))):
                _emit_tile(builder, rows, weights, depth, tile)
        return tile

    return simd.define(types.CPointer(simd.VECTOR), emit, x, row, row_count, panels, panel)


@intrinsic
def dot_byte_rows(_: Any, x: Any, row: Any, weight: Any, weight_row: Any) -> Any:
    """Return the dot product of two rows of bytes, whose length is a multiple of 4 * WIDTH."""

    def emit(builder: ir.IRBuilder, x: Any, row: Any, weight: Any, weight_row: Any) -> ir.Value:
        rows = _locate_row(builder, x, row, _INTS), _locate_row(builder, weight, weight_row, _INTS)
        sums = cgutils.alloca_once_value(builder, ir.Constant(_INTS, None))
        depth = builder.udiv(builder.extract_value(x.shape, 1), _INDEX(4 * WIDTH))
        with cgutils.for_range(builder, depth) as loop:
            operands = (_load(builder, pointer, loop.index) for pointer in rows)
            builder.store(_multiply_add(builder, builder.load(sums), *operands), sums)
        name = f"vector.reduce.add.v{WIDTH}i32"
        return builder.sitofp(simd.call_intrinsic(builder, name, _INT, builder.load(sums)), _FLOAT)

    return simd.define(types.float32, emit, x, row, weight, weight_row)
