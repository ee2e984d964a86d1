"""Searching a batch on each thread."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fairseq_ext.errors import UserError
from fairseq_ext.search import batching, strategies
from tests.search import helpers


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    # A parallel kernel would start a pool, which the tests that fork could not use.
    monkeypatch.setattr("fairseq_ext.kernels.dispatch._MIN_PARALLEL_SIZE", 1 << 60)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("sentences", "hypotheses", "sizes", "worker_threads"),
    [
        (128, 5, [128], 2),
        (130, 5, [65, 65], 1),
        (300, 5, [44, 128, 128], 1),
        (2, 5000, [1, 1], 2),
    ],
)
def test_threads_get_a_batch_each_when_work_suffices(sentences, hypotheses, sizes, worker_threads):
    calls = []

    def search(batch):
        calls.append((batch, torch.get_num_threads()))

    batching.run_batches(search, [10] * sentences, hypotheses, torch.device("cpu"))
    assert sorted(index for batch, _ in calls for index in batch) == list(range(sentences))
    assert sorted((len(batch), n) for batch, n in calls) == [(n, worker_threads) for n in sizes]


@pytest.mark.parametrize("error", [UserError, KeyboardInterrupt])
def test_error_or_interrupt_cancels_all_workers(error, monkeypatch, request):
    monkeypatch.setitem(batching._LIMITS, "cpu", (10, 1000))  # a sentence a batch
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    select_candidates = strategies.BeamSearch.select_candidates
    steps = []
    thread_count = threading.active_count()
    barrier = threading.Barrier(2, timeout=60)

    def inject_error(strategy, step, next_token):
        steps.append(step.index)
        if step.index == 1 and barrier.wait() == 0:
            if error is UserError:
                raise UserError("injected error")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        return select_candidates(strategy, step, next_token)

    monkeypatch.setattr(strategies.BeamSearch, "select_candidates", inject_error)
    with pytest.raises(error):
        helpers.generate([helpers.build_model()], helpers.SOURCES[:2], min_len=40, max_len_b=40)
    assert max(steps) < 30
    assert threading.active_count() == thread_count
    with ThreadPoolExecutor(1) as new_pool:
        assert torch.get_num_threads() == new_pool.submit(torch.get_num_threads).result() == 2
