"""Filter monolingual text, and write it as a directory for fairseq's `language_modeling` task."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, compress
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import numpy as np
import regex

from fairseq_ext.corpus.cleaning import read_line_batches
from fairseq_ext.corpus.folder import DataFolder, get_dictionary_path, get_monolingual_path
from fairseq_ext.corpus.manifest import compute_digest
from fairseq_ext.corpus.readers.options import Pair
from fairseq_ext.corpus.vocabulary import Vocabulary
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing import deduplication
from fairseq_ext.preprocessing.binarizer import MAX_POSITIONS, binarize_text
from fairseq_ext.preprocessing.deduplication import HashFunction, SentenceSet, hash_sentences
from fairseq_ext.preprocessing.options import PrepareOptions
from fairseq_ext.preprocessing.split_files import read_text_batches
from fairseq_ext.preprocessing.splits import Splits, collect_held_out, list_held_out
from fairseq_ext.utils.text_io import Encodings, format_path

_WORD = regex.compile(r"\p{Han}|\p{L}+")

Batches = Iterator[list[str]]


class MonolingualText:
    """The non-blank lines of `paths`, copied to the file `buffer`, since a path may be a pipe."""

    def __init__(self, paths: Sequence[str], encoding: Encodings, buffer: BinaryIO) -> None:
        self.origin = ", ".join(map(format_path, paths))
        self._buffer = buffer
        for path in paths:
            for lines in read_line_batches(path, encoding):
                buffer.write("".join(f"{line}\n" for line in lines if line).encode())

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.read_batches())

    def read_batches(self) -> Batches:
        self._buffer.seek(0)
        while lines := self._buffer.readlines(1 << 19):
            yield [line[:-1].decode() for line in lines]

    def compute_checksum(self) -> str:
        self._buffer.seek(0)
        return compute_digest(self._buffer)

    def is_wrong_language(self, expected_side: Batches, other_side: Batches) -> bool:
        """Return whether the first batch is full of words that only a corpus's `other_side` has.

        This is never true of sides that share their common words, as posts and responses do.
        """
        expected_words, other_words, sample = (
            _WORD.findall(" ".join(next(batches, [])).lower())
            for batches in (expected_side, other_side, self.read_batches())
        )
        only_expected = set(expected_words).difference(other_words)
        only_other = set(other_words).difference(expected_words)
        expected_count = sum(word in only_expected for word in sample)
        other_count = sum(word in only_other for word in sample)
        return other_count > max(10, len(sample) // 4, 5 * expected_count)

    def select_lines(
        self,
        lang: str,
        vocabulary: Vocabulary,
        held_out: SentenceSet,
        training: SentenceSet,
        hash_function: HashFunction = hash_sentences,
    ) -> tuple[np.ndarray, dict[str, int]]:
        """Return a mask of the new lines that a model can train on, and drop counts by reason.

        `hash_function` must be comparable with the hashes in `held_out` and `training`.
        """
        hashes = np.fromiter(chain.from_iterable(map(hash_function, self.read_batches())), np.int64)
        leaks = (held_out.match_lines(lines, lang, hash_function) for lines in self.read_batches())
        # No character takes more than four tokens, so only long lines need to be encoded.
        is_too_long = (
            len(line) >= MAX_POSITIONS // 4 - 1
            and len(vocabulary.encode([line])[0]) > MAX_POSITIONS
            for line in self
        )
        drop_masks = {
            "held out": np.fromiter(chain.from_iterable(leaks), bool),
            "already in the training data": training.match_hashes(hashes),
            "repeating an earlier line": deduplication.find_duplicates(hashes),
            f"over {MAX_POSITIONS:,} tokens": np.fromiter(is_too_long, bool),
        }
        keep, drop_counts = deduplication.combine_filters(drop_masks, len(hashes))
        if not keep.any():
            cause = deduplication.format_drop_counts(drop_counts)
            raise UserError(f"no usable sentences in {self.origin}: {cause}")
        return keep, drop_counts


def write_monolingual(
    directory: DataFolder, side: str, all_splits: Mapping[Pair, Splits], options: PrepareOptions
) -> dict[str, Any]:
    """Write mono.LANG for the "source" or "target" `side`, and return its manifest entry.

    The language is that of `directory`. Its sentences in `all_splits` are left out.
    """
    pair = directory.source_lang, directory.target_lang
    lang, other_lang = pair if side == "source" else pair[::-1]
    splits = all_splits[pair]
    vocabulary = getattr(directory, side)
    train = splits["train"]
    output_directory = get_monolingual_path(directory.path, lang)
    output_directory.mkdir()
    text_path = output_directory / f"sentences.{lang}"
    with TemporaryFile(dir=output_directory) as buffer:
        text = MonolingualText(getattr(options, f"{side}_mono"), options.reader.encoding, buffer)
        expected_side = read_text_batches(train.get_path(lang))
        if text.is_wrong_language(expected_side, read_text_batches(train.get_path(other_lang))):
            raise UserError(
                f"--{side}-mono {text.origin} reads as {other_lang}; it takes {lang} text"
            )
        held_out = collect_held_out(list_held_out(all_splits))
        training = SentenceSet(group["train"].pairs[side] for group in all_splits.values())
        keep, drop_counts = text.select_lines(lang, vocabulary, held_out, training)
        with text_path.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in compress(text, keep))

    statistics = binarize_text(text_path, vocabulary, output_directory / "train", options.workers)
    if "valid" in splits:
        binarize_text(splits["valid"].get_path(lang), vocabulary, output_directory / "valid")
    shutil.copyfile(get_dictionary_path(directory.path, lang), output_directory / "dict.txt")
    counts = {"read": len(keep), "kept": int(keep.sum()), "tokens": statistics.token_count}
    return {"origin": text.origin, **counts, "dropped": drop_counts}
