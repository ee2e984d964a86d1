"""Training and decoding on two cores, idle and with another process that takes one of them.

To compare fixed wait policies with the default in the same run, list them in BUSY_POLICIES:

    BUSY_POLICIES='GOMP_SPINCOUNT=1000 OMP_WAIT_POLICY=passive' python -m benchmarks --only busy

libgomp's own policy, GOMP_SPINCOUNT=300000, is timed beside the other process only if it is listed
there, because its spinning makes such a trial many times as long.
"""

import importlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from benchmarks import training
from benchmarks.context import PLUGIN_FLAGS, Case, Context
from benchmarks.decoding import Workload
from benchmarks.decoding_jobs import time_translator
from benchmarks.results import Agreement, Row, build_row, compare_lines
from benchmarks.workers import Job, JobError, Measurement, Trials

_UNTHROTTLED = "GOMP_SPINCOUNT=300000"  # libgomp's default
_ONE_THREAD = "OMP_NUM_THREADS=1"
_DEFAULT = "OMP_NUM_THREADS=2"
_SETTLING_SECONDS = 0.6  # two polling intervals of the load monitor
_COMPETITOR = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(9999))"

Comparison = Callable[[list[Measurement], list[Measurement]], Agreement]


class _AlternatingTrials(Trials):
    """Runs every second trial beside a process that uses one core, if `has_competitor`."""

    def __init__(self, trials: Trials, has_competitor: bool) -> None:
        super().__init__(trials.connection, trials.libraries, trials.mapped_bytes)
        self._competitor = ExitStack()
        self._has_competitor = has_competitor
        self._is_busy = True

    def report(self, seconds: float = 0.0, output: Any = None, peak_bytes: int = 0) -> None:
        self._competitor.close()
        super().report(seconds, output, peak_bytes)
        self._is_busy = not self._is_busy
        if self._is_busy and self._has_competitor:
            process = subprocess.Popen([sys.executable, "-S", "-c", _COMPETITOR])
            self._competitor.enter_context(process)
            self._competitor.callback(process.kill)
        elif self._has_competitor:  # Only a busy trial includes the monitor's reaction time.
            time.sleep(_SETTLING_SECONDS)


def _run_with_setting(
    trials: Trials, setting: str, has_competitor: bool, function: Callable, *arguments: Any
) -> None:
    """Run a job on two cores. OpenMP reads `setting`, NAME=VALUE, when torch is imported."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for name in "GOMP_SPINCOUNT", "OMP_WAIT_POLICY":
        os.environ.pop(name, None)
    os.environ.update(assignment.split("=", 1) for assignment in (_DEFAULT, setting))

    from fairseq_ext.utils.process import tune_process

    tune_process()  # as every command does
    function(_AlternatingTrials(trials, has_competitor), *arguments)


def _time_plugin_training(trials: Trials, *arguments: Any) -> None:
    # --user-dir registers nothing here, as `tune_process` was imported before fairseq.
    importlib.import_module("fairseq_ext.plugin")
    training._time_training(trials, *arguments)


def _compare_settings(
    ctx: Context, work: str, size: str, compare: Comparison, function: Callable, *arguments: Any
) -> Iterator[Row]:
    """Yield a busy row and an idle row for the default and for each of BUSY_POLICIES."""
    if len(os.sched_getaffinity(0)) < 2:
        raise JobError("this case needs two cores")
    policies = [_DEFAULT, *os.environ.get("BUSY_POLICIES", "").split()]
    settings = dict.fromkeys([_ONE_THREAD, _UNTHROTTLED, *policies])
    jobs = [
        Job("shell", _run_with_setting, (name, name in policies, function, *arguments))
        for name in settings
    ]
    results = dict(zip(settings, ctx.workers.run_trials(jobs, 2 * ctx.repeats), strict=True))
    for setting in dict.fromkeys(policies):
        label = "" if setting == _DEFAULT else f", {setting}"
        # Training advances between trials, so a busy trial has other batches than an idle one.
        busy, one_thread = results[setting][1::2], results[_ONE_THREAD][1::2]
        peer = "one thread, idle"
        agreement = compare(busy, one_thread)
        yield build_row(f"{work}, busy{label}", size, busy, agreement, peer, one_thread, 0.9)
        if setting != _UNTHROTTLED:
            idle, spinning = results[setting][::2], results[_UNTHROTTLED][::2]
            peer = f"{_UNTHROTTLED}, idle"
            agreement = compare(idle, spinning)
            yield build_row(f"{work}, idle{label}", size, idle, agreement, peer, spinning, 0.97)


def benchmark_training(ctx: Context) -> Iterator[Row]:
    schedule = training.Schedule(2, 2, 256) if ctx.quick else training.Schedule(4, 10)
    flags = [*training.build_train_flags(ctx, 128, "short"), *PLUGIN_FLAGS]

    def compare(ours: list[Measurement], baseline: list[Measurement]) -> Agreement:
        return training.compare_training(ours, baseline, 0.02)

    arguments = schedule, ctx.work / "unsaved", *flags
    yield from _compare_settings(
        ctx, "Train", str(schedule), compare, _time_plugin_training, *arguments
    )


def benchmark_decoding(ctx: Context) -> Iterator[Row]:
    def compare(ours: list[Measurement], baseline: list[Measurement]) -> Agreement:
        return compare_lines(ours[-1].output, baseline[-1].output)

    # Batches are searched by independent threads, and a single sentence by OpenMP's team.
    for work, count, is_unbatched in ("Translate", 600, False), ("Translate singly", 100, True):
        workload = Workload(ctx, 128, "short", count)
        arguments = workload.directory, workload.model, workload.options, is_unbatched
        yield from _compare_settings(ctx, work, workload.size, compare, time_translator, *arguments)


CASES: dict[str, Case] = {"busy-train": benchmark_training, "busy-translate": benchmark_decoding}
