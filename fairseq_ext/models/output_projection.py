"""A decoder's output projection in search, onto the whole vocabulary or onto shortlists."""

from functools import cached_property

from torch import Tensor, nn

from fairseq_ext.kernels import dispatch
from fairseq_ext.ops import packed_linear
from fairseq_ext.ops.matmul import Linear, freeze_linear


class OutputProjection:
    """Packs the weights of `layer` for each of the two forms when that is first used.

    The precision is that of the caller's context, as for `freeze_linear`.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self._weight = layer.weight
        self._bias = layer.bias

    def accepts(self, shortlists: Tensor) -> bool:
        """Return whether `__call__` takes `shortlists`. On a GPU, they would save no time."""
        # The kernels do not check their indices.
        weight = self._weight
        return dispatch.supports_cpu_kernels(weight) and int(shortlists.max()) < len(weight)

    def __call__(self, x: Tensor, shortlists: Tensor | None, sentence_indices: Tensor) -> Tensor:
        """Return the logits of `x` [N, D]: [N, V], or [N, K] for `shortlists` [B, K].

        `sentence_indices` [N] holds the row of `shortlists` for each row of `x`.
        """
        if shortlists is None:
            return self._full_projection(x)
        return self._gathered_projection(x, shortlists, sentence_indices)

    @cached_property
    def _full_projection(self) -> Linear:
        return freeze_linear(self._weight, self._bias)

    @cached_property
    def _gathered_projection(self) -> packed_linear.GatheredLinear:
        int8 = packed_linear.int8_enabled.get()
        return packed_linear.pack_gathered_linear(self._weight, self._bias, int8)
