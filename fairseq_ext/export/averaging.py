"""Select checkpoints and average their weights (Vaswani et al. 2017, section 6.1)."""

import math
import re
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import Tensor

from fairseq_ext.checkpoints import State, check_checkpoint, read_checkpoint, select_direction
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag
from fairseq_ext.inference.model_files import find_best_checkpoint, infer_checkpoint_suffix

# Model options that may differ between the checkpoints of one run.
_IGNORED_OPTION = re.compile(
    r"dropout|layerdrop|freeze|_activations$|_path$|seed|^max_|^arch$|^_name$"
)
# The matrices of independently initialized runs have a cosine near 0; those of one run, near 1.
_MIN_COSINE_SIMILARITY = 0.1


def select_checkpoints(
    paths: Sequence[Path], average_last: int | None = None, suffix: str | None = None
) -> list[Path]:
    """Return the checkpoint files that `paths` name.

    Args:
        paths: Checkpoints, or run directories, each of which stands for its best checkpoint.
        average_last: If given, one run directory stands for this many of its last checkpoints.
        suffix: The --checkpoint-suffix of the runs. By default it is inferred from the file names.
    """
    if average_last is None:
        return [find_best_checkpoint(path, suffix) if path.is_dir() else path for path in paths]
    if average_last < 1:
        raise UserError(f"--average-last must be 1 or more, not {average_last}")
    if len(paths) > 1 or not paths[0].is_dir():
        raise UserError("--average-last needs --path to be one training run's --save-dir")
    suffix = infer_checkpoint_suffix(paths[0]) if suffix is None else suffix
    pattern = re.compile(rf"checkpoint(?:(\d+)|_(\d+)_(\d+)){re.escape(suffix)}\.pt")
    by_progress = {}
    for path in paths[0].iterdir():
        if match := pattern.fullmatch(path.name):
            full_epoch, epoch, update = match.groups()
            progress = (int(full_epoch), math.inf) if full_epoch else (int(epoch), int(update))
            by_progress[progress] = path
    if len(by_progress) < average_last:
        raise UserError(
            f"--average-last {average_last}: {paths[0]} has only {len(by_progress)} numbered "
            f"checkpoints; ask for fewer, or train with --keep-last-epochs {average_last}"
        )
    return [by_progress[progress] for progress in sorted(by_progress)[-average_last:]]


def average_checkpoints(
    paths: Sequence[Path], directory: DataFolder, parameter_names: Collection[str]
) -> State:
    """Return the last checkpoint with the mean weights of all `paths`, read one at a time.

    Args:
        paths: Checkpoints of one run.
        directory: The data directory, opened in the direction to export.
        parameter_names: The state-dict keys of trained weights, as opposed to buffers.
    """
    last = _read_checked(paths[-1], directory, parameter_names)
    if len(paths) == 1:
        return last
    weights = _get_tensors(last)
    # Tied weights appear under several names. They stay one tensor, and are saved once.
    names_by_storage: dict[tuple, list[str]] = {}
    for name, weight in weights.items():
        if weight.is_floating_point():
            storage = weight.data_ptr(), weight.shape, weight.stride()
            names_by_storage.setdefault(storage, []).append(name)
    tied_names = {names[0]: names for names in names_by_storage.values()}
    sums = {name: weights[name].to(torch.float64, copy=True) for name in tied_names}
    for path in paths[:-1]:
        state = _read_checked(path, directory, parameter_names)
        if cause := _find_mismatch(state, last, parameter_names):
            raise UserError(
                f"{path} and {paths[-1]} cannot be averaged: {cause}. Name checkpoints of one "
                "run, or give these to `translate --path` as an ensemble"
            )
        for name, total in sums.items():
            total += state["model"][name]
    means: dict[str, Tensor] = {}
    for name, total in sums.items():
        means |= dict.fromkeys(tied_names[name], (total / len(paths)).to(weights[name].dtype))
    return last | {"model": {**last["model"], **means}}


def get_section_options(state: State, name: str) -> dict[str, Any]:
    """Return the options of the config section `name`, without those of the other sections."""
    cfg: Any = OmegaConf.to_container(state["cfg"], enum_to_str=True)
    options = cfg.pop(name)
    if not isinstance(options, Namespace):
        return options
    # A Namespace holds every flag of the run.
    other_keys = set(cfg).union(*(section for section in cfg.values() if isinstance(section, dict)))
    return {key: value for key, value in vars(options).items() if key not in other_keys}


def _get_tensors(state: State) -> Mapping[str, Tensor]:
    """Return the state dict without the values of `get_extra_state` that are not tensors."""
    return {name: value for name, value in state["model"].items() if torch.is_tensor(value)}


def _read_checked(path: Path, directory: DataFolder, parameter_names: Collection[str]) -> State:
    state = select_direction(read_checkpoint(path), directory)
    state.pop("last_optimizer_state", None)
    check_checkpoint(state, directory, path)
    for name, weight in state["model"].items():
        if name in parameter_names and not weight.isfinite().all():
            raise UserError(f"{path} has diverged: {name} is not finite; use an earlier checkpoint")
    return state


def _find_mismatch(first: State, second: State, parameter_names: Collection[str]) -> str | None:
    """Return why two checkpoints cannot be averaged, or None if they can."""
    a, b = map(_get_tensors, (first, second))
    architectures = [getattr(state["cfg"]["model"], "_name", None) for state in (first, second)]
    if a.keys() != b.keys() and architectures[0] != architectures[1]:
        return f"their architectures are {architectures[0]} and {architectures[1]}"
    other_options = get_section_options(second, "model")
    for key, value in get_section_options(first, "model").items():
        if other_options.get(key, value) != value and not _IGNORED_OPTION.search(key):
            return f"{format_flag(key)} is {value} in one and {other_options[key]} in the other"
    cosines = []
    for name in {**a, **b}:
        if name not in a or name not in b:
            return f"only one has {name}"
        if a[name].shape != b[name].shape:
            return f"{name} has the shapes {list(a[name].shape)} and {list(b[name].shape)}"
        if name in parameter_names and a[name].dim() > 1:
            vectors = a[name].flatten().float(), b[name].flatten().float()
            cosines.append(float(torch.cosine_similarity(*vectors, dim=0)))
    if median(cosines) < _MIN_COSINE_SIMILARITY:
        return "their weights are unrelated, as those of separate runs are"
    return None
