"""Lines of several sentences in `export`, `backtranslate`, `report` and `heads`.

The stored model translates the names of digits, and was trained on one sentence a line.
"""

import json
import shutil
from pathlib import Path

import pytest

from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.manifest import Manifest
from tests.report.conftest import STORED, write_run

SOURCE, TARGET = "Six five four. Three six.", "Sechs fünf vier. Drei sechs."
CHECKPOINT = f"--path={STORED}/transformer.pt"


@pytest.fixture(autouse=True)
def paragraph_files(tmp_path, monkeypatch):
    """Work in a directory with one paragraph, in encodings that need a flag for each file."""
    monkeypatch.chdir(tmp_path)
    Path("a,b:c.en").write_text(SOURCE, encoding="utf-16le")
    Path("a,b:c.de").write_text(TARGET, encoding="cp1252")


SOURCE_FLAGS = ["--input=a,b:c.en", "--encoding=a,b:c.en=utf-16le"]


@pytest.mark.parametrize("expected", [False, True])
def test_export_records_kind_of_unrecorded_training_text(expected):
    data = shutil.copytree(STORED / "plain", Path("data"))
    if expected:
        (data / "train.en").write_text(f"{SOURCE}\n")
    assert main(["export", "data", CHECKPOINT, "--destdir=model"]) == 0
    assert Manifest.read(Path("model")).multi_sentence_lines is expected


def test_backtranslate_translates_every_sentence_and_keeps_record(capsys):
    Path("real.de").write_text("Eins.\n")
    Path("real.en").write_text("One.\n")
    command = ["prepare", "-s", "de", "-t", "en", "--train=real", "--valid-size=0"]
    assert main([*command, "--multi-sentence-lines", "--destdir=real,1:2"]) == 0
    command = ["backtranslate", f"{STORED}/plain", CHECKPOINT, *SOURCE_FLAGS, "--data=real,1:2"]
    command += ["--destdir=out,1:2"]
    assert main(command) == 0
    output = DataFolder.open("out,1:2")
    assert (output.text("train1", "de"), output.text("train1", "en")) == ([TARGET], [SOURCE])
    assert output.manifest.multi_sentence_lines is True

    assert main([*command, "--no-split-sentences"]) == 1
    assert "another --split-sentences" in capsys.readouterr().err
    assert main([*command, "--no-split-sentences", "--overwrite"]) == 0
    assert output.text("train1", "de") != [TARGET]


def test_report_translates_every_sentence_unless_told_not_to():
    write_run(Path("run,1:2"), model="transformer")
    command = ["report", "run,1:2", *SOURCE_FLAGS, "--ref=a,b:c.de", "--encoding=a,b:c.de=cp1252"]
    assert main(command) == 0
    (cached,) = Path("report/translations").iterdir()
    assert cached.read_text() == f"{TARGET}\n"
    assert main([*command, "--no-split-sentences"]) == 0
    (unsplit,) = set(Path("report/translations").iterdir()) - {cached}
    assert unsplit.read_text() != f"{TARGET}\n"


def test_heads_shows_first_sentence_of_paragraph(capsys):
    assert main(["heads", f"{STORED}/plain", CHECKPOINT, *SOURCE_FLAGS, "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert (output["study"]["sentences"], output["sentence"]["text"]) == (2, "Six five four.")
