"""What each released format version wrote still opens, and still means the same."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from fairseq_cli import train

from fairseq_ext.checkpoints import read_checkpoint
from tests.stored.make import MODELS, TRAINING, translate_test_set

VERSIONS = [Path(__file__).parent / "v1"]  # Format 2 is in test_multilingual.py.
for_all_versions = pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)


def read_expected(stored, name):
    return json.loads((stored / "translations.json").read_bytes())[name]


@for_all_versions
@pytest.mark.parametrize("name", MODELS)
def test_checkpoint_translates_as_released(stored, name):
    assert translate_test_set(stored / MODELS[name][0], stored / f"{name}.pt") == read_expected(
        stored, name
    )


@for_all_versions
def test_exported_model_translates_as_released(stored):
    actual = translate_test_set(stored / "exported", text_directory=stored / "factored")
    assert actual == read_expected(stored, "factored_transformer")


@for_all_versions
@pytest.mark.parametrize("name", ["transformer", "factored_transformer"])
def test_stored_checkpoint_resumes(stored, name, tmp_path, monkeypatch):
    directory, flags = MODELS[name]
    shutil.copy(stored / f"{name}.pt", tmp_path / "checkpoint_last.pt")
    flags = [*f"{flags} {TRAINING} --max-epoch=51 --lr=1e-5".split(), "--validate-interval=1"]
    flags += ["--save-interval=1", f"--save-dir={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["train", str(stored / directory), *flags])
    train.cli_main()
    before, after = (
        read_checkpoint(p) for p in (stored / f"{name}.pt", tmp_path / "checkpoint_last.pt")
    )
    assert after["extra_state"]["train_iterator"]["epoch"] == 52
    assert after["extra_state"]["val_loss"] == pytest.approx(
        before["extra_state"]["val_loss"], abs=0.02
    )
