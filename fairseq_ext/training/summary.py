"""The lines with which a training run starts and ends."""

from collections.abc import Iterator
from pathlib import Path

import torch
from fairseq import checkpoint_utils
from fairseq.trainer import Trainer
from omegaconf import DictConfig
from tqdm import tqdm

from fairseq_ext.config.schema import PACKAGE
from fairseq_ext.training.checkpointing import get_checkpoint_path
from fairseq_ext.training.console import is_sweep_job
from fairseq_ext.training.metrics_log import count_parameters
from fairseq_ext.training.run_directory import LOG_FILE
from fairseq_ext.training.trainer import is_multilingual
from fairseq_ext.utils.progress import format_command


def get_best_score() -> float | None:
    """Return the validation score of checkpoint_best.pt, or None before there is one."""
    return getattr(checkpoint_utils.save_checkpoint, "best", None)


def format_score(metric: str, score: float) -> str:
    return f"{metric} {score:.2f}"


def format_best_score(cfg: DictConfig) -> str:
    """Return text such as "best bleu 21.30", or "" before the first validation."""
    if (score := get_best_score()) is None:
        return ""
    return f"best {format_score(cfg.checkpoint.best_checkpoint_metric, score)}"


def describe_start(trainer: Trainer) -> Iterator[str]:
    """Yield one line each on the data, the model and the run directory."""
    cfg = trainer.cfg
    if data := getattr(cfg.task, "data", None):
        yield f"data:  {data} ({_describe_data(trainer)})"

    hardware = f"{torch.get_num_threads()} CPU thread{'s' if torch.get_num_threads() > 1 else ''}"
    if trainer.cuda:
        hardware = torch.cuda.get_device_name()
    if trainer.data_parallel_world_size > 1:
        hardware += f" in each of {trainer.data_parallel_world_size} processes"
    architecture = getattr(cfg.model, "_name", None) or type(trainer.get_model()).__name__
    yield f"model: {architecture}, {count_parameters(trainer):,} parameters, on {hardware}"

    if not cfg.checkpoint.no_save:
        yield f"log:   {Path(cfg.checkpoint.save_dir, LOG_FILE)}"
    if update_count := trainer.get_num_updates():
        fields = f"resuming after update {update_count:,}", format_best_score(cfg)
        yield ", ".join(filter(None, fields))
    elif cfg.checkpoint.finetune_from_model:
        yield f"starting from {cfg.checkpoint.finetune_from_model}"


def _describe_data(trainer: Trainer) -> str:
    task = trainer.task
    size = f"{len(task.dataset(trainer.cfg.dataset.train_subset)):,} training examples"
    if not (directory := getattr(task, "data_directory", None)):
        return size
    if is_multilingual(task):
        return f"{len(task.directories)} directions, {size}"
    return f"{directory.source_lang} to {directory.target_lang}, {size}"


def describe_end(trainer: Trainer, has_trained: bool) -> Iterator[str]:
    """Yield the outcome, the best score with its checkpoint, and the commands to run next.

    Args:
        has_trained: Whether this process made an update. It makes none in a finished run.
    """
    cfg = trainer.cfg
    seconds = trainer.cumulative_training_time() if has_trained else trainer._previous_training_time
    length = f"{trainer.get_num_updates():,} updates in {tqdm.format_interval(float(seconds))}"
    stale_count = trainer.early_stopping_state.get("num_runs", 0)
    limits = cfg.optimization
    has_updates_left = trainer.get_num_updates() < limits.max_update
    if has_updates_left and 0 < limits.stop_time_hours <= float(seconds) / 3600:
        yield f"stopped at the time limit: {length}, of {limits.max_update:,} planned"
        yield "to continue, set stop_time_hours to 0 (with Hydra, optimization.stop_time_hours=0)"
    elif not has_trained:
        yield f"already finished: {length}"
    elif 0 < cfg.checkpoint.patience <= stale_count:
        metric = cfg.checkpoint.best_checkpoint_metric
        validations = f"{stale_count} validation{'s' if stale_count > 1 else ''}"
        yield f"stopped early: {length}; {metric} did not improve in {validations}"
    else:
        yield f"finished: {length}"

    best_score = format_best_score(cfg)
    name = "best" if best_score else "last"
    checkpoint = get_checkpoint_path(cfg.checkpoint, name, trainer.checkpoint_suffix)
    if cfg.checkpoint.no_save or not checkpoint.is_file():
        yield f"{best_score or 'no validation score'}; no checkpoint was saved"
        return
    yield f"{best_score or 'last checkpoint'}: {checkpoint}"
    if getattr(trainer.task, "data_directory", None) and not is_sweep_job():
        report_command = build_command("report", checkpoint.parent, cfg.common.user_dir)
        yield "to translate with it, and to score the run:"
        yield f"  {format_command(*_build_translate_command(trainer, checkpoint))}"
        yield f"  {format_command(*report_command)}"


def build_command(name: str, directory: Path, user_dir: str | None) -> list[str | Path]:
    """Return the words of `fairseq-ext NAME DIRECTORY`, with the run's plugin `user_dir`."""
    words: list[str | Path] = ["fairseq-ext", name, directory]
    if user_dir and Path(user_dir).name != PACKAGE:
        words += ["--user-dir", Path(user_dir)]
    return words


def _build_translate_command(trainer: Trainer, checkpoint: Path) -> list[str | Path]:
    """Return a command that translates a held-out split, or else standard input."""
    directory = trainer.task.data_directory
    words = build_command("translate", directory.path, trainer.cfg.common.user_dir)
    words += ["--path", checkpoint]
    if is_multilingual(trainer.task):
        words += ["-s", directory.source_lang, "-t", directory.target_lang]
    for split in ("test", "valid") if directory.manifest else ():
        if (path := directory.get_text_path(split, directory.source_lang)).is_file():
            words += ["--input", path]
            for name in directory.factor_set.user_factor_names:
                words += ["--factor", f"{name}={directory.get_text_path(split, name)}"]
            break
    return words
