"""A SIMD vector of 16 float32 lanes as a Numba type.

Numba does not reliably vectorize short loops or `exp`, so the kernels use explicit vectors, which
LLVM maps to the CPU's registers. A `uint16` matrix holds bfloat16: `load` and `store` convert, so
one kernel handles both precisions. Indices are not checked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16
Array = np.ndarray
Vector = Any

_INT, _FLOAT = ir.IntType(32), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_FLOAT, WIDTH), ir.VectorType(_INT, WIDTH)
_BFLOATS = ir.VectorType(ir.IntType(16), WIDTH)
_RANGE = ir.Constant(_INTS, list(range(WIDTH)))
_FUSABLE = ("contract",)

inline = njit(forceinline=True, error_model="numpy", _nrt=False)


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("simd_vector")
register_model(_VectorType)(
    lambda manager, value_type: models.PrimitiveModel(manager, value_type, _FLOATS)
)


def _splat_int(value: int) -> ir.Constant:
    return ir.Constant(_INTS, [value] * WIDTH)


def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, WIDTH), ir.Undefined)
    return builder.shuffle_vector(
        builder.insert_element(empty, scalar, _INT(0)), empty, _splat_int(0)
    )


def call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    value_type = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, value_type, f"llvm.{name}")
    return builder.call(function, args, fastmath=("reassoc",) if result == _FLOAT else ())


def _convert_arguments(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> list[Any]:
    """Return LLVM values for `args`, with floats broadcast and integers cast to 64 bits."""

    def convert(value: Any, value_type: Any) -> Any:
        if isinstance(value_type, types.Float):
            return splat(builder, context.cast(builder, value, value_type, types.float32))
        if isinstance(value_type, types.Integer):
            return context.cast(builder, value, value_type, types.int64)
        if isinstance(value_type, types.Array):
            return context.make_array(value_type)(context, builder, value)
        return value

    return list(map(convert, args, signature.args, strict=False))


def define(result: Any, emit: Callable[..., Any], *argument_types: Any) -> tuple[Any, Any]:
    """Return the signature and code generator of an intrinsic that `emit` implements."""
    return result(*argument_types), lambda *call: emit(call[1], *_convert_arguments(*call))


def _locate(builder: ir.IRBuilder, matrix: Any, row: Any, column: Any, stop: Any) -> tuple:
    """Return the stored vector type, its address, and a mask of the lanes before `stop`."""
    width = builder.extract_value(matrix.shape, 1)
    address = builder.gep(matrix.data, [builder.add(builder.mul(row, width), column)])
    stored_type = ir.VectorType(matrix.data.type.pointee, WIDTH)
    remaining = splat(builder, builder.trunc(builder.sub(stop, column), _INT))
    mask = builder.icmp_signed("<", _RANGE, remaining)
    return stored_type, builder.bitcast(address, stored_type.as_pointer()), mask


def _get_masked_name(operation: str, stored_type: ir.Type) -> str:
    return f"masked.{operation}.v{WIDTH}{stored_type.element.intrinsic_name}.p0"


@intrinsic
def _load(_: Any, matrix: Any, row: Any, column: Any, stop: Any, fill: Any) -> Any:
    def emit(builder: ir.IRBuilder, *args: Any) -> ir.Value:
        stored_type, address, mask = _locate(builder, *args[:4])
        zeros = ir.Constant(stored_type, None)
        value = call_intrinsic(
            builder,
            _get_masked_name("load", stored_type),
            stored_type,
            address,
            _INT(2),
            mask,
            zeros,
        )
        if stored_type == _BFLOATS:
            value = builder.bitcast(
                builder.shl(builder.zext(value, _INTS), _splat_int(16)), _FLOATS
            )
        return builder.select(mask, value, args[4])

    return define(VECTOR, emit, matrix, row, column, stop, fill)


@intrinsic
def _store(_: Any, matrix: Any, row: Any, column: Any, stop: Any, value: Any) -> Any:
    def emit(builder: ir.IRBuilder, *args: Any) -> None:
        stored_type, address, mask = _locate(builder, *args[:4])
        value = args[4]
        if stored_type == _BFLOATS:  # round to nearest, ties to even
            bits = builder.bitcast(value, _INTS)
            odd = builder.and_(builder.lshr(bits, _splat_int(16)), _splat_int(1))
            bits = builder.add(bits, builder.add(odd, _splat_int(0x7FFF)))
            value = builder.trunc(builder.lshr(bits, _splat_int(16)), _BFLOATS)
        elif stored_type != _FLOATS:  # bytes, rounded down
            value = builder.trunc(builder.fptosi(value, _INTS), stored_type)
        call_intrinsic(
            builder,
            _get_masked_name("store", stored_type),
            ir.VoidType(),
            value,
            address,
            _INT(1),
            mask,
        )

    return define(types.void, emit, matrix, row, column, stop, value)


@intrinsic
def add_pairs(_: Any, x: Any, y: Any) -> Any:
    """Return the sums of adjacent lanes: first those of `x`, then those of `y`."""

    def emit(builder: ir.IRBuilder, x: Any, y: Any) -> ir.Value:
        even, odd = (ir.Constant(_INTS, list(range(first, 2 * WIDTH, 2))) for first in (0, 1))
        return builder.fadd(builder.shuffle_vector(x, y, even), builder.shuffle_vector(x, y, odd))

    return define(VECTOR, emit, x, y)


@inline
def load(matrix: Array, row: int, column: int, stop: int, fill: float = 0.0) -> Vector:
    """Return up to `WIDTH` values of `matrix[row, column:stop]`, with `fill` in the other lanes."""
    if stop - column >= WIDTH:  # a constant mask compiles to a plain load
        return _load(matrix, row, column, column + WIDTH, fill)
    return _load(matrix, row, column, stop, fill)


@inline
def store(matrix: Array, row: int, column: int, stop: int, value: Vector) -> None:
    """Write the first lanes of `value` to `matrix[row, column:stop]`."""
    if stop - column >= WIDTH:
        _store(matrix, row, column, column + WIDTH, value)
    else:
        _store(matrix, row, column, stop, value)


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    return define(VECTOR, lambda _, lanes: lanes, number)


@intrinsic
def extract_lane(_: Any, x: Any, index: Any) -> Any:
    return define(types.float32, ir.IRBuilder.extract_element, x, index)


@intrinsic
def reduce_sum(_: Any, x: Any) -> Any:
    name = f"vector.reduce.fadd.v{WIDTH}f32"
    return define(types.float32, lambda b, x: call_intrinsic(b, name, _FLOAT, _FLOAT(-0.0), x), x)


@intrinsic
def reduce_max(_: Any, x: Any) -> Any:
    name = f"vector.reduce.fmax.v{WIDTH}f32"
    return define(types.float32, lambda builder, x: call_intrinsic(builder, name, _FLOAT, x), x)


@intrinsic
def where_above(_: Any, x: Any, bound: Any, above: Any, otherwise: Any) -> Any:
    def emit(builder: ir.IRBuilder, x: Any, bound: Any, *choices: Any) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", x, bound), *choices)

    return define(VECTOR, emit, x, bound, above, otherwise)


@intrinsic
def find_lanes_above(_: Any, x: Any, bound: Any) -> Any:
    """Return an integer with a bit set for each lane of `x` that exceeds `bound`."""

    def emit(builder: ir.IRBuilder, x: Any, bound: Any) -> ir.Value:
        bits = builder.bitcast(builder.fcmp_ordered(">", x, bound), ir.IntType(WIDTH))
        return builder.zext(bits, ir.IntType(64))

    return define(types.int64, emit, x, bound)


@intrinsic
def _shift_to_exponent(_: Any, x: Any) -> Any:
    def emit(builder: ir.IRBuilder, x: Any) -> ir.Value:
        return builder.bitcast(builder.shl(builder.bitcast(x, _INTS), _splat_int(23)), _FLOATS)

    return define(VECTOR, emit, x)


@intrinsic
def sample_uniform(_: Any, seed: Any, position: Any) -> Any:
    """Return random numbers in [0, 1): a hash of `seed` and `position` plus the lane index."""

    def emit(builder: ir.IRBuilder, seed: Any, position: Any) -> ir.Value:
        bits = builder.add(splat(builder, builder.trunc(position, _INT)), _RANGE)
        for shift, factor in ((0, 0x2C1B3C6D), (32, 0x297A2D39), (16, 0x7FEB352D)):
            key = splat(builder, builder.trunc(builder.lshr(seed, seed.type(shift)), _INT))
            bits = builder.mul(builder.xor(bits, key), _splat_int(factor))
            bits = builder.xor(bits, builder.lshr(bits, _splat_int(15)))
        integers = builder.sitofp(builder.lshr(bits, _splat_int(8)), _FLOATS)
        return builder.fmul(integers, ir.Constant(_FLOATS, [2.0**-24] * WIDTH))

    return define(VECTOR, emit, seed, position)


def _define_arithmetic(function_operator: Any, in_place: Any, instruction: str) -> None:
    """Overload an operator for two vectors, and for a vector and a float."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        operands = _convert_arguments(context, builder, signature, args)
        return getattr(builder, instruction)(*operands, flags=_FUSABLE)

    def result(left: Any, right: Any) -> Any:
        is_supported = all(isinstance(side, (_VectorType, types.Float)) for side in (left, right))
        return VECTOR if is_supported and VECTOR in (left, right) else None

    for function in (function_operator, in_place):
        type_callable(function)(lambda _: result)
        for argument_types in ((VECTOR, VECTOR), (VECTOR, types.Float), (types.Float, VECTOR)):
            lower_builtin(function, *argument_types)(lower)


_define_arithmetic(operator.add, operator.iadd, "fadd")
_define_arithmetic(operator.sub, operator.isub, "fsub")
_define_arithmetic(operator.mul, operator.imul, "fmul")
_define_arithmetic(operator.truediv, operator.itruediv, "fdiv")


@inline
def accumulate(matrix: Array, row: int, column: int, value: Vector) -> None:
    """Add `value` to `matrix[row, column:]`."""
    width = matrix.shape[1]
    store(matrix, row, column, width, load(matrix, row, column, width) + value)


@inline
def dot_rows(a: Array, i: int, b: Array, j: int) -> float:
    """Return the dot product of `a[i]` and `b[j]`."""
    sums, width = broadcast(0.0), a.shape[1]
    for c in range(0, width, WIDTH):
        sums += load(a, i, c, width) * load(b, j, c, width)
    return reduce_sum(sums)


@inline
def find_row_max(matrix: Array, row: int, stop: int) -> float:
    maxima = broadcast(-math.inf)
    for c in range(0, stop, WIDTH):
        maxima = maximum(load(matrix, row, c, stop, -math.inf), maxima)
    return reduce_max(maxima)


@inline
def maximum(x: Vector, y: Vector) -> Vector:
    return where_above(x, y, x, y)


@inline
def exp(x: Vector) -> Vector:
    """Return e**x for x < 88 in float32 precision, or 0 below -60 to avoid slow subnormals."""
    # Adding 1.5 * 2**23 rounds to an integer n and leaves n + 127 in the low bits.
    shifted = x * (1 / math.log(2)) + (1.5 * 2**23 + 127)
    n = shifted - (1.5 * 2**23 + 127)
    r = x - n * 0.693359375 + n * (0.693359375 - math.log(2))  # ln 2 in two parts loses no bits
    series = 1.0 + r * (
        1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720)))))
    )
    return where_above(-60.0, x, 0.0, series * _shift_to_exponent(shifted))
