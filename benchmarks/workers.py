"""Worker processes, one for each side of a comparison, whose timed trials alternate.

Importing torch and fairseq takes seconds, so one server for each set of libraries does it once,
and forks a fresh process for every job. A job warms up, then waits between its timed trials.
"""

import argparse
import importlib
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent
_FAIRSEQ = ["fairseq_cli.train", "fairseq_cli.generate"]
# What each server imports, in the order that its users' processes would.
LIBRARIES = {
    "plugin": [*_FAIRSEQ, "fairseq_ext"],
    "translator": ["fairseq_ext.Translator"],
    "fairseq": _FAIRSEQ,
    "ctranslate2": ["ctranslate2", "sentencepiece"],
    "shell": [],
}


class JobError(Exception):
    pass


class Measurement(NamedTuple):
    seconds: float
    output: Any
    peak_bytes: int


class Trials:
    """A job's connection to the parent. Its process exits when the parent closes it."""

    def __init__(self, connection: Connection, libraries: str, mapped_bytes: int) -> None:
        self.connection = connection
        self.libraries = libraries
        self.mapped_bytes = mapped_bytes

    def report(self, seconds: float = 0.0, output: Any = None, peak_bytes: int = 0) -> None:
        """Send a trial's measurement, or end the warm-up, and wait for the next trial."""
        if self.libraries in ("fairseq", "ctranslate2") and "fairseq_ext" in sys.modules:
            raise JobError("a peer's process has imported fairseq_ext")
        self.connection.send(Measurement(seconds, output, peak_bytes or self._measure_peak_bytes()))
        self.connection.recv()

    def repeat(self, work: Callable[[], Any]) -> None:
        """End the warm-up, and time `work` once per trial."""
        self.report()
        while True:
            start = time.perf_counter()
            output = work()
            self.report(time.perf_counter() - start, output)

    def _measure_peak_bytes(self) -> int:
        # Add the resident library pages that a fork's RSS omits and a new process's includes.
        omitted_bytes = max(self.mapped_bytes - psutil.Process().memory_info().shared, 0)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + omitted_bytes


class Job(NamedTuple):
    libraries: str  # a key of LIBRARIES
    function: Callable[..., None]  # called with a `Trials` and the arguments
    arguments: tuple = ()


class Workers(ExitStack):
    """The servers, started when first needed. All that they print goes to `log`."""

    def __init__(self, log: Path) -> None:
        super().__init__()
        self.log = log
        self._servers: dict[str, Connection] = {}

    def run_trials(self, jobs: Sequence[Job], repeats: int) -> list[list[Measurement]]:
        """Warm up `jobs`, run their trials alternately, and return each job's measurements."""
        results: list[list[Measurement]] = [[] for _ in jobs]
        with ExitStack() as stack:
            connections = []
            for job in jobs:
                connections.append(stack.enter_context(self._start(job)))
                self._receive(connections[-1])
            for repeat in range(repeats):
                for index in reversed(range(len(jobs))) if repeat % 2 else range(len(jobs)):
                    connections[index].send("go")
                    results[index].append(self._receive(connections[index]))
        return results

    def call(self, libraries: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run an untimed function where these libraries are loaded."""
        with self._start(Job(libraries, _call_once, (function, *arguments))) as connection:
            return self._receive(connection).output

    def _start(self, job: Job) -> Connection:
        # A server sends nothing, so its connection is readable only if it has died.
        if job.libraries not in self._servers or self._servers[job.libraries].poll():
            self._servers[job.libraries] = self._launch(job.libraries)
        parent_end, child_end = Pipe()
        with child_end:
            reduction.send_handle(self._servers[job.libraries], child_end.fileno(), None)
        parent_end.send(job)
        return parent_end

    def _launch(self, libraries: str) -> Connection:
        parent_end, child_end = Pipe()
        code = f"from benchmarks.workers import serve; serve({libraries!r}, {child_end.fileno()})"
        with child_end, self.log.open("a") as log:
            server = subprocess.Popen(
                [sys.executable, "-u", "-c", code],
                cwd=ROOT,
                env=os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},  # keeps CUDA fork-safe
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.enter_context(server)
        return self.enter_context(parent_end)

    def _receive(self, connection: Connection) -> Measurement:
        try:
            reply = connection.recv()
        except EOFError, ConnectionError:
            reply = "the process died"
        if isinstance(reply, str):
            raise JobError(f"{reply}; see {self.log}")
        return reply


def _call_once(trials: Trials, function: Callable[..., Any], *arguments: Any) -> None:
    trials.report(output=function(*arguments))


def serve(libraries: str, descriptor: int) -> None:
    if libraries == "ctranslate2":
        sys.modules["torch"] = None  # type: ignore[assignment]  # Only its converters need it.
    for name in LIBRARIES[libraries]:
        pkgutil.resolve_name(name)
    if libraries == "fairseq":
        allow_checkpoints()
    mapped_bytes = psutil.Process().memory_info().shared
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = Connection(descriptor)
    while True:
        try:
            connection = Connection(reduction.recv_handle(requests))
        except EOFError:
            return
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _run_job(Trials(connection, libraries, mapped_bytes))
        connection.close()


def _run_job(trials: Trials) -> None:
    try:
        job = trials.connection.recv()
        job.function(trials, *job.arguments)
        raise JobError("the job ended before its last trial")
    except EOFError:
        pass
    except BaseException as error:
        traceback.print_exc()
        trials.connection.send(f"{type(error).__name__}: {error}")
    finally:
        for loader in psutil.Process().children():
            loader.kill()
        os._exit(0)


def allow_checkpoints() -> None:
    """Let unpatched fairseq load its own checkpoints. This is the only change made to it."""
    import torch

    torch.serialization.add_safe_globals([argparse.Namespace])


def run_fairseq(command: str, *flags: Any) -> None:
    """Run `fairseq-COMMAND` in this process."""
    module = importlib.import_module(f"fairseq_cli.{command}")
    sys.argv = [f"fairseq-{command}", *map(str, flags)]
    module.cli_main()
