"""Selection of each operation's backend, and compilation and launch of Numba kernels."""

import functools
import hashlib
import logging
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numba
import torch
from numba.core.registry import cpu_target
from torch import Tensor

logger = logging.getLogger(__name__)

_MIN_PARALLEL_SIZE = 8192  # the minimum size of a kernel's first argument for a parallel launch


def supports_cpu_kernels(tensor: Tensor) -> bool:
    """Return whether the "cpu" backend handles `tensor`. Replacing this function disables it."""
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


class Operation[**P, R]:
    """A decorator for the torch implementation of an operation, which runs on any device.

    `register` adds faster backends. The first argument of each call, a tensor, selects one.
    """

    def __init__(self, torch_implementation: Callable[P, R]) -> None:
        self._backends = dict.fromkeys(("torch", "cpu", "cuda"), torch_implementation)
        functools.update_wrapper(self, torch_implementation)

    def register(
        self, backend: Literal["cpu", "cuda"], available: bool = True
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Return a decorator that makes a function the implementation for `backend`."""

        def add_backend(implementation: Callable[P, R]) -> Callable[P, R]:
            if available:
                self._backends[backend] = implementation
            return implementation

        return add_backend

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        tensor: Any = args[0]
        if supports_cpu_kernels(tensor):
            return self._backends["cpu"](*args, **kwargs)
        return self._backends["cuda" if tensor.is_cuda else "torch"](*args, **kwargs)


def to_numpy(tensor: Tensor) -> Any:
    """Return a view of the contiguous `tensor`, with bfloat16 as `uint16`."""
    if not tensor.is_contiguous():
        raise ValueError(f"a kernel needs contiguous tensors, not strides {tensor.stride()}")
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()


def load_runtime() -> None:
    """Initialize Numba now, so that the first search does not include that latency."""
    cpu_target.target_context.refresh()


@functools.cache
def _start_thread_pool() -> None:
    thread_count = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(thread_count)  # starting Numba's pool resets the OpenMP count they share


@functools.lru_cache(maxsize=1)
def _set_thread_count(count: int) -> None:
    _start_thread_pool()
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]


@functools.cache
def _hash_sources(directory: Path) -> str:
    """Return a digest of the Python modules in `directory`."""
    digest = hashlib.sha256()
    for path in sorted(directory.glob("[a-z]*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


@functools.cache
def _warn_about_missing_cache() -> None:
    logger.warning(
        "no cache directory is writable, so the CPU kernels are compiled in every run; "
        "set NUMBA_CACHE_DIR to a writable directory to compile them once"
    )


def _compile(function: Callable[..., None], parallel: bool) -> Callable[..., None]:
    """Return a Numba dispatcher for `function`, cached on disk if a directory is writable.

    Numba's cache key omits both `parallel` and the other modules whose helpers are inlined, so they
    are added to the name of a copy of `function`, from which the cache file's name derives.
    """
    source_hash = _hash_sources(Path(function.__code__.co_filename).parent)
    variant = "parallel" if parallel else "serial"
    renamed = types.FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__qualname__}_{variant}_{source_hash}"
    dispatcher = numba.njit(renamed, parallel=parallel, nogil=True, error_model="numpy")
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        _warn_about_missing_cache()
    return dispatcher


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function` on first use and cache it on disk. It writes its results in place."""
    # With one thread no pool starts, so the process can still fork.
    serial = _compile(function, parallel=False)
    parallel = _compile(function, parallel=True)

    @functools.wraps(function)
    def run_kernel(*args: Any) -> None:
        arrays = [to_numpy(arg) if isinstance(arg, Tensor) else arg for arg in args]
        is_small = arrays[0] is not None and arrays[0].size < _MIN_PARALLEL_SIZE
        thread_count = 1 if is_small else torch.get_num_threads()
        if thread_count == 1:
            serial(*arrays)
        else:
            _set_thread_count(thread_count)
            parallel(*arrays)

    return run_kernel
