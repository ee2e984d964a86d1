"""No command deletes a file that it does not replace, or replaces one that it did not write."""

import shutil
from pathlib import Path

import pytest

from fairseq_ext.cli.main import main
from fairseq_ext.errors import UserError
from tests.corpus.conftest import pairs, prepare_pairs, write, write_aligned  # noqa: F401

# ruff: noqa: F811

STORED = Path(__file__).parent / "stored/v1"


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def test_prepare_rejects_exported_model(prepare_pairs, pairs, tmp_path):
    model = shutil.copytree(STORED / "exported", tmp_path / "model")
    with pytest.raises(UserError, match="files that prepare did not write"):
        prepare_pairs(pairs, vocab_from=model, factors=["case"], destdir=model, overwrite=True)
    assert read_files(model) == read_files(STORED / "exported")


def test_prepare_rejects_fairseq_preprocess_directory(prepare_pairs, pairs, tmp_path):
    directory = tmp_path / "data-bin"
    directory.mkdir()
    for name in "dict.en.txt", "dict.fr.txt", "train.en-fr.en.bin", "train.en-fr.fr.idx":
        (directory / name).write_text(name)
    expected = read_files(directory)
    with pytest.raises(UserError, match="files that prepare did not write"):
        prepare_pairs(pairs, destdir=directory, overwrite=True)
    assert read_files(directory) == expected


def test_overwrite_archives_output_that_it_does_not_replace(prepare_pairs, pairs, tmp_path, capsys):
    directory = shutil.copytree(STORED / "plain", tmp_path / "data")
    before = read_files(directory)
    prepare_pairs(pairs, destdir=directory, overwrite=True)
    expected = {name: data for name, data in before.items() if name.startswith(("valid", "test"))}
    assert read_files(directory / "superseded-1") == expected
    assert not list(directory.glob("test*"))
    assert "superseded-1" in capsys.readouterr().err

    prepare_pairs(pairs, destdir=directory, overwrite=True)
    assert list(directory.glob("superseded*")) == [directory / "superseded-1"]
    assert read_files(directory / "superseded-1") == expected


def test_overwrite_keeps_added_language_pair_and_its_vocabulary(prepare_pairs, pairs):
    directory = prepare_pairs(pairs).path
    added = {name: name.encode() for name in ("train.en-fr.en.idx", "sentencepiece.fr.model")}
    for name, data in added.items():
        (directory / name).write_bytes(data)
    with pytest.raises(UserError, match=r"train.en-fr.en.idx.*depends on dict.en.txt"):
        prepare_pairs(pairs[:9], destdir=directory, overwrite=True)
    prepare_pairs(pairs[:9], destdir=directory, overwrite=True, vocab_from=directory)
    assert added.items() <= read_files(directory).items()


@pytest.mark.parametrize("name", ["test.en", "mono.de", "mono.de/dict.txt"])
def test_overwrite_rejects_user_file_with_output_name(prepare_pairs, pairs, write, name):
    directory = prepare_pairs(pairs).path
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text("user data")
    expected = read_files(directory)
    monolingual = [str(write("mono", ["Neuer Text."]))]
    with pytest.raises(UserError, match=f"would replace .*{name}, which it did not write"):
        prepare_pairs(
            pairs, destdir=directory, overwrite=True, test_size=3, target_mono=monolingual
        )
    assert read_files(directory) == expected


def test_export_in_other_format_archives_checkpoint(tmp_path):
    pytest.importorskip("ctranslate2")
    command = ["export", str(STORED / "plain"), f"--path={STORED}/transformer.pt"]
    command += [f"--destdir={tmp_path}", "--overwrite"]
    assert main(command) == 0
    expected = (tmp_path / "model.pt").read_bytes()
    assert main([*command, "--format=ctranslate2"]) == 0
    assert read_files(tmp_path / "superseded-1") == {"model.pt": expected}


def test_heads_replaces_only_its_own_files(tmp_path, capsys):
    command = ["heads", str(STORED / "plain"), f"--path={STORED}/transformer.pt"]
    command += [f"--destdir={tmp_path}", "--sentence"]
    (tmp_path / "attention.png").write_text("user data")
    assert main([*command, "One."]) == 1
    assert "attention.png, which it did not write" in capsys.readouterr().err
    (tmp_path / "attention.png").rename(tmp_path / "study.json")
    assert main([*command, "One."]) == 0
    assert main([*command, "Two."]) == 0
    assert "Two." in (tmp_path / "sentence.json").read_text()
    assert (tmp_path / "study.json").read_text() == "user data"


def test_overwrite_reads_manifest_that_lists_monolingual_directory(prepare_pairs, pairs, write):
    options = {"target_mono": [str(write("mono", ["Neuer Text."]))], "overwrite": True}
    first = prepare_pairs(pairs, **options)
    first.manifest.files = [path.name for path in first.path.iterdir()]  # as in earlier releases
    first.manifest.write(first.path)
    expected = read_files(first.path).keys()
    prepare_pairs(pairs, destdir=first.path, **options)
    assert read_files(first.path).keys() == expected
