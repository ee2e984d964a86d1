"""Write train.jsonl, which holds a run's provenance and every logged value, and TensorBoard logs.

docs/report.md gives the format of train.jsonl, and `fairseq_ext.report` reads it.
"""

import glob
import hashlib
import json
import math
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from fairseq import utils
from fairseq.logging import progress_bar
from fairseq.logging.progress_bar import BaseProgressBar
from fairseq.trainer import Trainer

from fairseq_ext.run_config import METRICS_LOG_FILE

FORMAT_VERSION = 1

_PACKAGES = "fairseq-ext", "fairseq-fixed", "torch", "numpy", "sentencepiece", "sacrebleu"
_END_LINE = b'{"event": "end"}\n'


class MetricsLog(AbstractContextManager):
    """Appends one event per line, so that a kill can truncate only the last line."""

    trainer: Trainer  # set by `log_start`

    def __init__(self, run_directory: Path) -> None:
        self.path = run_directory / METRICS_LOG_FILE

    def __exit__(self, error_type: type | None, *_: object) -> None:
        """Log the end, also of a run that was killed after its last save and trained no more."""
        if not error_type and self.path.exists() and not self.path.read_bytes().endswith(_END_LINE):
            self._append(_END_LINE)

    def log_start(self, trainer: Trainer) -> None:
        self.trainer = trainer
        seconds = trainer._previous_training_time
        self._log_event("start", seconds, format=FORMAT_VERSION, **_describe_provenance(trainer))

    def log_values(self, stats: Mapping[str, Any], tag: str) -> None:
        values = {}
        for name, value in stats.items():
            number = value.item() if torch.is_tensor(value) and value.numel() == 1 else value
            if isinstance(number, Real):
                values[name] = float(number) if math.isfinite(number) else None
        self._log_event("values", self.trainer.cumulative_training_time(), tag=tag, values=values)

    def _log_event(self, event: str, seconds: float, **fields: Any) -> None:
        position = {"update": self.trainer.get_num_updates(), "seconds": round(float(seconds), 2)}
        self._append(json.dumps({"event": event, **position, **fields}).encode() + b"\n")

    def _append(self, line: bytes) -> None:
        with suppress(OSError), self.path.open("a+b") as file:  # The next save reports a full disk.
            is_truncated = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" + line if is_truncated else line)


class ObservedProgressBar(BaseProgressBar):
    """A proxy for fairseq's `bar` that also passes the logged values and their tag to `observe`."""

    def __init__(self, bar: BaseProgressBar, observe: Callable[[Mapping[str, Any], str], None]):
        self.bar = bar
        self.observe = observe

    def __iter__(self) -> Iterator:
        return iter(self.bar)

    def log(self, stats: Mapping[str, Any], tag: str = "", step: int | None = None) -> None:
        self.observe(stats, tag)
        self.bar.log(stats, tag=tag, step=step)

    def print(self, stats: Mapping[str, Any], tag: str = "", step: int | None = None) -> None:
        self.observe(stats, tag)
        self.bar.print(stats, tag=tag, step=step)

    def update_config(self, config: dict[str, Any]) -> None:
        self.bar.update_config(config)


def read_last_start(run_directory: Path) -> dict[str, Any] | None:
    """Return the last start event, which describes the weights that `run_directory` holds."""
    path = run_directory / METRICS_LOG_FILE
    lines = path.read_bytes().splitlines() if path.is_file() else []
    for line in reversed(lines):
        with suppress(ValueError):  # A kill or a full disk truncated the line.
            if line.startswith(b'{"event": "start"'):
                return json.loads(line)
    return None


def _describe_provenance(trainer: Trainer) -> dict[str, Any]:
    """Return what train.yaml omits: the software, the device and the content of the data."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):  # as for a checkout on PYTHONPATH
            versions[name] = version(name)
    if trainer.cuda:
        device = torch.cuda.get_device_name()
    else:
        device = f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": trainer.cfg.common.seed,
        "versions": versions,
        "device": device,
        "processes": trainer.data_parallel_world_size,
        "parameters": count_parameters(trainer),
        "data": describe_data(trainer),
    }


def count_parameters(trainer: Trainer) -> int:
    return sum(parameter.numel() for parameter in trainer.get_model().parameters())


def describe_data(trainer: Trainer) -> dict[str, Any]:
    """Return the path, languages and vocabulary of the data, and a fingerprint of its content."""
    cfg = trainer.cfg
    directory = getattr(trainer.task, "data_directory", None)
    paths = list(map(Path, utils.split_paths(getattr(cfg.task, "data", None) or "")))
    vocabulary = directory.compute_fingerprint() if directory else {}
    splits = [cfg.dataset.train_subset, *cfg.dataset.valid_subset.split(",")]
    patterns = [f"{glob.escape(split)}*.bin" for split in splits]  # train1 and so on are read too
    if cfg.task._name == "dual" or getattr(cfg.task, "monolingual_sources", False):
        patterns.append("mono.*/train.bin")
    digest = hashlib.sha256(json.dumps(vocabulary).encode())
    for pattern, path in product(patterns, paths):
        for shard in sorted(path.glob(pattern)):
            with shard.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    views = getattr(trainer.task, "directories", [])
    return {
        "path": str(paths[0].resolve()) if paths else None,
        "languages": [directory.source_lang, directory.target_lang] if directory else None,
        "pairs": [[view.source_lang, view.target_lang] for view in views],
        "fingerprint": digest.hexdigest()[:16],
        "vocabulary": vocabulary,
    }


@contextmanager
def isolate_tensorboard_writers(update_count: int) -> Iterator[None]:
    """Give a run its own TensorBoard writers, which purge the events after `update_count`.

    fairseq caches its writers, so every job of a sweep would log to the first job's directory.
    """
    writer_class = progress_bar.SummaryWriter
    if writer_class is not None:
        # TensorBoard ignores the first purge event of a log, so a new run writes one too.
        purge_step = update_count + 1 if update_count else 0
        progress_bar.SummaryWriter = partial(writer_class, purge_step=purge_step)
    try:
        yield
    finally:
        progress_bar.SummaryWriter = writer_class
        progress_bar._close_writers()
        progress_bar._tensorboard_writers.clear()
