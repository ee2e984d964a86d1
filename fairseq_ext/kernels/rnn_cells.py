"""The gates of a GRU and of an LSTM, and their gradients.

`x` and `h` [N, G * H] are the projected input and hidden state, with the G gates concatenated
in torch's order. Every other matrix is [N, H]. The backward passes recompute the gates, which
is faster than storing them.
"""

import numpy as np
from numba import prange

from fairseq_ext.kernels import simd
from fairseq_ext.kernels.dispatch import kernel
from fairseq_ext.kernels.simd import WIDTH, Array, Vector, exp, inline, load, store

Location = tuple[int, int, int]  # a row, a column within a gate, and H


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - simd.maximum(-30.0, x)))


@inline
def tanh(x: Vector) -> Vector:
    return 2.0 * sigmoid(x + x) - 1.0


@inline
def _load_gate(matrix: Array, at: Location, gate: int = 0) -> Vector:
    row, column, size = at
    return load(matrix, row, gate * size + column, (gate + 1) * size)


@inline
def _store_gate(matrix: Array, at: Location, gate: int, value: Vector) -> None:
    row, column, size = at
    store(matrix, row, gate * size + column, (gate + 1) * size, value)


@inline
def _add_projections(x: Array, h: Array, at: Location, gate: int) -> Vector:
    return _load_gate(x, at, gate) + _load_gate(h, at, gate)


@inline
def _compute_gru_gates(x: Array, h: Array, at: Location) -> tuple[Vector, ...]:
    reset = sigmoid(_add_projections(x, h, at, 0))
    update = sigmoid(_add_projections(x, h, at, 1))
    return reset, update, tanh(_load_gate(x, at, 2) + reset * _load_gate(h, at, 2))


@kernel
def gru_forward(x: Array, h: Array, old: Array, new: Array) -> None:
    size = old.shape[1]
    for row in prange(len(old)):
        for column in range(0, size, WIDTH):
            at = np.int64(row), column, size
            _, update, candidate = _compute_gru_gates(x, h, at)
            _store_gate(new, at, 0, candidate + update * (_load_gate(old, at) - candidate))


@kernel
def gru_backward(
    x: Array, h: Array, old: Array, grad_new: Array, grad_x: Array, grad_h: Array, grad_old: Array
) -> None:
    size = old.shape[1]
    for row in prange(len(old)):
        for column in range(0, size, WIDTH):
            at = np.int64(row), column, size
            reset, update, candidate = _compute_gru_gates(x, h, at)
            grad = _load_gate(grad_new, at)
            grad_candidate = grad * (1.0 - update) * (1.0 - candidate * candidate)
            grad_update = grad * (_load_gate(old, at) - candidate) * update * (1.0 - update)
            grad_reset = grad_candidate * _load_gate(h, at, 2) * reset * (1.0 - reset)
            for out in (grad_x, grad_h):
                _store_gate(out, at, 0, grad_reset)
                _store_gate(out, at, 1, grad_update)
            _store_gate(grad_x, at, 2, grad_candidate)
            _store_gate(grad_h, at, 2, grad_candidate * reset)
            _store_gate(grad_old, at, 0, grad * update)


@inline
def _compute_lstm_gates(x: Array, h: Array, at: Location) -> tuple[Vector, ...]:
    input_gate = sigmoid(_add_projections(x, h, at, 0))
    forget_gate = sigmoid(_add_projections(x, h, at, 1))
    output_gate = sigmoid(_add_projections(x, h, at, 3))
    return input_gate, forget_gate, tanh(_add_projections(x, h, at, 2)), output_gate


@kernel
def lstm_forward(x: Array, h: Array, old: Array, output: Array, new: Array) -> None:
    """Fill `output` and the cell state `new`, from the previous cell state `old`."""
    size = old.shape[1]
    for row in prange(len(old)):
        for column in range(0, size, WIDTH):
            at = np.int64(row), column, size
            input_gate, forget_gate, candidate, output_gate = _compute_lstm_gates(x, h, at)
            cell = forget_gate * _load_gate(old, at) + input_gate * candidate
            _store_gate(new, at, 0, cell)
            _store_gate(output, at, 0, output_gate * tanh(cell))


@kernel
def lstm_backward(
    x: Array,
    h: Array,
    old: Array,
    grad_output: Array,
    grad_new: Array,
    grad_gates: Array,
    grad_old: Array,
) -> None:
    """Fill `grad_old` and `grad_gates`, which is the gradient of both `x` and `h`."""
    size = old.shape[1]
    for row in prange(len(old)):
        for column in range(0, size, WIDTH):
            at = np.int64(row), column, size
            input_gate, forget_gate, candidate, output_gate = _compute_lstm_gates(x, h, at)
            old_cell = _load_gate(old, at)
            cell_tanh = tanh(forget_gate * old_cell + input_gate * candidate)
            grad = _load_gate(grad_output, at)
            grad_cell = _load_gate(grad_new, at) + grad * output_gate * (
                1.0 - cell_tanh * cell_tanh
            )
            _store_gate(grad_gates, at, 0, grad_cell * candidate * input_gate * (1.0 - input_gate))
            _store_gate(grad_gates, at, 1, grad_cell * old_cell * forget_gate * (1.0 - forget_gate))
            _store_gate(grad_gates, at, 2, grad_cell * input_gate * (1.0 - candidate * candidate))
            _store_gate(grad_gates, at, 3, grad * cell_tanh * output_gate * (1.0 - output_gate))
            _store_gate(grad_old, at, 0, grad_cell * forget_gate)
