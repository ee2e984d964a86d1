"""Test sets that overlap training, have blank references or have none."""

import json
import shutil
from pathlib import Path

import pytest
import sacrebleu

from fairseq_ext import Translator
from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.report.eval_set import EvalSet, read_training_sentences
from fairseq_ext.report.runs import Run
from tests.report.conftest import STORED, write_run

PLAIN = DataFolder.open(STORED / "plain")
SOURCES, REFERENCES = PLAIN.text("test", "en"), PLAIN.text("test", "de")


@pytest.fixture
def report_on(report, monkeypatch):
    """Prepare the stored corpus with another test set, and return a report's tables and text."""
    monkeypatch.setattr("fairseq_ext.report.examples.plot_attention_maps", lambda comparison: [])

    def report_on(sources, references, *flags):
        write_lines("test.en", sources)
        if references:
            write_lines("test.de", references)
        command = ["prepare", "-s", "en", "-t", "de", f"--train={PLAIN.path}/train", "--test=test"]
        assert main([*command, f"--vocab-from={PLAIN.path}", "--destdir=data", *flags]) == 0
        write_run(Path("run"), model="transformer")
        return report("run", "--data=data"), Path("report/tables.md").read_text()

    return report_on


@pytest.mark.parametrize("flags", [[], ["--keep-overlap"]])
def test_report_notes_overlap_with_training(report_on, flags):
    sources = [PLAIN.text("train", "en")[0], *SOURCES[1:]]
    _, text = report_on(sources, REFERENCES, "--valid-size=0", *flags)
    assert ("1 of the 12 test sentences overlap the training data" in text) == bool(flags)
    assert text.count("overlap the training data") == len(flags)


@pytest.mark.parametrize("has_text", [True, False])
def test_overlap_is_counted_in_stored_directory(tmp_path, has_text):
    path = shutil.copytree(PLAIN.path, tmp_path / "data")
    if not has_text:  # as fairseq-preprocess leaves it
        for name in "manifest.json", "train.en", "train.de":
            (path / name).unlink()
    source, target = PLAIN.text("train", "en")[0], PLAIN.text("train", "de")[1]
    sources = [source.upper(), "New.", target, "", "New."]
    eval_set = EvalSet("test", sources, [["Neu.", f"{target}!", "Neu.", "", "Neu."]])
    training = read_training_sentences(DataFolder.open(path), "train", uses_monolingual=False)
    assert eval_set.count_overlap(training, "en", "de") == 3


def test_overlap_includes_synthetic_and_monolingual_text(tmp_path):
    path = shutil.copytree(PLAIN.path, tmp_path / "data")
    (path / "mono.de").mkdir()
    for name, text in ("train1.en", "A"), ("train1.de", "B"), ("mono.de/sentences.de", "C"):
        (path / name).write_text(f"{text}\n")
    eval_set = EvalSet("test", None, [["B", "C", "D"]])
    directory = DataFolder.open(path)
    for uses_monolingual, expected in (False, 1), (True, 2):
        training = read_training_sentences(directory, "train", uses_monolingual)
        assert eval_set.count_overlap(training, "en", "de") == expected


def test_blank_references_are_not_scored(report_on):
    tables, text = report_on(["Two one.", "", *SOURCES], ["", "", *REFERENCES])
    hypotheses = Translator.load(PLAIN.path, STORED / "transformer.pt").translate(SOURCES)
    expected = sacrebleu.corpus_chrf(hypotheses, [REFERENCES]).score
    assert tables["Scores"]["run"]["chrF"] == f"{expected:.2f}"
    expected = sacrebleu.corpus_bleu(hypotheses, [REFERENCES]).score
    assert tables["Scores"]["run"]["BLEU"] == f"{expected:.2f}"
    assert "2 of the 14 sentences have a blank reference" in text


def test_validation_split_replaces_test_set_without_references(report_on):
    tables, text = report_on(SOURCES, None)
    assert "scored on the valid split" in text
    assert "no test split with references" in text
    assert list(tables["Scores"]) == ["run"]


def test_run_checkpoint_has_its_suffix(tmp_path):
    path = write_run(tmp_path / "run")
    (path / "train.yaml").write_text(json.dumps({"checkpoint": {"checkpoint_suffix": "_v1"}}))
    (path / "checkpoint_best_v1.pt").touch()
    assert Run.read(path).checkpoint == path / "checkpoint_best_v1.pt"


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def test_ref_may_end_in_blank_references(report):
    write_run(Path("run"), model="transformer")
    write_lines("test.en", SOURCES)
    write_lines("test.de", [*REFERENCES[:-2], "", ""])
    assert report("run", "--input=test.en", "--ref=test.de")["Scores"]["run"]["BLEU"] == "100.00"
    assert "2 of the 12 sentences have a blank reference" in Path("report/tables.md").read_text()


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("last_output", ["Eins.", ""])
def test_recipe_references_may_end_in_blank_line(report, has_source, last_output):
    write_lines("test.en", SOURCES)
    write_lines("test.de", [*REFERENCES[:-1], ""])
    write_lines("out", [*REFERENCES[:-1], last_output])
    entry = {"name": "a", "output": "out", "references": ["test.de"], "baseline": None}
    entry |= {"source": "test.en" if has_source else None, "settings": {}, "time": {"steps": []}}
    entry["signatures"] = {"bleu": "case:mixed|tok:13a"}
    Path("results.json").write_text(json.dumps([entry]))
    assert report(".")["Scores"]["a"]["BLEU"] == "100.00"


def test_input_with_columns_is_rejected(report):
    write_run(Path("run"), model="transformer")
    write_lines("test.tsv", map("\t".join, zip(SOURCES, REFERENCES, strict=True)))
    write_lines("test.de", REFERENCES)
    assert "test.tsv has tab-separated" in report("run", "--input=test.tsv", "--ref=test.de")


def test_overlap_includes_paragraphs_of_every_shard(report, monkeypatch):
    monkeypatch.setattr("fairseq_ext.report.examples.plot_attention_maps", lambda comparison: [])
    shard = shutil.copytree(PLAIN.path, Path("shard"))
    write_lines(shard / "train.en", ["It rains all day. The old dog sleeps outside."])
    config_path = write_run(Path("run"), model="transformer") / "train.yaml"
    config_path.write_text(json.dumps({"task": {"data": f"{PLAIN.path}:shard"}}))
    write_lines("test.en", ["The old dog sleeps outside.", "New."])
    write_lines("test.de", ["Der alte Hund schläft draußen.", "Neu."])
    report("run", "--input=test.en", "--ref=test.de")
    note = "1 of the 2 test sentences overlap the training data in shard"
    assert note in Path("report/tables.md").read_text()


@pytest.mark.parametrize("text", ["", "one\teins\n"])
def test_invalid_source_error_names_input_flag(tmp_path, text):
    source, reference = tmp_path / "source", tmp_path / "reference"
    source.write_text(text)
    reference.write_text("eins\n")
    with pytest.raises(UserError, match="--input") as error:
        EvalSet.from_files(source, [reference])
    assert "--ref" not in str(error.value)
