"""Which checkpoints a run writes and keeps: those of --save-interval-updates, and the best N."""

import copy
import filecmp
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.file_io import PathManager
from omegaconf import DictConfig

lazy from fairseq_ext.training.trainer import Trainer

LAST_CHECKPOINT = "checkpoint_last.pt"  # also the default of --restore-file


def get_checkpoint_path(cfg: DictConfig, name: str, suffix: str | None = None) -> Path:
    """Return the path of the "last" or "best" checkpoint. `cfg` is the `checkpoint` section."""
    return Path(cfg.save_dir, f"checkpoint_{name}{suffix or cfg.checkpoint_suffix or ''}.pt")


def is_update_checkpoint_due(cfg: DictConfig, update_count: int) -> bool:
    """Return whether --save-interval-updates saves after `update_count` updates."""
    interval = cfg.checkpoint.save_interval_updates
    first_update = max(cfg.dataset.validate_after_updates, 1)
    return interval > 0 and update_count >= first_update and update_count % interval == 0


def save_checkpoint(
    original: Callable,
    cfg: DictConfig,
    trainer: Trainer,
    epoch_iterator: EpochBatchIterator,
    score: float | None,
) -> str | None:
    """Write the checkpoints that are due, replacing `checkpoint_utils.save_checkpoint`.

    At the end of an epoch fairseq omits the update checkpoint in favor of the epoch checkpoint,
    even if --no-epoch-checkpoints or --save-interval omits that one too.
    """
    if score is None:  # Validation has checked the weights of any other save.
        trainer.divergence_detector.check_last_update()
    if cfg.no_epoch_checkpoints or epoch_iterator.epoch % cfg.save_interval != 0:
        epoch_iterator = _MidEpochIterator(epoch_iterator)
    if cfg.keep_best_checkpoints <= 0:
        return original(cfg, trainer, epoch_iterator, score)
    cfg_without_best = copy.deepcopy(cfg)
    cfg_without_best.keep_best_checkpoints = -1
    saved_path = original(cfg_without_best, trainer, epoch_iterator, score)
    return keep_best_checkpoints(cfg, trainer, epoch_iterator, score, saved_path)


class _MidEpochIterator:
    """A proxy for an epoch iterator that never reports the end of the epoch."""

    def __init__(self, epoch_iterator: EpochBatchIterator) -> None:
        self._epoch_iterator = epoch_iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._epoch_iterator, name)

    def end_of_epoch(self) -> bool:
        return False


@dataclass(frozen=True)
class _ScoredCheckpoint:
    """A file named as fairseq names it: checkpoint.best_{metric}_{score}{tie_index}{suffix}.pt."""

    path: Path
    score: float  # rounded to three decimals
    tie_index: int  # increases among checkpoints with the same score


def keep_best_checkpoints(
    cfg: DictConfig,
    trainer: Trainer,
    epoch_iterator: EpochBatchIterator,
    score: float | None,
    saved_path: str | None,
) -> str | None:
    """Keep the --keep-best-checkpoints files with the best scores, preferring the newer of a tie.

    fairseq saves only a score that beats its worst file, even while it has too few files. It also
    overwrites ties at random, and cannot parse a negative score or a suffix with an underscore.
    `saved_path` is a file that already holds the current state, if there is one.
    """
    writes_files = not cfg.no_save and trainer.should_save_checkpoint_on_current_rank
    if not writes_files or score is None or not math.isfinite(score):
        return saved_path
    directory = Path(cfg.save_dir)
    prefix = f"checkpoint.best_{cfg.best_checkpoint_metric}_"
    suffix = f"{trainer.checkpoint_suffix}.pt"
    pattern = re.compile(rf"{re.escape(prefix)}(-?\d+\.\d{{3}})(\d+){re.escape(suffix)}")
    existing = [
        _ScoredCheckpoint(path, float(match[1]), int(match[2]))
        for path in directory.iterdir()
        if (match := pattern.fullmatch(path.name))
    ]
    score_text = f"{score:.3f}"
    ties = [checkpoint for checkpoint in existing if checkpoint.score == float(score_text)]
    source = saved_path if saved_path and Path(saved_path).exists() else None
    if source and any(filecmp.cmp(source, tie.path, shallow=False) for tie in ties):
        return saved_path
    tie_index = max((checkpoint.tie_index + 1 for checkpoint in ties), default=0)
    path = directory / f"{prefix}{score_text}{tie_index}{suffix}"
    candidate = _ScoredCheckpoint(path, float(score_text), tie_index)

    sign = -1 if cfg.maximize_best_checkpoint_metric else 1
    ranking = sorted(
        [*existing, candidate],
        key=lambda checkpoint: (sign * checkpoint.score, -checkpoint.tie_index),
    )
    if candidate in ranking[: cfg.keep_best_checkpoints]:
        if source:
            PathManager.copy(source, str(path), overwrite=True)
        else:
            saved_path = write_scored_checkpoint(trainer, path, epoch_iterator.state_dict(), score)
    for checkpoint in ranking[cfg.keep_best_checkpoints :]:
        checkpoint.path.unlink(missing_ok=True)
    return saved_path


def write_scored_checkpoint(
    trainer: Trainer, path: Path, iterator_state: dict[str, Any], score: float
) -> str | None:
    """Write one checkpoint, with the extra state that `checkpoint_utils.save_checkpoint` adds."""
    extra_state = {"train_iterator": iterator_state, "val_loss": score}
    if hasattr(trainer.task, "get_checkpoint_dict"):
        extra_state.update(trainer.task.get_checkpoint_dict())
    extra_state["best"] = checkpoint_utils.save_checkpoint.best
    return trainer.save_checkpoint(str(path), extra_state)
