"""Replacing each value `auto` in a composed config, and printing the choices as overrides."""

import functools
import math
import sys
from pathlib import Path
from typing import Any

from fairseq_ext.config.auto.corpus_statistics import CorpusStatistics
from fairseq_ext.config.auto.hardware import Hardware
from fairseq_ext.config.auto.planner import AUTO, Planner
from fairseq_ext.errors import UserError

BUDGET_KEY = "time_budget_minutes"

# With one of these flags, Hydra prints something and does not train.
_INSPECTION_FLAGS = {"--cfg", "-c", "--info", "-i", "--help", "-h", "--hydra-help"}


def resolve_auto_values(config: dict[str, Any], run_directory: Path) -> None:
    """Remove `BUDGET_KEY` from `config`, and replace each of its values `auto` in place.

    `run_directory` records the measured hardware.
    """
    budget_minutes = config.pop(BUDGET_KEY)
    is_number = isinstance(budget_minutes, int | float) and not isinstance(budget_minutes, bool)
    if budget_minutes is not None and not (is_number and 0 < budget_minutes < math.inf):
        raise UserError(f"{BUDGET_KEY} must be a positive number, not {budget_minutes!r}")
    values = {
        f"{section}.{key}": value
        for section, entries in config.items()
        if isinstance(entries, dict)
        for key, value in entries.items()
    }
    corpus = CorpusStatistics.read(config["task"], config["dataset"])
    will_train = _INSPECTION_FLAGS.isdisjoint(word.partition("=")[0] for word in sys.argv)
    hardware = Hardware.load_or_measure(run_directory, should_record=will_train)
    planner = Planner(corpus, hardware, values, budget_minutes)
    choices = {key: value for key, value in planner.plan().items() if values.get(key) == AUTO}
    for dotted_key, value in choices.items():
        section, key = dotted_key.split(".")
        config[section][key] = value
    if choices:
        overrides = (f"{key}={str(value).lower()}" for key, value in choices.items())
        _print_once(f"auto: {planner.describe()}, with these overrides:\n  {' '.join(overrides)}")


@functools.cache
def _print_once(message: str) -> None:
    """Print `message`, unless this process has. Hydra composes a sweep's jobs twice."""
    print(message, file=sys.stderr)
