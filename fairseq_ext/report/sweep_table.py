"""The table with which a --multirun sweep ends: each run's best validation score."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from omegaconf import DictConfig
from tabulate import tabulate
from tqdm import tqdm

from fairseq_ext.errors import UserError
from fairseq_ext.patches.patching import wrap
from fairseq_ext.report.runs import Run, find_runs
from fairseq_ext.training.summary import build_command, format_score
from fairseq_ext.utils.progress import format_command

_HEADERS = "Run", "Best score", "At update", "Updates", "Time", "Status"


def format_sweep_summary(directory: Path) -> str:
    """Return a table of the runs in `directory` and the command that compares them, or ""."""
    runs = [Run.read(path, str(path.relative_to(directory))) for path in find_runs(directory)]
    if not runs:
        return ""
    table = tabulate(map(_format_row, runs), _HEADERS, disable_numparse=True)
    lines = ["", f"runs in {directory}:", table]
    if any(run.languages for run in runs):
        words = build_command("report", directory, runs[0].config.get("common.user_dir"))
        lines += ["", "to compare them:", f"  {format_command(*words)}"]
    return "\n".join(lines)


def _format_row(run: Run) -> list[str]:
    best_cells = ["", ""]
    if points := run.find_near_best(tolerance=0):
        # Of equal scores, checkpoint_best.pt holds the last.
        best_cells = [
            format_score(run.selection_metric, points[-1].value),
            f"{points[-1].update:,}",
        ]
    length_cells = f"{run.history.updates:,}", tqdm.format_interval(run.history.seconds)
    return [run.name, *best_cells, *length_cells, run.status]


def _run_sweep(sweep: Callable, config: DictConfig, arguments: list[str]) -> Any:
    """Call `sweep`, and print the table also if a job failed, but not after a signal."""
    try:
        results = sweep(arguments=arguments)
    except Exception:
        _print_summary(config)
        raise
    _print_summary(config)
    return results


def _print_summary(config: DictConfig) -> None:
    with suppress(UserError, OSError):  # A damaged run must not hide the sweep's own outcome.
        if summary := format_sweep_summary(Path(config.hydra.sweep.dir)):
            print(summary, flush=True)


def add_sweep_table(original: Callable, plugins: Plugins, **kwargs: Any) -> Any:
    """Instantiate Hydra's sweeper, and make it end with the table unless a log format is set."""
    sweeper = original(plugins, **kwargs)
    config = kwargs["config"]
    if config.get("common", {}).get("log_format") is None:
        sweeper.sweep = partial(_run_sweep, sweeper.sweep, config)
    return sweeper


def install_hooks() -> None:
    wrap(Plugins, "instantiate_sweeper", add_sweep_table)
