"""What a fine-tuning run takes from --finetune-from-model: architecture, weights and score."""

import os
from argparse import Namespace
from dataclasses import dataclass, fields
from types import ModuleType
from typing import Any

from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel, register_model
from fairseq.trainer import Trainer
from omegaconf import DictConfig, OmegaConf, flag_override

from fairseq_ext.checkpoints import (
    REVERSE_MODEL_KEY,
    State,
    read_checkpoint,
    require_direction,
    select_direction,
)
from fairseq_ext.config.schema import PRETRAINED
from fairseq_ext.corpus.factors.factor_set import FACTORS_FILE
from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag, option, split_path_list
from fairseq_ext.training import parent_model
from fairseq_ext.training.checkpointing import get_checkpoint_path, write_scored_checkpoint
from fairseq_ext.training.memory import check_memory

# The defaults of `optimization.lr: []`. A published model needs the lower one.
_SMALL_MODEL_LEARNING_RATE = 5e-4
_LARGE_MODEL_LEARNING_RATE = 5e-5
_MIN_LARGE_MODEL_PARAMETERS = 30_000_000


@dataclass
class PretrainedConfig(FairseqDataclass):
    """The options that may differ from the checkpoint's model. None keeps the stored value."""

    dropout: float | None = option(None, "dropout probability, in place of the checkpoint's")
    attention_dropout: float | None = option(None, "dropout on a Transformer's attention weights")
    activation_dropout: float | None = option(None, "dropout after a Transformer's activation")


@register_model(PRETRAINED, dataclass=PretrainedConfig)
class PretrainedModel(BaseFairseqModel):
    """A placeholder architecture, which `resolve_pretrained_model` replaces."""


def resolve_pretrained_model(cfg: DictConfig) -> None:
    """If `cfg` names no architecture, use that of the last checkpoint or --finetune-from-model.

    An empty `optimization.lr` is filled in from the same checkpoint.
    """
    if not cfg.optimization.lr:
        _resolve_learning_rate(cfg)
    if cfg.get("model") is not None and getattr(cfg.model, "_name", None) != PRETRAINED:
        return
    if not cfg.checkpoint.finetune_from_model:
        raise UserError("no model: pass --arch NAME (with Hydra, model=NAME)")
    last_path = get_checkpoint_path(cfg.checkpoint, "last")
    path = last_path if last_path.exists() else cfg.checkpoint.finetune_from_model
    state = read_checkpoint(path, memory_map=True)
    stored_cfg = state["cfg"]
    is_reversed = cfg.task.get("source_lang") == getattr(stored_cfg.task, "target_lang", "")
    sections: Any = OmegaConf.to_container(stored_cfg, enum_to_str=True)
    model = (is_reversed and sections.get(REVERSE_MODEL_KEY)) or sections["model"]
    options = vars(model) if isinstance(model, Namespace) else model
    _override_dropout(options, cfg.get("model"))
    if parent_model.PLAIN_TABLE_KEY in state["model"] and _has_factors(cfg):
        options.update(factor_combine="sum", factor_embed_dim=None)
    with flag_override(cfg, ["allow_objects", "struct"], [True, False]):
        cfg.model = model


def _has_factors(cfg: DictConfig) -> bool:
    paths = split_path_list(str(getattr(cfg.task, "data", None) or ""), os.pathsep)
    return any((path / FACTORS_FILE).exists() for path in paths)


def _resolve_learning_rate(cfg: DictConfig) -> None:
    """Set the learning rate to that of the run so far, or else by the size of the parent model."""
    last_path = get_checkpoint_path(cfg.checkpoint, "last")
    rates = [_SMALL_MODEL_LEARNING_RATE]
    if last_path.exists():
        rates = list(read_checkpoint(last_path, memory_map=True)["cfg"].optimization.lr)
    elif cfg.checkpoint.finetune_from_model:
        weights = read_checkpoint(cfg.checkpoint.finetune_from_model, memory_map=True)["model"]
        sizes = {weight.data_ptr(): weight.numel() for weight in weights.values()}  # tied ones once
        if sum(sizes.values()) >= _MIN_LARGE_MODEL_PARAMETERS:
            rates = [_LARGE_MODEL_LEARNING_RATE]
    for section in cfg.optimization, cfg.optimizer, cfg.lr_scheduler:
        if getattr(section, "lr", None) is not None:  # The last two hold copies.
            section.lr = rates


def _override_dropout(stored: dict[str, Any], overrides: DictConfig | Namespace | None) -> None:
    for name in (field.name for field in fields(PretrainedConfig) if field.name != "_name"):
        probability = getattr(overrides, name, None)
        if probability is None:
            continue
        if name not in stored:
            raise UserError(
                f"the checkpoint's architecture has no {format_flag(name)}; leave it out"
            )
        if not 0 <= probability < 1:
            raise UserError(
                f"{format_flag(name)} must be at least 0 and below 1, not {probability}"
            )
        if name == "dropout":
            # A recurrent model may have stored the options that default to --dropout as numbers.
            for key, value in stored.items():
                if key.endswith(("_dropout_in", "_dropout_out")) and value == stored[name]:
                    stored[key] = probability
        stored[name] = probability


def prepare_initial_state(state: State, trainer: Trainer, filename: str) -> State:
    """Return what `trainer` loads from `state`, the content of --finetune-from-model `filename`."""
    check_memory(trainer)
    data_directory = trainer.task.data_directory
    state = select_direction(state, data_directory)
    state.pop("last_optimizer_state", None)  # unused, and twice the size of the weights
    related_languages = getattr(trainer.cfg.task, "related_languages", None)
    state = parent_model.extend_vocabulary(state, data_directory, related_languages)
    state = parent_model.add_factor_weights(state, data_directory, trainer.get_model())
    # fairseq keeps the stored training time, which would count against --stop-time-hours.
    state = state | {"extra_state": state["extra_state"] | {"previous_training_time": 0}}
    if not getattr(trainer.cfg.task, "validate_start", False):
        return state
    advice = "swap --source-lang and --target-lang, or name another"
    require_direction(state, data_directory, f"--finetune-from-model {filename}", advice)
    return state | {"criterion": trainer.get_criterion().state_dict()}  # as it was initialized


def validate_initial_model(
    command: ModuleType, trainer: Trainer, epoch_iterator: EpochBatchIterator
) -> None:
    """With --validate-start, save the initial model as checkpoint_best.pt, with its score.

    `command` is the module of fairseq's training loop.
    """
    cfg = trainer.cfg
    is_enabled = getattr(cfg.task, "validate_start", False) and not cfg.dataset.disable_validation
    if not is_enabled or trainer.get_num_updates() > 0:
        return
    subsets = cfg.dataset.valid_subset.split(",")
    score = command.validate(cfg, trainer, trainer.task, epoch_iterator, subsets)[0]
    command.should_stop_early(cfg, score)
    checkpoint_utils.save_checkpoint.best = score
    if not cfg.checkpoint.no_save:
        path = get_checkpoint_path(cfg.checkpoint, "best", trainer.checkpoint_suffix)
        iterator_state = {"version": 2, "epoch": 1, "iterations_in_epoch": 0, "shuffle": True}
        trainer.consolidate_optimizer()  # fairseq requires it before any save.
        write_scored_checkpoint(trainer, path, iterator_state, score)
