"""A user's own plugins: importing `--user-dir`, and setting up a checkpoint's task."""

import os
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fairseq import tasks, utils
from fairseq.tasks import translation
from omegaconf import DictConfig

import fairseq_ext.plugin
from fairseq_ext.errors import UserError
from fairseq_ext.tasks.translation import TranslationConfig, TranslationTask, require_registered


def import_user_directory(user_dir: str | Path) -> None:
    """Import the package `user_dir` as fairseq's --user-dir does, after this package's plugins."""
    path = Path(user_dir).expanduser()
    path = Path(os.path.abspath(path))  # noqa: PTH100 (a symbolic link keeps its own name)
    if path.name == fairseq_ext.__name__:
        return
    if not any((path / name).exists() for name in ("__init__.py", "models", "tasks")):
        raise UserError(f"--user-dir {user_dir} must be a directory with an __init__.py")
    module_paths = getattr(sys.modules.get(path.name), "__path__", [])
    if any(Path(other).resolve() == path.resolve() for other in module_paths):
        return
    if path.name in sys.modules or "." in path.name:
        raise UserError(
            f"--user-dir {user_dir} cannot be imported under the name {path.name}, which has a "
            "dot or belongs to another module; rename the directory"
        )
    utils.import_user_module(Namespace(user_dir=str(path)))


def build_task(stored_cfg: DictConfig | Namespace, **overrides: Any) -> TranslationTask:
    """Set up, for decoding, the task class that a checkpoint's `stored_cfg` names.

    `overrides` are `data`, `source_lang` and `target_lang`. This package's own tasks, and those
    that do not translate, yield a plain `TranslationTask`.
    """
    name = require_registered(stored_cfg, "task", tasks.TASK_REGISTRY)
    task_class = tasks.TASK_REGISTRY.get(name, TranslationTask)
    values: dict[str, Any] = asdict(TranslationConfig(seed=1, bf16=False))
    values["left_pad_source"] = getattr(stored_cfg, "left_pad_source", True)
    is_built_in = task_class.__module__.startswith("fairseq_ext.")
    if is_built_in or not issubclass(task_class, translation.TranslationTask):
        return TranslationTask.setup_task(TranslationConfig(**values | overrides))
    if not issubclass(task_class, TranslationTask):  # Add the handling of raw text below it.
        task_class = type(task_class.__name__, (task_class, TranslationTask), {})
    values |= asdict(tasks.TASK_DATACLASS_REGISTRY.get(name, TranslationConfig)())
    values |= vars(stored_cfg) if isinstance(stored_cfg, Namespace) else dict(stored_cfg)
    return task_class.setup_task(Namespace(**values | overrides | {"eval_bleu": False}))
