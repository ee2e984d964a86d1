"""Resolution of the DIR and --path arguments to a data directory and checkpoint files."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.corpus.folder import list_languages
from fairseq_ext.errors import UserError
from fairseq_ext.flags import split_path_list
from fairseq_ext.run_config import METRICS_LOG_FILE, RUN_CONFIG_FILE, read_run_config

MODEL_FILE = "model.pt"
CTRANSLATE2_MODEL_FILE = "model.bin"

_BEST_OR_LAST = re.compile(r"checkpoint_(?:best|last)(.*)\.pt")

Paths = str | Path | Sequence[str | Path]


class ModelFiles(NamedTuple):
    directory: Path  # with the vocabularies
    checkpoints: list[Path]  # empty if `directory` is a CTranslate2 export


def locate_model(directory: str | Path, path: Paths | None = None) -> ModelFiles:
    """Return the files of the model that DIR and --path name.

    Args:
        directory: A data directory, a model directory, or a run directory.
        path: Checkpoints, model directories or run directories. A string may join several with
            ':'. By default, the model or the best checkpoint in `directory`.
    """
    directory = Path(directory)
    is_run = not _has_vocabulary(directory) and (directory / RUN_CONFIG_FILE).is_file()
    data_directory = find_data_directory(directory) if is_run else directory
    if path is None:
        if is_run:
            return ModelFiles(data_directory, [find_best_checkpoint(directory)])
        if (directory / MODEL_FILE).exists():
            return ModelFiles(directory, [directory / MODEL_FILE])
        if (directory / CTRANSLATE2_MODEL_FILE).exists():
            return ModelFiles(directory, [])
        if directory.is_file():
            raise UserError(f"{directory} is a file; pass DATA_DIRECTORY --path {directory}")
        if not _has_vocabulary(directory) and (
            config_path := min(directory.glob(f"*/{RUN_CONFIG_FILE}"), default=None)
        ):
            raise UserError(
                f"{directory} contains run directories; pass one, such as {config_path.parent}"
            )
        list_languages(directory)  # It rejects a path that is no data directory either.
        raise UserError(f"{directory} has no {MODEL_FILE}; name a checkpoint with --path")
    if isinstance(path, str):
        path = split_path_list(path, os.pathsep)
    if not path:
        raise UserError("--path is empty; name a checkpoint")
    paths = [path] if isinstance(path, Path) else map(Path, path)
    return ModelFiles(data_directory, list(map(_resolve_checkpoint, paths)))


def _resolve_checkpoint(path: Path) -> Path:
    if (path / MODEL_FILE).is_file():
        return path / MODEL_FILE
    return find_best_checkpoint(path) if path.is_dir() else path


def find_best_checkpoint(run_directory: Path, suffix: str | None = None) -> Path:
    """Return the best checkpoint, or the last one of a run without validation.

    `suffix` is the run's --checkpoint-suffix. By default it is inferred from the file names.
    """
    suffix = infer_checkpoint_suffix(run_directory) if suffix is None else suffix
    names = f"checkpoint_best{suffix}.pt", f"checkpoint_last{suffix}.pt"
    for name in names:
        if (run_directory / name).is_file():
            return run_directory / name
    raise UserError(f"{run_directory} has no {' or '.join(names)}; name a file in --path")


def infer_checkpoint_suffix(run_directory: Path) -> str:
    """Return the --checkpoint-suffix in the names of a run's best and last checkpoints."""
    matches = (_BEST_OR_LAST.fullmatch(path.name) for path in run_directory.iterdir())
    suffixes = {match[1] for match in matches if match}
    if not suffixes or "" in suffixes:
        return ""
    if len(suffixes) > 1:
        raise UserError(
            f"{run_directory} has checkpoints with the suffixes {', '.join(sorted(suffixes))}; "
            f"name a file in --path or, for export, pass --checkpoint-suffix={min(suffixes)}"
        )
    return suffixes.pop()


def find_data_directory(run_directory: Path) -> Path:
    """Return the data directory that a run records. Loading a checkpoint verifies its content.

    The candidates are the absolute paths in the metrics log, newest first, and `task.data`
    relative to each parent of the run, since the two may have moved together.
    """
    configured = str(read_run_config(run_directory).get("task.data", "")).split(os.pathsep)[0]
    candidates = list(_read_logged_data_paths(run_directory))[::-1]
    if configured:
        candidates += [parent / configured for parent in run_directory.resolve().parents]
    if path := next(filter(_has_vocabulary, candidates), None):
        return path
    raise UserError(
        f"the data directory {configured or '(not recorded)'} of the run {run_directory} is "
        f"missing; pass DATA_DIRECTORY --path {run_directory}"
    )


def _read_logged_data_paths(run_directory: Path) -> Iterator[Path]:
    with suppress(OSError), (run_directory / METRICS_LOG_FILE).open("rb") as file:
        for line in file:
            with suppress(ValueError):  # The line was truncated by a kill or a full disk.
                match json.loads(line):
                    case {"event": "start", "data": {"path": str(path)}}:
                        yield Path(path)


def _has_vocabulary(directory: Path) -> bool:
    return any(directory.glob("dict*.txt"))
