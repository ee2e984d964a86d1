"""Wrapping a function of another library, reversibly for tests."""

import builtins
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Patch = Callable[..., Any]

_installed: set[tuple[Any, str, Patch]] = set()
_disabled: list[Patch] = []


def wrap(owner: Any, name: str, patch: Patch) -> None:
    """Make `owner.name(...)` call `patch(original, ...)`. Repeating the call has no effect.

    `owner` is a module or a class; a method's patch receives `self` or `cls` after `original`.
    `name` may also be a builtin, which is then shadowed in that module only.
    """
    if (owner, name, patch) in _installed:
        return
    original = getattr(owner, name, None) or getattr(builtins, name)
    is_classmethod = isinstance(inspect.getattr_static(owner, name, None), classmethod)
    if is_classmethod:
        original = original.__func__

    @functools.wraps(original, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        if patch in _disabled:
            return original(*args, **kwargs)
        return patch(original, *args, **kwargs)

    _installed.add((owner, name, patch))
    setattr(owner, name, classmethod(patched) if is_classmethod else patched)


@contextmanager
def unpatched(*patches: Patch) -> Iterator[None]:
    """Disable `patches`, by default all of them, so that a test can show fairseq's bug."""
    initial_count = len(_disabled)
    _disabled.extend(patches or {patch for _, _, patch in _installed})
    try:
        yield
    finally:
        del _disabled[initial_count:]
