import shutil
from pathlib import Path

import pytest
import sacrebleu
import yaml

from fairseq_ext import Translator
from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.export.tuning import (
    get_run_metric,
    maximize_by_coordinate,
    penalize_excess_length,
    sample_validation_data,
)

STORED = Path(__file__).with_name("stored") / "v1"
DATA = STORED / "plain"
CHECKPOINT = STORED / "transformer.pt"


def test_coordinate_search_follows_interacting_options():
    scores = {(0, 0): 1, (1, 0): 0, (0, 1): 2, (1, 1): 3}
    calls = []

    def score_settings(settings):
        calls.append((settings["a"], settings["b"]))
        return scores[calls[-1]]

    best = maximize_by_coordinate(score_settings, {"a": [0, 1], "b": [0, 1]}, {"a": 0, "b": 0})
    assert best == {"a": 1, "b": 1}
    assert sorted(calls) == sorted(scores)


def test_padding_does_not_pay():
    """These are a real model's chrF++ without and with a minimum length."""
    assert penalize_excess_length(44.6, 1.22) < penalize_excess_length(43.3, 1.06) < 43.3
    assert penalize_excess_length(40, 0.7) == 40


def test_coordinate_search_ignores_negligible_gain():
    assert maximize_by_coordinate(lambda s: s["a"] / 100, {"a": [0, 1]}, {"a": 0}) == {"a": 0}


@pytest.mark.parametrize(
    ("stored", "expected"), [("bleu", "bleu"), ("es-hch:chrf", "chrf"), ("loss", "chrf++")]
)
def test_default_metric_is_that_of_the_run(stored, expected):
    assert get_run_metric({"cfg": {"checkpoint": {"best_checkpoint_metric": stored}}}) == expected


def test_validation_sample_is_bounded_and_aligned():
    directory = DataFolder.open(DATA)
    (sample,) = sample_validation_data(directory, None, 3)
    pairs = set(zip(sample.sources, sample.references, strict=True))
    assert len(pairs) == 3
    assert pairs < set(
        zip(directory.text("valid", "en"), directory.text("valid", "de"), strict=True)
    )


def test_tuned_defaults_improve_validation_score_and_survive_export(tmp_path, capsys):
    data = shutil.copytree(DATA, tmp_path / "data")
    (data / "generation.yaml").write_text("beam: 2\nmax_len_b: 30\nmin_len_a: 3.0\n")
    tuned, copied = tmp_path / "tuned", tmp_path / "copied"
    flags = ["--path", str(CHECKPOINT), "--tune-generation", "--tune-metric", "chrf"]
    assert main(["export", str(data), *flags, "--destdir", str(tuned)]) == 0
    trials = [line.split() for line in capsys.readouterr().err.splitlines()]
    results = [(float(words[1]), float(words[3])) for words in trials if words[0] == "chrf"]
    best_score, _ = max(results, key=lambda result: penalize_excess_length(*result))

    directory = DataFolder.open(data)
    hypotheses = Translator.load(tuned).translate(directory.text("valid", "en"))
    score = sacrebleu.corpus_chrf(hypotheses, [directory.text("valid", "de")]).score
    assert score == pytest.approx(best_score, abs=0.2)
    assert score > results[0][0] + 1
    assert yaml.safe_load((tuned / "generation.yaml").read_text())["beam"] == 2

    assert main(["export", str(tuned), "--destdir", str(copied)]) == 0
    assert (copied / "generation.yaml").read_text() == (tuned / "generation.yaml").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tune-generation"], "needs validation text"),
        (["--tune-metric", "bleu"], "need --tune-generation"),
        (["--format", "huggingface"], "cannot express source factors"),
    ],
)
def test_invalid_export_is_rejected(tmp_path, capsys, flags, message):
    model = STORED / "exported"
    assert main(["export", str(model), *flags, "--destdir", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
