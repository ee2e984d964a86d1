"""Linear layers for decoding on a CPU, in float32 or int8, on the kernels of `kernels.linear`.

Unlike a library's matmul, they have no setup cost for a call or a shape. With int8, each row of the
weight and of the input has its own scale, so a sentence's result is independent of its batch.
"""

from collections.abc import Callable
from contextvars import ContextVar

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.kernels import linear as kernels
from fairseq_ext.kernels import tiles

# Maps inputs [N, D], shortlists [B, K] and each input's sentence index [N] to logits [N, K].
GatheredLinear = Callable[[Tensor, Tensor, Tensor], Tensor]

# While this is set, layers quantize their weights when they are packed.
int8_enabled = ContextVar("int8", default=False)

# Without VNNI, two products are added in 16 bits, which weights of more than 7 bits would overflow.
_MAX_WEIGHT = 127 if tiles.HAS_VNNI else 63


def is_supported(device: torch.device) -> bool:
    is_generic = numba.config.CPU_FEATURES == ""  # type: ignore[attr-defined]  # by NUMBA_CPU_NAME
    return device.type == "cpu" and tiles.HAS_AVX2 and not is_generic


def pack_linear(
    weight: Tensor, bias: Tensor | None, relu: bool, int8: bool
) -> Callable[[Tensor], Tensor]:
    """Return a function for `x @ weight.T + bias` in float32, and then its ReLU if `relu`."""
    words, terms = _convert_weights(weight, bias, int8)
    words = words.view(torch.int32) if int8 else words
    words = _pad_to_multiple(words, tiles.TILE_COLUMNS, dim=0)
    panels = words.unflatten(0, (-1, tiles.TILE_COLUMNS)).mT.contiguous().flatten(1).numpy()
    kernel = kernels.apply_int8 if int8 else kernels.apply_float32
    output_dim = len(weight)

    def apply_linear(x: Tensor) -> Tensor:
        out = torch.empty(x.shape[0], output_dim, dtype=torch.float32)
        kernel(out, x.contiguous(), panels, terms, relu)
        return out

    return apply_linear


def pack_gathered_linear(weight: Tensor, bias: Tensor | None, int8: bool) -> GatheredLinear:
    """Return a function that multiplies each input by only its shortlist's rows of `weight`."""
    rows, terms = _convert_weights(weight, bias, int8)
    row_array = rows.contiguous().numpy()
    kernel = kernels.gather_int8 if int8 else kernels.gather_float32

    def apply_rows(x: Tensor, shortlists: Tensor, sentence_indices: Tensor) -> Tensor:
        out = torch.empty(x.shape[0], shortlists.shape[1], dtype=torch.float32)
        kernel(out, x.contiguous(), row_array, terms, shortlists, sentence_indices)
        return out

    return apply_rows


def _convert_weights(weight: Tensor, bias: Tensor | None, int8: bool) -> tuple[Tensor, np.ndarray]:
    """Return `weight` as float32 or as int8 rows of whole vectors, and the kernels' `terms`."""
    weight = weight.detach().float()
    terms = weight.new_zeros(3, len(weight))
    if bias is not None:
        terms[0] = bias.detach()
    if int8:
        minima, maxima = weight.aminmax(dim=1)
        terms[1] = torch.maximum(maxima, -minima).clamp(min=1e-12) / _MAX_WEIGHT
        integers = weight.div(terms[1, :, None]).round_()
        terms[2] = integers.sum(1) * terms[1]
        weight = _pad_to_multiple(integers.to(torch.int8), kernels.BYTES_PER_VECTOR, dim=1)
        weight = weight.contiguous()
    return weight, _pad_to_multiple(terms, tiles.TILE_COLUMNS, dim=1).numpy()


def _pad_to_multiple(matrix: Tensor, multiple: int, dim: int) -> Tensor:
    count = -matrix.shape[dim] % multiple
    return F.pad(matrix, (0, count) if dim else (0, 0, 0, count)) if count else matrix
