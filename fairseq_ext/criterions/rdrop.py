"""R-Drop (Liang et al. 2021): a KL penalty between two passes with different dropout masks.

This replaces fairseq's criterion, with the same gradient. fairseq's also doubles the
validation batch, so that it reports the square of the perplexity and cannot score BLEU.
With --token-cutoff it is SimCut (Gao et al. 2022).
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from fairseq import criterions
from fairseq.criterions import label_smoothed_cross_entropy_with_rdrop as stock
from fairseq.models import BaseFairseqModel
from fairseq.registry import REGISTRIES
from fairseq.tasks import FairseqTask
from hydra.core.config_store import ConfigStore
from torch import Tensor

from fairseq_ext.criterions.cross_entropy import FusedLoss, Loss, Sample
from fairseq_ext.criterions.token_cutoff import mark_tokens, zero_marked_tokens
from fairseq_ext.errors import UserError
from fairseq_ext.flags import option
from fairseq_ext.ops.softmax import Readout, compute_rdrop_loss

_NAME = "label_smoothed_cross_entropy_with_rdrop"


@dataclass
class RdropConfig(stock.RdropLabelSmoothedCrossEntropyCriterionConfig):
    token_cutoff: float = option(
        0.0, "share of the source and target token embeddings that the second pass zeroes"
    )


class RdropLabelSmoothedCrossEntropyCriterion(
    FusedLoss, stock.RdropLabelSmoothedCrossEntropyCriterion
):
    def __init__(
        self,
        task: FairseqTask,
        sentence_avg: bool,
        label_smoothing: float,
        ignore_prefix_size: int = 0,
        report_accuracy: bool = False,
        rdrop_alpha: float = 0.0,
        token_cutoff: float = 0.0,
    ) -> None:
        super().__init__(
            task, sentence_avg, label_smoothing, ignore_prefix_size, report_accuracy, rdrop_alpha
        )
        if not 0 <= token_cutoff < 1:
            raise UserError(f"--token-cutoff must be at least 0 and below 1, not {token_cutoff}")
        if token_cutoff and not rdrop_alpha:
            raise UserError("--token-cutoff applies to the second pass: set --rdrop-alpha above 0")
        self.token_cutoff = token_cutoff

    @property
    def rdrop_alpha(self) -> float:
        """The weight of the KL term. It is 0 in validation, which then makes a single pass."""
        return self.alpha if self.training else 0.0

    @rdrop_alpha.setter
    def rdrop_alpha(self, alpha: float) -> None:
        if not alpha >= 0:
            raise UserError(f"--rdrop-alpha must be 0 or more, not {alpha}")
        self.alpha = alpha

    def forward(self, model: BaseFairseqModel, sample: Sample, reduce: bool = True) -> Loss:
        loss, sample_size, log = super().forward(model, sample, reduce)
        if self.rdrop_alpha:
            log["nll_loss"] = log["nll_loss"] / 2  # that of one pass
        return loss, sample_size, log

    def compute_fused_loss(self, model: BaseFairseqModel, sample: Sample) -> Loss:
        with self._add_second_pass(model, sample) as both_passes:
            return super().compute_fused_loss(model, both_passes)

    def compute_unfused_loss(self, model: BaseFairseqModel, sample: Sample, reduce: bool) -> Loss:
        with self._add_second_pass(model, sample) as both_passes:
            return super().compute_unfused_loss(model, both_passes, reduce)

    @contextmanager
    def _add_second_pass(self, model: BaseFairseqModel, sample: Sample) -> Iterator[Sample]:
        """Yield `sample` with the inputs of both passes, which `model` can embed in the context."""
        first = sample["net_input"]
        # A task may have duplicated the batch already.
        if not self.rdrop_alpha or len(first["src_tokens"]) != len(sample["target"]):
            yield sample
            return
        second = first | self._mark_inputs(first) if self.token_cutoff else first
        inputs = {
            name: torch.cat([value, second[name]]) if isinstance(value, Tensor) else value
            for name, value in first.items()
        }
        with zero_marked_tokens(model) if self.token_cutoff else nullcontext():
            yield sample | {"net_input": inputs}

    def _mark_inputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the token tensors of `inputs`, marked for cutoff except in their templates."""
        source_ids: set[int] = set()
        target_ids: set[int] = set()
        for directory in getattr(self.task, "directories", ()):
            source_ids.update(directory.source_prefix, directory.source_suffix)
            target_ids.update(directory.target_prefix)
        sides = {
            "src_tokens": (self.task.source_dictionary, source_ids),
            "prev_output_tokens": (self.task.target_dictionary, target_ids),
        }
        return {
            name: mark_tokens(inputs[name], self.token_cutoff, len(dictionary), reserved_ids)
            for name, (dictionary, reserved_ids) in sides.items()
            if name in inputs
        }

    def compute_output_loss(self, readout: Readout, target: Tensor) -> tuple[Tensor, Tensor]:
        if not self.rdrop_alpha:
            return super().compute_output_loss(readout, target)
        targets = target[target != self.padding_idx].repeat(2)
        return compute_rdrop_loss(readout, targets, self.eps, self.rdrop_alpha)


# `register_criterion` rejects a name that is taken, so these repeat its steps.
criterions.CRITERION_REGISTRY[_NAME] = RdropLabelSmoothedCrossEntropyCriterion
REGISTRIES["criterion"]["dataclass_registry"][_NAME] = RdropConfig
setattr(RdropLabelSmoothedCrossEntropyCriterion, "__dataclass", RdropConfig)
ConfigStore.instance().store(_NAME, RdropConfig(_name=_NAME), "criterion", provider="fairseq")
