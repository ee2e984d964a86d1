"""fairseq's two cross-entropy criteria, on the fused output loss where the model allows it.

They keep fairseq's class names, which checkpoints record, so a run resumes with or without this
plugin.
"""

import functools
import logging
import math
from typing import Any

import torch
from fairseq import criterions
from fairseq.criterions import cross_entropy, label_smoothed_cross_entropy
from fairseq.logging import metrics
from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_ext.models.fast_path import find_replaced_method, is_package_class, is_user_function
from fairseq_ext.models.rnn.reconstructor import Reconstruction
from fairseq_ext.ops.softmax import Readout, compute_cross_entropy

logger = logging.getLogger(__name__)

Sample = dict[str, Any]
Loss = tuple[Tensor, int, dict[str, Any]]


@functools.cache
def _log_fallback(reason: str) -> None:
    logger.info("training on fairseq's own code: the fast path lacks %s", reason)


def find_unsupported_feature(
    criterion: FusedLoss, model: BaseFairseqModel, sample: Sample
) -> str | None:
    """Describe what makes fairseq's own loss run on `sample`, or return None if nothing does."""
    criterion_type = type(criterion)
    if not is_package_class(criterion_type):
        return f"the subclass {criterion_type.__name__}"
    # A `forward` on the instance runs in any case: it is the caller of this function.
    if method := find_replaced_method(criterion_type, [criterion], ignored={"forward"}):
        return f"a replaced {criterion_type.__name__}.{method}"
    if is_user_function(label_smoothed_cross_entropy.label_smoothed_nll_loss):
        return "a replaced label_smoothed_nll_loss"
    if not hasattr(model, "readout"):  # `model` may be a data-parallel wrapper
        return "this architecture"
    if getattr(criterion, "report_accuracy", False):
        return "--report-accuracy"
    if getattr(criterion, "ignore_prefix_size", 0):
        return "--ignore-prefix-size"
    inputs = sample["net_input"]
    if not inputs.keys() <= {"src_tokens", "src_lengths", "prev_output_tokens"}:
        return "this task"
    decoder_input = inputs.get("prev_output_tokens", inputs["src_tokens"])
    padding_index = criterion.padding_idx
    if not torch.equal(decoder_input == padding_index, sample["target"] == padding_index):
        return "a target whose padding differs from the decoder input's"
    return model.find_unsupported_feature()


class FusedLoss:
    """A mixin that gives one of fairseq's cross-entropy criteria the fused output loss.

    A reconstructor adds its loss on the source, with the same smoothing and uniform weights.
    """

    eps: float = 0.0
    padding_idx: int
    sentence_avg: bool

    def forward(self, model: BaseFairseqModel, sample: Sample, reduce: bool = True) -> Loss:
        feature = find_unsupported_feature(self, model, sample) if reduce else "unreduced losses"
        if feature is None:
            return self.compute_fused_loss(model, sample)
        _log_fallback(feature)
        return self.compute_unfused_loss(model, sample, reduce)

    def compute_unfused_loss(self, model: BaseFairseqModel, sample: Sample, reduce: bool) -> Loss:
        """Return what `forward` does, from the logits and with fairseq's code."""
        # A copy, because fairseq's R-Drop duplicates the batch in place.
        sample = sample | {"net_input": dict(sample["net_input"])}
        result = super().forward(model, sample, reduce)  # type: ignore[misc]
        if reduce and hasattr(model, "reconstructor"):
            reconstruction = model(**sample["net_input"], reconstruct=True)
            return self._add_reconstruction_loss(result, model, reconstruction)
        return result

    def compute_fused_loss(self, model: BaseFairseqModel, sample: Sample) -> Loss:
        """Return what `forward` does, for a criterion and model that the fast path supports."""
        reconstruction = None
        if hasattr(model, "reconstructor"):
            reconstruction = model(**sample["net_input"], reconstruct=True)
            readout = reconstruction.translation
        else:
            readout = model(**sample["net_input"], readout=True)
        loss, nlls = self.compute_output_loss(readout, sample["target"])
        sentence_count = len(sample["target"])
        sample_size = sentence_count if self.sentence_avg else sample["ntokens"]
        log = {
            "loss": loss.detach(),
            "nll_loss": nlls.sum(),
            "ntokens": sample["ntokens"],
            "nsentences": sentence_count,
            "sample_size": sample_size,
        }
        if reconstruction is None:
            return loss, sample_size, log
        return self._add_reconstruction_loss((loss, sample_size, log), model, reconstruction)

    def compute_output_loss(self, readout: Readout, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss and each token's NLL, for the padded `target` [B, T]."""
        return compute_cross_entropy(readout, target[target != self.padding_idx], self.eps)

    def _add_reconstruction_loss(
        self, result: Loss, model: BaseFairseqModel, reconstruction: Reconstruction
    ) -> Loss:
        loss, sample_size, log = result
        _, readout, source_tokens = reconstruction
        source_loss, source_nlls = compute_cross_entropy(readout, source_tokens, self.eps)
        loss = loss + model.reconstruction_weight * source_loss
        source_log = {"source_nll": source_nlls.sum(), "source_tokens": len(source_nlls)}
        # fairseq's `cross_entropy` logs no separate NLL.
        log = {"nll_loss": log["loss"], **log, "loss": loss.detach(), **source_log}
        return loss, sample_size, log

    @classmethod
    def reduce_metrics(cls, logs: list[dict[str, Any]]) -> None:
        tokens = sum(log.get("source_tokens", 0) for log in logs)
        if not tokens:
            super().reduce_metrics(logs)  # type: ignore[misc]
            return
        # This criterion computes perplexity from `nll_loss`, which excludes the reconstruction.
        label_smoothed_cross_entropy.LabelSmoothedCrossEntropyCriterion.reduce_metrics(logs)
        reconstruction_nll = sum(log["source_nll"] for log in logs) / tokens / math.log(2)
        metrics.log_scalar("reconstruction_nll", reconstruction_nll, tokens, round=3)


class CrossEntropyCriterion(FusedLoss, cross_entropy.CrossEntropyCriterion):
    pass


class LabelSmoothedCrossEntropyCriterion(
    FusedLoss, label_smoothed_cross_entropy.LabelSmoothedCrossEntropyCriterion
):
    pass


criterions.CRITERION_REGISTRY.update(
    cross_entropy=CrossEntropyCriterion,
    label_smoothed_cross_entropy=LabelSmoothedCrossEntropyCriterion,
)
