"""The state updates of a GRU (Cho et al. 2014) and an LSTM (Hochreiter and Schmidhuber 1997).

`previous` [N, H] is the last part of the previous state. `x` and `h` [N, G * H] are the projected
input and hidden state, with the G gates in torch's order; they may have a lower precision.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fairseq_ext.kernels import rnn_cells as kernels
from fairseq_ext.kernels.dispatch import Operation

# Matrices [N, H]: the hidden state, and then an LSTM's cell state.
State = tuple[Tensor, ...]


@Operation
def update_gru(previous: Tensor, x: Tensor, h: Tensor) -> State:
    size = previous.shape[1]
    reset_gate, update_gate = (x[:, :-size] + h[:, :-size]).sigmoid().chunk(2, dim=1)
    candidate = torch.addcmul(x[:, -size:], reset_gate, h[:, -size:]).tanh()
    return (candidate + update_gate * (previous - candidate),)


@update_gru.register("cuda")
def _update_gru_cuda(previous: Tensor, x: Tensor, h: Tensor) -> State:
    x, h = x.to(previous.dtype), h.to(previous.dtype)
    return torch.ops.aten._thnn_fused_gru_cell(x, h, previous)[:1]


@update_gru.register("cpu")
def _update_gru_cpu(previous: Tensor, x: Tensor, h: Tensor) -> State:
    return (_GRU.apply(x, h, previous),)


class _GRU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, h: Tensor, previous: Tensor) -> Tensor:
        ctx.save_for_backward(x, h, previous)
        hidden = torch.empty_like(previous)
        kernels.gru_forward(x, h, previous, hidden)
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors
        grads = tuple(map(torch.empty_like, inputs))
        kernels.gru_backward(*inputs, grad.contiguous(), *grads)
        return grads


@Operation
def update_lstm(previous: Tensor, x: Tensor, h: Tensor) -> State:
    input_gate, forget_gate, candidate, output_gate = (x + h).chunk(4, dim=1)
    cell = forget_gate.sigmoid() * previous + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


@update_lstm.register("cuda")
def _update_lstm_cuda(previous: Tensor, x: Tensor, h: Tensor) -> State:
    x, h = x.to(previous.dtype), h.to(previous.dtype)
    return torch.ops.aten._thnn_fused_lstm_cell(x, h, previous)[:2]


@update_lstm.register("cpu")
def _update_lstm_cpu(previous: Tensor, x: Tensor, h: Tensor) -> State:
    return _LSTM.apply(x, h, previous)


class _LSTM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, h: Tensor, previous: Tensor) -> State:
        ctx.save_for_backward(x, h, previous)
        state = torch.empty_like(previous), torch.empty_like(previous)
        kernels.lstm_forward(x, h, previous, *state)
        return state

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor, grad_cell: Tensor) -> tuple[Tensor, ...]:
        x, h, previous = ctx.saved_tensors
        grad_state = grad_hidden.contiguous(), grad_cell.contiguous()
        grad_gates, grad_previous = torch.empty_like(x), torch.empty_like(previous)
        kernels.lstm_backward(x, h, previous, *grad_state, grad_gates, grad_previous)
        return grad_gates, grad_gates, grad_previous


class CellType(NamedTuple):
    update_state: Callable[[Tensor, Tensor, Tensor], State]
    initial_biases: tuple[float, ...]  # one for each gate
    state_count: int  # the length of a `State`


GRU = CellType(update_gru, (0.0, 0.0, 0.0), 1)
LSTM = CellType(update_lstm, (0.0, 1.0, 0.0, 0.0), 2)  # the forget-gate bias starts at 1
