"""Duplicates and overlap between corpora, found by sentence hashes without holding the text."""

import string
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import regex

from fairseq_ext.corpus.sentences import split_sentences
from fairseq_ext.corpus.words import count_words

_ASCII_PUNCTUATION = f" {string.punctuation}".encode()
# Beyond ASCII: punctuation, spaces, invisible format characters, and SentencePiece's space symbol.
_UNICODE_PUNCTUATION = regex.compile(r"(?V1)[\P{ASCII}&&[\p{P}\p{Z}\p{Cf}▁]]")
_INNER_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}[^\p{L}\p{Sentence_Terminal}]*+\p{L}")
# A shorter part of a line, such as "Thank you.", recurs by chance.
_MIN_INNER_SENTENCE_WORDS = 5

HashFunction = Callable[[list[str]], np.ndarray]


def hash_sentences(sentences: Sequence[str]) -> np.ndarray:
    """Return a hash of each sentence that ignores case, character width, spaces and punctuation.

    "Run!" equals "Run.", in any script. A sentence of punctuation alone equals only itself.
    The hashes are comparable only within one process.
    """
    text = "\n".join(sentences)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _UNICODE_PUNCTUATION.sub("", text))
    lines = text.casefold().encode().translate(None, _ASCII_PUNCTUATION).split(b"\n")
    hashes = (hash(line or sentence) for line, sentence in zip(lines, sentences, strict=False))
    return np.fromiter(hashes, np.int64, len(sentences))


def find_inner_sentences(lines: Sequence[str], lang: str) -> tuple[list[str], list[int]]:
    """Return the sentences of those `lines` that have several, and each one's line index.

    A paragraph is translated sentence by sentence, so any one of its sentences can leak.
    """
    sentences = []
    line_indices = []
    for index, line in enumerate(lines):
        if _INNER_SENTENCE_END.search(line):  # This is much faster than splitting.
            for sentence in split_sentences(line, lang):
                if count_words(sentence) >= _MIN_INNER_SENTENCE_WORDS:
                    sentences.append(sentence)
                    line_indices.append(index)
    return sentences, line_indices


def add_inner_sentences(lines: Sequence[str], lang: str) -> list[str]:
    """Return `lines`, followed by the sentences of those that have several."""
    return [*lines, *find_inner_sentences(lines, lang)[0]]


class SentenceSet:
    """A set of sentences, built from batches of their hashes, at eight bytes a sentence."""

    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._hashes = np.concatenate([np.empty(0, np.int64), *batches])
        self._hashes.sort()

    def __len__(self) -> int:
        return len(self._hashes)

    def match_hashes(self, hashes: np.ndarray) -> np.ndarray:
        """Return a mask of the `hashes` that are in the set."""
        if not self:
            return np.zeros(len(hashes), bool)
        return self._hashes.take(self._hashes.searchsorted(hashes), mode="clip") == hashes

    def match_inner_sentences(
        self, lines: list[str], lang: str, hash_function: HashFunction = hash_sentences
    ) -> np.ndarray:
        """Return a mask of the multi-sentence `lines` in `lang` with a sentence in the set."""
        sentences, line_indices = find_inner_sentences(lines, lang)
        mask = np.zeros(len(lines), bool)
        mask[np.array(line_indices, np.int64)[self.match_hashes(hash_function(sentences))]] = True
        return mask

    def match_lines(
        self, lines: list[str], lang: str, hash_function: HashFunction = hash_sentences
    ) -> np.ndarray:
        """Return a mask of the `lines` in `lang` that are in the set or have a sentence that is."""
        is_member = self.match_hashes(hash_function(lines))
        return is_member | self.match_inner_sentences(lines, lang, hash_function)


def link_equal_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return [2, N] indices: each hash that occurs again, and its next occurrence."""
    order = np.argsort(hashes, kind="stable").astype(np.int32)
    sorted_hashes = hashes[order]
    matches = np.flatnonzero(sorted_hashes[1:] == sorted_hashes[:-1])
    return np.stack([order[matches], order[matches + 1]])


def find_duplicates(hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the `hashes` that equal an earlier one."""
    mask = np.zeros(len(hashes), bool)
    mask[link_equal_hashes(hashes)[1]] = True
    return mask


def combine_filters(
    drop_masks: Mapping[str, np.ndarray], row_count: int
) -> tuple[np.ndarray, dict[str, int]]:
    """Return a mask of the rows to keep, and the dropped rows' counts by their first reason."""
    keep = np.ones(row_count, bool)
    drop_counts = {}
    for reason, mask in drop_masks.items():
        if count := int((mask & keep).sum()):
            drop_counts[reason] = count
        keep &= ~mask
    return keep, drop_counts


def format_drop_counts(drop_counts: Mapping[str, int]) -> str:
    """Return the explanation of why no rows remain, for an error message."""
    counts = ", ".join(f"{count:,} {reason}" for reason, count in drop_counts.items())
    return f"dropped {counts}" if counts else "empty"
