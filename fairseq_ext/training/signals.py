"""On SIGTERM, Ctrl-C or a scheduler's timeout signal: finish the update, save, and then stop."""

import functools
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

import torch
from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.trainer import Trainer

logger = logging.getLogger(__name__)

# submitit announces a timeout with SIGUSR2, or with SIGUSR1 if it is so configured.
TIMEOUT_SIGNALS = signal.SIGUSR1, signal.SIGUSR2
SIGNALS = signal.SIGINT, signal.SIGTERM, *TIMEOUT_SIGNALS

_ERASE_LINE = b"\r\x1b[K"  # The line may hold a progress bar.


@dataclass
class SignalHandler:
    """Records the first signal that a run receives, for `stop_if_signaled`."""

    is_training: bool = False  # Before the first epoch there is nothing to save.
    signal_number: int = 0
    received_at: float = 0.0
    timeout_signal: int = 0  # recorded separately, because a preemption sends SIGTERM first

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number in TIMEOUT_SIGNALS:
            self.timeout_signal = number
        # Wrappers such as `timeout` deliver one signal twice, so a repeat counts after a second.
        is_late = time.monotonic() > self.received_at + 1
        is_second_interrupt = number == self.signal_number == signal.SIGINT and is_late
        if is_second_interrupt or not self.is_training:
            raise SystemExit(128 + number)
        if not self.signal_number:
            self.signal_number = number
            self.received_at = time.monotonic()
            # Not `logging`, which this handler may have interrupted.
            os.write(2, _ERASE_LINE if os.isatty(2) else b"")
            os.write(2, b"stopping after this update; Ctrl-C again stops at once\n")

    def stop_if_signaled(
        self, trainer: Trainer, epoch_iterator: EpochBatchIterator, is_saved: bool
    ) -> None:
        """If any rank has received a signal, save without validating and raise SystemExit.

        Validating would count against --patience. If the update `is_saved`, it is not saved
        again, which would remove the validation score from its checkpoint.
        """
        cfg = trainer.cfg.checkpoint
        number = self.signal_number
        is_distributed = trainer.data_parallel_world_size > 1
        if is_distributed:
            reduced = torch.tensor(number, device=trainer.device)
            torch.distributed.all_reduce(reduced, torch.distributed.ReduceOp.MAX)
            number = int(reduced)
        if not number:
            return
        if not is_saved:
            checkpoint_utils.save_checkpoint(cfg, trainer, epoch_iterator, None)
        if is_distributed:
            torch.distributed.barrier()
        advice = "run the same command to resume"
        if cfg.no_save or cfg.no_last_checkpoints:
            advice = "this run keeps no checkpoint_last.pt to resume from"
        name = signal.Signals(number).name
        logger.info("stopped by %s after %d updates: %s", name, trainer.get_num_updates(), advice)
        raise SystemExit(128 + number)


@contextmanager
def defer_signals() -> Iterator[SignalHandler]:
    """Install a `SignalHandler`, if this is the main thread.

    After the save, a timeout signal is passed to its previous handler, with which submitit
    requeues the job.
    """
    handler = SignalHandler()
    if threading.current_thread() is not threading.main_thread():
        yield handler
        return
    if hasattr(signal, "sigwaitinfo"):  # macOS lacks it.
        _register_fork_handlers()
        # A rank that fairseq spawned would spawn its data loaders too, bypassing those handlers.
        multiprocessing.set_start_method("fork", force=True)
    previous_handlers = {int(number): signal.signal(number, handler) for number in SIGNALS}
    try:
        yield handler
    except SystemExit:
        if callable(requeue := previous_handlers.get(handler.timeout_signal)):
            requeue(handler.timeout_signal, None)
        raise
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)


@functools.cache
def _register_fork_handlers() -> None:
    """Make a data loader that is forked during a run ignore all signals but its parent's.

    Terminals and schedulers signal every process, and torch aborts when a data loader dies. The
    signals are blocked before the fork, because torch starts threads in the child that take them.
    """
    saved = threading.local()

    def block_signals() -> None:
        saved.mask = None
        if isinstance(signal.getsignal(signal.SIGTERM), SignalHandler):
            saved.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    def restore_mask() -> None:
        if saved.mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, saved.mask)

    def start_listener() -> None:
        if saved.mask is not None:
            threading.Thread(target=_exit_on_signal_from, args=[os.getppid()], daemon=True).start()

    os.register_at_fork(
        before=block_signals, after_in_parent=restore_mask, after_in_child=start_listener
    )


def _exit_on_signal_from(parent_pid: int) -> None:
    while signal.sigwaitinfo(SIGNALS).si_pid != parent_pid:
        pass
    os._exit(0)
