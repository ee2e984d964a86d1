from dataclasses import dataclass, field

from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
)


@dataclass
class ConfidencePenaltyConfig(LabelSmoothedCrossEntropyCriterionConfig):
    entropy_weight: float = field(default=0.1, metadata={"help": "weight of the entropy bonus"})


@register_criterion("confidence_penalty", dataclass=ConfidencePenaltyConfig)
class ConfidencePenaltyCriterion(LabelSmoothedCrossEntropyCriterion):
    """Cross-entropy minus the weighted entropy of the predicted distributions."""

    def __init__(self, task, sentence_avg, label_smoothing, entropy_weight):
        super().__init__(task, sentence_avg, label_smoothing)
        self.entropy_weight = entropy_weight

    def compute_loss(self, model, net_output, sample, reduce=True):
        loss, nll_loss = super().compute_loss(model, net_output, sample, reduce)
        log_probs, target = self.get_lprobs_and_target(model, net_output, sample)  # [N, V], [N]
        log_probs = log_probs[target != self.padding_idx]
        entropy = -(log_probs.exp() * log_probs).sum()
        return loss - self.entropy_weight * entropy, nll_loss
