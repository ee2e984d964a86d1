"""Halves the time of importing fairseq, where this package is the first to import it."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

# fairseq imports these for a few classification metrics.
_DEFERRED_MODULES = "sklearn", "sklearn.metrics", "scipy.stats"
# fairseq tries this import, which loads 20 MB of pyarrow and then fails: pyarrow 12 removed it.
_REMOVED_MODULE = "pyarrow.plasma"


class _DeferredModule(ModuleType):
    """A proxy for a module of functions, which imports it when one is first called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if (child := f"{self.__name__}.{name}") in _DEFERRED_MODULES:
            return _DeferredModule(child)

        def call_function(*args: Any, **kwargs: Any) -> Any:
            return getattr(importlib.import_module(self.__name__), name)(*args, **kwargs)

        return call_function


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Disable the garbage collector for a while: each collection traverses all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def defer_slow_imports() -> Iterator[None]:
    """Defer the import of `_DEFERRED_MODULES`, and pause the garbage collector."""
    deferred = [name for name in _DEFERRED_MODULES if name.split(".")[0] not in sys.modules]
    sys.modules.update({name: _DeferredModule(name) for name in deferred})
    if _REMOVED_MODULE not in sys.modules:
        deferred.append(_REMOVED_MODULE)
        sys.modules[_REMOVED_MODULE] = None  # type: ignore[assignment]
    try:
        with pause_garbage_collector():
            yield
    finally:
        for name in deferred:
            del sys.modules[name]
