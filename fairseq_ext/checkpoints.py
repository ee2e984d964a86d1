"""Read checkpoints without running code, check them against their data, and write them."""

import copy
import pickle
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq import checkpoint_utils
from fairseq.data import Dictionary
from fairseq.dataclass.utils import overwrite_args_by_name
from omegaconf import OmegaConf

from fairseq_ext.corpus.manifest import compute_digest
from fairseq_ext.errors import UserError
from fairseq_ext.run_config import read_run_config
from fairseq_ext.utils.atomic_io import write_atomically
lazy from fairseq_ext.corpus.folder import DataFolder

State = dict[str, Any]

# The key under which a checkpoint holds `DataFolder.compute_fingerprint()`.
# Plain fairseq ignores it.
FINGERPRINT_KEY = "data_fingerprint"
DICTIONARY_FINGERPRINT_KEY = "dictionary_fingerprint"  # a language model's `hash_dictionary`
LAUNCH_CONFIG_KEY = "launch_config"  # in `extra_state`, after --restore-file or --reset-*
# After dual learning, the reverse model's config is in `cfg`, and its weights in the criterion.
REVERSE_MODEL_KEY = "reverse_model"
_REVERSE_WEIGHT_PREFIX = "reverse."
LEGACY_FORMAT_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


def _list_safe_globals() -> list[Any]:
    """Return what a checkpoint may hold: a Namespace of flags, and --eval-bleu's numpy meters."""
    builders: list[Any] = [np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]]
    modules = "numpy.core.multiarray", "numpy._core.multiarray"  # before and since numpy 2
    codes = "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]
    return [
        Namespace,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in codes},
        *((f, f"{module}.{f.__name__}") for f in builders for module in modules),
    ]


def read_checkpoint(
    path: str | Path, overrides: Mapping[str, Any] | None = None, *, memory_map: bool = False
) -> State:
    """Load a checkpoint of any fairseq version onto the CPU, with `state["cfg"]` a DictConfig.

    `overrides` replace stored config values by name, as --model-overrides does. With `memory_map`,
    tensors are read from the file only when used, which suits a caller that needs few of them.
    """
    return upgrade_checkpoint(_unpickle(Path(path), memory_map), path, overrides)


def upgrade_checkpoint(
    state: Any, path: str | Path, overrides: Mapping[str, Any] | None = None
) -> State:
    """Validate and sanitize `state`, as unpickled from `path`, and return it in today's format."""
    format_error = UserError(f"{path} is not a fairseq checkpoint: it lacks a model or its config")
    if not isinstance(state, dict) or not isinstance(state.get("model"), dict):
        raise format_error
    if not (state.get("args") or state.get("cfg")):
        raise format_error
    try:
        _sanitize_config([state.get("args"), state.get("cfg")], path)
        _migrate_checkpoint(state, Path(path))
        if state.get("args"):
            state["args"].__dict__.update(overrides or {})
        if state.get("cfg"):
            state["cfg"] = OmegaConf.create(state["cfg"], flags={"allow_objects": True})
            overwrite_args_by_name(state["cfg"], overrides or {})
        return checkpoint_utils._upgrade_state_dict(state)
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise format_error from error


def _unpickle(path: Path, memory_map: bool) -> Any:
    if not path.is_file():
        raise UserError(f"{path}: no such checkpoint file")
    with path.open("rb") as file, torch.serialization.safe_globals(_list_safe_globals()):
        is_legacy_format = file.read(len(LEGACY_FORMAT_HEADER)) == LEGACY_FORMAT_HEADER
        memory_map = memory_map and not is_legacy_format
        file.seek(0)
        try:
            return torch.load(
                path if memory_map else file, "cpu", weights_only=True, mmap=memory_map
            )
        except MemoryError:
            raise
        except Exception as error:  # Arbitrary bytes fail in arbitrary ways.
            advice = f"convert it with `fairseq-ext import {path} --destdir DIR`"
            rejected = re.search(r"GLOBAL ([\w.]+)", str(error))
            if rejected and isinstance(error, pickle.UnpicklingError):
                raise UserError(
                    f"{path} was not loaded: it holds a Python object ({rejected[1]}) that could "
                    "run code, and a checkpoint may hold only tensors and plain data. If it is "
                    f"from an old fairseq, {advice}"
                ) from error
            if is_legacy_format:
                raise UserError(
                    f"{path} has the format of torch before 1.6, which is not loaded: {advice}"
                ) from error
            raise UserError(
                f"{path} is truncated, damaged or not a checkpoint: copy it again, or use another"
            ) from error


def _sanitize_config(config: Any, path: str | Path) -> None:
    """Clear the stored paths that loading would open, and reject OmegaConf resolvers."""
    if isinstance(config, Namespace):
        config = vars(config)
    if isinstance(config, dict):
        for key in config:
            if str(key).endswith(("user_dir", "embed_path")):
                config[key] = None
        config = list(config.values())
    if isinstance(config, list | tuple | set):
        for value in config:
            _sanitize_config(value, path)
    elif "${" in str(config) and not re.fullmatch(r"\$\{[\w.]+\}", str(config)):
        raise UserError(
            f"{path} was not loaded: its config value {str(config)[:80]!r} is an expression that "
            "could run code, and a checkpoint may hold only plain values"
        )


def _migrate_checkpoint(state: State, path: Path) -> None:
    """Update in place the `state` that an earlier release of this package wrote to `path`."""
    cfg = state.get("cfg") or {}
    for model in cfg.get("model"), cfg.get(REVERSE_MODEL_KEY):
        # A missing key would take the current default, which is another model.
        if isinstance(model, dict) and model.get("_name") == "gru_attention_small":
            model.setdefault("layer_norm_encoder_only", False)
    extra_state = state.get("extra_state") or {}
    if extra_state.pop("beginning", None):  # a digest of the config that train.yaml holds
        extra_state[LAUNCH_CONFIG_KEY] = read_run_config(path.parent)


def select_direction(state: State, data_directory: DataFolder) -> State:
    """Return `state`, or its reverse model if it has one and `data_directory` is reversed."""
    if state["cfg"].get(REVERSE_MODEL_KEY) is None or not _is_reversed(state, data_directory):
        return state
    cfg = copy.deepcopy(state["cfg"])
    cfg.model = cfg.pop(REVERSE_MODEL_KEY)
    cfg.task.source_lang = data_directory.source_lang
    cfg.task.target_lang = data_directory.target_lang
    weights = {
        name.removeprefix(_REVERSE_WEIGHT_PREFIX): weight
        for name, weight in state["criterion"].items()
        if name.startswith(_REVERSE_WEIGHT_PREFIX)
    }
    opposite_side = {"source": "target", "target": "source"}
    fingerprint = {
        " ".join(opposite_side.get(word, word) for word in part.split()): value
        for part, value in state[FINGERPRINT_KEY].items()
    }
    return state | {"cfg": cfg, "model": weights, FINGERPRINT_KEY: fingerprint}


def require_direction(
    state: State, data_directory: DataFolder, name: str | Path, advice: str
) -> None:
    """Raise UserError, with the checkpoint's `name` and `advice`, if its direction is reversed."""
    if _is_reversed(state, data_directory):
        source, target = data_directory.source_lang, data_directory.target_lang
        raise UserError(
            f"{name} translates {target} to {source}, not {source} to {target}: {advice}"
        )


def _is_reversed(state: State, data_directory: DataFolder) -> bool:
    task = state["cfg"]["task"]
    trained = getattr(task, "source_lang", None), getattr(task, "target_lang", None)
    requested = data_directory.source_lang, data_directory.target_lang
    return requested != trained and requested == trained[::-1]


def hash_dictionary(dictionary: Dictionary) -> str:
    """Return a hash of the symbols of `dictionary`, in the order of their ids."""
    return compute_digest(f"{symbol}\n".encode() for symbol in dictionary.symbols)


def check_checkpoint(
    state: State, data_directory: DataFolder, path: str | Path, *, any_direction: bool = False
) -> None:
    """Raise UserError if the token ids of `state`, from `path`, differ from `data_directory`'s.

    A checkpoint from plain fairseq has no fingerprint, so only its sizes can be compared.
    `any_direction` accepts a model of the reverse direction, for fine-tuning.
    """
    if not any_direction:
        flags = (
            f"--source-lang {data_directory.target_lang} --target-lang {data_directory.source_lang}"
        )
        require_direction(state, data_directory, path, f"pass {flags}")
    if FINGERPRINT_KEY in state:
        causes = list(
            _diff_fingerprints(state[FINGERPRINT_KEY], data_directory.compute_fingerprint())
        )
    else:
        causes = list(_diff_sizes(state["model"], data_directory))
    if causes:
        raise UserError(
            f"{path} does not match {data_directory.path} ({'; '.join(causes)}): "
            "use the data directory that it was trained on, "
            "or pass that one to `fairseq-ext prepare --vocab-from`"
        )


def _diff_fingerprints(stored: Mapping[str, str], actual: Mapping[str, str]) -> Iterator[str]:
    for part in {**actual, **stored}:
        hashes = stored.get(part, "none"), actual.get(part, "none")
        # Giving a fairseq-preprocess directory its SentencePiece model changes no id.
        if hashes[0] != hashes[1] and not ("SentencePiece" in part and "none" in hashes):
            yield f"different {part}"


def _diff_sizes(weights: Mapping[str, torch.Tensor], data: DataFolder) -> Iterator[str]:
    sides = ("source", "encoder", data.source), ("target", "decoder", data.target)
    for side, module, vocabulary in sides:
        table = weights.get(f"{module}.embed_tokens.weight")
        if table is not None and len(table) != len(vocabulary):
            yield f"its {side} vocabulary has {len(table):,} entries, not {len(vocabulary):,}"
    if data.factors:
        yield f"it was trained without the factors {', '.join(data.factors)}"


def write_checkpoint(state: State, path: str | Path) -> None:
    """Save `state`, which may come from `read_checkpoint`, atomically."""
    if OmegaConf.is_config(state.get("cfg")):
        state = state | {"cfg": OmegaConf.to_container(state["cfg"], enum_to_str=True)}
    with write_atomically(path) as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            # After a failed write, torch fails again while closing its archive.
            raise (error.__context__ or error) from None
