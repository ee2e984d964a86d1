import subprocess
import sys
from dataclasses import asdict

import pytest

from benchmarks import shell
from benchmarks.__main__ import CASES, select_cases
from benchmarks.preprocessing import recombine
from benchmarks.results import (
    Agreement,
    JsonStore,
    Row,
    build_row,
    check_line_count,
    compare_bleu,
    compare_lines,
    compare_values,
    format_table,
)
from benchmarks.training import compare_training
from benchmarks.workers import ROOT, JobError, Measurement, Workers

AGREED = Agreement(True, "equal")


def build_trials(*seconds, megabytes=100):
    return [Measurement(value, None, (megabytes + i) * 10**6) for i, value in enumerate(seconds)]


def build_example(target, agreement=AGREED):
    return build_row(
        "w",
        "s",
        build_trials(1, 4, 2),
        agreement,
        "p",
        build_trials(3, 8, 10, megabytes=1500),
        target,
    )


def test_ratio_is_median_of_paired_trials():
    # The ratio of the medians would be 4.
    expected = ["2.00", "8.00", "3.00x (2.00–5.00)", "3x, met", "102 / 1,502", "equal"]
    assert build_example(3).format_cells()[3:] == expected


def test_target_needs_speed_and_agreement():
    assert "3.5x, **missed**" in build_example(3.5).format_cells()
    format_cells = build_example(2, Agreement(False, "no")).format_cells()
    assert "2x, **missed**" in format_cells
    assert "**differs**: no" in format_cells


def test_row_without_peer_has_no_ratio():
    assert build_row("w", "s", build_trials(1.5), AGREED).format_cells()[3:8] == [
        "1.50",
        "",
        "",
        "",
        "100",
    ]


def test_rerun_replaces_only_its_case(tmp_path):
    for name, target in ("a", 1), ("b", 2), ("a", 3):
        JsonStore(tmp_path / "results.json")[name] = asdict(build_example(target))
    stored = [Row(**value) for value in JsonStore(tmp_path / "results.json").values()]
    assert format_table(stored) == format_table([build_example(3), build_example(2)])


def test_line_agreement():
    assert compare_lines(["a", "b"], ["a", "b"]) == (True, "100.0% of lines equal")
    assert compare_lines(["a", "b"], ["a", "c"]) == (False, "50.0% of lines equal")
    assert not compare_lines(["a"], ["a", "b"]).passed
    assert not compare_lines([], []).passed
    assert compare_lines(["abcd"], ["abxy"], prefix=0.5).passed
    assert not compare_lines([""], ["abxy"], prefix=0.5).passed
    assert check_line_count(["a", "b"], 2).passed
    assert not check_line_count(["a", ""], 2).passed


def test_relative_tolerance():
    assert compare_values("loss", 5.09, 5.0, 0.02) == (True, "loss 5.09 / 5.00")
    assert not compare_values("loss", float("nan"), 5.0, 0.02).passed
    assert not (AGREED & compare_values("loss", 4.89, 5.0, 0.02)).passed


def test_bleu_may_rise_but_not_fall():
    correct, incorrect = ["the dog runs on the grass"], ["the dog runs on a lawn"]
    assert compare_bleu(correct, incorrect, references=correct).passed
    assert not compare_bleu(incorrect, correct, references=correct).passed


def test_training_agreement_needs_same_batches_and_loss():
    def run(*updates):
        return [Measurement(1.0, [update], 0) for update in updates]

    peer = run((200, 9.0), (180, 7.0))
    assert compare_training(run((200, 9.1), (180, 7.1)), peer, 0.02) == (True, "loss 8.10 / 8.00")
    assert not compare_training(run((200, 9.5), (180, 7.5)), peer, 0.02).passed
    assert not compare_training(run((180, 9.0), (200, 7.0)), peer, 0.02).passed


def test_case_selection():
    assert select_cases(["*-512-long", "score"]) == [
        *(f"{kind}-512-long" for kind in ("train", "generate", "ctranslate2", "fast", "single")),
        "score",
    ]
    assert (
        select_cases(["scaling", "cuda"])
        == [name for name in CASES if name not in select_cases(None)]
        != []
    )


def test_recombined_corpus_is_seeded_and_sublinear():
    lines = [" ".join(a + b for b in "abcdefghij") for a in "klmnopqrst"]
    assert list(recombine(lines, 50)) == list(recombine(lines, 50))
    small, large = (len(set(" ".join(recombine(lines, n)).split())) for n in (500, 5000))
    assert 3 * small < large < 10 * small


def test_trials_alternate_with_separate_peak_memory(tmp_path):
    def job(name, megabytes):
        code = f"b'x' * {megabytes}_000_000; print('{name}', file=open(r'{tmp_path}/order', 'a'))"
        return shell.build_job([sys.executable, "-c", f"{code}; print('from {name}')"])

    with Workers(tmp_path / "log") as workers:
        results = workers.run_trials([job("a", 200), job("b", 1)], 3)
        with pytest.raises(JobError, match="command failed"):
            workers.run_trials([shell.build_job([sys.executable, "-c", "exit(3)"])], 1)
    assert (tmp_path / "order").read_text().split() == list("abbaab")
    assert [trial.output for trial in results[1]] == [["from b"]] * 3
    assert results[1][-1].peak_bytes < 200e6 < results[0][0].peak_bytes


def test_harness_imports_neither_plugin_nor_torch():
    code = "import sys, benchmarks.__main__; assert not {'fairseq_ext', 'torch'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
