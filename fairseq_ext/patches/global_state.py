"""Fixes for what importing fairseq does to the program that imports it.

They apply when this package is the first to import fairseq, so this module does not import it.
"""

import logging
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from hydra.core.config_store import ConfigStore

from fairseq_ext.patches.patching import wrap


@contextmanager
def isolate_fairseq_import() -> Iterator[None]:
    """Protect the root logger, the start method and Hydra's config store from fairseq's import."""
    if "fairseq" not in sys.modules:
        fairseq_store = type.__call__(ConfigStore)  # This bypasses the singleton.
        wrap(ConfigStore, "store", partial(store_schema_privately, fairseq_store))
        wrap(ConfigStore, "_open", partial(find_private_schema, fairseq_store))
    # With any handler, fairseq's `basicConfig(level=DEBUG)` has no effect. Warnings still show.
    fallback = None if logging.getLogger().handlers else logging.lastResort
    handler = fallback or logging.NullHandler()
    logging.getLogger().addHandler(handler)
    # fairseq.pdb creates a lock, after which the program's `set_start_method` would fail.
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)
        logging.getLogger().removeHandler(handler)


def store_schema_privately(
    fairseq_store: ConfigStore, original: Callable, store: ConfigStore, *args: Any, **kwargs: Any
) -> None:
    """Keep fairseq's schemas in `fairseq_store`.

    In the shared store, Hydra applies them to any program's `config.yaml` or `optimizer/adam.yaml`.
    """
    caller = sys._getframe(2)  # Frame 1 is that of `wrap`.
    original(fairseq_store if _is_fairseq_frame(caller) else store, *args, **kwargs)


def find_private_schema(
    fairseq_store: ConfigStore, original: Callable, store: ConfigStore, path: str
) -> Any:
    """Return the config or group at `path`, including `fairseq_store` if fairseq is composing."""
    shared = original(store, path)
    private = original(fairseq_store, path)
    if private is None or not any(
        _is_fairseq_frame(frame) for frame, _ in traceback.walk_stack(None)
    ):
        return shared
    return shared | private if isinstance(shared, dict) and isinstance(private, dict) else private


def _is_fairseq_frame(frame: FrameType) -> bool:
    module_name = getattr(frame.f_globals.get("__spec__"), "name", "")
    return module_name.partition(".")[0] in ("fairseq", "fairseq_cli")
