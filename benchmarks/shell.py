"""Jobs that time whole commands, including start-up, and measure their process trees' memory."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.workers import Job, JobError, Trials

Command = Sequence[Any]
_SAMPLING_SECONDS = 0.2


def build_our_command(*arguments: Any) -> Command:
    return [sys.executable, "-m", "fairseq_ext", *arguments]


def build_python_command(function: Callable[..., Any], *arguments: Any) -> Command:
    """Return a command that calls `function` with the arguments as strings."""
    code = f"import sys, {function.__module__} as module; module.{function.__name__}(*sys.argv[1:])"
    return [sys.executable, "-c", code, *arguments]


def build_fairseq_command(command: str, *flags: Any) -> Command:
    """Return the command `fairseq-COMMAND`, with the allow-list that loading checkpoints needs."""
    code = (
        f"import argparse, sys, fairseq_cli.{command} as module, torch; "
        f"sys.argv[0] = 'fairseq-{command}'; "
        "torch.serialization.add_safe_globals([argparse.Namespace]); module.cli_main()"
    )
    return [sys.executable, "-c", code, *flags]


def build_job(*commands: Command, stdin: Path | None = None) -> Job:
    """Return a job whose trial runs `commands` in order and outputs the last one's lines."""
    return Job("shell", _time_commands, (commands, stdin))


def _time_commands(trials: Trials, commands: Sequence[Command], stdin: Path | None) -> None:
    trials.report()
    while True:
        start = time.perf_counter()
        outputs, peaks = zip(*(_run_command(command, stdin) for command in commands), strict=True)
        trials.report(time.perf_counter() - start, outputs[-1].splitlines(), max(peaks))


def _run_command(command: Command, stdin: Path | None) -> tuple[str, int]:
    with Path(stdin or os.devnull).open("rb") as source:
        process = psutil.Popen(list(map(str, command)), stdin=source, stdout=subprocess.PIPE)
    totals = [0]
    done = threading.Event()

    def sample_memory() -> None:
        while not done.wait(_SAMPLING_SECONDS):
            with suppress(psutil.Error):
                # Proportional sizes count the pages that forked workers share only once.
                if children := process.children(recursive=True):
                    totals.append(sum(p.memory_full_info().pss for p in [process, *children]))

    threading.Thread(target=sample_memory).start()
    output = process.stdout.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    done.set()
    if status:
        raise JobError(f"command failed: {' '.join(map(str, command))}")
    return output, max(usage.ru_maxrss * 1024, *totals)
