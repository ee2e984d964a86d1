"""Fixes for fairseq's logging."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

from fairseq.logging import metrics

from fairseq_ext.patches.patching import wrap

# Derived metrics, which are 0 or 1 rather than None when their base metric was not measured.
_BASE_METRICS = {"ppl": "loss", "wps": "wpb"}
# torch's warnings about fairseq's own code, which a user cannot act on.
_HIDDEN_WARNINGS = (
    r"'pin_memory' argument is set as true",
    r"`torch\.cuda\.amp\.autocast\(args\.\.\.\)` is deprecated",
)


def undo_debug_logging() -> None:
    """Reset the root logger if it is as `basicConfig(level=DEBUG)` leaves it.

    Importing fairseq makes that call, which also disables every later `basicConfig`.
    """
    root = logging.getLogger()
    if root.level != logging.DEBUG or len(root.handlers) != 1:
        return
    if getattr(root.handlers[0], "precedes_fairseq", False):  # Set by fairseq_ext_start.
        return
    formatter = root.handlers[0].formatter
    if formatter and formatter._fmt == logging.BASIC_FORMAT:
        root.removeHandler(root.handlers[0])
        root.setLevel(logging.WARNING)


def omit_unmeasured(original: Callable, name: str) -> dict[str, Any]:
    """Return the metrics of this interval. fairseq also prints each earlier one, as None."""
    stats = original(name)
    unmeasured = {key for key, value in stats.items() if value is None}
    unmeasured |= {key for key in stats if _BASE_METRICS.get(key) in unmeasured}
    for key in unmeasured:
        del stats[key]
    return stats


def install_hooks() -> None:
    wrap(metrics, "get_smoothed_values", omit_unmeasured)
    undo_debug_logging()
    for pattern in _HIDDEN_WARNINGS:
        warnings.filterwarnings("ignore", pattern)
