"""`prepare` against SentencePiece and `fairseq-preprocess`, and the cost of tagging."""

import shutil
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import sentencepiece

from benchmarks import shell
from benchmarks.context import Case, Context
from benchmarks.fixtures import CORPORA, LANGS, read_pairs, write_lines, write_pairs
from benchmarks.results import Agreement, Row, build_row, compare_values
from benchmarks.workers import Job

VOCAB_SIZE = 8000
_BATCH_LINES = 20_000


def benchmark_prepare(ctx: Context, pairs: int) -> Iterator[Row]:
    from fairseq_ext.preprocessing.vocabulary_builder import SAMPLE_BYTES

    pairs = ctx.get_count(pairs, 3000)
    corpus = write_synthetic_corpus(ctx, pairs)
    our_output = ctx.work / "ours"
    peer_output = ctx.work / "peer"
    # The peer may learn from a sample as small as ours, and need not count its pieces again.
    size = sum(Path(f"{corpus}.{lang}").stat().st_size for lang in LANGS)
    sample = round(2 * pairs * min(SAMPLE_BYTES / size, 1))
    flags = ["-s", LANGS[0], "-t", LANGS[1], "--trainpref", peer_output / "pieces"]
    flags += ["--destdir", peer_output / "bin", "--srcdict", peer_output / "dict.txt"]
    flags += ["--joined-dictionary", "--workers", ctx.cores]
    peer_job = shell.build_job(
        shell.build_python_command(_run_sentencepiece, corpus, peer_output, sample, ctx.cores),
        shell.build_fairseq_command("preprocess", *flags),
    )
    ours, baseline = ctx.run_trials(_build_prepare_job(ctx, corpus, our_output), peer_job)
    agreement = _compare_sizes(our_output, peer_output / "bin")
    peer = f"SentencePiece, then fairseq-preprocess --workers={ctx.cores}"
    target = 2 if pairs >= 1_000_000 else None
    yield build_row("prepare", f"{pairs:,} pairs", ours, agreement, peer, baseline, target)
    for directory in our_output, peer_output:
        shutil.rmtree(directory)


def benchmark_prepare_scaling(ctx: Context) -> Iterator[Row]:
    for pairs in ctx.get_count(300_000, 300), ctx.get_count(3_000_000, 3000):
        output_directory = ctx.work / "ours"
        corpus = write_synthetic_corpus(ctx, pairs)
        (ours,) = ctx.run_trials(_build_prepare_job(ctx, corpus, output_directory))
        agreement = compare_values("pairs", _read_counts(output_directory)[0], pairs, 0)
        yield build_row("prepare", f"{pairs:,} pairs", ours, agreement)
        shutil.rmtree(output_directory)


def benchmark_tagging(ctx: Context) -> Iterator[Row]:
    pairs = read_pairs(ctx, "short", "train")[: ctx.get_count(10_000, 200)]
    corpus = write_pairs(ctx.work / "to-tag", pairs)
    untagged = ctx.work / "tagged-none"
    outputs = {name: ctx.work / f"tagged-{name}" for name in ("pos", "case,sentiment,semantic")}
    jobs = [_build_prepare_job(ctx, corpus, outputs[n], f"--factors={n}") for n in outputs]
    baseline, *results = ctx.run_trials(_build_prepare_job(ctx, corpus, untagged), *jobs)
    size = f"{CORPORA['short']}, {len(pairs):,} pairs"
    for name, ours in zip(outputs, results, strict=True):
        agreement = _compare_sizes(outputs[name], untagged)
        work = f"prepare --factors {name}"
        yield build_row(work, size, ours, agreement, "ours without factors", baseline)


def write_synthetic_corpus(ctx: Context, pairs: int) -> Path:
    """Write a synthetic corpus of `pairs` pairs, and return its path prefix."""
    prefix = ctx.work / f"corpus-{pairs}"
    base_pairs = read_pairs(ctx, "short", "train") + 10 * read_pairs(ctx, "long", "train")
    for side, lang in enumerate(LANGS):
        if not (path := Path(f"{prefix}.{lang}")).exists():
            lines = recombine([pair[side] for pair in base_pairs], pairs)
            write_lines(ctx.work / "partial", lines).rename(path)
    return prefix


def recombine(lines: Sequence[str], count: int, seed: int = 0) -> Iterator[str]:
    """Yield `count` lines: half of one line, a word of Zipfian rank, and half of another.

    Equal seeds keep two languages aligned. Ranks past the known words are compounds, so the
    vocabulary keeps growing (Heaps' law): a million lines have about 300,000 types.
    """
    rng = np.random.default_rng(seed)
    sentences = [line.split() for line in lines]
    words = list(dict.fromkeys(word for tokens in sentences for word in tokens if word.isalpha()))
    firsts, seconds = rng.integers(len(lines), size=(2, count)).tolist()
    for first, second, rank in zip(firsts, seconds, rng.zipf(1.12, count).tolist(), strict=True):
        rest, stem = divmod(rank, len(words))
        word = words[stem] + (words[rest % len(words)].lower() if rest else "")
        head, tail = sentences[first], sentences[second]
        yield " ".join([*head[: len(head) // 2], word, *tail[len(tail) // 2 :]])


def _build_prepare_job(ctx: Context, corpus: Path, destdir: Path, *extra_flags: str) -> Job:
    flags = ["-s", LANGS[0], "-t", LANGS[1], "--train", corpus, "--valid-size=0", "--overwrite"]
    flags += [f"--vocab-size={VOCAB_SIZE}", f"--workers={ctx.cores}", "--destdir", destdir]
    return shell.build_job(shell.build_our_command("prepare", *flags, *extra_flags))


def _run_sentencepiece(corpus: str, destination: str, sample: str, cores: str) -> None:
    """Train and apply SentencePiece, as a fairseq user does before `fairseq-preprocess`."""
    output_directory = Path(destination)
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        input=[f"{corpus}.{lang}" for lang in LANGS],
        model_prefix=str(output_directory / "pieces"),
        model_type="bpe",
        vocab_size=VOCAB_SIZE,
        input_sentence_size=int(sample),
        num_threads=int(cores),
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(str(output_directory / "pieces.model"))
    write_lines(
        output_directory / "dict.txt", (f"{model.id_to_piece(i)} 1" for i in range(3, len(model)))
    )

    def tokenize_file(path: Path) -> Iterator[str]:
        with path.open(encoding="utf-8") as file:
            while lines := list(islice(file, _BATCH_LINES)):
                yield from map(
                    " ".join, model.encode(lines, return_type=str, num_threads=int(cores))
                )

    for lang in LANGS:
        write_lines(output_directory / f"pieces.{lang}", tokenize_file(Path(f"{corpus}.{lang}")))


def _read_counts(directory: Path) -> tuple[int, int]:
    """Return the sentence and token counts of the binarized source, from its index file."""
    index = directory / f"train.{LANGS[0]}-{LANGS[1]}.{LANGS[0]}.idx"
    header = struct.Struct("<9sQBQ")
    with index.open("rb") as file:
        sentences = header.unpack(file.read(header.size))[-1]
        return sentences, int(np.fromfile(file, np.int32, sentences).sum())


def _compare_sizes(ours: Path, baseline: Path) -> Agreement:
    our_pairs, our_tokens = _read_counts(ours)
    pairs, tokens = _read_counts(baseline)
    return compare_values("pairs", our_pairs, pairs, 0) & compare_values(
        "tokens", our_tokens, tokens, 0.03
    )


CASES: dict[str, Case] = {
    "tagging": benchmark_tagging,
    "prepare": partial(benchmark_prepare, pairs=100_000),
    "scaling-million": partial(benchmark_prepare, pairs=1_000_000),
    "scaling-prepare": benchmark_prepare_scaling,
}
