"""Start-up times, `score`, and `translate` at two sizes."""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.context import PLUGIN_FLAGS, Case, Context
from benchmarks.decoding import compile_kernels
from benchmarks.decoding_jobs import TOKENIZER_FILE, load_ctranslate2
from benchmarks.fixtures import CORPORA, LANGS, SHAPES, export_ctranslate2, read_pairs, write_lines
from benchmarks.results import (
    Agreement,
    Row,
    build_row,
    check_line_count,
    compare_lines,
    compare_values,
)
from benchmarks.shell import (
    build_fairseq_command,
    build_job,
    build_our_command,
    build_python_command,
)
from benchmarks.training import build_train_flags


def benchmark_translate_startup(ctx: Context) -> Iterator[Row]:
    compile_kernels(ctx)
    line = write_lines(ctx.work / "line", ["A dog runs across the grass."])
    exported_model = export_ctranslate2(ctx, SHAPES[128], "float32")
    flags = ["-s", LANGS[0], "-t", LANGS[1], "--path", ctx.model / "model.pt"]
    flags += ["--bpe=sentencepiece", "--sentencepiece-model", ctx.model / TOKENIZER_FILE]
    commands = (
        build_our_command("translate", ctx.model),
        build_fairseq_command("interactive", ctx.model, *flags),
        build_python_command(_translate_once, exported_model, ctx.hardware["device"]),
    )
    ours, *baselines = ctx.run_trials(*(build_job(c, stdin=line) for c in commands))
    peers = "fairseq-interactive", "a script on CTranslate2"
    for peer, baseline in zip(peers, baselines, strict=True):
        printed = baseline[0].output
        translations = [row.split("\t")[2] for row in printed if row.startswith("D-")] or printed
        agreement = compare_lines(ours[0].output, translations)
        yield build_row("Start translate", "one sentence", ours, agreement, peer, baseline)


def _translate_once(model: str, device: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # Only its converters need it.
    options = {"beam": 5, "max_len_b": 200}
    print(*load_ctranslate2(Path(model), options, device, 1, 1, 1)([input()]))


def benchmark_train_startup(ctx: Context) -> Iterator[Row]:
    flags = [*build_train_flags(ctx, 128, "short"), "--max-tokens=256", "--max-update=1"]
    flags += ["--log-format=json", "--num-workers=0", "--save-dir", ctx.work / "unsaved"]
    our_job = build_job(build_fairseq_command("train", *flags, *PLUGIN_FLAGS))
    ctx.run_once(our_job)  # Fill Numba's cache.
    peer_job = build_job(build_fairseq_command("train", *flags))
    ours, baseline = ctx.run_trials(our_job, peer_job)
    our_loss = _parse_loss(ours[0].output)
    agreement = compare_values("loss", our_loss, _parse_loss(baseline[0].output), 0.05)
    yield build_row("Start fairseq-train", "one update", ours, agreement, "fairseq-train", baseline)


def _parse_loss(log: list[str]) -> float:
    line = next(line for line in log if '"train_loss"' in line)
    return float(json.loads(line[line.index("{") :])["train_loss"])


def benchmark_score(ctx: Context) -> Iterator[Row]:
    for corpus, count in ("short", 1000), ("long", 300):
        lines = [pair[1] for pair in read_pairs(ctx, corpus, "test")[: ctx.get_count(count, 20)]]
        references = write_lines(ctx.work / "references", lines)
        outputs = write_lines(ctx.work / "outputs", _corrupt_lines(lines))
        flags = "-m", "bleu", "chrf", "ter", "--score-only", "--width=4", "--format=text"
        our_command = build_our_command(
            "score", "-r", references, outputs, "--resamples=0", "--json"
        )
        peer_command = [sys.executable, "-m", "sacrebleu", references, "-i", outputs, *flags]
        ours, baseline = ctx.run_trials(build_job(our_command), build_job(peer_command))
        size = f"{CORPORA[corpus]}, {len(lines):,} sentences"
        agreement = _compare_scores(ours[0].output, baseline[0].output)
        yield build_row("score: BLEU, chrF and TER", size, ours, agreement, "sacrebleu", baseline)


def _corrupt_lines(lines: list[str]) -> Iterator[str]:
    """Simulate a system's output by replacing some words of `lines` and moving others."""
    rng = random.Random(0)
    words = " ".join(lines).split()
    for line in lines:
        kept = [word if rng.random() < 0.75 else rng.choice(words) for word in line.split()]
        order = sorted(range(len(kept)), key=lambda index: index + rng.gauss(0, 0.5))
        yield " ".join(kept[index] for index in order)


def _compare_scores(our_json: list[str], peer_lines: list[str]) -> Agreement:
    scores = json.loads("\n".join(our_json))["systems"][0]
    bleu, chrf, ter = (
        compare_values(name, scores[name.lower()], float(line), 1e-4)
        for name, line in zip(("BLEU", "chrF", "TER"), peer_lines, strict=True)
    )
    return bleu & chrf & ter


def benchmark_translate_scaling(ctx: Context) -> Iterator[Row]:
    compile_kernels(ctx)
    sources = [pair[0] for pair in read_pairs(ctx, "short", "train")]
    for count in ctx.get_count(1000, 10), ctx.get_count(10_000, 100):
        lines = write_lines(ctx.work / "lines", sources[:count])
        job = build_job(build_our_command("translate", ctx.model), stdin=lines)
        (ours,) = ctx.run_trials(job)
        size = f"{SHAPES[128]}; {CORPORA['short']}, {count:,} lines"
        yield build_row(
            "translate, with start-up", size, ours, check_line_count(ours[0].output, count)
        )


CASES: dict[str, Case] = {
    "start-translate": benchmark_translate_startup,
    "start-train": benchmark_train_startup,
    "score": benchmark_score,
    "scaling-translate": benchmark_translate_scaling,
}
