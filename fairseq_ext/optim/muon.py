"""`--optimizer muon`: orthogonalized momentum for the layers' matrices, and Adam for the rest.

Muon is by Jordan et al. (2024), scaled as Liu et al. (2025) do so that it shares Adam's learning
rate and weight decay. torch's Muon always multiplies in bfloat16, which is slow on an AVX2 core;
this one does so only on hardware that has it.
"""

import math
from collections import defaultdict

import torch
from fairseq.optim import register_optimizer
from fairseq.optim.adam import Adam, FairseqAdam, FairseqAdamConfig
from torch import Tensor, nn

from fairseq_ext.ops.matmul import supports_bfloat16

# Five iterations of x -> ax + bx³ + cx⁵ map singular values in (0.003, 1] to about [0.7, 1.2].
_ITERATIONS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315
_MOMENTUM = 0.95
_ADAM_RMS = 0.2  # the typical root mean square of Adam's update
_OUTPUT_PROJECTIONS = "decoder.output_projection", "reconstructor.output_projection", "fc_out"


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return `matrices` [B, M, N] with the same singular vectors and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT  # so that the Gram matrix is the small one
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def mark_layer_matrices(*modules: nn.Module) -> None:
    """Set `is_layer_matrix` on the parameters of `modules`, since an optimizer gets no names.

    It is false for embeddings, output projections, vectors and convolution kernels.
    """
    for module in modules:
        for weight in module.parameters():
            vars(weight)["is_layer_matrix"] = weight.ndim == 2 and min(weight.shape) > 1
        for name, child in module.named_modules():
            if isinstance(child, nn.Embedding) or name.endswith(_OUTPUT_PROJECTIONS):
                for weight in child.parameters():
                    vars(weight)["is_layer_matrix"] = False


def is_layer_matrix(weight: Tensor) -> bool:
    """Return whether Muon orthogonalizes `weight`. Without a mark, a narrow matrix is a table."""
    has_layer_shape = weight.ndim == 2 and max(weight.shape) <= 4 * min(weight.shape)
    return getattr(weight, "is_layer_matrix", has_layer_shape)


class Muon(Adam):
    # Either would hide the matrices' shapes or precision; fairseq then asks for the right flag.
    supports_flat_params = supports_memory_efficient_fp16 = False

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None and self._uses_momentum(weight):
                    by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                directions = torch.stack([self._update_momentum(w, w.grad) for w in weights])
                if supports_bfloat16(directions.device):
                    directions = directions.bfloat16()
                step_size = group["lr"] * _ADAM_RMS * math.sqrt(max(shape))
                for weight, update in zip(weights, orthogonalize(directions), strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                        update, alpha=step_size
                    )
                    weight.grad = None  # so that Adam skips it
        super().step()

    def _uses_momentum(self, weight: Tensor) -> bool:
        """Return whether `weight` gets Muon's update. A resumed run keeps its stored choice."""
        state = self.state.get(weight)
        return "momentum" in state if state else is_layer_matrix(weight)

    def _update_momentum(self, weight: Tensor, grad: Tensor) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return grad.lerp(state["momentum"].lerp_(grad, 1 - _MOMENTUM), _MOMENTUM)


@register_optimizer("muon", dataclass=FairseqAdamConfig)
class FairseqMuon(FairseqAdam):
    def __init__(self, cfg: FairseqAdamConfig, params: list[Tensor]) -> None:
        super().__init__(cfg, params)
        self._optimizer = Muon(params, **self.optimizer_config)
