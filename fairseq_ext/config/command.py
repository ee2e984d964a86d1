"""The process of a fairseq command: its logging, its error reporting and its tuning.

None of this applies to a program that imports the package as a library.
"""

import gc
import logging
import multiprocessing
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from omegaconf.errors import MissingMandatoryValue

from fairseq_ext.errors import UserError
from fairseq_ext.patches.patching import wrap
from fairseq_ext.utils.process import tune_process

LOG_FORMAT = "%(asctime)s | %(levelname)s | %(name)s | %(message)s"
LOG_DATE_FORMAT = "%Y-%m-%d %H:%M:%S"

# The prefixes of uninformative messages, by logger. LOGLEVEL=DEBUG shows them.
_HIDDEN_PREFIXES = {
    "fairseq.checkpoint_utils": ("Preparing to save", "State of"),
    "fairseq.data.iterators": ("grouped total_num_itrs",),
    "fairseq.tasks.fairseq_task": (
        "can_reuse_epoch_itr",
        "creating new batches",
        "rebuild_batches",
        "reuse_dataloader",
    ),
    "fairseq.trainer": (
        "begin training epoch",
        "detected shared parameter",
        "Finished saving",
        "Preparing to load",
        "Saving checkpoint",
    ),
    "fairseq_cli.generate": (),
    "fairseq_cli.interactive": (),
    "fairseq_cli.train": (
        "begin dry-run",
        "begin validation",
        "end of epoch",
        "num. expert",
        "Start iterating",
    ),
}
# Hydra's warnings about fairseq's own code, which a user cannot act on.
_HIDDEN_WARNINGS = (
    r"hydra\.experimental\.\w+\(\) is no longer experimental",
    r"\s*The version_base parameter is not specified",
    r"\s*The strict flag in the compose API",
    r"\s*'config' is validated against ConfigStore schema",
    r"In 'config': Usage of deprecated keyword in package header",
    r"Support for mismatched key_padding_mask and attn_mask",  # from fairseq's own attention
)


def get_command_name() -> str | None:
    """Return the `fairseq-*` command that this process runs, as a script or by `python -m`."""
    script = Path(sys.argv[0] if sys.argv else "")
    if script.parent.name == "fairseq_cli":
        return "fairseq-" + script.stem.replace("_", "-")
    if script.parts[-2:] == ("fairseq_ext", "__main__.py"):
        return "fairseq-ext"
    return script.name if script.name.startswith("fairseq-") and script.suffix != ".py" else None


def should_log(record: logging.LogRecord) -> bool:
    """Filter out `_HIDDEN_PREFIXES`, and the dumps of the config and the model."""
    if record.levelno > logging.INFO or logging.getLogger().isEnabledFor(logging.DEBUG):
        return True
    prefixes = _HIDDEN_PREFIXES.get(record.name, ())
    return isinstance(record.msg, str) and not record.msg.startswith(prefixes)


def filter_messages() -> None:
    """Hide fairseq's uninformative log messages and warnings."""
    for name in _HIDDEN_PREFIXES:
        logging.getLogger(name).addFilter(should_log)
    for pattern in _HIDDEN_WARNINGS:
        warnings.filterwarnings("ignore", pattern)


def describe_user_error(error: BaseException) -> str | None:
    """Return a one-line message if `error` is a user error, and None if it is a bug."""
    message = str(error)
    if isinstance(error, UserError | OSError):
        return message
    if match := re.search(r"\nfairseq_ext\.errors\.UserError: (.*)\n*$", message):
        return match[1]  # torch forwards the error of a spawned worker as text.
    if isinstance(error, MissingMandatoryValue):
        return f"the key {error.full_key} has no default; give it a value"
    if message == "embed_dim must be divisible by num_heads":
        return "--encoder-attention-heads and --decoder-attention-heads must divide the embed-dim"
    # This is how fairseq rejects incompatible flags.
    names_flag = re.search(r"(?<!\S)--[a-z]", message) and "\n" not in message
    return message if names_flag and isinstance(error, AssertionError | ValueError) else None


def print_error(message: str) -> None:
    print(f"{get_command_name() or 'fairseq'}: error: {message}", file=sys.stderr)


def report_exception(
    original: Callable, error_type: type, error: BaseException, traceback: TracebackType | None
) -> None:
    """Print a user error as one line and an interrupt not at all, unless LOGLEVEL is DEBUG."""
    if logging.getLogger().isEnabledFor(logging.DEBUG):
        original(error_type, error, traceback)
    elif message := describe_user_error(error):
        print_error(message)
    elif not isinstance(error, KeyboardInterrupt):
        original(error_type, error, traceback)


def configure_process() -> None:
    """Configure this process if it runs a command, and do nothing otherwise."""
    if not (command_name := get_command_name()):
        return
    filter_messages()
    if command_name == "fairseq-ext":  # It reports errors and tunes the process itself.
        return
    level = os.environ.get("LOGLEVEL", "INFO").upper()
    logging.basicConfig(format=LOG_FORMAT, datefmt=LOG_DATE_FORMAT, level=level)
    wrap(sys, "excepthook", report_exception)
    tune_process()
    gc.freeze()  # Each full collection, and the exit, would traverse all of torch and fairseq.
    # Workers of Python's default start method, forkserver, would lack the patches.
    multiprocessing.set_start_method("fork", force=True)
