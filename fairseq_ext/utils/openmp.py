"""Stop OpenMP's threads from spinning while other processes need their cores.

At each barrier, a thread of GNU OpenMP spins for milliseconds before it sleeps. That is fastest on
an idle machine. On a busy one, it spins on the core that the thread it waits for needs.

GOMP_SPINCOUNT is read only once, when torch is imported. However, libgomp documents that it spins
only 100 times while it has more threads than cores, so a team of sleeping threads switches the
wait policy at run time. The number of working threads stays the same, and so does every result.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_USER_VARIABLES = "GOMP_SPINCOUNT", "OMP_WAIT_POLICY"
_STATISTICS_PATH = Path("/proc/stat")
_POLL_SECONDS = 0.25
# The missing cores at which throttling starts, and below which it ends.
_START_THRESHOLD = 0.25
_END_THRESHOLD = 0.15


def find_runtime() -> ctypes.CDLL | None:
    """Return the GNU OpenMP runtime that torch has loaded, or None if it uses another."""
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


@contextmanager
def throttle_spinning(runtime: ctypes.CDLL) -> Iterator[None]:
    """Keep more sleeping threads in `runtime` than there are cores."""
    is_released = threading.Event()

    def hold_team() -> None:
        no_operation = ctypes.CDLL(None).free  # called with a null pointer
        runtime.GOMP_parallel(no_operation, None, runtime.omp_get_num_procs() + 1, 0)
        is_released.wait()  # The team is freed when the thread that started it exits.

    owner = threading.Thread(target=hold_team, daemon=True)
    owner.start()
    try:
        yield
    finally:
        is_released.set()
        owner.join()


def _read_available_seconds() -> float:
    """Return this process's CPU time plus the idle time of the cores that it may use."""
    names = {f"cpu{index}" for index in os.sched_getaffinity(0)}
    rows = map(str.split, _STATISTICS_PATH.read_text().splitlines())
    idle_ticks = sum(int(row[4]) + int(row[5]) for row in rows if row and row[0] in names)
    return time.process_time() + idle_ticks / os.sysconf("SC_CLK_TCK")


def measure_available_cores() -> Iterator[float]:
    """Yield the number of cores that other processes left unused in each polling interval."""
    while True:
        start_time = time.monotonic()
        start_seconds = _read_available_seconds()
        time.sleep(_POLL_SECONDS)
        yield (_read_available_seconds() - start_seconds) / (time.monotonic() - start_time)


def follow_load(runtime: ctypes.CDLL, thread_count: int, available_cores: Iterator[float]) -> None:
    """Throttle `runtime` whenever `available_cores` yields fewer than `thread_count`."""
    for core_count in available_cores:
        if thread_count - core_count > _START_THRESHOLD:
            with throttle_spinning(runtime):
                for core_count in available_cores:
                    if thread_count - core_count < _END_THRESHOLD:
                        break


def start_load_monitor(thread_count: int) -> None:
    """Adapt the wait policy of `thread_count` threads from now on, unless the user has set one."""
    has_policy = any(name in os.environ for name in _USER_VARIABLES)
    if sys.platform != "linux" or thread_count == 1 or has_policy:
        return
    if (runtime := find_runtime()) and os.access(_STATISTICS_PATH, os.R_OK):
        arguments = runtime, thread_count, measure_available_cores()
        threading.Thread(target=follow_load, args=arguments, daemon=True).start()
