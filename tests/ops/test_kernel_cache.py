"""Numba's disk cache, on a one-line kernel that calls a helper from another module."""

import importlib
import sys

import numpy as np
import pytest

from fairseq_ext.kernels import dispatch

KERNEL_SOURCE = """
from cache_test_helper import get_value
from fairseq_ext.kernels.dispatch import kernel

@kernel
def fill(output):
    output[0] = get_value()
"""
HELPER_SOURCE = """
import numba

@numba.njit
def get_value():
    return {value}
"""


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Return a function that writes the helper, imports the kernel anew and returns its result."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("numba.core.config.CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "cache_test_kernel.py").write_text(KERNEL_SOURCE)

    def run(value):
        (tmp_path / "cache_test_helper.py").write_text(HELPER_SOURCE.format(value=value))
        dispatch._hash_sources.cache_clear()
        importlib.invalidate_caches()
        output = np.zeros(1)
        importlib.import_module("cache_test_kernel").fill(output)
        del sys.modules["cache_test_kernel"], sys.modules["cache_test_helper"]
        return output[0]

    return run


def test_helper_edit_recompiles_kernel(run_kernel, tmp_path):
    assert run_kernel(1) == 1
    (cache_file,) = tmp_path.glob("__pycache__/*.nbc")
    modification_time = cache_file.stat().st_mtime_ns
    assert run_kernel(1) == 1
    assert cache_file.stat().st_mtime_ns == modification_time
    assert run_kernel(2) == 2


def test_kernel_compiles_without_a_writable_cache(run_kernel, tmp_path, monkeypatch, caplog):
    # A file in place of each directory blocks root too, which ignores permissions.
    (tmp_path / "__pycache__").touch()
    for variable in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(variable, str(tmp_path / "__pycache__"))
    dispatch._warn_about_missing_cache.cache_clear()
    assert run_kernel(3) == 3
    assert caplog.text.count("set NUMBA_CACHE_DIR") == 1
