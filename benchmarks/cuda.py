"""Training and beam search on a GPU, against plain fairseq with --fp16."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple

from benchmarks import fixtures, training
from benchmarks.context import PLUGIN_FLAGS, Case, Context
from benchmarks.decoding import Workload
from benchmarks.decoding_jobs import time_generate, time_hub, time_translator
from benchmarks.fixtures import SHAPES, ModelShape
from benchmarks.results import Row, build_row, compare_lines, compare_values
from benchmarks.workers import Job, Trials, run_fairseq

_CORPUS_COPIES = 8  # so that an epoch of the largest batches has some dozens of updates
_COMPARED_UPDATES = 10
_GENERATE_BATCH_SIZES = [1024, 2048, 4096, 8000]


class TrainingCase(NamedTuple):
    shape: ModelShape
    # For each --max-tokens, our untimed updates. They cover the common batch shapes.
    warmups: dict[int, int]
    target: float
    is_recurrent: bool = False


_TRAINING_CASES = {
    "128": TrainingCase(SHAPES[128], {4096: 400, 32_768: 150, 131_072: 70}, 5),
    "256": TrainingCase(SHAPES[256], {4096: 400, 32_768: 150, 131_072: 70}, 5),
    "512": TrainingCase(SHAPES[512]._replace(layers=6), {4096: 300, 49_152: 100}, 2),
    "gru": TrainingCase(
        SHAPES[128]._replace(embed_dim=256, layers=1),
        {4096: 900, 32_768: 250, 131_072: 70},
        5,
        True,
    ),
}


def benchmark_training(case: TrainingCase, ctx: Context) -> Iterator[Row]:
    """Compare at each batch size. The target applies to the size at which fairseq is fastest."""
    pairs = fixtures.read_pairs(ctx, "short", "train")
    splits = {"train": (pairs * _CORPUS_COPIES)[: ctx.get_count(10**6, 500)], "valid": pairs[:8]}
    vocabulary = "--vocab-from", fixtures.prepare_vocabulary(ctx, case.shape)
    data = fixtures.prepare_data(ctx, f"cuda-train-{case.shape.vocab_size}", splits, *vocabulary)
    flags = [data, *training.FLAGS, f"--save-dir={ctx.work / 'unsaved'}", "--fp16"]
    flags += ["--fp16-init-scale=1", "--distributed-world-size=1"]
    our_flags = peer_flags = [*case.shape.flags, "--share-all-embeddings"]
    if case.is_recurrent:
        our_flags = ["--arch=gru_attention", *training.RECURRENT_SIZES]
        peer_flags = ["--arch=lstm", *training.RECURRENT_SIZES]
    peer = f"fairseq-train --fp16 {peer_flags[0]} --num-workers=8"

    rows = []
    for max_tokens, warmup in case.warmups.items():
        updates = ctx.get_count(max(250_000 // max_tokens, 10), 2)
        common = *flags, f"--max-tokens={max_tokens}"
        our_arguments = ctx.get_count(warmup, 10), updates, *common, *our_flags, *PLUGIN_FLAGS
        peer_arguments = _COMPARED_UPDATES, updates, *common, *peer_flags, "--num-workers=8"
        ours, baseline = ctx.run_trials(
            Job("plugin", _time_tokens, our_arguments), Job("fairseq", _time_tokens, peer_arguments)
        )
        tolerance = 0.1 if case.is_recurrent else 0.02  # The recurrent models differ.
        agreement = compare_values("loss", ours[0].output, baseline[0].output, tolerance)
        work = "Train gru_attention, --fp16" if case.is_recurrent else "Train, --fp16"
        size = f"{case.shape}; a million target tokens in batches of {max_tokens:,}"
        rows.append(build_row(work, size, ours, agreement, peer, baseline))
    min(rows, key=lambda row: median(row.peer_seconds)).target = case.target
    yield from rows


def _time_tokens(trials: Trials, warmup: int, updates: int, *flags: Any) -> None:
    """Report the seconds per million target tokens, and the mean loss of the first updates."""
    import torch
    from fairseq.trainer import Trainer
    from fairseq_cli import train

    validate_and_save = train.validate_and_save
    losses: list[float] = []
    update_count = 0
    start = 0.0
    start_tokens = 0.0

    def pause_after_trial(cfg: Any, trainer: Trainer, *args: Any) -> Any:
        nonlocal update_count, start, start_tokens
        if update_count == trainer.get_num_updates():  # The loss scale overflowed.
            return validate_and_save(cfg, trainer, *args)
        update_count += 1
        if update_count <= _COMPARED_UPDATES:
            losses.append(float(train.metrics.get_meter("default", "loss").val))
        if update_count >= warmup and (update_count - warmup) % updates == 0:
            torch.cuda.synchronize()
            seconds = time.perf_counter() - start
            tokens = float(train.metrics.get_meter("default", "wpb").sum)
            peak_bytes = torch.cuda.max_memory_reserved()
            trials.report(seconds * 1e6 / (tokens - start_tokens), fmean(losses), peak_bytes)
            start, start_tokens = time.perf_counter(), tokens
        return validate_and_save(cfg, trainer, *args)

    train.validate_and_save = pause_after_trial
    run_fairseq("train", *flags)


def benchmark_generate(embed_dim: int, ctx: Context) -> Iterator[Row]:
    workload = Workload(ctx, embed_dim, "short", 8000)

    def build_peer_job(batch_size: int) -> Job:
        flags = "--fp16", f"--batch-size={batch_size}", "--required-batch-size-multiple=1"
        return workload.build_job("fairseq", time_generate, *flags, "--num-workers=0")

    sizes = workload.cap_batch_sizes(_GENERATE_BATCH_SIZES)
    batch_size = ctx.find_fastest(f"fairseq-generate --fp16 {embed_dim}", sizes, build_peer_job)
    our_job = workload.build_job("plugin", time_generate, "--fp16", *PLUGIN_FLAGS)
    baseline, ours = ctx.run_trials(build_peer_job(batch_size), our_job)
    # float16 breaks ties differently, and the tokens of a random model are all nearly tied.
    min_equal = 0.95 if workload.shape.trained else 0.5
    agreement = compare_lines(ours[0].output, baseline[0].output, min_equal)
    peer = f"fairseq-generate --fp16 --batch-size={batch_size}"
    yield build_row("fairseq-generate --fp16", workload.size, ours, agreement, peer, baseline, 8)


def benchmark_unbatched(embed_dim: int, ctx: Context) -> Iterator[Row]:
    workload = Workload(ctx, embed_dim, "short", 40)
    our_job = workload.build_job("translator", time_translator, True)
    baseline, ours = ctx.run_trials(workload.build_job("fairseq", time_hub), our_job)
    agreement = compare_lines(ours[0].output, baseline[0].output, min_equal=0.95)
    peer = "fairseq's hub interface"
    yield build_row("Translator, one at a time", workload.size, ours, agreement, peer, baseline, 8)


CASES: dict[str, Case] = {
    **{
        f"cuda-train-{name}": partial(benchmark_training, case)
        for name, case in _TRAINING_CASES.items()
    },
    **{f"cuda-generate-{size}": partial(benchmark_generate, size) for size in SHAPES},
    **{f"cuda-single-{size}": partial(benchmark_unbatched, size) for size in SHAPES},
}
