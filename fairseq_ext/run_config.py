"""Read a run's recorded config, and classify the keys that distinguish one run from another."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

RUN_CONFIG_FILE = "train.yaml"
METRICS_LOG_FILE = "train.jsonl"

FlatConfig = dict[str, Any]  # by dotted key, as on Hydra's command line

# No effect on the weights: logging, saving, other commands' keys, and copies of other keys.
_IRRELEVANT_KEY = re.compile(
    r"(common_eval|eval_lm|generation|interactive|scoring)\..*"
    r"|common\.(log_.*|.*_logdir|no_progress_bar|wandb_.*|aim_.*|azureml_.*|plasma_path)"
    r"|common\.(_name|user_dir)"
    r"|checkpoint\.(save_dir|keep_.*|no_.*)"
    r"|dataset\.(num_workers|data_buffer_size|gen_subset)"
    r"|distributed_training\.nprocs_per_node"
    r"|(?!task\.).*\.data|model\.(criterion|tokens_per_sample)"
)

# Keys that distinguish runs, but may change on a resume. Several sections may copy one key.
_ADJUSTABLE_KEY = re.compile(
    # Stopping and saving
    r".*\.(max_epoch|max_update|stop_time_hours|stop_min_lr)"
    r"|checkpoint\.(?!finetune_from_model|optimizer_overrides|.*best_checkpoint_metric).*"
    # Validating and logging
    r"|(dataset|task)\.(.*valid(?!_subset$).*|eval_.*)|.*\.(report_accuracy|debug_param_names)"
    # Precision, devices, processes and memory
    r"|common\.(?!seed|quantization_config_path).*|distributed_training\..*"
    r"|.*\.(bf16|fp16.*|tpu|distributed_world_size|ddp_backend|.*plasma.*|data_buffer_size)"
    r"|model\.(checkpoint|offload)_activations"
)


def affects_weights(key: str) -> bool:
    return not _IRRELEVANT_KEY.fullmatch(key)


def is_fixed_key(key: str) -> bool:
    """Return whether a change of the dotted `key` makes a resumed run another run."""
    return affects_weights(key) and not _ADJUSTABLE_KEY.fullmatch(key)


def is_disabled(value: Any) -> bool:
    """Return whether `value` disables an option, which flags and Hydra spell differently."""
    return value is None or value is False


def serialize_value(value: Any) -> str:
    """Return text for comparing `value`, in which NaN equals itself and 2 equals 2.0."""
    return re.sub(r"(?<=\d)\.0\b", "", json.dumps(value, sort_keys=True, default=str))


def parse_run_config(text: str | bytes) -> FlatConfig | None:
    """Return the flattened content of a train.yaml, or None if it is damaged."""
    try:
        config = yaml.safe_load(text)
    except yaml.YAMLError:
        return None
    return dict(_flatten_config(config)) if isinstance(config, dict) else None


def read_run_config(run_directory: Path) -> FlatConfig:
    """Return the config that `run_directory` records, or {} if it is missing or damaged."""
    try:
        return parse_run_config((run_directory / RUN_CONFIG_FILE).read_bytes()) or {}
    except OSError:
        return {}


def _flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
