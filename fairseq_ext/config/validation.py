"""One-line errors for configs that fairseq accepts, and then ignores or crashes on."""

import json
import logging
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from fairseq import tasks, utils
from fairseq.data import FairseqDataset
from fairseq.dataclass.configs import GenerationConfig
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig

from fairseq_ext.errors import UserError, format_suggestion
from fairseq_ext.patches.patching import wrap
from fairseq_ext.search.options import OPTION_TYPES

logger = logging.getLogger(__name__)

_TASKS_WITH_DATA = "translation", "policy_gradient", "adversarial", "dual"


def parse_mapping(text: str, parse: Callable[[str], Any], flag: str) -> dict[str, Any]:
    """Return the dictionary that `parse` makes of `text`, the value of `flag`."""
    try:
        if isinstance(mapping := parse(text), dict):
            return mapping
    except SyntaxError, TypeError, ValueError:
        pass
    raise UserError(f"""{flag} takes names and values, as in '{{"name": 1}}', not {text}""")


def validate_task_config(original: Callable, cfg: DictConfig | Namespace, **kwargs: Any) -> Any:
    """Check the data directory and the keys of --eval-bleu-args, and then set up the task."""
    data = getattr(cfg, "data", None) or ""
    if not data and (getattr(cfg, "_name", None) or "").startswith(_TASKS_WITH_DATA):
        raise UserError("no data directory: name one (with Hydra, task.data=DIR)")
    for directory in utils.split_paths(data):
        if directory and not Path(directory).exists():
            name = data if directory == data else f"{data}, or its colon-separated part {directory}"
            raise UserError(f"{name}: no such data directory; `fairseq-ext prepare` makes one")
    if getattr(cfg, "eval_bleu", False) and not kwargs.get("from_checkpoint"):
        names = {*GenerationConfig.__dataclass_fields__, *OPTION_TYPES}
        for key in parse_mapping(cfg.eval_bleu_args, json.loads, "--eval-bleu-args"):
            if key not in names:
                raise UserError(
                    f"--eval-bleu-args has no option {key}{format_suggestion(key, names)}"
                )
    return original(cfg, **kwargs)


def require_reported_metric(cfg: DictConfig, stats: dict[str, Any]) -> None:
    """Check --best-checkpoint-metric against `stats`, which only a validation reveals."""
    if (metric := cfg.checkpoint.best_checkpoint_metric) not in stats:
        raise UserError(
            f"validation does not report --best-checkpoint-metric {metric}; "
            f"choose from {', '.join(stats)}"
        )


def report_overlong_pairs(
    original: Callable,
    task: FairseqTask,
    indices: np.ndarray,
    dataset: FairseqDataset,
    max_positions: Any = None,
    ignore_invalid_inputs: bool = False,
) -> np.ndarray:
    """Return the `indices` within `max_positions`, and report the other lines and the remedy."""
    kept, skipped = dataset.filter_indices_by_size(indices, max_positions)
    if len(skipped) == 0:
        return kept
    split = next((name for name, data in task.datasets.items() if data is dataset), "input")
    lines = ", ".join(str(index + 1) for index in sorted(skipped)[:10])
    problem = (
        f"{len(skipped):,} of {len(indices):,} sentences in '{split}' have more tokens than the "
        f"model's limit of {max_positions} (line {lines}{', ...' if len(skipped) > 10 else ''})"
    )
    remedy = "split them, or train with higher --max-source-positions and --max-target-positions"
    if len(kept) == 0:
        raise UserError(f"{problem}: {remedy}")
    if not ignore_invalid_inputs:
        raise UserError(f"{problem}: {remedy}; --skip-invalid-size-inputs-valid-test skips them")
    logger.warning("%s and are left out: to keep them, %s", problem, remedy)
    return kept


def install_hooks() -> None:
    wrap(tasks, "setup_task", validate_task_config)
    wrap(FairseqTask, "filter_indices_by_size", report_overlong_pairs)
