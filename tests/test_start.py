"""The start-up hook that lets fairseq be imported."""

import dataclasses
import subprocess
import sys
from argparse import ArgumentParser

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.dataclass.utils import gen_parser_from_dataclass


def test_other_programs_import_nothing_heavy():
    code = "import sys; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "fairseq_ext_start" in output.split()
    assert not {"torch", "fairseq", "fairseq_ext", "unittest"} & set(output.split())


def test_user_dir_registers_after_an_earlier_import():
    code = (
        "import argparse, fairseq_ext; from fairseq import models, utils; "
        "utils.import_user_module(argparse.Namespace(user_dir=fairseq_ext.__path__[0])); "
        "assert 'gru_attention' in models.ARCH_MODEL_REGISTRY"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_removed_names_are_restored_only_during_import():
    assert not hasattr(dataclasses, "_MISSING_TYPE")
    assert not hasattr(torch.jit, "script")


def test_optional_field_becomes_typed_flag():
    @dataclasses.dataclass
    class Config(FairseqDataclass):
        size: int | None = None

    parser = ArgumentParser()
    gen_parser_from_dataclass(parser, Config())
    assert (parser.parse_args([]).size, parser.parse_args(["--size=3"]).size) == (None, 3)
