import subprocess
import sys

CODE = """
import importlib, pkgutil, sys, fairseq_ext.search as search
for module in pkgutil.iter_modules(search.__path__):
    importlib.import_module(f"fairseq_ext.search.{module.name}")
    assert "fairseq" not in sys.modules, module.name
assert "fairseq_ext.search.beam_search" in sys.modules
"""


def test_search_does_not_import_fairseq():
    subprocess.run([sys.executable, "-c", CODE], check=True)
