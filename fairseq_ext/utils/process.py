"""Process-wide tuning. Commands apply it; importing the library does not."""

import ctypes
import functools
import platform

lazy import torch

from fairseq_ext.utils.openmp import start_load_monitor

# Parameters of mallopt(3).
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_OPTIMIZER_METHODS = "add_param_group", "state_dict", "load_state_dict", "zero_grad"


@functools.cache
def tune_process() -> None:
    """Tune the allocator and torch for a process that a command owns. Later calls do nothing."""
    _retain_freed_memory()
    _skip_compiler_import()
    _seed_only_available_devices()
    start_load_monitor(torch.get_num_threads())


def _retain_freed_memory() -> None:
    """Stop glibc from unmapping large buffers, which every step would page-fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_MXFAST, 0)  # Fast bins never coalesce, and would fragment the heap.
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _skip_compiler_import() -> None:
    """Unwrap the functions that import torch's compiler (1 s, 70 MB) only to disable it."""
    targets = [(torch.optim.Optimizer, name) for name in _OPTIMIZER_METHODS]
    for owner, name in [(torch, "manual_seed"), *targets]:
        function = getattr(owner, name)
        if function.__code__.co_filename == torch._compile.__file__:
            setattr(owner, name, function.__wrapped__)


def _seed_only_available_devices() -> None:
    """Make `torch.manual_seed` seed only the CPU if there is no accelerator.

    For each absent device type torch records a stack trace, which is 4% of a small update.
    """
    seed_all_devices = torch.manual_seed

    @functools.wraps(seed_all_devices)
    def manual_seed(seed: int) -> torch.Generator:
        if torch.accelerator.is_available():
            return seed_all_devices(seed)
        return torch.default_generator.manual_seed(int(seed))

    torch.manual_seed = manual_seed
