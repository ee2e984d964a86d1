"""Beam search and head sampling, against fairseq and CTranslate2."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from statistics import fmean
from typing import Any

import sentencepiece

from benchmarks import decoding_jobs, fixtures
from benchmarks.context import PLUGIN_FLAGS, Case, Context
from benchmarks.decoding_jobs import (
    TOKENIZER_FILE,
    time_ctranslate2,
    time_generate,
    time_hub,
    time_translator,
)
from benchmarks.fixtures import CORPORA, LANGS, SHAPES
from benchmarks.results import Row, build_row, check_line_count, compare_bleu, compare_lines
from benchmarks.workers import Job

# The number of test sentences for each embedding dimension and corpus.
BATCHED_COUNTS = {
    128: {"short": 1000, "long": 200},
    256: {"short": 400, "long": 120},
    512: {"short": 128, "long": 48},
}
UNBATCHED_COUNTS = {
    128: {"short": 40, "long": 16},
    256: {"short": 20, "long": 8},
    512: {"short": 8, "long": 4},
}
GPU_BATCH_SIZES = [64, 128, 256, 1024]


@cache
def compile_kernels(ctx: Context) -> None:
    directory = fixtures.prepare_test_data(ctx, SHAPES[128], "short", ctx.get_count(400, 8))
    model = fixtures.prepare_model(ctx, SHAPES[128])
    ctx.workers.call("translator", decoding_jobs.compile_kernels, directory, model)


class Workload:
    """A model, test sentences, and the search options that every side uses."""

    def __init__(self, ctx: Context, embed_dim: int, corpus: str, count: int) -> None:
        self.ctx = ctx
        self.shape = SHAPES[embed_dim]
        self.name = f"{embed_dim}-{corpus}"
        self.count = ctx.get_count(count, 8)
        self.directory = fixtures.prepare_test_data(ctx, self.shape, corpus, self.count)
        self.model = fixtures.prepare_model(ctx, self.shape)
        self.references = decoding_jobs.read_split(self.directory, "test", LANGS[1])
        self.size = f"{self.shape}; {CORPORA[corpus]}, {self.count:,} sentences"
        self.options: decoding_jobs.Options = {"beam": 5, "max_len_b": 200}
        if not self.shape.trained:  # A random model never emits EOS, so force the mean length.
            pieces = sentencepiece.SentencePieceProcessor(str(self.model / TOKENIZER_FILE))
            length = round(fmean(map(len, pieces.encode(self.references))))
            self.options |= {"min_len": length, "max_len_b": length}
            self.size += f", random weights, {length} tokens out"
        if ctx.hardware["device"] == "cpu":
            compile_kernels(ctx)

    def build_job(self, libraries: str, function: Callable, *arguments: Any, **options: Any) -> Job:
        return Job(
            libraries, function, (self.directory, self.model, self.options | options, *arguments)
        )

    def cap_batch_sizes(self, sizes: list[int]) -> list[int]:
        return sorted({min(size, self.count) for size in sizes})

    def tune_generate(self) -> tuple[str, Job]:
        def build_job(size: int) -> Job:
            flags = f"--batch-size={size}", "--required-batch-size-multiple=1", "--num-workers=0"
            return self.build_job("fairseq", time_generate, *flags)

        on_cpu = self.ctx.hardware["device"] == "cpu"
        sizes = [16, 32, 64, 128, 256] if on_cpu else GPU_BATCH_SIZES
        size = self.ctx.find_fastest(
            f"fairseq-generate {self.name}", self.cap_batch_sizes(sizes), build_job
        )
        return f"fairseq-generate --batch-size={size}", build_job(size)

    def tune_ctranslate2(self, precision: str, with_map: bool = False) -> tuple[str, Job]:
        """Return CTranslate2's fastest job, with its vocabulary map if `with_map`."""
        label = f"{precision} with a vocabulary map" if with_map else precision
        options = self.options | {"shortlist": with_map}
        model = fixtures.export_ctranslate2(self.ctx, self.shape, precision)
        device = self.ctx.hardware["device"]
        cores = self.ctx.cores

        def build_job(setting: list[int]) -> Job:
            arguments = self.directory, model, options, device, setting
            return Job("ctranslate2", time_ctranslate2, arguments)

        name = f"CTranslate2 {label} {self.name}"
        sizes = self.cap_batch_sizes([8, 16, 32, 64, 128] if device == "cpu" else GPU_BATCH_SIZES)
        # Parallel batches, threads within a batch, and on a large machine a mixture.
        threads = sorted({(cores // intra, intra) for intra in (1, min(cores, 4), cores)})
        choices = [[*pair, sizes[len(sizes) // 3]] for pair in threads]
        inter, intra, _ = self.ctx.find_fastest(f"{name}, threads", choices, build_job)
        setting = self.ctx.find_fastest(name, [[inter, intra, size] for size in sizes], build_job)
        peer = f"CTranslate2 {label}, inter {inter}, intra {intra}, batch {setting[-1]}"
        return peer, build_job(setting)


def benchmark_generate(workload: Workload) -> Iterator[Row]:
    peer, peer_job = workload.tune_generate()
    baseline, beam, heads = workload.ctx.run_trials(
        peer_job,
        workload.build_job("plugin", time_generate, *PLUGIN_FLAGS),
        workload.build_job("plugin", time_generate, *PLUGIN_FLAGS, "--sampling-heads", nbest=5),
    )
    agreement = compare_lines(beam[0].output, baseline[0].output, min_equal=0.95)
    yield build_row("fairseq-generate, beam 5", workload.size, beam, agreement, peer, baseline, 5)

    five_runs = [trial._replace(seconds=5 * trial.seconds) for trial in baseline]
    agreement = check_line_count(heads[0].output, 5 * workload.count)
    name = "Five head-sampled translations"
    peer = f"5 times one run of {peer}"
    yield build_row(name, workload.size, heads, agreement, peer, five_runs, 6)


def benchmark_ctranslate2(workload: Workload) -> Iterator[Row]:
    peer, peer_job = workload.tune_ctranslate2("float32")
    our_job = workload.build_job("translator", time_translator)
    baseline, ours = workload.ctx.run_trials(peer_job, our_job)
    # At a forced length, CTranslate2 ranks the hypotheses without their EOS.
    min_equal, prefix = (0.95, 1.0) if workload.shape.trained else (0.7, 0.5)
    agreement = compare_lines(ours[0].output, baseline[0].output, min_equal, prefix)
    target = 1.5 if workload.ctx.hardware["onednn"] else 1.3
    yield build_row("Translator, beam 5", workload.size, ours, agreement, peer, baseline, target)


def benchmark_fast_config(workload: Workload) -> Iterator[Row]:
    peer, peer_job = workload.tune_ctranslate2("int8")
    map_peer, map_job = workload.tune_ctranslate2("int8", with_map=True)
    our_job = workload.build_job("translator", time_translator, generation_config="fast")
    baseline, ours, map_baseline = workload.ctx.run_trials(peer_job, our_job, map_job)
    if workload.shape.trained:
        exact = workload.ctx.run_once(workload.build_job("translator", time_translator))
        agreement = compare_bleu(ours[0].output, exact.output, workload.references)
    else:
        agreement = check_line_count(ours[0].output, workload.count)
    name = "Translator, fast setting"
    target = 4 if workload.ctx.hardware["bf16"] else 2
    yield build_row(name, workload.size, ours, agreement, peer, baseline, target)
    yield build_row(name, workload.size, ours, agreement, map_peer, map_baseline)


def benchmark_unbatched(workload: Workload) -> Iterator[Row]:
    our_job = workload.build_job("translator", time_translator, True)
    baseline, ours = workload.ctx.run_trials(workload.build_job("fairseq", time_hub), our_job)
    agreement = compare_lines(ours[0].output, baseline[0].output, min_equal=0.95)
    name = "Translator, one at a time"
    yield build_row(name, workload.size, ours, agreement, "fairseq's hub interface", baseline, 3)


def _run_case(kind: str, embed_dim: int, corpus: str, ctx: Context) -> Iterator[Row]:
    counts = UNBATCHED_COUNTS if kind == "single" else BATCHED_COUNTS
    return _KINDS[kind](Workload(ctx, embed_dim, corpus, counts[embed_dim][corpus]))


_KINDS = {
    "generate": benchmark_generate,
    "ctranslate2": benchmark_ctranslate2,
    "fast": benchmark_fast_config,
    "single": benchmark_unbatched,
}
CASES: dict[str, Case] = {
    f"{kind}-{embed_dim}-{corpus}": partial(_run_case, kind, embed_dim, corpus)
    for kind in _KINDS
    for embed_dim in SHAPES
    for corpus in CORPORA
}
