"""Load checkpoints without running code, check their vocabulary, and write them atomically."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils, tasks
from fairseq.file_io import PathManager
from fairseq.models import BaseFairseqModel
from omegaconf import DictConfig

from fairseq_ext.checkpoints import (
    State,
    check_checkpoint,
    read_checkpoint,
    select_direction,
    write_checkpoint,
)
from fairseq_ext.patches.patching import wrap
from fairseq_ext.utils.atomic_io import write_atomically


def load_weights_only(
    original: Callable, path: str, arg_overrides: Any = None, load_on_all_ranks: bool = False
) -> State:
    """Load with `read_checkpoint`. fairseq's own checkpoints fail torch's weights-only load."""
    return read_checkpoint(path, arg_overrides)


def load_checked_ensemble(
    original: Callable,
    filenames: Sequence[str],
    arg_overrides: dict[str, Any] | None = None,
    task: tasks.FairseqTask | None = None,
    strict: bool = True,
    suffix: str = "",
    num_shards: int = 1,
    state: State | None = None,
) -> tuple[list[BaseFairseqModel], DictConfig | None, tasks.FairseqTask]:
    """Check each model against the task's vocabulary. fairseq accepts any of the same size."""
    models = []
    cfg = None
    for name in filenames:
        path = checkpoint_utils.get_maybe_sharded_checkpoint_filename(name, suffix, 0, num_shards)
        loaded = state or read_checkpoint(path, arg_overrides)
        if task is None:
            task = tasks.setup_task(loaded["cfg"].task, from_checkpoint=True)
        if data_directory := getattr(task, "data_directory", None):
            loaded = select_direction(loaded, data_directory)
            check_checkpoint(loaded, data_directory, path)
        (model,), cfg, _ = original([name], arg_overrides, task, strict, suffix, num_shards, loaded)
        models.append(model)
    return models, cfg, task


def save_atomically(original: Callable, state: State, path: str, async_write: bool = False) -> None:
    """Write and sync `path` atomically. fairseq retries a failed write by appending to the file."""
    write_checkpoint(state, path)


def copy_atomically(original: Callable, source: str, target: str, overwrite: bool = False) -> bool:
    """Copy atomically. fairseq overwrites checkpoint_best.pt and checkpoint_last.pt in place."""
    with Path(source).open("rb") as reader, write_atomically(target) as writer:
        shutil.copyfileobj(reader, writer)
    return True


def install_hooks() -> None:
    wrap(checkpoint_utils, "load_checkpoint_to_cpu", load_weights_only)
    wrap(checkpoint_utils, "load_model_ensemble_and_task", load_checked_ensemble)
    wrap(checkpoint_utils, "torch_persistent_save", save_atomically)
    wrap(PathManager, "copy", copy_atomically)
