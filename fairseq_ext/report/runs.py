"""Read a run directory's config (train.yaml) and metrics log (train.jsonl), without torch."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.corpus.folder import DataFolder, get_dictionary_path, infer_language_pair
from fairseq_ext.errors import UserError
from fairseq_ext.report.sweeps import sort_sweep_jobs
from fairseq_ext.run_config import METRICS_LOG_FILE, RUN_CONFIG_FILE, FlatConfig, parse_run_config

LOG_FORMAT = 1
MAX_SEARCHED_DIRECTORIES = 10_000
CONVERGENCE_TOLERANCE = 0.05  # relative to the best validation score


class Point(NamedTuple):
    update: int
    seconds: float  # of training and validation, excluding the time between a stop and its resume
    value: float


Pair = tuple[str, str]  # the source and the target language
Curves = dict[str, list[Point]]  # by metric name


@dataclass
class History:
    """The logged values that led to the run's current weights."""

    # By fairseq's tag (`train_inner`, `train` for whole epochs, or a validation split) and update.
    rows: dict[tuple[str, int], tuple[float, dict[str, Any]]] = field(default_factory=dict)
    start: dict[str, Any] = field(default_factory=dict)  # the last start event
    ended: bool = False
    updates: int = 0
    seconds: float = 0.0

    @classmethod
    def read(cls, path: Path) -> History:
        self = cls()
        initial_seconds = 0.0
        for line in path.read_bytes().splitlines():
            try:
                event = json.loads(line)
            except ValueError:
                continue  # The line was truncated by a kill or a full disk.
            match event:
                case {"format": int(version)} if version > LOG_FORMAT:
                    raise UserError(f"{path} is from a later version: upgrade fairseq-ext")
                case {"event": "start", "update": int(update), "seconds": float(seconds)}:
                    # A killed run resumes from its last checkpoint, which invalidates later rows.
                    self.rows = {k: v for k, v in self.rows.items() if update and k[1] <= update}
                    self.start = event
                    self.ended = False
                    if update == 0:  # A fine-tuned model's clock includes its pretraining.
                        initial_seconds = seconds
                case {"update": int(update), "seconds": float(seconds), "values": dict(values)}:
                    self.rows[event["tag"], update] = seconds - initial_seconds, values
                case _:
                    self.ended |= event == {"event": "end"}
                    continue
            self.updates = update
            self.seconds = seconds - initial_seconds
        return self

    def get_curves(self, tag: str) -> Curves:
        curves: Curves = {}
        for (row_tag, update), (seconds, values) in self.rows.items():
            if row_tag == tag:
                for name, value in values.items():
                    point = Point(update, seconds, math.nan if value is None else value)
                    curves.setdefault(name, []).append(point)
        return curves


@dataclass(eq=False)
class Run:
    """The contents of one --save-dir."""

    path: Path
    name: str
    config: FlatConfig
    history: History

    @classmethod
    def read(cls, path: str | Path, name: str | None = None) -> Run:
        path = Path(path)
        history = History.read(path / METRICS_LOG_FILE)
        if (config := parse_run_config((path / RUN_CONFIG_FILE).read_bytes())) is None:
            raise UserError(f"{path / RUN_CONFIG_FILE} is damaged: restore it, or resume the run")
        return cls(path, name or path.name, config, history)

    @property
    def finished(self) -> bool:
        return self.history.ended

    @property
    def reached_time_limit(self) -> bool:
        """Whether --stop-time-hours ended the run before --max-update."""
        limit_seconds = 3600 * self.config.get("optimization.stop_time_hours", 0)
        has_updates_left = self.history.updates < self.config.get("optimization.max_update", 0)
        return self.finished and has_updates_left and 0 < limit_seconds <= self.history.seconds

    @property
    def status(self) -> str:
        if self.reached_time_limit:
            return "time limit"
        return "finished" if self.finished else "unfinished"

    @property
    def data(self) -> Mapping[str, Any]:
        return self.history.start.get("data", {})

    @cached_property
    def languages(self) -> list[str] | None:
        """The source and target language, or None unless the run trains a translation model."""
        if self.data.get("languages") or "task.source_lang" not in self.config:
            return self.data.get("languages")
        # A user's subclass of fairseq's own translation task records no languages or vocabulary.
        pair = [self.config["task.source_lang"], self.config["task.target_lang"]]
        with suppress(UserError):
            return (
                pair if all(pair) else infer_language_pair(Path(self.data.get("path") or self.path))
            )
        return None

    @property
    def pairs(self) -> list[Pair]:
        """Every direction that the run trains. The first is `languages`."""
        pairs = self.data.get("pairs") or filter(None, [self.languages])
        return [(source_lang, target_lang) for source_lang, target_lang in pairs]

    @property
    def selection_metric(self) -> str:
        """The validation metric that selects the best checkpoint."""
        return self.config.get("checkpoint.best_checkpoint_metric", "loss")

    @property
    def valid_splits(self) -> list[str]:
        return self.config.get("dataset.valid_subset", "valid").split(",")

    @cached_property
    def valid(self) -> Curves:
        """The curves of the validation split that selects the best checkpoint."""
        return self.history.get_curves(self.valid_splits[0])

    @cached_property
    def train(self) -> Curves:
        """The training curves by --log-interval, or by epoch where that gives more points."""
        inner = self.history.get_curves("train_inner")
        epochs = self.history.get_curves("train")
        return {
            name: max(inner.get(name, []), epochs.get(name, []), key=len) for name in inner | epochs
        }

    def get_finite_curve(self, metric: str) -> list[Point]:
        """Return the validation points at which `metric` is finite."""
        return [point for point in self.valid.get(metric, []) if math.isfinite(point.value)]

    @property
    def nll_curve(self) -> list[Point]:
        """The validation NLL, which compares across criteria. Cross-entropy logs it as `loss`."""
        return self.get_finite_curve("nll_loss") or self.get_finite_curve("loss")

    def find_near_best(self, tolerance: float) -> list[Point]:
        """Return the points of --best-checkpoint-metric within relative `tolerance` of its best."""
        points = self.get_finite_curve(self.selection_metric)
        select = max if self.config.get("checkpoint.maximize_best_checkpoint_metric") else min
        best = select((point.value for point in points), default=0)
        return [point for point in points if abs(point.value - best) <= tolerance * abs(best)]

    @property
    def checkpoint(self) -> Path | None:
        """The best checkpoint, or the last one of a run without validation."""
        suffix = self.config.get("checkpoint.checkpoint_suffix") or ""
        paths = (self.path / f"checkpoint_{name}{suffix}.pt" for name in ("best", "last"))
        return next(filter(Path.is_file, paths), None)

    def open_data_directory(self, override: Path | None = None) -> DataFolder:
        """Open the first directory that has the run's vocabulary, in the direction of training.

        The candidates are `override`, the recorded path, and `task.data` relative to each parent
        of the run, since the two may have moved together.
        """
        if not self.languages:
            raise UserError("it is not a translation model")
        configured = self.config["task.data"].split(os.pathsep)[0]
        relocated = (parent / configured for parent in self.path.resolve().parents)
        for path in filter(None, [override, Path(self.data["path"]), *relocated]):
            if all(get_dictionary_path(path, lang).is_file() for lang in self.languages):
                directory = DataFolder.open(path, *self.languages)
                if self.data["vocabulary"] in (directory.compute_fingerprint(), {}):
                    return directory
        raise UserError(f"its data directory {configured} is missing or changed: pass --data")


def find_runs(path: Path) -> list[Path]:
    """Return the run directories in and under `path`, following symbolic links.

    They are sorted by name, except that a sweep's jobs are in the order of its command.
    """
    if not path.is_dir():
        raise UserError(f"{path} is not a directory: name a run, a sweep or a recipe's --out")
    runs = []
    visited = set()
    for directory, children, files in os.walk(path, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            children.clear()
            continue
        visited.add(real_path)
        if len(visited) > MAX_SEARCHED_DIRECTORIES:
            raise UserError(
                f"{path} has over {MAX_SEARCHED_DIRECTORIES:,} directories: name the runs inside it"
            )
        children[:] = sorted(name for name in children if not name.startswith("."))
        if METRICS_LOG_FILE in files and RUN_CONFIG_FILE in files:
            runs.append(Path(directory))
    return sort_sweep_jobs(runs)
