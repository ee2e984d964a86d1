import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch  # noqa: F401 (loads the OpenMP runtime)

from fairseq_ext.utils import openmp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP and /proc")

# Prints the CPU time of idle workers before, during and after throttling.
MEASURE_SPINNING = """
import ctypes, sys, time
from fairseq_ext.utils.openmp import throttle_spinning
runtime = ctypes.CDLL(sys.argv[1])

def measure_spinning():
    time.sleep(0.1)
    start = time.process_time() - time.thread_time()
    for _ in range(5):
        runtime.GOMP_parallel(ctypes.CDLL(None).free, None, 2, 0)
        time.sleep(0.03)
    print(time.process_time() - time.thread_time() - start)

measure_spinning()
with throttle_spinning(runtime):
    measure_spinning()
measure_spinning()
"""


def test_throttling_stops_spinning_reversibly(monkeypatch):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("OpenMP does not spin on one core")
    for name in "GOMP_SPINCOUNT", "OMP_WAIT_POLICY":
        monkeypatch.delenv(name, raising=False)
    assert openmp.find_runtime() is not None
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        path = next(line.split(maxsplit=5)[-1].strip() for line in maps if "/libgomp.so.1" in line)
    output = subprocess.check_output([sys.executable, "-c", MEASURE_SPINNING, path], timeout=60)
    before, throttled, after = map(float, output.split())
    assert 3 * throttled < min(before, after)


def test_throttling_follows_load_with_hysteresis(monkeypatch):
    active, states = [], []

    @contextmanager
    def record_throttling(runtime):
        active.append(runtime)
        yield
        active.pop()

    def supply_core_counts():
        for core_count in 2.0, 1.8, 1.0, 1.8, 1.95, 1.8, 1.5:
            yield core_count
            states.append(len(active))

    monkeypatch.setattr(openmp, "throttle_spinning", record_throttling)
    openmp.follow_load("runtime", 2, supply_core_counts())
    assert states == [0, 0, 1, 1, 0, 0, 1]
    assert not active


def test_another_process_reduces_available_cores():
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as competitor:
        try:
            core_count = next(openmp.measure_available_cores())
        finally:
            competitor.kill()
    assert 0 <= core_count < len(os.sched_getaffinity(0)) - 0.25


@pytest.mark.parametrize(
    ("thread_count", "variable", "expected_count"),
    [(2, None, 1), (1, None, 0), (2, "GOMP_SPINCOUNT", 0), (2, "OMP_WAIT_POLICY", 0)],
)
def test_monitor_respects_user_settings(monkeypatch, thread_count, variable, expected_count):
    started = []
    monkeypatch.setattr(os, "environ", {variable: "1"} if variable else {})
    monkeypatch.setattr(openmp.threading.Thread, "start", lambda thread: started.append(thread))
    openmp.start_load_monitor(thread_count)
    assert len(started) == expected_count
