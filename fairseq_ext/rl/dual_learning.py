"""The `dual` task: dual learning (He et al. 2016), or Dual-GAN with --discriminator."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from fairseq import checkpoint_utils, tasks
from omegaconf import II, OmegaConf

from fairseq_ext.checkpoints import (
    REVERSE_MODEL_KEY,
    State,
    read_checkpoint,
    require_direction,
    select_direction,
)
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.flags import option, override_defaults
from fairseq_ext.models.searcher import get_max_source_length
from fairseq_ext.rl.criterion import Direction
from fairseq_ext.rl.monolingual import MonolingualSources
from fairseq_ext.rl.rewards import score_reconstruction
from fairseq_ext.rl.tasks import PolicyGradientTask, SamplingConfig
from fairseq_ext.tasks.translation import TranslationConfig, TranslationTask


@dataclass
class DualConfig(SamplingConfig):
    reverse_model: str | None = option(None, "checkpoint that translates from target to source")
    source_lm: str | None = option(None, "language model of the source language")
    max_tokens: int | None = II("dataset.max_tokens")
    batch_size: int | None = II("dataset.batch_size")


# Two samples' reconstruction rewards differ about 30 times as much as their discriminator rewards.
# At weight 1 the discriminator never changes their ranking; at 15 its length bias dominates.
_DEFAULTS = {"samples": 2, "policy_weight": 0.3, "teacher_forcing": 0.4}


@tasks.register_task(
    "dual", dataclass=override_defaults(DualConfig, discriminator_reward=4.0, **_DEFAULTS)
)
class DualTask(PolicyGradientTask):
    def build_directions(self) -> list[Direction]:
        cfg = self.cfg
        self.require_plain_data("dual learning")
        if cfg.lm_reward >= 1:
            raise UserError(f"--lm-reward must be below 1 in dual learning, not {cfg.lm_reward}")
        if cfg.lm_reward and not (cfg.source_lm and cfg.target_lm):
            raise UserError("dual learning needs --source-lm and --target-lm, or --lm-reward 0")
        reverse_task = self._load_reverse_task()
        forward = self.build_direction(self, "target_lm")
        backward = self.build_direction(reverse_task, "source_lm")
        backward.is_reverse = True
        self._add_reconstruction(forward, self.data_directory, backward)
        self._add_reconstruction(backward, reverse_task.data_directory, forward)
        return [forward, backward]

    def _add_reconstruction(self, direction: Direction, data: DataFolder, other: Direction) -> None:
        """Make `direction` translate the monolingual text of `data`, and `other` reconstruct it."""
        cfg = self.cfg
        max_length = get_max_source_length([direction.model, other.model])
        flags = "--source-mono and --target-mono"
        sources = MonolingualSources(data, max_length, cfg.left_pad_source, flags)
        # The limits count samples, not sources, so that memory does not grow with --samples.
        max_tokens = cfg.max_tokens and max(cfg.max_tokens // cfg.samples, 1)
        batch_size = cfg.batch_size and max(cfg.batch_size // cfg.samples, 1)
        batches = sources.build_batches(max_tokens, batch_size)
        direction.sample_sources = partial(sources.sample_batch, batches)
        direction.reverse_model = other.model
        reward = partial(score_reconstruction, other.model, cfg.left_pad_source)
        direction.rewards["reconstruction"] = 1 - cfg.lm_reward, reward

    def _load_reverse_task(self) -> TranslationTask:
        """Return the target-to-source translation task, with --reverse-model as its model."""
        path = self.cfg.reverse_model
        if not path:
            raise UserError(
                f"dual learning needs --reverse-model, a checkpoint that translates "
                f"{self.cfg.target_lang} to {self.cfg.source_lang}"
            )
        values = {field.name: self.cfg[field.name] for field in fields(TranslationConfig)}
        values.update(source_lang=self.cfg.target_lang, target_lang=self.cfg.source_lang)
        task = TranslationTask.setup_task(TranslationConfig(**values))
        state = select_direction(read_checkpoint(path), task.data_directory)
        require_direction(
            state, task.data_directory, f"--reverse-model {path}", "train one the other way"
        )
        container: Any = OmegaConf.to_container(state["cfg"], enum_to_str=True)
        self._reverse_model_config = container["model"]
        checkpoint_utils.load_model_ensemble([path], task=task, state=state)
        return task

    def complete_checkpoint(self, state: State) -> None:
        """Add the reverse model's config to `state`. Its weights are in the criterion's state."""
        state["cfg"][REVERSE_MODEL_KEY] = self._reverse_model_config
