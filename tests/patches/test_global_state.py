"""The library changes no process-wide state of the program that imports it."""

import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import hydra
from fairseq import checkpoint_utils
from fairseq.dataclass.initialize import hydra_init
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra

import fairseq_ext.plugin  # noqa: F401
from fairseq_ext.patches.hydra_configs import preserve_hydra_state
from fairseq_ext.patches.patching import unpatched

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/v1"
HOST_PROGRAM = """
import ctypes, gc, logging, multiprocessing, pickle, platform, random, sys
import hydra, numpy, torch
from hydra._internal import hydra as hydra_main, utils as hydra_utils

class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]

def is_large_block_mapped():
    if platform.libc_ver()[0] != "glibc":
        return None
    get_info = ctypes.CDLL(None).mallinfo2
    get_info.restype = MallocInfo
    mapped_bytes = get_info().field4
    block = numpy.empty(1 << 28, numpy.uint8)
    return get_info().field4 - mapped_bytes >= block.nbytes

def compose_config():
    with hydra.initialize(".", version_base="1.1"):
        return hydra.compose("config", ["task=mine"])

def get_state():
    root = logging.getLogger()
    return {
        "allocator": is_large_block_mapped(),
        "manual_seed": torch.manual_seed,
        "torch random state": torch.get_rng_state().tolist(),
        "numpy random state": pickle.dumps(numpy.random.get_state()),
        "Python random state": random.getstate(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "garbage collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "excepthook": sys.excepthook,
        "logging": (root.level, root.handlers[:], logging.getLogger("fairseq.trainer").filters[:]),
        "Hydra's functions": (hydra_utils.run_and_report, hydra_main.ConfigLoaderImpl),
        "Hydra's config": compose_config(),
    }

logging.basicConfig(level=logging.DEBUG, filename="host.log")
expected = get_state()
from fairseq_ext import Translator
imported = get_state()
translator = Translator.load(f"{sys.argv[1]}/plain", f"{sys.argv[1]}/transformer.pt")
assert translator.translate(["The file was not found."])
for step, state in ("import", imported), ("translation", get_state()):
    for name in expected:
        if state[name] != expected[name]:
            print(step, "changed the", name)

# fairseq still finds its own schemas.
from argparse import Namespace
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
assert convert_namespace_to_omegaconf(Namespace(optimizer="adam")).optimizer.adam_eps == 1e-8
"""


def test_translator_leaves_host_state_unchanged(tmp_path):
    (tmp_path / "host.py").write_text(HOST_PROGRAM)
    (tmp_path / "config.yaml").write_text("defaults: [_self_, {optimizer: adam}]\ntask: x\nsize: 1")
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer/adam.yaml").write_text("my_key: 2")
    argv = [sys.executable, "host.py", STORED_DIRECTORY]
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout == ""


def test_fairseq_stores_schemas_under_common_names():
    with unpatched():
        hydra_init("my_config")
    assert ConfigStore.instance().repo.pop("my_config.yaml").node["common"]["seed"] == 1


def test_old_checkpoint_conversion_keeps_hydra_initialized():
    with hydra.initialize(config_path=None):
        checkpoint_utils.convert_namespace_to_omegaconf(Namespace())
        assert GlobalHydra.instance().is_initialized()
        with unpatched(preserve_hydra_state):
            checkpoint_utils.convert_namespace_to_omegaconf(Namespace())
        assert not GlobalHydra.instance().is_initialized()


def test_debug_logging_survives_importing_fairseq_first():
    code = (
        "import logging; logging.basicConfig(level=logging.DEBUG); import fairseq; "
        "from fairseq_ext import Translator; print(logging.root.level, len(logging.root.handlers))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "10 1\n"
