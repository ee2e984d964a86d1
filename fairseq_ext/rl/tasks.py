"""The `policy_gradient` and `adversarial` tasks, which fine-tune a model for a sum of rewards."""

import math
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from fairseq import checkpoint_utils, tasks
from fairseq.dataclass import ChoiceEnum
from fairseq.logging import metrics
from fairseq.models import BaseFairseqModel
from fairseq.optim import FairseqOptimizer
from fairseq.tasks.language_modeling import LanguageModelingTask
from omegaconf import DictConfig

from fairseq_ext.checkpoints import DICTIONARY_FINGERPRINT_KEY, hash_dictionary, read_checkpoint
from fairseq_ext.corpus.folder import get_monolingual_path
from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag, option, override_defaults
from fairseq_ext.models.searcher import get_max_source_length
from fairseq_ext.rl import rewards
from fairseq_ext.rl.criterion import (
    ACCURACY_METRIC,
    Direction,
    MeanMetrics,
    PolicyGradientCriterion,
)
from fairseq_ext.rl.discriminators import POOLERS, Discriminator
from fairseq_ext.rl.monolingual import MonolingualSources
from fairseq_ext.tasks.translation import TranslationConfig, TranslationTask

_POSITIVE_OPTIONS = {"samples", "sample_temperature", "generator_turns"}
_POSITIVE_OPTIONS |= {"discriminator_dim", "discriminator_lr"}


@dataclass
class SamplingConfig(TranslationConfig):
    """The options that all policy-gradient tasks share."""

    samples: int = option(1, "number of sampled translations of each sentence")
    sample_temperature: float = option(0.5, "temperature of the policy that is sampled and trained")
    policy_weight: float = option(1.0, "weight of the policy gradient")
    teacher_forcing: float = option(1.0, "weight of --criterion on the parallel data")
    unnormalized_rewards: bool = option(False, "do not scale advantages to a mean square of 1")

    target_lm: str | None = option(None, "language model of the target language")
    lm_reward: float = option(0.01, "weight of a sample's log-probability under a language model")

    discriminator: ChoiceEnum(["none", *POOLERS]) = option(  # type: ignore[valid-type]
        "none", "architecture of the discriminator"
    )
    discriminator_reward: float = option(1.0, "weight of -log(1 - D)")
    discriminator_dim: int = option(64, "embedding dimension of the discriminator")
    discriminator_lr: float = option(0.001, "constant learning rate of the discriminator")
    discriminator_pretraining: int = option(300, "maximum discriminator pre-training updates")
    discriminator_accuracy: float = option(0.8, "accuracy at which pre-training ends early")
    generator_turns: int = option(1, "generator updates for each discriminator update")


@dataclass
class PolicyGradientConfig(SamplingConfig):
    bleu_reward: float = option(1.0, "weight of sentence BLEU, from 0 to 1")
    chrf_reward: float = option(0.0, "weight of sentence chrF, from 0 to 1")
    monolingual_sources: bool = option(False, "sample translations of the --source-mono text")


@tasks.register_task("policy_gradient", dataclass=PolicyGradientConfig)
class PolicyGradientTask(TranslationTask):
    """REINFORCE fine-tuning. With the default reward, sentence BLEU, it minimizes risk."""

    cfg: PolicyGradientConfig

    @classmethod
    def adapt_run(cls, cfg: DictConfig) -> None:
        """Validate and adjust the whole training config `cfg` before training starts."""
        if cfg.common.fp16 or cfg.common.memory_efficient_fp16 or cfg.common.amp:
            raise UserError(f"--task {cfg.task._name} cannot use --fp16 or --amp; use --bf16")
        if not cfg.checkpoint.finetune_from_model:
            raise UserError(
                f"--task {cfg.task._name} fine-tunes a trained model: pass --finetune-from-model"
            )
        cfg.task.validate_start = True
        # torch's DDP requires one forward pass per update, and a gradient for every parameter.
        cfg.distributed_training.ddp_backend = "legacy_ddp"

    def build_criterion(self, *args: Any, **kwargs: Any) -> PolicyGradientCriterion:
        inherited = {field.name for field in fields(TranslationConfig)}
        for name, value in self.cfg.items():
            if name in inherited or not isinstance(value, int | float):
                continue
            if not 0 <= value < math.inf or (name in _POSITIVE_OPTIONS and not value):
                bound = "above 0" if name in _POSITIVE_OPTIONS else "0 or more"
                raise UserError(f"{format_flag(name)} must be {bound}, not {value}")
        likelihood = super().build_criterion(*args, **kwargs)
        self.criterion = PolicyGradientCriterion(self, likelihood, self.build_directions())
        return self.criterion

    def build_directions(self) -> list[Direction]:
        """Return the directions to train, that of the run's model first."""
        # Only parallel sources have references, so the source would reveal a pair's class.
        reads_source = not self.cfg.monolingual_sources
        direction = self.build_direction(self, "target_lm", reads_source)
        if self.cfg.monolingual_sources:
            direction.sample_sources = self._load_monolingual_sources().sample_matching_lengths
        detokenize = self.data_directory.target.decode
        if self.cfg.bleu_reward:
            reward = partial(rewards.score_bleu, detokenize, self.tgt_dict.bleu_tokenizer)
            direction.rewards["bleu"] = self.cfg.bleu_reward, reward
        if self.cfg.chrf_reward:
            reward = partial(rewards.score_chrf, detokenize)
            direction.rewards["chrf"] = self.cfg.chrf_reward, reward
        if not direction.rewards:
            raise UserError(
                "there is no reward: pass --bleu-reward, --chrf-reward, --discriminator or "
                "--target-lm"
            )
        return [direction]

    def _load_monolingual_sources(self) -> MonolingualSources:
        cfg = self.cfg
        if cfg.bleu_reward or cfg.chrf_reward:
            raise UserError(
                "--monolingual-sources have no references: pass --bleu-reward 0 and --chrf-reward 0"
            )
        self.require_plain_data("--monolingual-sources")
        max_length = get_max_source_length([self.model])
        return MonolingualSources(
            self.data_directory, max_length, cfg.left_pad_source, "--source-mono"
        )

    def require_plain_data(self, method: str) -> None:
        """Raise UserError if `method`, which reads monolingual text, cannot build its sources."""
        data = self.data_directory
        if data.factors:
            raise UserError(
                f"{method} cannot read factors, as only the parallel text has tags: "
                "prepare the data without --factors"
            )
        if data.source_prefix or data.source_suffix or data.target_prefix:
            raise UserError(
                f"{method} cannot add the reserved symbols, such as language tokens, that "
                f"{data.path} uses: train on one language pair, or use `fairseq-ext backtranslate`"
            )

    def build_direction(
        self, task: TranslationTask, lm_option: str, reads_source: bool = True
    ) -> Direction:
        """Return the direction of `task`, with the rewards that need no reference.

        Args:
            lm_option: The option that holds the language model of the task's target language.
            reads_source: Whether the discriminator reads the source as well as the translation.
        """
        cfg = self.cfg
        direction = Direction(task.model)
        if str(cfg.discriminator) != "none":
            source_vocab_size = len(task.src_dict) if reads_source else None
            sizes = source_vocab_size, len(task.tgt_dict), cfg.discriminator_dim
            direction.discriminator = Discriminator(str(cfg.discriminator), *sizes)
            reward = partial(rewards.score_discriminator, direction.discriminator)
            direction.rewards["discriminator"] = cfg.discriminator_reward, reward
        if cfg.lm_reward and (path := getattr(cfg, lm_option)):
            model = _load_language_model(path, task, f"{format_flag(lm_option)} {path}")
            direction.rewards["lm"] = cfg.lm_reward, partial(rewards.score_language_model, model)
        return direction

    @cached_property
    def length_ratio(self) -> float:
        """The number of target tokens per source token in the training set."""
        dataset = self.dataset("train")
        return float(dataset.tgt_sizes.sum() / dataset.src_sizes.sum())

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        self.criterion.update_num = kwargs["update_num"]
        return super().train_step(*args, **kwargs)

    def optimizer_step(
        self, optimizer: FairseqOptimizer, model: BaseFairseqModel, update_num: int
    ) -> None:
        """Step only the scheduled parameters, because Adam moves one even on a zero gradient."""
        trains_discriminators = self.criterion.trains_discriminators
        discriminator_parameters = set(self.criterion.discriminators.parameters())
        for parameter in optimizer.params:
            if (parameter in discriminator_parameters) != trains_discriminators:
                parameter.grad = None
        scheduled_lr = optimizer.get_lr()
        generator_lr = scheduled_lr * self.criterion.turns.get_warmup_factor(update_num)
        optimizer.set_lr(self.cfg.discriminator_lr if trains_discriminators else generator_lr)
        super().optimizer_step(optimizer, model, update_num)
        optimizer.set_lr(scheduled_lr)
        if trains_discriminators and dist.is_initialized():
            # Synchronize the batch-norm statistics, of which a checkpoint stores only rank 0's.
            for buffer in self.criterion.discriminators.buffers():
                dist.broadcast(buffer, 0)

    def reduce_metrics(
        self, logs: list[dict[str, Any]], criterion: PolicyGradientCriterion
    ) -> None:
        means = MeanMetrics.log_means(logs)
        if ACCURACY_METRIC in means:
            criterion.turns.record_accuracy(means[ACCURACY_METRIC], criterion.update_num)
            metrics.log_scalar("loss", None, round=3)  # Otherwise fairseq warns and logs -1.
        else:
            super().reduce_metrics(logs, criterion.likelihood)


AdversarialConfig = override_defaults(
    PolicyGradientConfig,
    discriminator="cnn",
    bleu_reward=0.0,
    sample_temperature=1.0,  # Below 1, samples are short and the discriminator learns only length.
    samples=2,
    policy_weight=0.3,
)


@tasks.register_task("adversarial", dataclass=AdversarialConfig)
class AdversarialTask(PolicyGradientTask):
    """Adversarial training (Wu et al. 2018, Yang et al. 2018): a discriminator gives the reward."""


def _load_language_model(path: str, task: TranslationTask, label: str) -> BaseFairseqModel:
    """Load a frozen language model of `task`'s target language. Errors start with `label`."""
    state = read_checkpoint(path)
    cfg = state["cfg"]["task"]
    data = task.data_directory
    expected_data = get_monolingual_path(data.path, data.target_lang)
    remedy = f"train one with --task language_modeling on {expected_data}"
    if getattr(cfg, "_name", None) != "language_modeling":
        raise UserError(f"{label} is not a language model: {remedy}")
    # With a joint vocabulary, only the data directory's name identifies the language.
    if Path(cfg.data or "").name == get_monolingual_path(data.path, data.source_lang).name:
        raise UserError(f"{label} is a model of {data.source_lang}, not of {data.target_lang}")
    vocab_size = len(state["model"].get("decoder.embed_tokens.weight", task.tgt_dict))
    fingerprint = hash_dictionary(task.tgt_dict)
    if (
        vocab_size != len(task.tgt_dict)
        or state.get(DICTIONARY_FINGERPRINT_KEY, fingerprint) != fingerprint
    ):
        raise UserError(f"{label} has another vocabulary than {data.path}: {remedy}")
    if getattr(cfg, "add_bos_token", False):
        raise UserError(f"{label} was trained with --add-bos-token: train one without it")
    lm_task = LanguageModelingTask(cfg, task.tgt_dict)
    (model,), _ = checkpoint_utils.load_model_ensemble([path], task=lm_task, state=state)
    return model.eval().requires_grad_(False)
