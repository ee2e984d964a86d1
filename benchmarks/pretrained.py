"""A model of OPUS-MT's shape against `transformers`, and the memory of NLLB-600M's shape.

The weights are random. Both sides get the same ones, through `fairseq-ext import`.
"""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import fixtures, training
from benchmarks.context import PLUGIN_FLAGS, Case, Context
from benchmarks.decoding_jobs import TOKENIZER_FILE, read_split, time_translator
from benchmarks.fixtures import CORPORA, LANGS, ModelShape
from benchmarks.results import Agreement, Row, build_row, compare_lines
from benchmarks.training import Schedule
from benchmarks.workers import Job, Trials, run_fairseq

OPUS_MT = ModelShape(512, 6, 2048, 8, 58_101)
NLLB_TRIMMED = ModelShape(1024, 12, 4096, 16, 32_000)
_QUICK_SHAPE = ModelShape(32, 1, 64, 2, 9_000)
# The tokenizer has this many pieces. The other rows stand for those that a corpus never uses.
_TOKENIZER_SHAPE = OPUS_MT._replace(vocab_size=16_000)
_MEMORY_LIMIT = 8e9
_BEAM_SIZE = 5
_OUTPUT_LENGTH = 15  # A random model never emits EOS, so this is forced: Multi30k's mean.
_LEARNING_RATE = 5e-5
_FLAGS = [
    *["--optimizer=adam", f"--lr={_LEARNING_RATE}", "--clip-norm=1", "--num-workers=0"],
    *["--criterion=label_smoothed_cross_entropy", "--label-smoothing=0.1"],
    *["--required-batch-size-multiple=1", "--no-progress-bar"],
]

Batch = list[tuple[list[str], list[str]]]  # the source and target symbols of each sentence


def benchmark_finetuning(ctx: Context) -> Iterator[Row]:
    schedule = Schedule(1, 1, 256) if ctx.quick else Schedule(2, 2, 1024)
    original = _prepare_original(ctx)
    commands, sizes = [], []
    for is_trimmed in False, True:
        model = _import_model(ctx, is_trimmed)
        data = fixtures.prepare_data(
            ctx, f"{model.name}-data", _read_splits(ctx), "--vocab-from", model
        )
        flags = f"--finetune-from-model={model / 'model.pt'}", "--disable-validation", "--no-save"
        commands.append([data, *_FLAGS, *flags])
        shape = _get_shape(ctx)._replace(vocab_size=ctx.workers.call("plugin", _count_rows, data))
        sizes.append(f"{shape}; {CORPORA['short']}, {schedule}")
    batch_count = schedule.warmup + ctx.repeats * schedule.updates
    batches = ctx.workers.call("plugin", _list_batches, commands[0][0], schedule, batch_count)

    for precision in ["float32", "bfloat16"] if ctx.hardware["bf16"] else ["float32"]:
        is_bf16 = precision == "bfloat16"
        precision_flags = ["--bf16"] if is_bf16 else []
        baseline, *results = ctx.run_trials(
            Job("shell", _time_peer_training, (original, schedule, batches, is_bf16)),
            *(
                training.build_training_job(ctx, "plugin", schedule, *c, *precision_flags)
                for c in commands
            ),
        )
        peer = f"transformers, {precision}, fused AdamW"
        # A trimmed vocabulary has a lower loss: about the logarithm of its size.
        variants = ("", 2, 0.03), (", trimmed vocabulary", 3, 0.25)
        for ours, size, (name, target, tolerance) in zip(results, sizes, variants, strict=True):
            agreement = training.compare_training(ours, baseline, tolerance)
            work = f"Fine-tune OPUS-MT's shape, {precision}{name}"
            yield build_row(work, size, ours, agreement, peer, baseline, target)


def benchmark_beam_search(ctx: Context) -> Iterator[Row]:
    count = ctx.get_count(64, 4)
    data = fixtures.prepare_test_data(ctx, fixtures.SHAPES[128], "short", count)
    original = _prepare_original(ctx)
    options = {"beam": _BEAM_SIZE, "min_len": _OUTPUT_LENGTH, "max_len_b": _OUTPUT_LENGTH}

    def build_peer_job(batch_size: int) -> Job:
        return Job("shell", _time_peer_search, (original, data, batch_size))

    batch_sizes = sorted({min(size, count) for size in (16, 32, 64)})
    batch_size = ctx.find_fastest("transformers", batch_sizes, build_peer_job)
    ours, baseline = ctx.run_trials(
        Job("translator", time_translator, (data, _import_model(ctx, is_trimmed=False), options)),
        build_peer_job(batch_size),
    )
    size = f"{_get_shape(ctx)}; {CORPORA['short']}, {count} sentences, {_OUTPUT_LENGTH} tokens out"
    # The two searches rank the hypotheses that the length limit ends differently.
    agreement = compare_lines(ours[0].output, baseline[0].output, 0.8, prefix=0.25)
    peer = f"transformers, batches of {batch_size}"
    yield build_row("Beam 5 at OPUS-MT's shape", size, ours, agreement, peer, baseline, 4)


def benchmark_memory(ctx: Context) -> Iterator[Row]:
    """Load a parent, update, validate by search and write checkpoints, as `finetune` does."""
    shape = _QUICK_SHAPE if ctx.quick else NLLB_TRIMMED
    data = fixtures.prepare_training_data(ctx, fixtures.SHAPES[128 if ctx.quick else 512], "short")
    run = ctx.work / "memory-run"
    flags = [data, *PLUGIN_FLAGS, *_FLAGS, "--max-update=1", "--no-epoch-checkpoints"]
    parent_flags = [*shape.flags, "--share-all-embeddings", "--attention-dropout=0.1"]
    parent_flags += ["--optimizer=sgd", "--batch-size=1", "--disable-validation"]
    run_flags = [f"--finetune-from-model={run / 'parent' / 'checkpoint_last.pt'}"]
    run_flags += ["--max-tokens=1024", "--max-update=2", "--save-interval-updates=1", "--eval-bleu"]
    run_flags += ['--eval-bleu-args={"max_len_a": 0, "max_len_b": 20}', f"--save-dir={run}"]
    try:
        ctx.workers.call(
            "plugin", run_fairseq, "train", *flags, *parent_flags, f"--save-dir={run / 'parent'}"
        )
        result = ctx.run_once(Job("plugin", _time_command, ("train", *flags, *run_flags)))
    finally:
        shutil.rmtree(run, ignore_errors=True)
    limit = f"{result.peak_bytes / 1e9:.1f} of {_MEMORY_LIMIT / 1e9:g} GB"
    size = f"{shape}; 2 updates of 1,024 tokens, 2 validations and saves"
    agreement = Agreement(result.peak_bytes <= _MEMORY_LIMIT, limit)
    yield build_row("Fine-tune NLLB-600M's shape, trimmed", size, [result], agreement)


def _get_shape(ctx: Context) -> ModelShape:
    return _QUICK_SHAPE if ctx.quick else OPUS_MT


def _read_splits(ctx: Context) -> dict[str, fixtures.Pairs]:
    pairs = fixtures.read_pairs(ctx, "short", "train")
    return {"train": pairs[: ctx.get_count(20_000, 500)], "valid": pairs[:8]}


def _prepare_original(ctx: Context) -> Path:
    """Return a directory that holds a Marian model in the format of `transformers`."""
    directory = ctx.work / "marian"
    if not directory.exists():
        vocabulary = ctx.model if ctx.quick else fixtures.prepare_vocabulary(ctx, _TOKENIZER_SHAPE)
        staging = directory.with_suffix(".partial")
        tokenizer_path = vocabulary / TOKENIZER_FILE
        ctx.workers.call("shell", _write_original, staging, _get_shape(ctx), tokenizer_path)
        staging.rename(directory)
    return directory


def _import_model(ctx: Context, is_trimmed: bool) -> Path:
    directory = ctx.work / ("marian-trimmed" if is_trimmed else "marian-imported")
    if not directory.exists():
        flags = ["-s", LANGS[0], "-t", LANGS[1], "--destdir", directory]
        if is_trimmed:
            corpus = fixtures.write_pairs(ctx.work / "train", _read_splits(ctx)["train"])
            flags += ["--trim-vocab", corpus]
        ctx.workers.call("plugin", fixtures.run_ours, "import", _prepare_original(ctx), *flags)
    return directory


def _write_original(directory: Path, shape: ModelShape, tokenizer_path: Path) -> None:
    import sentencepiece
    import torch
    from transformers import MarianConfig, MarianMTModel, MarianTokenizer

    processor = sentencepiece.SentencePieceProcessor(str(tokenizer_path))
    pieces = map(processor.id_to_piece, range(len(processor)))
    symbols = ["</s>", "<unk>", *(piece for piece in pieces if not piece.startswith("<"))]
    symbols += [f"▁unused{index}" for index in range(shape.vocab_size - len(symbols) - 1)]
    ids = {symbol: index for index, symbol in enumerate([*symbols, "<pad>"])}
    directory.mkdir(exist_ok=True)
    vocabulary_path = directory / "vocab.json"
    vocabulary_path.write_text(json.dumps(ids))
    paths = map(str, (tokenizer_path, tokenizer_path, vocabulary_path))
    MarianTokenizer(*paths).save_pretrained(directory)

    sizes = {"layers": shape.layers, "ffn_dim": shape.ffn_dim, "attention_heads": shape.heads}
    config = MarianConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        vocab_size=shape.vocab_size,
        d_model=shape.embed_dim,
        activation_function="swish",
        scale_embedding=True,
        max_position_embeddings=512,
        pad_token_id=ids["<pad>"],
        decoder_start_token_id=ids["<pad>"],
    )
    torch.manual_seed(0)
    MarianMTModel(config).save_pretrained(directory)


def _count_rows(data: Path) -> int:
    from fairseq_ext.corpus.folder import DataFolder

    return len(DataFolder.open(data).target)


def _list_batches(data: Path, schedule: Schedule, batch_count: int) -> list[Batch]:
    """Return the first batches of our run, which are grouped by length, for the peer."""
    from fairseq import options, tasks

    flags = [str(data), "--arch=transformer"]
    task = tasks.setup_task(options.parse_args_and_arch(options.get_training_parser(), flags))
    task.load_dataset("train")
    dataset = task.dataset("train")
    iterator = task.get_batch_iterator(dataset, max_tokens=schedule.max_tokens, seed=1)

    def get_symbols(index: int) -> tuple[list[str], list[str]]:
        source, target = (dataset[index][side].tolist() for side in ("source", "target"))
        return [task.src_dict[i] for i in source], [task.tgt_dict[i] for i in target]

    samples = islice(iterator.next_epoch_itr(), batch_count)
    return [list(map(get_symbols, sample["id"].tolist())) for sample in samples]


def _load_original(directory: Path) -> tuple[Any, Any]:
    from transformers import MarianMTModel, MarianTokenizer

    return MarianMTModel.from_pretrained(directory), MarianTokenizer.from_pretrained(directory)


def _time_peer_training(
    trials: Trials, directory: Path, schedule: Schedule, batches: list[Batch], is_bf16: bool
) -> None:
    """Train with a bare loop over tensors that are ready, which is faster than `Seq2SeqTrainer`."""
    import math

    import torch
    import torch.nn.functional as F
    from torch.nn.utils.rnn import pad_sequence

    model, tokenizer = _load_original(directory)
    model.train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, _LEARNING_RATE, weight_decay=0, fused=True)
    padding_index = tokenizer.pad_token_id

    def collate(rows: tuple[list[str], ...]) -> torch.Tensor:
        ids = [torch.tensor(tokenizer.convert_tokens_to_ids(row)) for row in rows]
        return pad_sequence(ids, batch_first=True, padding_value=padding_index)

    def update(source: torch.Tensor, target: torch.Tensor) -> tuple[int, float]:
        with torch.autocast("cpu", torch.bfloat16, enabled=is_bf16):
            logits = model(
                input_ids=source,
                attention_mask=source != padding_index,
                decoder_input_ids=model.prepare_decoder_input_ids_from_labels(target),
                use_cache=False,
            ).logits
            loss = F.cross_entropy(
                logits.flatten(0, 1),
                target.flatten(),
                ignore_index=padding_index,
                label_smoothing=0.1,
            )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return int((target != padding_index).sum()), loss.item() / math.log(2)

    tensors = iter([tuple(map(collate, zip(*batch, strict=True))) for batch in batches])
    for pair in islice(tensors, schedule.warmup):
        update(*pair)
    trials.repeat(lambda: [update(*pair) for pair in islice(tensors, schedule.updates)])


def _time_peer_search(trials: Trials, directory: Path, data: Path, batch_size: int) -> None:
    import torch

    model, tokenizer = _load_original(directory)
    generate = partial(
        model.generate,
        num_beams=_BEAM_SIZE,
        min_new_tokens=_OUTPUT_LENGTH,
        max_new_tokens=_OUTPUT_LENGTH + 1,  # with EOS
    )

    @torch.inference_mode()
    def translate(sentences: list[str]) -> list[str]:
        order = sorted(range(len(sentences)), key=lambda index: len(sentences[index]))
        outputs = []
        for start in range(0, len(order), batch_size):
            batch = [sentences[index] for index in order[start : start + batch_size]]
            ids = generate(**tokenizer(batch, return_tensors="pt", padding=True))
            outputs += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [" ".join(text.split()) for _, text in sorted(zip(order, outputs, strict=True))]

    translate(read_split(data, "valid")[:4])
    trials.repeat(partial(translate, read_split(data, "test")))


def _time_command(trials: Trials, command: str, *flags: Any) -> None:
    trials.repeat(partial(run_fairseq, command, *flags))


CASES: dict[str, Case] = {
    "pretrained-finetune": benchmark_finetuning,
    "pretrained-beam": benchmark_beam_search,
    "memory-nllb": benchmark_memory,
}
