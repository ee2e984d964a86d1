"""Matrix multiplication on the fastest library that torch has for this machine.

On AVX-512 processors, especially AMD's, oneDNN's float32 matmul is up to 2.4 times as fast as
torch's default. It compiles code for each new shape, so callers limit the number of shapes with
`round_up_row_count`. Inputs are matrices: `x` is [N, in] and `weight` is [out, in].
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.kernels import dispatch
from fairseq_ext.kernels import matmul as kernels
from fairseq_ext.kernels.dispatch import Operation
from fairseq_ext.ops import packed_linear

Linear = Callable[[Tensor], Tensor]
GradientFunction = Callable[[], Sequence[Tensor | None]]

ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
# Below this many multiplications, oneDNN's setup costs more than it saves.
_MIN_ONEDNN_SIZE = 1 << 20


def round_up_row_count(count: int, bits: int = 4) -> int:
    """Round `count` up to a number with at most `bits` significant bits."""
    unit = 1 << max(count.bit_length() - bits, 0)
    return -(-count // unit) * unit


@Operation
def count_padding_rows(like: Tensor, row_count: int, bits: int = 4) -> int:
    """Return how many rows to append so that the backend of `like` sees few distinct shapes."""
    return 0


@count_padding_rows.register("cpu")
def _count_padding_rows_cpu(like: Tensor, row_count: int, bits: int = 4) -> int:
    return round_up_row_count(row_count, bits) - row_count


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 in hardware, faster than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return ONEDNN and torch.cpu._is_avx512_bf16_supported()


def get_matmul_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype of `torch.autocast` if it is enabled, or else that of `weight`."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _matmul_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """Return `x @ weight.T + bias`, then its ReLU if `relu`. `weight` may be a transposed view."""
    y = F.linear(x, weight, bias)
    return y.relu_() if relu else y


matmul = Operation(_matmul_torch)  # only for use without autograd
linear = Operation(_matmul_torch)


def _call_onednn(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    activation = "relu" if relu else "none"
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")


@matmul.register("cpu", ONEDNN)
def _matmul_cpu(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    if x.numel() * len(weight) > _MIN_ONEDNN_SIZE:
        return _call_onednn(x, weight, bias, relu)
    return _matmul_torch(x, weight, bias, relu)


@linear.register("cpu", ONEDNN)
def _linear_cpu(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    return _Linear.apply(x, weight, bias, relu)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        dtype = get_matmul_dtype(weight)
        x, weight = x.to(dtype), weight.to(dtype)
        y = matmul(x, weight, bias if bias is None else bias.to(dtype), relu)
        ctx.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, relu_output = ctx.saved_tensors
        if relu_output is not None:
            grad = torch.ops.aten.threshold_backward(grad, relu_output, 0)
        grad = grad.contiguous()
        grad_x = matmul(grad, weight.T) if ctx.needs_input_grad[0] else None
        grad_weight = compute_weight_gradient(x, grad) if ctx.needs_input_grad[1] else None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, None


@Operation
def compute_weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """Return `grad.T @ x`, without autograd."""
    return grad.T @ x


@compute_weight_gradient.register("cpu", ONEDNN)
def _compute_weight_gradient_cpu(x: Tensor, grad: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return grad.T @ x
    # oneDNN accepts no transposed left operand, so copy the narrower matrix.
    if grad.shape[1] <= x.shape[1]:
        return matmul(_transpose(grad), x.T)
    return _transpose(matmul(_transpose(x), grad.T))


def _transpose(x: Tensor) -> Tensor:
    if not x.is_contiguous():
        return x.T.contiguous()
    out = x.new_empty(x.shape[::-1])
    kernels.transpose(x, out)
    return out


def uses_packed_kernels(like: Tensor) -> bool:
    """Return whether `freeze_linear` runs weights such as `like` on `packed_linear`'s kernels."""
    if not (dispatch.supports_cpu_kernels(like) and packed_linear.is_supported(like.device)):
        return False
    return packed_linear.int8_enabled.get() or get_matmul_dtype(like) == torch.float32


def freeze_linear(weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Linear:
    """Return a linear function for inference, with `weight` prepacked for its backend."""
    if uses_packed_kernels(weight):
        return packed_linear.pack_linear(weight, bias, relu, packed_linear.int8_enabled.get())
    dtype = get_matmul_dtype(weight)
    bias = bias if bias is None else bias.detach().to(dtype)
    return _prepack_linear(weight.detach().to(dtype), bias, relu)


@Operation
def _prepack_linear(weight: Tensor, bias: Tensor | None, relu: bool) -> Linear:
    return lambda x: _matmul_torch(x.to(weight.dtype), weight, bias, relu)


@_prepack_linear.register("cpu", ONEDNN)
def _prepack_linear_cpu(weight: Tensor, bias: Tensor | None, relu: bool) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 256)
    return lambda x: _call_onednn(x.to(packed.dtype), packed, bias, relu)


class DeferGradients(torch.autograd.Function):
    """Returns a proxy for `tensors`, whose gradients are computed once, after all its consumers'.

    `compute_gradients` must not refer to the proxy, or the graph would never be freed.
    """

    @staticmethod
    def forward(ctx: Any, compute_gradients: GradientFunction, *tensors: Tensor) -> Tensor:
        ctx.compute_gradients = compute_gradients
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.compute_gradients()


def bind_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """Return `F.linear` with the current `weight` and `bias`, for every step of a recurrence.

    Autograd would build and sum a full-size weight gradient at each step. Here the steps only
    record their inputs and output gradients, and one matmul follows the last of them.
    """
    if not torch.is_grad_enabled():
        frozen_linear = freeze_linear(weight, bias)
        if uses_packed_kernels(weight):
            return frozen_linear
        dtype = get_matmul_dtype(weight)
        return lambda x: frozen_linear(_concatenate_padded([x.to(dtype)]))[: x.shape[0]]
    tape = _LinearTape(weight, bias)
    weight_proxy = DeferGradients.apply(tape.compute_gradients, weight, bias)
    return lambda x: _TapedLinear.apply(x, weight_proxy, tape)


def _concatenate_padded(matrices: Sequence[Tensor]) -> Tensor:
    """Concatenate `matrices` and the rows of zeros that `count_padding_rows` requests."""
    first = matrices[0]
    row_count = sum(matrix.shape[0] for matrix in matrices)
    if padding_rows := count_padding_rows(first, row_count, 5 if row_count > 512 else 4):
        matrices = [*matrices, first.new_zeros(padding_rows, first.shape[1])]
    return first.contiguous() if len(matrices) == 1 else torch.cat(tuple(matrices))


class _LinearTape:
    """A linear layer's two matmuls, and the input and output gradient of each call so far."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.dtype = get_matmul_dtype(weight)
        self.has_bias = bias is not None
        self.forward = freeze_linear(weight, bias)
        self.backward = freeze_linear(weight.T)
        self.records: list[tuple[Tensor, Tensor]] = []

    def compute_gradients(self) -> tuple[Tensor, Tensor | None]:
        x, grad = map(_concatenate_padded, zip(*self.records, strict=True))
        self.records.clear()
        return compute_weight_gradient(x, grad), grad.sum(0) if self.has_bias else None


class _TapedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_proxy: Tensor, tape: _LinearTape) -> Tensor:
        padded = _concatenate_padded([x.to(tape.dtype)])
        ctx.tape = tape
        ctx.save_for_backward(padded)
        return tape.forward(padded)[: x.shape[0]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        padded = _concatenate_padded([grad])
        if ctx.needs_input_grad[1]:
            ctx.tape.records.append((ctx.saved_tensors[0].detach(), padded))
        grad_x = ctx.tape.backward(padded)[: grad.shape[0]] if ctx.needs_input_grad[0] else None
        return grad_x, None, None
