"""One pass over the user's files: normalized text goes to disk, 40 bytes a pair stay in memory."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import batched, compress
from pathlib import Path

import numpy as np

from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.corpus.factors.factor_set import align_user_tags
from fairseq_ext.corpus.readers.corpora import Corpus, read_pairs
from fairseq_ext.corpus.readers.coverage import CorpusView
from fairseq_ext.corpus.readers.files import InputFile, read_sentences
from fairseq_ext.corpus.readers.options import ReaderOptions
from fairseq_ext.corpus.words import count_words
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing.deduplication import SentenceSet, combine_filters, hash_sentences
from fairseq_ext.preprocessing.dropped_pairs import DroppedPairWriter
from fairseq_ext.preprocessing.options import PrepareOptions
from fairseq_ext.utils.progress import show_progress
from fairseq_ext.utils.text_io import Encodings

SIDES = ("source", "target")
HELD_OUT_REASON = "held out as"  # and the name of the split
# The `hash_sentences` of each side, a hash of the exact pair, both lengths in characters, and the
# pair's number, from 1, in the split's concatenated corpora.
PAIR_DTYPE = np.dtype(
    [("source", "i8"), ("target", "i8"), ("pair", "i8"), ("lengths", "i4", 2), ("number", "i8")]
)

_BATCH_SIZE = 4096
_BATCH_CHARACTERS = 1 << 19
# Added to both lengths, so that "No." against "Auf keinen Fall." is not an extreme ratio.
_LENGTH_SMOOTHING = 5

Row = tuple[str, ...]  # the source, the target, then the user's tags


@dataclass
class SplitInput:
    view: CorpusView
    tag_files: dict[str, Path] = field(default_factory=dict)  # by factor name


@dataclass
class SplitFiles:
    """A split as the parallel text files NAME.COLUMN, with a `PAIR_DTYPE` record for each line."""

    directory: Path
    name: str
    columns: list[str]  # the source language, the target language, then the user's factors
    origin: str
    pairs: np.ndarray = field(default_factory=lambda: np.empty(0, PAIR_DTYPE))
    read_count: int = 0
    drop_counts: Counter[str] = field(default_factory=Counter)
    first_blank: int | None = None  # the number of the first pair with a blank side
    corpus_starts: list[tuple[int, str]] = field(default_factory=list)  # pairs before each corpus
    dropped_writer: DroppedPairWriter | None = None

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def langs(self) -> list[str]:
        return self.columns[:2]

    def get_path(self, column: str) -> Path:
        return self.directory / f"{self.name}.{column}"

    def copy_pairs(self, mask: np.ndarray, name: str) -> SplitFiles:
        """Write the pairs in `mask` as the new split `name`."""
        origin = "held out of the training corpus"
        pairs = self.pairs[mask]
        copy = SplitFiles(self.directory, name, self.columns, origin, pairs, len(pairs))
        for column in self.columns:
            path = self.get_path(column)
            with path.open("rb") as lines, copy.get_path(column).open("wb") as file:
                file.writelines(compress(lines, mask.tobytes()))
        return copy

    def report_dropped(self, number: int, reason: str, row: Sequence[str]) -> None:
        """Pass the dropped `row`, whose `PAIR_DTYPE` number is `number`, to `dropped_writer`."""
        if self.dropped_writer:
            index = bisect_left(self.corpus_starts, (number,)) - 1
            start, corpus = self.corpus_starts[index]
            self.dropped_writer.write_row(
                [*self.langs, self.name, corpus, number - start, reason, *row[:2]]
            )

    def _report_masks(self, drop_masks: Mapping[str, np.ndarray], keep: np.ndarray) -> None:
        source_path, target_path = map(self.get_path, self.langs)
        with source_path.open("rb") as sources, target_path.open("rb") as targets:
            rows = enumerate(zip(sources, targets, strict=True))
            for index, lines in compress(rows, (~keep).tobytes()):
                reason = next(reason for reason, mask in drop_masks.items() if mask[index])
                if not reason.startswith(HELD_OUT_REASON):
                    row = [line[:-1].decode() for line in lines]
                    self.report_dropped(int(self.pairs["number"][index]), reason, row)

    def drop_pairs(self, drop_masks: Mapping[str, np.ndarray]) -> None:
        """Remove the pairs in `drop_masks`, and count each under its first reason."""
        keep, drop_counts = combine_filters(drop_masks, len(self))
        self.drop_counts.update(drop_counts)
        if drop_counts:
            if self.dropped_writer:
                self._report_masks(drop_masks, keep)
            remainder = self.copy_pairs(keep, f"rest-of-{self.name}")
            self.pairs = remainder.pairs
            for column in self.columns:
                remainder.get_path(column).replace(self.get_path(column))


def read_text_batches(path: Path, character_count: int = _BATCH_CHARACTERS) -> Iterator[list[str]]:
    """Yield the lines of a file that `prepare` wrote, without validation or normalization."""
    with path.open(encoding="utf-8", newline="\n") as file:
        while text := file.read(character_count) + file.readline():
            yield text.removesuffix("\n").split("\n")


def collect_lines(pairs: np.ndarray) -> SentenceSet:
    """Return the set of the lines on both sides of `pairs`, an array of `PAIR_DTYPE`."""
    return SentenceSet(pairs[side] for side in SIDES)


def match_pairs(pairs: np.ndarray, sentences: SentenceSet) -> np.ndarray:
    """Return a mask of the `pairs` whose source or target is in `sentences`.

    The sides are pooled because one pair's response is the next pair's post in dialogue.
    """
    return sentences.match_hashes(pairs["source"]) | sentences.match_hashes(pairs["target"])


def compute_length_ratios(pairs: np.ndarray) -> np.ndarray:
    """Return each pair's longer length over its shorter one, relative to the corpus's median.

    The scaling allows for Chinese, which takes a third of the characters of English.
    """
    if not len(pairs):
        return np.empty(0, np.float32)
    source, target = pairs["lengths"].T.astype(np.float32)
    median_ratio = np.median(source / target)
    source = source * max(1 / median_ratio, 1) + _LENGTH_SMOOTHING
    target = target * max(median_ratio, 1) + _LENGTH_SMOOTHING
    return np.maximum(source, target) / np.minimum(source, target)


def write_split(
    directory: Path,
    name: str,
    inputs: Sequence[SplitInput],
    options: PrepareOptions,
    dropped_writer: DroppedPairWriter | None = None,
) -> SplitFiles:
    """Concatenate `inputs` into the split `name`, less the pairs that `_filter_rows` drops."""
    origin = ", ".join(str(split_input.view.corpus) for split_input in inputs)
    columns = [*options.langs, *inputs[0].tag_files]
    split = SplitFiles(directory, name, columns, origin, dropped_writer=dropped_writer)
    pair_batches = [split.pairs]
    with ExitStack() as stack:
        progress = stack.enter_context(show_progress(f"reading {name}", unit=" pairs"))
        files = [stack.enter_context(split.get_path(column).open("wb")) for column in columns]
        for split_input in inputs:
            split.corpus_starts.append((split.read_count, str(split_input.view.corpus)))
            for batch in batched(
                _read_rows(split_input, options.reader), _BATCH_SIZE, strict=False
            ):
                progress.update(len(batch))
                if rows := dict(_filter_rows(batch, split, options)):
                    column_lines = list(zip(*rows.values(), strict=True))
                    for file, lines in zip(files, column_lines, strict=True):
                        file.write("\n".join([*lines, ""]).encode())
                    pair_batches.append(_hash_pairs(column_lines[0], column_lines[1]))
                    pair_batches[-1]["number"] = list(rows)
    split.pairs = np.concatenate(pair_batches)
    return split


def _hash_pairs(sources: Sequence[str], targets: Sequence[str]) -> np.ndarray:
    pairs = np.empty(len(sources), PAIR_DTYPE)
    for index, lines in enumerate((sources, targets)):
        pairs[SIDES[index]] = hash_sentences(lines)
        pairs["lengths"][:, index] = list(map(len, lines))
    pairs["pair"] = list(map(hash, zip(sources, targets, strict=True)))
    return pairs


def _filter_rows(
    rows: Sequence[Row], split: SplitFiles, options: PrepareOptions
) -> Iterator[tuple[int, Row]]:
    """Yield the `rows` to keep with their numbers, and count the others in `split`.

    A test set keeps its blank lines, so that its translations align with the official files.
    """
    keeps_blank = split.name.startswith("test")
    has_length_limit = split.name == "train" and (options.min_words or options.max_words)
    for number, row in enumerate(rows, split.read_count + 1):
        reason = None
        if not (row[0] and row[1]):
            split.first_blank = split.first_blank or number
            reason = None if keeps_blank else "with a blank or missing side"
        elif has_length_limit:
            word_counts = count_words(row[0]), count_words(row[1])
            if options.max_words and max(word_counts) > options.max_words:
                reason = f"with a side over {options.max_words} words"
            elif options.min_words and min(word_counts) < options.min_words:
                reason = f"with a side under {options.min_words} words"
        if reason:
            split.drop_counts[reason] += 1
            split.report_dropped(number, reason, row)
        else:
            yield number, row
    split.read_count += len(rows)


def _read_rows(split_input: SplitInput, reader_options: ReaderOptions) -> Iterator[Row]:
    view = split_input.view
    corpus = view.corpus
    rows: Iterator[Row]
    if view.is_reversed:
        file_options = reader_options.select_languages(*reader_options.langs[::-1])
        rows = (pair[::-1] for pair in read_pairs(corpus, file_options))
    elif view.declares_languages:
        rows = read_pairs(corpus, replace(reader_options, needs_declared_languages=True))
    elif view.has_references:
        rows = read_pairs(corpus, reader_options)
    else:
        sources = read_sentences(InputFile(corpus.paths[0]), reader_options.encoding)
        rows = ((source, "") for source in sources)
    for path in split_input.tag_files.values():
        rows = _append_tags(rows, path, corpus, reader_options.encoding)
    return rows


def _append_tags(
    rows: Iterator[Row], path: Path, corpus: Corpus, encoding: Encodings
) -> Iterator[Row]:
    """Yield each of `rows` extended by its line of the tag file `path`."""
    lines = read_lines(path, encoding)
    pair_count = line_count = 0
    for pair_count, row in enumerate(rows, 1):
        line = next(lines, None)
        if line is not None and row[0]:
            align_user_tags(row[0], line, f"{path}, line {pair_count}")
        elif line is None and (row[0] or row[1]):
            pair_count += sum(1 for _ in rows)
            break
        line_count += 1
        yield *row, line if line and row[0] else ""
    surplus_lines = (number for number, line in enumerate(lines, line_count + 1) if line)
    line_count = max(surplus_lines, default=line_count)
    if line_count != pair_count:
        raise UserError(
            f"{path} has {line_count:,} lines for the {pair_count:,} pairs of {corpus}; "
            "give one line of tags for each"
        )
