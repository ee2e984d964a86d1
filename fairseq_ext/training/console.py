"""The console of a training run: log messages above one progress bar, or as plain lines."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig
from tqdm import tqdm

from fairseq_ext.config.command import get_command_name

# fairseq's progress bars rename their logger, so a record's module identifies them.
_PROGRESS_MODULE = "progress_bar"
_FAIRSEQ_LOGGERS = "fairseq", "fairseq_cli"


def is_hydra_run() -> bool:
    """Return whether Hydra configured this run. A spawned rank has only the command's name."""
    return HydraConfig.initialized() or get_command_name() == "fairseq-hydra-train"


def is_sweep_job() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def _is_terminal() -> bool:
    return sys.stdout.isatty() and sys.stderr.isatty()


def uses_console(cfg: DictConfig) -> bool:
    """Return whether `Console` replaces fairseq's log on standard output.

    fairseq's log stays for an explicit format or LOGLEVEL, on the ranks that fairseq silences, and
    in the redirected output of fairseq-train, which existing scripts parse.
    """
    if cfg.common.log_format is not None or cfg.common.no_progress_bar:
        return False
    if logging.getLogger().getEffectiveLevel() != logging.INFO:
        return False
    return is_hydra_run() or (get_command_name() is not None and _is_terminal())


class Console(logging.Handler):
    """Prints log messages without their metadata, and omits fairseq's below the level WARNING.

    Attributes:
        supports_bar: Whether the output is a terminal to which no concurrent job writes.
    """

    def __init__(self) -> None:
        super().__init__()
        hydra = HydraConfig.get() if is_sweep_job() else None
        is_concurrent = hydra is not None and not hydra.launcher._target_.endswith("BasicLauncher")
        self.supports_bar = _is_terminal() and not is_concurrent
        self._prefix = f"[job {hydra.job.num}] " if hydra and is_concurrent else ""

    def print_line(self, text: str) -> None:
        """Print `text` above any progress bar. Unlike a log message, it is not in train.log."""
        # One write keeps the lines of concurrent jobs whole.
        tqdm.write(f"{self._prefix}{text}\n", end="")
        sys.stdout.flush()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if record.levelno > logging.INFO:
                self.print_line(f"{record.levelname.lower()}: {self.format(record)}")
            elif not _is_from_fairseq(record):
                self.print_line(self.format(record))
        except Exception:
            self.handleError(record)


def _is_from_fairseq(record: logging.LogRecord) -> bool:
    return record.module == _PROGRESS_MODULE or record.name.split(".")[0] in _FAIRSEQ_LOGGERS


@contextmanager
def open_console() -> Iterator[Console]:
    """Replace the root logger's handlers of the standard streams by a `Console`."""
    root = logging.getLogger()
    streams = sys.stdout, sys.stderr
    replaced = [handler for handler in root.handlers if getattr(handler, "stream", None) in streams]
    console = Console()
    for handler in replaced:
        root.removeHandler(handler)
    root.addHandler(console)
    try:
        yield console
    finally:
        root.removeHandler(console)
        for handler in replaced:
            root.addHandler(handler)
