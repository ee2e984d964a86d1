"""Scores, against sacreBLEU and SciPy: of a recipe's outputs, and of runs' own translations."""

import json
import random
import re
import runpy
import statistics
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from scipy.stats import ttest_ind

from fairseq_ext import Translator
from fairseq_ext.report.scoring import SeedScorer, bucket_by_length, compare_results
from tests.report.conftest import STORED, read_tables, write_run

RESULTS = runpy.run_path(str(Path(__file__).parents[2] / "scripts/recipe/results.py"))["main"]
REFERENCES = [" ".join(f"w{n * k % 31}" for k in range(5 + n % 4)) for n in range(1, 41)]


def corrupt_references(noise, seed):
    rng = random.Random(seed)
    return [" ".join("x" if rng.random() < noise else w for w in x.split()) for x in REFERENCES]


def compute_bleu(outputs, references=REFERENCES):
    return sacrebleu.corpus_bleu(outputs, [references]).score


def format_mean(values):
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"


def test_recipe_is_reported_without_checkpoints(report, tmp_path):
    Path("test.de").write_text("\n".join(REFERENCES))
    Path("test.en").write_text("\n".join("a " * (3 + 4 * (n >= 20)) for n in range(40)))
    outputs, arguments = {}, []
    for name, noise, against in ("none", 0.3, "none"), ("pos", 0.1, "none"), ("all", 0.11, "pos"):
        for seed in 1, 2, 3:
            system = f"{name}/seed{seed}"
            write_run(Path(system, "checkpoints"), bleus=[0] * seed + [9], seed=seed, noise=noise)
            outputs.setdefault(name, []).append(corrupt_references(noise, system))
            Path(system, "out").write_text("\n".join(outputs[name][-1]))
            arguments += ["--system", system, f"{system}/out", f"seed={seed}"]
            arguments += [f"--against={against}/seed{seed}"] * (name != "none")
    write_run(Path("helper/checkpoints"), [1])
    RESULTS(["--ref=test.de", "--metrics=bleu", *arguments])
    Path("other.de").write_text(Path("all/seed1/out").read_text().upper())
    RESULTS(["--ref=other.de", "--lowercase", "--append", "--system", "later", "all/seed1/out"])

    tables = report(".", "--figure=valid-bleu.png")  # the second test set has no runs, nor curves
    assert "none of the plots" in tables
    tables = report(".")
    scores = {name: list(map(compute_bleu, seeds)) for name, seeds in outputs.items()}
    assert {x: row["BLEU"] for x, row in tables["Scores"].items()} == {
        name: format_mean(values) for name, values in scores.items()
    }
    assert tables["Training"]["pos"]["updates to converge"] == "300 ± 100"
    assert "updates to converge" not in tables["Scores"]["pos"]
    assert list(tables["Config differences"]) == ["model.noise"]
    short = [compute_bleu(seeds[:20], REFERENCES[:20]) for seeds in outputs["pos"]]
    assert tables["BLEU by source length"]["pos"]["3"] == format_mean(short)
    pos, everything = tables["Differences from the baseline"].values()
    assert (pos["baseline"], pos["verdict"]) == ("none", "better")
    assert (everything["baseline"], everything["verdict"]) == ("pos", "no clear difference")
    welch = ttest_ind(scores["all"], scores["pos"], equal_var=False).pvalue
    assert f" {welch:.3f} |" in Path("report/tables.md").read_text()
    assert 'id="attention"' not in Path("report/report.html").read_text()
    assert read_tables(tmp_path / "report/2")["Scores"]["later"]["BLEU"] == "100.00"


def test_no_improvement_over_initial_checkpoint(report):
    Path("test.de").write_text("\n".join(REFERENCES))
    arguments = []
    for name, noise, bleus in (
        ("control", 0.4, [5, 6]),
        ("idle", 0.1, [5, 4]),
        ("gain", 0.1, [5, 7]),
    ):
        write_run(Path(name, "checkpoints"), bleus=bleus, first_update=0)
        Path(name, "out").write_text("\n".join(corrupt_references(noise, name)))
        arguments += ["--system", name, f"{name}/out"]
    RESULTS(["--ref=test.de", "--metrics=bleu", *arguments])
    rows = report(".")["Differences from the baseline: control"]
    assert {x: row["verdict"] for x, row in rows.items()} == {
        "idle": "no improvement",
        "gain": "better",
    }


@pytest.mark.parametrize(("flags", "header"), [([], "BLEU"), (["--primary-metric=ter"], "TER")])
def test_verdict_follows_direction_of_primary_metric(report, flags, header):
    Path("test.de").write_text("\n".join(REFERENCES))
    arguments = []
    for name, noise in ("old", 0.4), ("new", 0.1):
        Path(name).write_text("\n".join(corrupt_references(noise, name)))
        arguments += ["--system", name, name]
    RESULTS(["--ref=test.de", "--metrics=bleu", *arguments])
    row = report(".", *flags)["Differences from the baseline: old"]["new"]
    assert row["verdict"] == "better"
    assert (float(row[f"{header} difference"]) < 0) == (header == "TER")


def test_seeds_do_not_inflate_significance():
    scorer = SeedScorer(REFERENCES, metrics=["chrf"], resamples=0)
    first, second = corrupt_references(0.2, 1), corrupt_references(0.24, 2)
    expected = SeedScorer(REFERENCES, metrics=[]).compare(first, second)[1].p_values["bleu"]
    for copies in 1, 3:
        system = scorer.score_seeds([second] * copies)
        baseline = scorer.score_seeds([first] * copies)
        difference = compare_results([system], [baseline], ["bleu"])["bleu"]
        assert (difference.p_sentences, difference.p_seeds) == (expected, None)
        assert difference.delta == pytest.approx(compute_bleu(second) - compute_bleu(first))

    chrf = [
        sacrebleu.sentence_chrf(a, [z]).score - sacrebleu.sentence_chrf(b, [z]).score
        for a, b, z in zip(second, first, REFERENCES, strict=True)
    ]
    extremes = [gain for _, gain in system.find_largest_changes(baseline, 1)]
    assert extremes == pytest.approx([max(chrf), min(chrf)])


def test_length_buckets_partition_sentences():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        lengths = rng.geometric(rng.uniform(0.05, 0.9), rng.integers(1, 300)) - 1
        buckets = bucket_by_length(lengths)
        assert sorted(np.concatenate(list(buckets.values()))) == list(range(len(lengths)))
        for name, sentences in buckets.items():
            extremes = list(map(int, name.split("–")))
            assert (extremes[0], extremes[-1]) == (min(lengths[sentences]), max(lengths[sentences]))


def test_translations_are_cached_and_broken_run_is_isolated(report, monkeypatch):
    write_run(Path("runs/a"), model="lstm_seq2seq", data="words")
    write_run(Path("runs/b"), model="factored_transformer", data="factored")
    (write_run(Path("runs/c"), size=1) / "checkpoint_best.pt").write_text("half")
    tables = report("runs", "--beam=2", "--sentence=1")

    sources, references = (
        (STORED / f"plain/test.{x}").read_text().splitlines() for x in ("en", "de")
    )
    translator = Translator.load(STORED / "words", STORED / "lstm_seq2seq.pt", device="cpu")
    expected = sacrebleu.corpus_chrf(translator.translate(sources, beam=2), [references]).score
    assert list(tables["Scores"]) == ["a", "b"]
    assert tables["Scores"]["a"]["chrF"] == f"{expected:.2f}"
    page = Path("report/report.html").read_text()
    assert "Not scored: c (" in page and "No map for a: it has no attention" in page
    assert re.search(r"<figcaption>b</figcaption>\s*<img", page)

    for name in "ab":  # The data has moved, and the translations are cached.
        log_path = Path("runs", name, "train.jsonl")
        log_path.write_text(log_path.read_text().replace(json.dumps(str(STORED))[:-1], '"/gone'))
    assert "Scores" not in report("runs/a")
    monkeypatch.setattr(Translator, "translate_lines", None)
    moved = report("runs/a", "--beam=2", "--data", STORED / "words")
    assert moved["Scores"]["a"]["chrF"] == f"{expected:.2f}"
