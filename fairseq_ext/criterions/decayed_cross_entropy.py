"""The decayed-weight loss (Dong Bin): early target tokens weigh more, as later ones depend on them.

The paper's formula is not available. Our reading: token i of T has weight exp(-i / (f * T)), scaled
to mean 1 within the sentence.
"""

from dataclasses import dataclass
from typing import Any

import torch
from fairseq.criterions import register_criterion
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import II
from torch import Tensor

from fairseq_ext.criterions.cross_entropy import LabelSmoothedCrossEntropyCriterion, Sample
from fairseq_ext.errors import UserError
from fairseq_ext.flags import option
from fairseq_ext.ops.softmax import Readout, compute_cross_entropy


@dataclass
class DecayedCrossEntropyConfig(FairseqDataclass):
    decay_factor: float = option(2.0, "smaller values favor the first tokens; inf disables decay")
    label_smoothing: float = option(0.0, "epsilon for label smoothing")
    sentence_avg: bool = II("optimization.sentence_avg")


def compute_decay_weights(mask: Tensor, factor: float) -> Tensor:
    """Return the packed weights [N] of the tokens in the non-padding `mask` [B, T]."""
    lengths = mask.sum(1, keepdim=True)
    exponents = (1 - mask.cumsum(1)) / (factor * lengths)
    return (exponents.masked_fill(~mask, -torch.inf).softmax(1) * lengths)[mask]


@register_criterion("decayed_cross_entropy", dataclass=DecayedCrossEntropyConfig)
class DecayedCrossEntropyCriterion(LabelSmoothedCrossEntropyCriterion):
    """`loss` is weighted. `nll_loss` and perplexity are not, so that runs are comparable."""

    def __init__(
        self, task: FairseqTask, sentence_avg: bool, label_smoothing: float, decay_factor: float
    ) -> None:
        if not decay_factor > 0:
            raise UserError(
                f"--decay-factor must be above 0 (inf for no decay), not {decay_factor}"
            )
        super().__init__(task, sentence_avg, label_smoothing)
        self.decay_factor = decay_factor

    def compute_output_loss(self, readout: Readout, target: Tensor) -> tuple[Tensor, Tensor]:
        mask = target != self.padding_idx
        return compute_cross_entropy(
            readout, target[mask], self.eps, compute_decay_weights(mask, self.decay_factor)
        )

    def compute_loss(
        self, model: BaseFairseqModel, net_output: Any, sample: Sample, reduce: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted loss and the NLL from the logits, as fairseq's method does."""
        losses, nlls = super().compute_loss(model, net_output, sample, reduce=False)
        mask = model.get_targets(sample, net_output) != self.padding_idx
        weights = losses.new_zeros(mask.shape)
        weights[mask] = compute_decay_weights(mask, self.decay_factor).to(weights)
        losses = losses * weights.view_as(losses)
        return (losses.sum(), nlls.sum()) if reduce else (losses, nlls)
