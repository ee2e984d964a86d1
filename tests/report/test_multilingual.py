"""Validation and reports across language pairs, and reports on model directories."""

import json
import random
import sys
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np
import pytest
from fairseq_cli import train
from sacrebleu.metrics import BLEU, CHRF

from fairseq_ext import Translator
from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.metrics.significance import MetricStatistics, compute_mean_p_values
from fairseq_ext.report.runs import Run
from tests.harness import FLAGS

WORDS = {
    "en": ["one", "two", "three", "four"],
    "de": ["eins", "zwei", "drei", "vier"],
    "zh": "一二三四",
}
SCORERS = {
    "de": {"bleu": BLEU(), "chrf++": CHRF(word_order=2)},
    "zh": {"bleu": BLEU(tokenize="zh"), "chrf++": CHRF(word_order=2)},
}
SEARCH = {"beam": 1, "max_len_a": 0, "max_len_b": 12}
SEARCH_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SEARCH.items()]


@pytest.fixture(autouse=True)
def _skip_plots(monkeypatch):
    monkeypatch.setattr("fairseq_ext.report.figures.MAX_PANELS", 0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Return a directory with `data` from English to German and Chinese, and a `run` on it."""
    root = tmp_path_factory.mktemp("multilingual")
    rng = random.Random(0)
    flags = []
    for split, length, count in ("train", 5, 60), ("valid", 4, 9), ("test", 6, 9):
        flags.append(f"--{split}")
        for target_lang, extra_count in ("de", 0), ("zh", 8):
            rows = [rng.choices(range(4), k=length) for _ in range(count + extra_count)]
            for lang in "en", target_lang:
                separator = "" if lang == "zh" else " "
                lines = [separator.join(WORDS[lang][index] for index in row) for row in rows]
                (root / f"{split}-{target_lang}.{lang}").write_text("\n".join(lines))
            flags.append(str(root / f"{split}-{target_lang}"))
    assert (
        main(["prepare", "-s=en", "-t=de,zh", "--unit=word", *flags, f"--destdir={root / 'data'}"])
        == 0
    )
    flags = [*FLAGS, "--max-epoch=3", "--best-checkpoint-metric=chrf++", f"--save-dir={root}/run"]
    flags.append(f"--eval-bleu-args={json.dumps(SEARCH)}")
    with mock.patch.object(sys, "argv", ["train", str(root / "data"), *flags]):
        train.cli_main()
    return root


def compute_expected_scores(root, split, checkpoint):
    """Return sacreBLEU's scores of the translations of `split`, by target language and metric."""
    scores = {}
    for lang, scorers in SCORERS.items():
        directory = DataFolder.open(root / "data", "en", lang)
        translator = Translator.load(directory.path, root / "run" / checkpoint, target_lang=lang)
        outputs = translator.translate(directory.text(split, "en"), **SEARCH)
        references = [directory.text(split, lang)]
        scores[lang] = {x: s.corpus_score(outputs, references).score for x, s in scorers.items()}
    return scores


def test_validation_logs_each_pair_and_their_unweighted_mean(root):
    expected = compute_expected_scores(root, "valid", "checkpoint_last.pt")
    logged = {name: points[-1].value for name, points in Run.read(root / "run").valid.items()}
    for metric in "bleu", "chrf++":
        for lang in SCORERS:
            assert 0 < logged[f"en-{lang}:{metric}"] == round(expected[lang][metric], 2)
        assert logged[metric] == round(fmean(x[metric] for x in expected.values()), 2)


def test_report_tabulates_pairs_by_selection_metric(root, report):
    expected = compute_expected_scores(root, "test", "checkpoint_best.pt")
    assert (
        main(
            [
                "export",
                str(root / "data"),
                f"--path={root}/run/checkpoint_best.pt",
                "--destdir=model",
            ]
        )
        == 0
    )
    tables = report("model", root / "run", *SEARCH_FLAGS)
    rows = [line.split("|") for line in Path("report/tables.md").read_text().splitlines()]
    rows = [list(map(str.strip, row[1:-1])) for row in rows]
    assert ["system", "metric", "mean", "en-de", "en-zh"] in rows
    for metric, header in ("bleu", "BLEU"), ("chrf++", "chrF++"):
        scores = [by_metric[metric] for by_metric in expected.values()]
        cells = [f"{score:.2f}" for score in (fmean(scores), *scores)]
        assert ["run", header, *cells] in rows and ["model", header, *cells] in rows
        assert tables["Scores"]["run"][header] == cells[0]
    assert tables["Differences from the baseline: model"]["run"]["chrF++ difference"] == "+0.00"

    chinese = f"{expected['zh']['bleu']:.2f}"
    assert report(root / "run", "-t=zh", *SEARCH_FLAGS)["Scores"]["run"]["BLEU"] == chinese
    files = [f"--input={root}/test-zh.en", f"--ref={root}/test-zh.zh"]
    assert report("model", *files, *SEARCH_FLAGS)["Scores"]["model"]["BLEU"] == chinese
    Path("model/generation.yaml").write_text("beam: 1\nmax_len_b: 1\n")
    assert report("model", *files)["Scores"]["model"]["BLEU"] == "0.00" != chinese
    assert "choose from en to de, en to zh" in report(root / "run", "-t=fr")
    assert "needs one of 2 language pairs" in report(root / "run", f"--ref={root}/test-zh.en")
    assert "pass --input and --ref" in report("model")


def test_p_value_of_mean_worked_example():
    """With gains of 3 and 1 on one sentence each, 2 of the 4 swaps give a mean as far from 0."""

    def build_test_set(gain):
        return tuple({"x": MetricStatistics(np.array([x]), np.asarray)} for x in (1 + gain, 1))

    same_sign = compute_mean_p_values([build_test_set(3), build_test_set(1)], 4000)
    assert same_sign["x"] == pytest.approx(0.5, abs=0.03)
    assert compute_mean_p_values([build_test_set(3), build_test_set(-1)], 4000) == {"x": 1}
