"""Write a model directory: the vocabulary, and a checkpoint without training state or paths."""

import os
import re
import shutil
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from fairseq.tasks import TASK_REGISTRY
from omegaconf import OmegaConf

from fairseq_ext.checkpoints import FINGERPRINT_KEY, REVERSE_MODEL_KEY, State, write_checkpoint
from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.corpus.factors.factor_set import bundle_pipelines
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.manifest import check_destination, stage_directory
from fairseq_ext.corpus.pair_selection import Pair
from fairseq_ext.errors import UserError
from fairseq_ext.export.averaging import (
    average_checkpoints,
    get_section_options,
    select_checkpoints,
)
from fairseq_ext.export.ctranslate import write_ctranslate2
from fairseq_ext.export.generation import write_settings
from fairseq_ext.export.huggingface import write_huggingface
from fairseq_ext.export.options import ExportOptions
from fairseq_ext.export.tuning import get_run_metric, sample_validation_data, tune_generation
from fairseq_ext.flags import split_path_list
from fairseq_ext.inference.defaults import GENERATION_FILE, read_default_options
from fairseq_ext.inference.model_files import MODEL_FILE, locate_model
from fairseq_ext.preprocessing.shortlist_builder import write_shortlist, write_shortlist_from_text
from fairseq_ext.rl.tasks import PolicyGradientTask
from fairseq_ext.tasks.translation import TranslationConfig, TranslationTask
from fairseq_ext.translator import Translator

_KEPT_KEYS = "model", "task_state"
_KEPT_EXTRA_STATE = "train_iterator", "previous_training_time"  # Fine-tuning reads them.
_PATH_KEY = re.compile(
    r"(dir|path|file|_model|_repo|_project|_checkpoint|^continue_once|_init_method)$"
)
_PATH_VALUE = re.compile(r"(\w+=)?(/|~|\.\./)")
# At inference these options only keep a Transformer off the fast path.
# --quant-noise-pq must stay on, as it adds a projection with weights.
_TRAINING_OPTION = re.compile(
    r"((en|de)coder_)?layerdrop|(checkpoint|offload)_activations|quant_noise_scalar"
)


def export_model(options: ExportOptions) -> list[Path]:
    """Write --destdir atomically, and return the checkpoints whose mean it holds."""
    data = locate_model(options.data, options.data / MODEL_FILE).directory
    paths = split_path_list(options.path, os.pathsep)
    if not paths and data != options.data:  # DIR is a run directory.
        paths = [options.data]
    if not paths and data.is_dir() and not (data / MODEL_FILE).exists():
        raise UserError(f"{data} has no {MODEL_FILE}; name a checkpoint or a run with --path")
    paths = paths or [data / MODEL_FILE]
    checkpoints = select_checkpoints(paths, options.average_last, options.checkpoint_suffix)
    input_paths = [data, *checkpoints]
    check_destination(options.destdir, "export", options.overwrite, input_paths=input_paths)
    directory, pairs, model_class, parameter_names = _summarize_model(checkpoints[-1], options)
    samples = (
        sample_validation_data(directory, pairs, options.tune_size)
        if options.tune_generation
        else []
    )
    state = average_checkpoints(checkpoints, directory, parameter_names)
    metric = options.tune_metric or get_run_metric(state)
    with stage_directory(options.destdir, "export", options.overwrite) as staging:
        directory.copy_vocabulary(staging, pairs)
        bundle_pipelines(staging)
        state = strip_training_state(state, DataFolder.open(staging), model_class)
        write_checkpoint(state, staging / MODEL_FILE)
        del state
        if (data / GENERATION_FILE).is_file():
            shutil.copyfile(data / GENERATION_FILE, staging / GENERATION_FILE)
        exported = Translator.load(staging, device="cpu")  # Install only a model that loads.
        if samples:
            settings = tune_generation(exported, samples, metric, read_default_options(staging))
            write_settings(staging, settings)
        if options.format == "fairseq":
            _write_shortlists(directory, exported, options.shortlist_text)
        else:
            _convert_model(exported, options)
        manifest = exported.data_directory.manifest
        assert manifest is not None
        manifest.record_files(staging)
    return checkpoints


class _ModelSummary(NamedTuple):
    directory: DataFolder  # in the default direction of the export
    pairs: list[Pair] | None  # the trained directions; None if the directory lists none
    model_class: type
    parameter_names: set[str]


def _summarize_model(checkpoint: Path, options: ExportOptions) -> _ModelSummary:
    """Load `checkpoint`, and return what export needs besides its weights."""
    translator = Translator.load(
        options.data,
        checkpoint,
        source_lang=options.source_lang,
        target_lang=options.target_lang,
        device="cpu",
    )
    directory = translator.data_directory
    pairs = translator.pairs if directory.manifest and directory.manifest.pairs else None
    model = translator.models[0]
    parameter_names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return _ModelSummary(directory, pairs, type(model), parameter_names)


def _write_shortlists(directory: DataFolder, exported: Translator, text_path: Path | None) -> None:
    """Write the shortlists of `directory` beside the `exported` model.

    Given `text_path`, the open direction's is learned from the translations of that file.
    """
    staging = exported.data_directory.path
    if directory.manifest is None or directory.manifest.splits:
        for pair in exported.pairs:
            write_shortlist(directory.select(*pair), staging)
    else:  # A model directory has no training data, and may have thousands of directions.
        for path in directory.path.glob("shortlist.*.npz"):
            shutil.copyfile(path, staging / path.name)
    if text_path is None:
        return
    lines = list(read_lines(text_path))
    translations = exported.translate(
        lines, source_lang=directory.source_lang, target_lang=directory.target_lang, beam=1
    )
    if not write_shortlist_from_text(directory, staging, lines, translations):
        raise UserError(
            f"{text_path} has too few lines for a reliable shortlist; give ten thousand or more"
        )


def _convert_model(exported: Translator, options: ExportOptions) -> None:
    """Replace model.pt in the directory of `exported` with the files of --format."""
    model = exported.models[0]
    directory = exported.data_directory
    if options.format == "ctranslate2":
        write_ctranslate2(model, directory, directory.path, options.quantization)
    else:
        write_huggingface(model, directory, directory.path)
    (directory.path / MODEL_FILE).unlink()


def build_task_options(directory: DataFolder) -> dict[str, str | None]:
    """Return the task options that a checkpoint stores in the model directory `directory`."""
    # A stored language would restrict a multilingual model to the directions that have it.
    is_bilingual = len(directory.pairs) == 1
    return {
        "data": ".",
        "source_lang": directory.source_lang if is_bilingual else None,
        "target_lang": directory.target_lang if is_bilingual else None,
    }


def strip_training_state(state: State, directory: DataFolder, model_class: type) -> State:
    """Return `state` without optimizer state and paths, with the languages of `directory`."""
    cfg: Any = OmegaConf.to_container(state["cfg"], enum_to_str=True)
    cfg.pop("job_logging_cfg", None)
    cfg.pop(REVERSE_MODEL_KEY, None)
    task_class = TASK_REGISTRY.get(getattr(state["cfg"].task, "_name", None), TranslationTask)
    if isinstance(task := cfg["task"], dict) and issubclass(task_class, PolicyGradientTask):
        keys = {option.name for option in fields(TranslationConfig)}
        cfg["task"] = {key: task[key] for key in task if key in keys} | {"_name": "translation"}
        task_class = TranslationTask
    overrides = build_task_options(directory)
    cleaned_cfg = _clean_config(cfg, overrides)
    for name, cls in ("model", model_class), ("task", task_class):
        # A plugin's options are kept even if they look like paths, as decoding may depend on them.
        if cls.__module__.partition(".")[0] not in ("fairseq", "fairseq_ext"):
            kept_options = get_section_options(state, name)
            cleaned_cfg[name] = _clean_config(cfg[name], kept_options | overrides)
    extra_state = state["extra_state"]
    return {
        "args": None,
        "criterion": None,
        "cfg": cleaned_cfg,
        "optimizer_history": state["optimizer_history"][-1:],
        "extra_state": {key: extra_state[key] for key in _KEPT_EXTRA_STATE if key in extra_state},
        FINGERPRINT_KEY: directory.compute_fingerprint(),
        **{key: state[key] for key in _KEPT_KEYS if key in state},
    }


def _clean_config(value: Any, overrides: dict[str, Any], key: str = "") -> Any:
    """Recursively disable training options, apply `overrides` by key, and blank out paths."""
    if _TRAINING_OPTION.fullmatch(key):
        return type(value)()
    if key in overrides:
        return overrides[key]
    if isinstance(value, Namespace):
        return Namespace(**_clean_config(vars(value), overrides))
    if isinstance(value, dict):
        return {name: _clean_config(item, overrides, str(name)) for name, item in value.items()}
    if isinstance(value, str) and (_PATH_KEY.search(key) or _PATH_VALUE.match(value)):
        return ""  # Some of these options may not be None.
    return value
