"""The model shapes and corpora, and the data and models cached in the --work directory."""

import shutil
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.context import PLUGIN_FLAGS, Context
from benchmarks.workers import JobError, run_fairseq

LANGS = "en", "de"
VOCABULARY_MAP = "vmap.txt"  # CTranslate2's form of a shortlist
CORPORA = {"short": "Multi30k", "long": "NTREX"}
_FILES = {
    ("short", "train"): ["multi30k/raw/train.en.gz", "multi30k/raw/train.de.gz"],
    ("short", "test"): [f"multi30k/raw/test_2016_flickr.{lang}.gz" for lang in LANGS],
    ("long", "train"): ["ntrex/newstest2019-src.eng.txt", "ntrex/newstest2019-ref.deu.txt"],
}
_FILES["long", "test"] = _FILES["long", "train"]

Pairs = list[tuple[str, str]]


class ModelShape(NamedTuple):
    embed_dim: int
    layers: int
    ffn_dim: int
    heads: int
    vocab_size: int
    trained: bool = False  # whether this is the shape of --model; the others get random weights

    @property
    def flags(self) -> list[str]:
        sizes = {
            "embed-dim": self.embed_dim,
            "layers": self.layers,
            "ffn-embed-dim": self.ffn_dim,
            "attention-heads": self.heads,
        }
        flags = ["--arch=transformer"]
        for side in ("encoder", "decoder"):
            flags += [f"--{side}-{name}={size}" for name, size in sizes.items()]
            flags.append(f"--{side}-normalize-before")
        return flags

    def __str__(self) -> str:
        layers = f"{self.layers}+{self.layers} layers"
        return f"width {self.embed_dim}, {layers}, {self.vocab_size:,} pieces"


SHAPES = {
    128: ModelShape(128, 4, 256, 8, 8_000, trained=True),
    256: ModelShape(256, 3, 1024, 4, 4_000),
    512: ModelShape(512, 3, 2048, 8, 32_000),
}


def read_pairs(ctx: Context, corpus: str, split: str) -> Pairs:
    from fairseq_ext.corpus.cleaning import read_lines

    sides = (read_lines(ctx.data / name) for name in _FILES[corpus, split])
    return list(zip(*sides, strict=True))


def write_lines(path: Path, lines: Iterable[str]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path


def write_pairs(prefix: Path, pairs: Pairs) -> Path:
    for side, lang in enumerate(LANGS):
        write_lines(Path(f"{prefix}.{lang}"), (pair[side] for pair in pairs))
    return prefix


def prepare_data(ctx: Context, name: str, splits: dict[str, Pairs], *flags: Any) -> Path:
    """Return the data directory `name`, prepared once from `splits`, which may overlap."""
    directory = ctx.work / name
    if not directory.exists():
        arguments = ["prepare", "-s", LANGS[0], "-t", LANGS[1], "--destdir", directory, *flags]
        for split, pairs in splits.items():
            arguments.append(f"--{split}={write_pairs(ctx.work / split, pairs)}")
        ctx.workers.call("plugin", run_ours, *arguments, "--keep-overlap")
    return directory


def prepare_vocabulary(ctx: Context, shape: ModelShape) -> Path:
    if shape.trained:
        return ctx.model
    pairs = [pair for corpus in CORPORA for pair in read_pairs(ctx, corpus, "train")]
    name = f"vocabulary-{shape.vocab_size}"
    return prepare_data(ctx, name, {"train": pairs}, "--vocab-size", shape.vocab_size)


def prepare_training_data(ctx: Context, shape: ModelShape, corpus: str, factors: str = "") -> Path:
    pairs = read_pairs(ctx, corpus, "train")
    splits = {"train": (pairs * 10)[: ctx.get_count(20_000, 500)], "valid": pairs[:8]}
    name = f"train-{shape.embed_dim}-{corpus}"
    flags = ["--vocab-from", prepare_vocabulary(ctx, shape)]
    if factors:
        return prepare_data(ctx, f"{name}-tagged", splits, *flags, "--factors", factors)
    return prepare_data(ctx, name, splits, *flags)


def prepare_test_data(ctx: Context, shape: ModelShape, corpus: str, count: int) -> Path:
    """Prepare `count` evenly spaced test sentences, and a quarter as many for the warm-up."""
    pairs = read_pairs(ctx, corpus, "test")
    warmup_pairs = read_pairs(ctx, corpus, "train")[1::2][: max(count // 4, 2)]
    if count > len(pairs):  # Training sentences follow the test set.
        pairs += read_pairs(ctx, corpus, "train")[::2][: count - len(pairs)]
    test_pairs = pairs[:: len(pairs) // count][:count]
    splits = {"train": warmup_pairs, "valid": warmup_pairs, "test": test_pairs}
    name = f"test-{shape.embed_dim}-{corpus}-{count}"
    return prepare_data(ctx, name, splits, "--vocab-from", prepare_vocabulary(ctx, shape))


def prepare_model(ctx: Context, shape: ModelShape) -> Path:
    """Return a model directory, with the shortlist of the text that gave its vocabulary."""
    directory = ctx.work / f"model-{shape.embed_dim}"
    if not directory.exists() and shape.trained:
        ctx.workers.call("plugin", run_ours, "export", ctx.model, "--destdir", directory)
    elif not directory.exists():
        data = prepare_training_data(ctx, shape, "short")
        ctx.workers.call("plugin", _write_random_model, data, shape, directory)
    if not (directory / VOCABULARY_MAP).exists():
        corpora = ["short"] if shape.trained else CORPORA
        pairs = [pair for corpus in corpora for pair in read_pairs(ctx, corpus, "train")]
        ctx.workers.call("plugin", _write_shortlist, directory, pairs)
    return directory


def export_ctranslate2(ctx: Context, shape: ModelShape, precision: str) -> Path:
    directory = ctx.work / f"ctranslate2-{shape.embed_dim}-{precision}"
    model = prepare_model(ctx, shape)
    if not directory.exists():
        flags = ["--format=ctranslate2"]
        if precision == "int8":
            flags.append("--quantization=int8")
        ctx.workers.call("plugin", run_ours, "export", model, "--destdir", directory, *flags)
    shutil.copyfile(model / VOCABULARY_MAP, directory / VOCABULARY_MAP)
    return directory


def run_ours(*arguments: Any) -> None:
    from fairseq_ext.cli.main import main

    if main(list(map(str, arguments))):
        raise JobError(f"fairseq-ext {arguments[0]} failed")


def _write_shortlist(directory: Path, pairs: Pairs) -> None:
    """Write the shortlist of `pairs`, and the same candidates as CTranslate2's vocabulary map."""
    from fairseq_ext.corpus.folder import DataFolder
    from fairseq_ext.corpus.shortlist import get_shortlist_path
    from fairseq_ext.preprocessing.shortlist_builder import learn_shortlist

    data = DataFolder.open(directory, *LANGS)
    sources, targets = zip(*pairs, strict=True)
    rows = data.source.encode(sources), data.target.encode(targets)
    shortlist = learn_shortlist(data.source, data.target, *rows)
    if shortlist is None:
        raise JobError(f"{len(pairs):,} pairs give no shortlist for {directory}")
    shortlist.write(get_shortlist_path(data))
    candidates = (shortlist.candidates[start:stop] for start, stop in pairwise(shortlist.offsets))
    entries = [("", shortlist.common_tokens), *zip(data.source.symbols, candidates, strict=True)]
    lines = (
        f"{symbol}\t{' '.join(data.target.symbols[token] for token in tokens)}"
        for symbol, tokens in entries
        if len(tokens)
    )
    write_lines(directory / VOCABULARY_MAP, lines)


def _write_random_model(data: Path, shape: ModelShape, directory: Path) -> None:
    from fairseq_ext.checkpoints import read_checkpoint, write_checkpoint
    from fairseq_ext.corpus.folder import DataFolder

    # The output layer is not tied: an untrained model would then only repeat its input token.
    run = directory.with_suffix(".run")
    flags = ["--optimizer=sgd", "--lr=1e-9", "--batch-size=1", "--max-update=1"]
    run_fairseq("train", data, *PLUGIN_FLAGS, *shape.flags, *flags, f"--save-dir={run}")
    state = read_checkpoint(run / "checkpoint_last.pt")
    # Suppress special and byte tokens, which each side prints or bans differently.
    symbols = DataFolder.open(data).target.symbols
    suppressed = [index for index, symbol in enumerate(symbols) if symbol.startswith("<")]
    state["model"]["decoder.output_projection.weight"][suppressed] = 0
    write_checkpoint(state, run / "random.pt")
    run_ours("export", data, "--path", run / "random.pt", "--destdir", directory)
    shutil.rmtree(run)
