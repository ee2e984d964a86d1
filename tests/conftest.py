"""Fixtures that every test folder shares."""

import os
import runpy
from pathlib import Path

import pytest

# Tests run side by side, and spinning thread pools would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

_STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(_STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.getenv("PYTHONPATH")]))


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests that need a GPU, alone")


def pytest_configure(config):
    if config.getoption("--gpu"):
        config.option.keyword = config.option.keyword or "test_cuda"
    else:
        # The other tests fork, which CUDA does not survive, and compare bit for bit.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def shared():
    """The folder of public corpora and the trained model, which lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip(f"needs the public corpora in {folder}")
    return folder


@pytest.fixture(params=["kernels", "torch"])
def backend(request, monkeypatch):
    """Run a test on the CPU kernels, and again on the torch forms that a GPU runs."""
    if request.param == "torch":
        monkeypatch.setattr(
            "fairseq_ext.kernels.dispatch.supports_cpu_kernels", lambda tensor: False
        )
    return request.param
