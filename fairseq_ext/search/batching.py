"""Batching for search: batch sizes, worker threads, padding and deduplication of rows."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from threading import Event

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.kernels import dispatch
from fairseq_ext.ops.matmul import round_up_row_count, uses_packed_kernels

# The maximum hypotheses, and hypotheses times source tokens, in a batch. On a CPU, a larger batch's
# logits would not fit in the cache.
_LIMITS = {"cpu": (1280, 20_000)}
_ACCELERATOR_LIMITS = (10_240, 200_000)
_MAX_WORKERS = 4  # The GIL serializes part of each step, which limits the gain from more threads.
_CPU_TENSOR = torch.empty(0)

_cancellation: ContextVar[Event | None] = ContextVar("cancellation", default=None)


def run_batches(
    search: Callable[[list[int]], None],
    lengths: Sequence[int],
    hypothesis_count: int,
    device: torch.device,
) -> None:
    """Call `search` on each of `split_batches`. A few CPU threads are faster with a batch each."""
    threads = torch.get_num_threads()
    if (
        device.type == "cpu"
        and 1 < threads <= _MAX_WORKERS
        and hypothesis_count * threads <= _LIMITS["cpu"][0]  # no more memory than one batch
        and len(list(split_batches(lengths, hypothesis_count, device, threads))) >= threads
    ):
        max_size = math.ceil(len(lengths) / threads)  # A small last batch would idle a thread.
        _run_in_pool(
            search, split_batches(lengths, hypothesis_count, device, threads, max_size), threads
        )
        return
    for batch in split_batches(lengths, hypothesis_count, device):
        search(batch)


def _run_in_pool(
    search: Callable[[list[int]], None], work: Iterable[list[int]], thread_count: int
) -> None:
    cancellation = Event()

    def initialize_worker() -> None:
        torch.set_num_threads(1)
        _cancellation.set(cancellation)

    pool = ThreadPoolExecutor(thread_count, initializer=initialize_worker)
    try:
        for future in as_completed([pool.submit(search, batch) for batch in work]):
            future.result()
    finally:
        cancellation.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # The workers changed the default for new threads.


def raise_if_cancelled() -> None:
    """Stop a worker thread after Ctrl-C in the main thread or an error in another worker."""
    if (cancellation := _cancellation.get()) and cancellation.is_set():
        raise CancelledError


def split_batches(
    lengths: Sequence[int],
    hypothesis_count: int,
    device: torch.device,
    worker_count: int = 1,
    max_size: int = sys.maxsize,
) -> Iterator[list[int]]:
    """Yield the indices of up to `max_size` sentences of similar `lengths`, longest first.

    Each sentence has `hypothesis_count` rows, and `worker_count` batches share the device's limits.
    """
    max_rows, max_tokens = _LIMITS.get(device.type, _ACCELERATOR_LIMITS)
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        row_count = min(max_rows, max_tokens // lengths[order[start]]) // worker_count
        size = min(max(1, row_count // hypothesis_count), max_size)
        yield order[start : start + size]
        start += size


def pad_rows(rows: Sequence[Sequence[int]], left: bool = False) -> Tensor:
    """Return `rows` as one tensor [B, T], padded on the right or, with `left`, on the left."""
    max_length = max(map(len, rows))
    pads = ([PAD] * (max_length - len(row)) for row in rows)
    filled = [[*pad, *row] if left else [*row, *pad] for row, pad in zip(rows, pads, strict=True)]
    return torch.from_numpy(np.array(filled, np.int64))


def is_on_host(tensor: Tensor) -> bool:
    """Return whether reading `tensor`'s values is free. On a GPU it needs a synchronization."""
    return tensor.is_cpu and dispatch.supports_cpu_kernels(_CPU_TENSOR)


def deduplicate_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted unique `keys` [R], and each key's index among them.

    For a library's matmuls, the last is repeated up to a rounded row count, so that they see few
    different shapes. A GPU keeps every key, which costs less than synchronizing to read the count.
    """
    if not is_on_host(keys):
        return keys, torch.arange(len(keys), device=keys.device)
    unique, inverse = torch.unique(keys, return_inverse=True)
    if uses_packed_kernels(_CPU_TENSOR):
        return unique, inverse
    if padding_rows := round_up_row_count(unique.shape[0]) - unique.shape[0]:
        unique = torch.cat([unique, unique[-1:].expand(padding_rows)])
    return unique, inverse
