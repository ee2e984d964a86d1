"""The distill pipeline, and both pipelines on a directory of several directions."""

from pathlib import Path

import pytest

from fairseq_ext.backtranslation.distillation import distill
from fairseq_ext.backtranslation.options import ShardOptions
from fairseq_ext.backtranslation.shard import open_parallel_data
from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.search.options import SearchOptions
from tests.backtranslation.conftest import UppercaseTranslator, read_files
from tests.backtranslation.test_pipeline import MONO, load_training_set, read_synthetic_pairs

STORED = Path(__file__).parent.parent / "stored" / "v1"


@pytest.fixture
def run_distillation(tmp_path, write):
    def run_distillation(directory, lines, overrides=None, nbest=1):
        teacher = UppercaseTranslator(directory, overrides)
        teacher.data_directory = directory
        files = [str(write("mono.txt", lines))]
        search = SearchOptions(nbest=nbest)
        options = ShardOptions(
            data=directory.path, input=files, destdir=tmp_path / "out", search=search
        )
        return distill(teacher, options), teacher

    return run_distillation


@pytest.fixture
def multilingual(write_aligned, pairs, tmp_path):
    french = [(source, f"Le {target}") for source, target in pairs]
    for lang, rows in ("de", pairs), ("fr", french):
        write_aligned(f"train-{lang}", rows[:60], ("en", lang))
    write_aligned("valid-de", pairs[60:70], ("en", "de"))
    write_aligned("valid-fr", french[70:], ("en", "fr"))
    flags = ["-s=en", "-t=de,fr", "--vocab-size=330", "--skip-corpus-check", "--workers=1"]
    for split in "train", "valid":
        flags += [f"--{split}", *(str(tmp_path / f"{split}-{lang}") for lang in ("de", "fr"))]
    assert main(["prepare", *flags, f"--destdir={tmp_path / 'multilingual'}"]) == 0
    return DataFolder.open(tmp_path / "multilingual")


def test_targets_are_teacher_output(parallel, run_distillation, pairs, tmp_path):
    lines = ["Tom paints cats.", pairs[0][0], pairs[65][0], "It goes on."]
    summary, _ = run_distillation(parallel, lines, {"It goes on.": "und und…"})
    sources = ["Tom paints cats.", *(source for source, _ in pairs[:60])]
    expected = [(source, f"{source.upper()} 0") for source in sources]
    assert read_synthetic_pairs(tmp_path / "out", "train") == expected
    assert len(load_training_set(tmp_path / "out")) == 61
    assert read_synthetic_pairs(tmp_path / "out", "valid") == pairs[60:70]
    assert "1 dropped: held out" in summary and "1 translations dropped: truncated" in summary

    repeated_summary, teacher = run_distillation(parallel, lines)
    assert repeated_summary == summary and not teacher.inputs
    with pytest.raises(UserError, match="made with another --input"):
        run_distillation(parallel, lines[:1])


def test_teacher_validates_without_held_out_data(parallel, run_distillation, tmp_path):
    parallel.copy_vocabulary(tmp_path / "teacher")
    lines = [f"Tom paints {number} cats." for number in range(40)]
    summary, _ = run_distillation(DataFolder.open(tmp_path / "teacher"), lines, nbest=2)
    train, valid = (read_synthetic_pairs(tmp_path / "out", name) for name in ("train", "valid"))
    assert (len(train), len(valid)) == (76, 4) and "valid: 4 of the teacher's" in summary
    assert not dict(train).keys() & dict(valid).keys()


def test_command_with_ensemble(tmp_path, write, capsys):
    teachers = f"--path={STORED / 'lstm_attention.pt'}:{STORED / 'gru_attention.pt'}"
    flags = [f"--input={write('mono', ['Six five five five one.'])}", "--beam=1"]
    command = ["distill", str(STORED / "words"), teachers, *flags, f"--destdir={tmp_path / 'out'}"]
    assert main(command) == 0
    assert "--config-name student" in capsys.readouterr().out
    source, target = read_synthetic_pairs(tmp_path / "out", "train")[0]
    assert source == "Six five five five one." and target.startswith("Sechs fünf")


def test_student_has_one_direction(multilingual, run_distillation, pairs, tmp_path):
    summary, _ = run_distillation(multilingual.select("en", "fr"), [pairs[65][0]])
    student = DataFolder.open(tmp_path / "out")
    assert student.pairs == [("en", "fr")] and "1 dropped: held out" in summary
    assert student.text("valid", "en") == [source for source, _ in pairs[70:]]
    assert len(load_training_set(tmp_path / "out")) == 60


def test_backtranslation_keeps_other_directions(multilingual, run_backtranslation, pairs, tmp_path):
    german = multilingual.select("en", "de")
    model = UppercaseTranslator(german, {MONO[0]: pairs[75][0], MONO[1]: "and and…"})
    summary = run_backtranslation(german, MONO, model)
    assert "1 sources dropped: held out" in summary and "1 sources dropped: truncated" in summary
    first = DataFolder.open(tmp_path / "out", "en", "fr")
    summary = run_backtranslation(first, ["Le chien dort."], destdir=tmp_path / "again")
    assert "train1: 1 synthetic pairs" in summary
    second = DataFolder.open(tmp_path / "again")
    assert second.text("train1", "de") == MONO[2:]
    assert (
        read_files(multilingual.path / "en-fr").items() < read_files(second.path / "en-fr").items()
    )
    assert second.manifest.splits["train1"]["pairs"] == 6
    assert len(load_training_set(second.path, seed=1)) == 126


def test_model_codes_select_data_languages(parallel):
    directory = open_parallel_data(parallel.path, "deu_Latn", "eng_Latn")
    assert (directory.source_lang, directory.target_lang) == ("de", "en")
