"""A fix for the names that fairseq uses and numpy has removed."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from fairseq.data import LanguagePairDataset, TokenBlockDataset
from fairseq.modules import DynamicCRF

from fairseq_ext.patches.patching import wrap


def _call_percentile(
    percentile: Callable, *args: Any, interpolation: str = "linear", **kwargs: Any
) -> Any:
    return percentile(*args, **{"method": interpolation} | kwargs)


def restore_removed_names(original: Callable, *args: Any, **kwargs: Any) -> Any:
    """Restore the names during this call only. Without them fairseq raises AttributeError."""
    names: dict[str, Any] = {
        "compat": SimpleNamespace(long=np.int64),
        "float": float,
        "percentile": partial(_call_percentile, np.percentile),
    }
    with mock.patch.multiple(np, create=True, **names):
        return original(*args, **kwargs)


def install_hooks() -> None:
    wrap(LanguagePairDataset, "__init__", restore_removed_names)  # --num-batch-buckets
    wrap(TokenBlockDataset, "__init__", restore_removed_names)  # --sample-break-mode eos
    wrap(DynamicCRF, "_compute_normalizer", restore_removed_names)  # --arch nacrf_transformer
