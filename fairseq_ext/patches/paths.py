"""Fixes for how fairseq interprets paths."""

import logging
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq import utils
from fairseq.tasks import FairseqTask, LegacyFairseqTask

from fairseq_ext.patches.patching import wrap

logger = logging.getLogger(__name__)

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def keep_existing_path(original: Callable, paths: str, *args: Any, **kwargs: Any) -> list[str]:
    """Return `paths` as a single path if it exists. fairseq splits it at every colon."""
    if os.path.exists(paths):  # noqa: PTH110 (Path("") would be the working directory)
        return [paths]
    return original(paths, *args, **kwargs)


def has_several_shards(original: Callable, task: FairseqTask, split: str) -> bool:
    """Return whether `task` has several data directories. fairseq only looks for a colon."""
    if not original(task, split):
        return False
    task_config = task.args if isinstance(task, LegacyFairseqTask) else task.cfg
    return len(utils.split_paths(task_config.data)) > 1


def skip_imported_package(original: Callable, args: Namespace) -> None:
    """Import `args.user_dir`, unless it names this package.

    fairseq fails if no such directory exists, or if it imported the package from another path.
    """
    user_dir = Path(getattr(args, "user_dir", None) or "")
    if user_dir.name != _PACKAGE_DIRECTORY.name:
        original(args)
    elif user_dir.is_dir() and not user_dir.samefile(_PACKAGE_DIRECTORY):
        logger.warning("using fairseq_ext from %s, not from %s", _PACKAGE_DIRECTORY, user_dir)


def install_hooks() -> None:
    wrap(utils, "import_user_module", skip_imported_package)
    wrap(utils, "split_paths", keep_existing_path)
    wrap(FairseqTask, "has_sharded_data", has_several_shards)
    wrap(LegacyFairseqTask, "has_sharded_data", has_several_shards)
