"""Restore the state that fairseq loses on a resume, and reset what it leaks into a new run."""

import logging
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.logging import metrics
from omegaconf import DictConfig

from fairseq_ext.checkpoints import State, read_checkpoint
from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag
from fairseq_ext.training.checkpointing import (
    LAST_CHECKPOINT,
    get_checkpoint_path,
    keep_best_checkpoints,
)
from fairseq_ext.training.console import is_hydra_run
from fairseq_ext.training.trainer import Trainer

logger = logging.getLogger(__name__)


def reset_function_state(command: ModuleType) -> None:
    """Clear the best score and the early-stopping state, which fairseq keeps on its functions."""
    vars(checkpoint_utils.save_checkpoint).pop("best", None)
    command.should_stop_early.__dict__ = {}


def load_checkpoint(
    original: Callable, cfg: DictConfig, trainer: Trainer, **kwargs: Any
) -> tuple[State | None, EpochBatchIterator]:
    """Load the checkpoint that `cfg` selects, replacing `checkpoint_utils.load_checkpoint`.

    This also restores the clock and the early-stopping state, and takes the scheduler step that
    followed the save.
    """
    finetune_from_model = cfg.finetune_from_model
    last_path = get_checkpoint_path(cfg, "last", trainer.checkpoint_suffix)
    if last_path.exists():
        # fairseq rejects it beside --restore-file and --reset-*, even where it would not be read.
        cfg.finetune_from_model = None
    try:
        extra_state, epoch_iterator = original(cfg, trainer, **kwargs)
    finally:
        cfg.finetune_from_model = finetune_from_model

    if clock := metrics.get_meter("default", "wall"):
        # A distributed run saves its time as a tensor.
        clock.start_time = time.perf_counter() - float(trainer.cumulative_training_time())
    if trainer.get_num_updates() == 0:  # a new run, fine-tuning or --reset-optimizer
        return extra_state, epoch_iterator
    if not cfg.reset_meters:
        trainer.early_stopping_state.update(extra_state.get("patience", {}))
        _restore_newer_best_score(cfg, trainer)
    score = extra_state.get("val_loss")
    is_plain_resume = cfg.restore_file == LAST_CHECKPOINT and not cfg.reset_meters
    if cfg.keep_best_checkpoints > 0 and is_plain_resume and last_path.exists():
        # The run may have been killed before it copied this checkpoint to the best ones.
        keep_best_checkpoints(cfg, trainer, epoch_iterator, score, str(last_path))
    is_epoch_start = epoch_iterator.iterations_in_epoch == 0
    if is_epoch_start and not (cfg.reset_dataloader or cfg.reset_lr_scheduler):
        trainer.lr_step(epoch_iterator.epoch - 1, score)
    return extra_state, epoch_iterator


def _restore_newer_best_score(cfg: DictConfig, trainer: Trainer) -> None:
    """Take the score of a checkpoint_best.pt that a killed save wrote before checkpoint_last.pt."""
    try:
        best = read_checkpoint(get_checkpoint_path(cfg, "best", trainer.checkpoint_suffix))
    except UserError:
        return
    is_newer = best["optimizer_history"][-1]["num_updates"] > trainer.get_num_updates()
    if is_newer and best["cfg"].checkpoint.best_checkpoint_metric == cfg.best_checkpoint_metric:
        checkpoint_utils.save_checkpoint.best = best["extra_state"]["best"]


def has_reached_limit(trainer: Trainer) -> bool:
    """Return whether a resumed run is finished. fairseq checks only after one more update."""
    cfg = trainer.cfg
    hours = trainer._previous_training_time / 3600
    limits = [
        ("optimization", "max_update", trainer.get_num_updates()),
        ("checkpoint", "patience", trainer.early_stopping_state.get("num_runs", 0)),
        ("optimization", "stop_time_hours", hours),
    ]
    for section, key, value in limits:
        limit = cfg[section][key]
        if 0 < limit <= value and trainer.get_num_updates() > 0:
            option = f"{section}.{key}=" if is_hydra_run() else f"{format_flag(key)} "
            logger.info("this run has reached %s%s: raise it to continue training", option, limit)
            return True
    return False
