"""The criterion of the policy-gradient tasks, which wraps the user's --criterion.

The discriminators and the reverse model are its submodules. fairseq optimizes, synchronizes and
saves a criterion's parameters, so the run's model stays an ordinary translation model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from fairseq.criterions import FairseqCriterion
from fairseq.logging import metrics
from fairseq.models import BaseFairseqModel
from torch import Tensor, nn

from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.rl.discriminators import Discriminator
from fairseq_ext.rl.policy import (
    Batch,
    Policy,
    Samples,
    collate_pairs,
    collate_reconstruction,
    compute_advantages,
)
from fairseq_ext.rl.rewards import Reward
from fairseq_ext.rl.update_schedule import UpdateSchedule
from fairseq_ext.search.options import SearchOptions

if TYPE_CHECKING:
    from fairseq_ext.rl.tasks import PolicyGradientTask

ACCURACY_METRIC = "discriminator_accuracy"
_SUM_PREFIX = "sum of "
_COUNT_PREFIX = "count of "

_Output = tuple[Tensor, int, dict[str, Any]]  # loss, sample size, logging output


@dataclass
class Direction:
    """The model of one translation direction, and its training signals."""

    model: BaseFairseqModel
    rewards: dict[str, tuple[float, Reward]] = field(default_factory=dict)  # weight and function
    discriminator: Discriminator | None = None
    is_reverse: bool = False  # It reads the parallel data from target to source.
    # Maps the parallel batch's sources to the monolingual ones that are translated instead.
    sample_sources: Callable[[Tensor], Tensor] | None = None
    reverse_model: BaseFairseqModel | None = None  # learns to reconstruct the sources


class MeanMetrics(dict[str, Any]):
    """A logging output that holds means as sums and counts, which add up over batches and ranks."""

    def add(self, name: str, total: Tensor, count: Tensor | int) -> None:
        self[_SUM_PREFIX + name] = self.get(_SUM_PREFIX + name, 0) + total
        self[_COUNT_PREFIX + name] = self.get(_COUNT_PREFIX + name, 0) + count

    @staticmethod
    def log_means(logs: Sequence[dict[str, Any]]) -> dict[str, float]:
        """Log and return each metric's mean over the logging outputs `logs`."""
        means = {}
        for name in [k.removeprefix(_SUM_PREFIX) for k in logs[0] if k.startswith(_SUM_PREFIX)]:
            total = float(sum(log[_SUM_PREFIX + name] for log in logs))
            count = float(sum(log[_COUNT_PREFIX + name] for log in logs))
            means[name] = total / (count or 1)
            metrics.log_scalar(name, means[name], count, round=3)
        return means


class PolicyGradientCriterion(FairseqCriterion):
    """Checkpoints store the names of this class and of its submodules, such as `turns`."""

    def __init__(
        self, task: PolicyGradientTask, likelihood: FairseqCriterion, directions: list[Direction]
    ) -> None:
        super().__init__(task)
        cfg = self.cfg = task.cfg
        self.likelihood = likelihood
        self.directions = directions
        self.reverse = next((d.model for d in directions if d.is_reverse), None)
        self.discriminators = nn.ModuleList(d.discriminator for d in directions if d.discriminator)
        self.turns = UpdateSchedule(
            cfg.discriminator_pretraining, cfg.discriminator_accuracy, cfg.generator_turns
        )
        self.update_num = 0  # set by the task

    @property
    def trains_discriminators(self) -> bool:
        return bool(self.discriminators) and self.turns.is_discriminator_update(self.update_num)

    def forward(self, model: BaseFairseqModel, sample: Batch, reduce: bool = True) -> _Output:
        if not self.training:
            return self.likelihood(model, sample, reduce)
        means = MeanMetrics()
        step = self._step_discriminator if self.trains_discriminators else self._step_generator
        outputs = []
        for direction in self.directions:
            batch = sample
            if direction.is_reverse:
                source = sample["net_input"]["src_tokens"]
                batch = collate_pairs(sample["target"], source, self.cfg.left_pad_source)
            outputs.append(step(direction, batch, means))
        _, sample_size, log = outputs[0]  # The logged `loss` and `ppl` are the first direction's.
        return torch.stack([loss for loss, _, _ in outputs]).sum(), sample_size, log | means

    def logging_outputs_can_be_summed(self) -> bool:
        return self.likelihood.logging_outputs_can_be_summed()

    def _step_discriminator(
        self, direction: Direction, batch: Batch, means: MeanMetrics
    ) -> _Output:
        """Return the loss of classifying the references against one sample for each source."""
        assert direction.discriminator is not None
        source = batch["net_input"]["src_tokens"]
        human = batch["target"]
        # A discriminator that reads sources must see the same ones in both classes.
        if direction.sample_sources is not None and direction.discriminator.source is None:
            source = direction.sample_sources(source).to(source.device)
        direction.model.eval()
        generated = self._build_policy(direction).sample(source, 1, _generate_seed(), human).target
        loss, is_correct = direction.discriminator.compute_loss(source, human, generated)
        means.add(ACCURACY_METRIC, is_correct.sum(), len(is_correct))
        means.add("discriminator_loss", loss.detach(), len(is_correct))
        return loss, len(is_correct), {"ntokens": batch["ntokens"], "nsentences": len(source)}

    def _step_generator(self, direction: Direction, batch: Batch, means: MeanMetrics) -> _Output:
        """Return the weighted sum of the teacher-forcing, REINFORCE and reconstruction losses."""
        cfg = self.cfg
        likelihood_loss, sample_size, log = self.likelihood(direction.model, batch)
        source = batch["net_input"]["src_tokens"]
        reference = batch["target"]
        if direction.sample_sources is not None:
            source = direction.sample_sources(source).to(source.device)
            reference = None

        # Dropout is off so that the samples and the gradient come from the same policy.
        modules = nn.ModuleList([self, *(d.model for d in self.directions)])
        modules.eval()
        policy = self._build_policy(direction)
        samples = policy.sample(source, cfg.samples, _generate_seed(), reference)
        rewards = self._compute_rewards(direction, samples, means).view(-1, cfg.samples)
        loss = cfg.teacher_forcing * likelihood_loss
        if cfg.policy_weight:
            advantages = compute_advantages(rewards, not cfg.unnormalized_rewards)
            loss = loss + cfg.policy_weight * policy.compute_loss(samples, advantages)
        modules.train()

        if direction.reverse_model is not None:
            reconstruction = collate_reconstruction(samples, cfg.left_pad_source)
            weight = direction.rewards["reconstruction"][0] / cfg.samples
            loss = loss + weight * self.likelihood(direction.reverse_model, reconstruction)[0]
        return loss, sample_size, log

    @torch.no_grad()
    def _compute_rewards(
        self, direction: Direction, samples: Samples, means: MeanMetrics
    ) -> Tensor:
        prefix = "reverse_" if direction.is_reverse else ""
        count = len(samples.target)
        total = torch.zeros(count, device=samples.target.device)
        for name, (weight, compute_reward) in direction.rewards.items():
            reward = compute_reward(samples)
            total += weight * reward
            if len(direction.rewards) > 1:
                means.add(f"{prefix}{name}_reward", reward.sum(), count)
        means.add(f"{prefix}reward", total.sum(), count)
        expected_length = (samples.source != PAD).sum() * self._get_length_ratio(direction)
        means.add(f"{prefix}length_ratio", (samples.target != PAD).sum(), expected_length)
        return total

    def _get_length_ratio(self, direction: Direction) -> float:
        return self.task.length_ratio ** (-1 if direction.is_reverse else 1)

    def _build_policy(self, direction: Direction) -> Policy:
        # A batch takes as many steps as its longest sample, so the length limit is tight.
        options = SearchOptions(
            temperature=self.cfg.sample_temperature,
            max_len_a=1.5 * self._get_length_ratio(direction),
            max_len_b=10,
        )
        prefix_length = len(self.task.data_directory.target_prefix)
        return Policy(direction.model, options, self.cfg.left_pad_source, prefix_length)


def _generate_seed() -> int:
    """Sample a seed from numpy's generator, which is seeded for each batch of each update."""
    return int(np.random.randint(1 << 31))
