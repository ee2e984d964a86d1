"""The backtranslate command with trained models."""

import math
import sys
from unittest import mock

import pytest
from fairseq_cli import train

from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.patches import upsampling
from fairseq_ext.patches.patching import unpatched
from fairseq_ext.translator import Translator
from tests.backtranslation.test_pipeline import MONO, load_training_set, read_synthetic_pairs
from tests.harness import FLAGS, read_update_count


def train_one_epoch(data, save_dir, *flags):
    argv = ["train", str(data), *FLAGS, "--max-epoch=1", f"--save-dir={save_dir}", *flags]
    with mock.patch.object(sys, "argv", argv):
        train.cli_main()
    return str(save_dir / "checkpoint_last.pt")


def test_reverse_model_with_other_vocabulary(prepare_pairs, pairs, write, tmp_path, capsys):
    swapped = [pair[::-1] for pair in pairs]
    reverse_data = prepare_pairs(swapped, ("de", "en"), unit="word", valid_size=4)
    reverse = train_one_epoch(reverse_data.path, tmp_path / "reverse")
    parallel = prepare_pairs(pairs, vocab_size=330, factors=["case"], valid_size=4)
    command = [
        "backtranslate",
        str(reverse_data.path),
        "--path",
        reverse,
        "--destdir",
        f"{tmp_path}/out",
    ]
    command += ["--input", str(write("mono", MONO)), "--nbest", "2", "--sampling", "--tag"]
    command += ["--min-len", "3", "--max-len-b", "6", "--unkpen", "99", "--part-size", "3"]

    assert main(command) == 1
    assert "needs the reverse model" in capsys.readouterr().err
    assert main([*command, "--data", str(parallel.path), "--upsample-primary", "3"]) == 0

    options = {"nbest": 2, "sampling": True, "min_len": 3, "max_len_b": 6, "unkpen": 99}
    sources = Translator.load(reverse_data.path, reverse).translate(MONO, details=True, **options)
    expected = [(s.text, s.source) for nbest in sources for s in nbest if not s.truncated]
    assert read_synthetic_pairs(tmp_path / "out") == expected and len(expected) < 14
    batches = "--batch-size=22", "--required-batch-size-multiple=1"
    forward = train_one_epoch(tmp_path / "out", tmp_path / "forward", *batches)
    assert read_update_count(forward) == math.ceil((3 * 76 + len(expected)) / 22)
    assert Translator.load(parallel.path, forward).data_directory.factors == parallel.factors


def test_model_directory_backtranslates(shared, prepare_pairs, pairs, write, tmp_path):
    parallel = prepare_pairs([pair[::-1] for pair in pairs], ("de", "en"), vocab_size=330)
    flags = ["--data", parallel.path, "--input", write("mono", ["A dog runs."])]
    model = shared / "models/multi30k-en-de"
    assert (
        main(list(map(str, ["backtranslate", model, *flags, "--destdir", tmp_path / "out"]))) == 0
    )
    assert "Hund" in DataFolder.open(tmp_path / "out").text("train1", "de")[0]


def test_default_upsampling_crashes_unpatched(parallel, run_backtranslation, tmp_path):
    run_backtranslation(parallel, MONO)
    with unpatched(upsampling.default_upsampling_from_manifest), pytest.raises(ValueError):
        load_training_set(tmp_path / "out")
    assert len(load_training_set(tmp_path / "out")) == 67
    (tmp_path / "out/manifest.json").unlink()
    assert len(load_training_set(tmp_path / "out")) == 67
