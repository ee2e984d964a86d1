"""`fairseq-train` with and without `--user-dir`. A trial has the same batches on each side."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.context import PLUGIN_FLAGS, Case, Context
from benchmarks.fixtures import CORPORA, SHAPES, prepare_training_data
from benchmarks.results import Agreement, Row, build_row, compare_values
from benchmarks.workers import Job, Measurement, Trials, run_fairseq

FLAGS = [
    *["--optimizer=adam", "--adam-betas=(0.9,0.98)", "--lr=0.001", "--dropout=0.2"],
    *["--lr-scheduler=inverse_sqrt", "--warmup-updates=400", "--required-batch-size-multiple=1"],
    *["--criterion=label_smoothed_cross_entropy", "--label-smoothing=0.1"],
    *["--disable-validation", "--no-save", "--no-progress-bar"],
]
RECURRENT_SIZES = [
    *["--encoder-embed-dim=256", "--encoder-hidden-size=256", "--encoder-layers=1"],
    *["--decoder-embed-dim=256", "--decoder-hidden-size=256", "--decoder-layers=1"],
    *["--decoder-out-embed-dim=256", "--encoder-bidirectional"],
    "--share-decoder-input-output-embed",
]


class Schedule(NamedTuple):
    warmup: int  # untimed updates
    updates: int  # in each trial
    max_tokens: int = 2048

    def __str__(self) -> str:
        return f"{self.updates} updates of {self.max_tokens:,} tokens, after {self.warmup}"


def get_schedule(ctx: Context, embed_dim: int) -> Schedule:
    if ctx.quick:
        return Schedule(2, 2, 256)
    return {128: Schedule(20, 10), 256: Schedule(10, 5), 512: Schedule(4, 2)}[embed_dim]


def benchmark_transformer(embed_dim: int, corpus: str, ctx: Context) -> Iterator[Row]:
    schedule = get_schedule(ctx, embed_dim)
    flags = build_train_flags(ctx, embed_dim, corpus)
    loader = _tune_loader(ctx)
    jobs = {"float32": build_training_job(ctx, "plugin", schedule, *flags)}
    if ctx.hardware["bf16"]:
        jobs["--bf16"] = build_training_job(ctx, "plugin", schedule, *flags, "--bf16")
    peer_job = build_training_job(ctx, "fairseq", schedule, *flags, loader)
    baseline, *results = ctx.run_trials(peer_job, *jobs.values())
    size = f"{SHAPES[embed_dim]}; {CORPORA[corpus]}, {schedule}"
    peer = f"fairseq-train {loader}"
    targets = {"float32": 2.5 if ctx.hardware["onednn"] else 2, "--bf16": 3.5}
    for name, ours in zip(jobs, results, strict=True):
        agreement = compare_training(ours, baseline, 0.02)
        yield build_row(f"Train, {name}", size, ours, agreement, peer, baseline, targets[name])


def benchmark_rnn(corpus: str, ctx: Context) -> Iterator[Row]:
    schedule = get_schedule(ctx, 256)
    loader = _tune_loader(ctx)
    flags = [prepare_training_data(ctx, SHAPES[128], corpus), *RECURRENT_SIZES, *FLAGS]
    ours, baseline = ctx.run_trials(
        build_training_job(ctx, "plugin", schedule, *flags, "--arch=lstm_attention"),
        build_training_job(ctx, "fairseq", schedule, *flags, "--arch=lstm", loader),
    )
    shape = SHAPES[128]._replace(embed_dim=256, layers=1)
    size = f"{shape}; {CORPORA[corpus]}, {schedule}"
    agreement = compare_training(ours, baseline, 0.1)  # Attention and initialization differ.
    peer = f"fairseq-train --arch=lstm {loader}"
    yield build_row("Train lstm_attention", size, ours, agreement, peer, baseline, 2)


def benchmark_factors(ctx: Context) -> Iterator[Row]:
    schedule = get_schedule(ctx, 128)
    factored_flags = build_train_flags(ctx, 128, "short", "case,subword,semantic")
    ours, baseline = ctx.run_trials(
        build_training_job(ctx, "plugin", schedule, *factored_flags),
        build_training_job(ctx, "plugin", schedule, *build_train_flags(ctx, 128, "short")),
    )
    size = f"{SHAPES[128]}; {CORPORA['short']}, {schedule}"
    agreement = compare_training(ours, baseline, 0.1)
    peer = "ours without factors"
    yield build_row("Train with three factors", size, ours, agreement, peer, baseline)


def benchmark_policy_gradient(ctx: Context) -> Iterator[Row]:
    """Compare with likelihood training. The target is at most four times its cost."""
    schedule = get_schedule(ctx, 128)
    flags = build_train_flags(ctx, 128, "short")
    flags.append(f"--finetune-from-model={ctx.model / 'model.pt'}")
    generator_only = "--samples=1", "--discriminator-pretraining=0", "--generator-turns=1000"
    baseline, *results = ctx.run_trials(
        build_training_job(ctx, "plugin", schedule, *flags),
        build_training_job(ctx, "plugin", schedule, *flags, "--task=policy_gradient"),
        build_training_job(ctx, "plugin", schedule, *flags, "--task=adversarial", *generator_only),
    )
    size = f"{SHAPES[128]}; {CORPORA['short']}, {schedule}"
    for reward, ours in zip(("sentence BLEU", "a CNN discriminator"), results, strict=True):
        work = f"Policy gradient for {reward}"
        agreement = compare_training(ours, baseline, 0.05)
        yield build_row(work, size, ours, agreement, "ours by likelihood", baseline, 0.25)


def build_train_flags(ctx: Context, embed_dim: int, corpus: str, factors: str = "") -> list[Any]:
    directory = prepare_training_data(ctx, SHAPES[embed_dim], corpus, factors)
    return [directory, *SHAPES[embed_dim].flags, "--share-all-embeddings", *FLAGS]


def compare_training(
    ours: Sequence[Measurement], baseline: Sequence[Measurement], tolerance: float
) -> Agreement:
    """Require equal batches, and a mean loss within `tolerance`, as dropout masks differ."""
    updates = [[update for trial in side for update in trial.output] for side in (ours, baseline)]
    batches = [[tokens for tokens, _ in side] for side in updates]
    if batches[0] != batches[1]:
        return Agreement(False, "the batches are not the same")
    our_loss, peer_loss = (fmean(loss for _, loss in side) for side in updates)
    return compare_values("loss", our_loss, peer_loss, tolerance)


def _tune_loader(ctx: Context) -> str:
    """Return the peer's fastest --num-workers on the smallest model, where it matters most."""
    command = build_train_flags(ctx, 128, "short")
    schedule = get_schedule(ctx, 128)
    schedule = Schedule(schedule.warmup // 2, schedule.updates * 2, schedule.max_tokens)
    build_job = partial(build_training_job, ctx, "fairseq", schedule, *command)
    return ctx.find_fastest("fairseq-train", ["--num-workers=0", "--num-workers=1"], build_job)


def build_training_job(ctx: Context, libraries: str, schedule: Schedule, *flags: Any) -> Job:
    plugin_flags = PLUGIN_FLAGS if libraries == "plugin" else []
    return Job(libraries, _time_training, (schedule, ctx.work / "unsaved", *flags, *plugin_flags))


def _time_training(trials: Trials, schedule: Schedule, save_dir: Path, *flags: Any) -> None:
    """Train, pausing between trials. The timer covers the whole loop, not only `train_step`."""
    import torch
    from fairseq.trainer import Trainer

    train_step = Trainer.train_step
    updates = []
    start = 0.0

    def step_then_pause(trainer: Any, batches: list[Any]) -> Any:
        nonlocal start
        logged = train_step(trainer, batches)
        updates.append((batches[0]["ntokens"], float(logged["loss"])))
        timed = trainer.get_num_updates() - schedule.warmup
        if timed >= 0 and timed % schedule.updates == 0:
            if trainer.cuda:
                torch.cuda.synchronize()
            trials.report(time.perf_counter() - start, updates)
            updates.clear()
            start = time.perf_counter()
        return logged

    Trainer.train_step = step_then_pause
    sizes = f"--max-tokens={schedule.max_tokens}", "--distributed-world-size=1"
    run_fairseq("train", *flags, *sizes, f"--save-dir={save_dir}")


CASES: dict[str, Case] = {
    **{
        f"train-{embed_dim}-{corpus}": partial(benchmark_transformer, embed_dim, corpus)
        for embed_dim in SHAPES
        for corpus in CORPORA
    },
    **{f"train-recurrent-{corpus}": partial(benchmark_rnn, corpus) for corpus in CORPORA},
    "train-factors": benchmark_factors,
    "train-policy-gradient": benchmark_policy_gradient,
}
