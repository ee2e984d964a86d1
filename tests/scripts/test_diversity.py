"""scripts/diversity.sh and its helpers, on a stored model that translates digits' names."""

import argparse
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from fairseq_ext import Translator
from fairseq_ext.search.options import SearchOptions

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests/stored/v1"
SWEEP, REPORT = (
    runpy.run_path(str(ROOT / f"scripts/diversity/{name}.py")) for name in ("sweep", "report")
)


@pytest.fixture
def model(tmp_path):
    directory = tmp_path / "my model"
    directory.mkdir()
    for file in (STORED / "plain").iterdir():
        (directory / file.name).symlink_to(file)
    (directory / "model.pt").symlink_to(STORED / "transformer.pt")
    return directory


def test_quick_recipe_outputs(model, tmp_path):
    texts = [f"--source={model / 'test.en'}", f"--reference={model / 'test.de'}"]
    command = [ROOT / "scripts/diversity.sh", "--quick", f"--model={model}", *texts]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(
        [*command, "--nbest=3", "--out=out"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    out = tmp_path / "out"
    entries = json.loads((out / "results.json").read_bytes())
    assert [entry["name"] for entry in entries] == ["beam-5", "mbr-0.24", "sampling-0.5", "heads-1"]
    assert entries[1]["scores"]["distinct_outputs"] == 3
    assert list(entries[1]["time"]["steps"]) == ["mbr-0.24/translate"]
    buckets = json.loads((out / "lengths.json").read_bytes())
    assert sum(bucket["sentences"] for bucket in buckets) == 4 * 12
    first = (model / "test.de").read_text("utf-8").splitlines()[0]
    assert f"beam-5\n    {first}\n" in (out / "examples.txt").read_text("utf-8")
    assert {path.name for path in out.glob("*.png")} == {"curves.png", "lengths.png"}


def test_sweep_skips_existing_outputs(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    existing_output = Path("mbr-0.24/translations.txt")
    existing_output.parent.mkdir()
    existing_output.write_text("earlier\n")
    texts = {"source": model / "test.en", "reference": model / "test.de"}
    SWEEP["main"](argparse.Namespace(model=model, **texts, nbest=2, quick="true"))
    assert existing_output.read_text() == "earlier\n"
    assert f"mbr-0.24 {existing_output} " in capsys.readouterr().out
    sources = texts["source"].read_text().splitlines()
    expected = Translator.load(model).translate(sources, nbest=2, sampling=True, temperature=0.5)
    actual = Path("sampling-0.5/translations.txt").read_text("utf-8").splitlines()
    assert actual == [text for nbest in expected for text in nbest]


@pytest.mark.parametrize(("head_count", "nbest"), [(0, 5), (2, 2), (8, 7)])
def test_systems_are_unique_and_supported(head_count, nbest):
    systems = list(SWEEP["iterate_systems"](head_count, nbest))
    options = [SearchOptions.from_mapping(options) for _, options, _ in systems]
    assert len({name for name, _, _ in systems}) == len(systems)
    assert any(option.edits_attention for option in options) == bool(head_count)
    assert all(option.sampling_heads_k <= head_count for option in options)
    assert {settings["strategy"] for _, _, settings in systems} <= set(REPORT["LABELS"])


def test_interpolate_pwb():
    curve = [(38, 70), (36, 60), (32, 40)]
    actual = [REPORT["interpolate_pwb"](rfb, curve) for rfb in (39, 37, 36, 35, 30)]
    assert actual == [None, 65, 60, 55, 40]
