"""The context of every case: the options, the workers and the peers' tuned settings."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.results import JsonStore, Row
from benchmarks.workers import ROOT, Job, Measurement, Workers

PLUGIN_FLAGS = ["--user-dir", ROOT / "fairseq_ext"]
_SLOWDOWN_THRESHOLD = 1.15


@dataclass(eq=False)
class Context:
    data: Path
    model: Path
    work: Path
    quick: bool
    repeats: int
    workers: Workers

    @cached_property
    def cores(self) -> int:
        """The number of threads that every side may use."""
        return int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))

    @cached_property
    def hardware(self) -> dict[str, Any]:
        return self.workers.call("plugin", _detect_hardware)

    def describe_machine(self) -> str:
        names = filter(find_spec, ("torch", "ctranslate2"))
        versions = ", ".join(f"{name} {version(name)}" for name in names)
        return f"{self.hardware['name']}, {self.cores} threads, {versions}"

    def get_count(self, full: int, quick: int) -> int:
        return min(full, quick) if self.quick else full

    def run_trials(self, *jobs: Job) -> list[list[Measurement]]:
        return self.workers.run_trials(jobs, self.repeats)

    def run_once(self, job: Job) -> Measurement:
        return self.workers.run_trials([job], 1)[0][0]

    def find_fastest(self, name: str, choices: Sequence[Any], job: Callable[[Any], Job]) -> Any:
        """Return the one of `choices` for which `job` is fastest, cached under `name`.

        `choices` are ordered, so the search stops at the first that is clearly slower.
        """
        if len(choices) == 1:
            return choices[0]
        cache = JsonStore(self.work / "peer_settings.json")
        key = f"{name} on {self.describe_machine()}"
        if key not in cache:
            timings: list[tuple[Any, float]] = []
            for choice in choices:
                duration = self.run_once(job(choice)).seconds
                timings.append((choice, duration))
                if duration > _SLOWDOWN_THRESHOLD * min(seconds for _, seconds in timings):
                    break
            cache[key] = sorted(timings, key=lambda trial: trial[1])
        trials = ", ".join(f"{choice}: {seconds:.2f} s" for choice, seconds in cache[key])
        print(f"  {name}: {trials}", file=sys.stderr)
        return cache[key][0][0]


Case = Callable[[Context], Iterable[Row]]


def _detect_hardware() -> dict[str, Any]:
    import torch

    from fairseq_ext.ops.matmul import ONEDNN, supports_bfloat16

    if torch.cuda.is_available():
        device = "cuda"
        name = torch.cuda.get_device_name()
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
        device = "cpu"
        name = f"{next(names, 'CPU')} ({torch.backends.cpu.get_cpu_capability()})"
    bf16 = supports_bfloat16(torch.device(device))
    return {"device": device, "name": name, "bf16": bf16, "onednn": ONEDNN}
