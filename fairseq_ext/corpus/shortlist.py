"""Shortlists: the target tokens that the translation of a source sentence is likely to need.

A direction's file holds the most frequent target tokens and, for each source token, the target
tokens with the highest Dice coefficient over the training pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Protocol
from zipfile import BadZipFile

import numpy as np

from fairseq_ext.corpus.vocabulary import BOS, EOS, PAD, SPECIALS, Vocabulary
from fairseq_ext.errors import UserError

_ARRAY_NAMES = "common_tokens", "offsets", "candidates"


class Direction(Protocol):
    """The part of a `DataFolder` that identifies a shortlist."""

    path: Path
    source_lang: str
    target_lang: str
    source: Vocabulary
    target: Vocabulary


@dataclass(eq=False)
class Shortlist:
    """The candidate target tokens of one direction."""

    source: Vocabulary
    target: Vocabulary
    common_tokens: np.ndarray  # sorted, starting with `SPECIALS`; in every sentence's shortlist
    offsets: np.ndarray  # [source tokens + 1], the start of each source token's `candidates`
    candidates: np.ndarray

    def covers(self, sentence: Sequence[int]) -> bool:
        """Return whether every token of `sentence` (packed ids) occurred in the training pairs."""
        size = len(self.source)
        return all(self._is_known[packed_id % size] for packed_id in sentence)

    def select_tokens(
        self, sentences: Sequence[Sequence[int]], prefixes: Sequence[Sequence[int]] = ()
    ) -> np.ndarray:
        """Return the shortlists [B, K] of `sentences`, padded on the right with PAD.

        A row starts with `common_tokens`, so the column of a special token is its id. The
        sentence's candidates, its own text and its forced prefix follow, in ascending order.

        Args:
            sentences: The packed ids of B source sentences.
            prefixes: Nothing, or the target ids that each translation is forced to start with.
        """
        rows, tokens = _flatten_rows(sentences)
        tokens %= len(self.source)
        counts = self.offsets[tokens + 1] - self.offsets[tokens]
        indices = np.repeat(self.offsets[tokens], counts) + _enumerate_groups(counts)
        copies = (rows, tokens) if self._shares_symbols else self._encode_copies(sentences)
        parts = (np.repeat(rows, counts), self.candidates[indices]), copies, _flatten_rows(prefixes)
        rows, tokens = map(np.concatenate, zip(*parts, strict=True))

        keys = np.sort((rows * len(self.target) + tokens)[~self._is_common[tokens]])
        rows, tokens = np.divmod(keys[np.diff(keys, prepend=-1) > 0], len(self.target))
        counts = np.bincount(rows, minlength=len(sentences))
        common_count = len(self.common_tokens)
        shortlists = np.full((len(sentences), common_count + counts.max()), PAD)
        shortlists[:, :common_count] = self.common_tokens
        shortlists[rows, common_count + _enumerate_groups(counts)] = tokens
        return shortlists

    def write(self, path: Path) -> None:
        np.savez_compressed(path, **{name: getattr(self, name) for name in _ARRAY_NAMES})

    def _encode_copies(self, sentences: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices and target ids of the text of `sentences`, to copy names from."""
        size = len(self.source)
        texts = [self.source.decode([packed_id % size for packed_id in row]) for row in sentences]
        return _flatten_rows(self.target.encode(texts))

    @cached_property
    def _shares_symbols(self) -> bool:
        return self.source.symbols == self.target.symbols

    @cached_property
    def _is_common(self) -> np.ndarray:
        return np.isin(np.arange(len(self.target)), self.common_tokens)

    @cached_property
    def _is_known(self) -> list[bool]:
        is_known = np.diff(self.offsets) > 0
        is_known[list(self.source.reserved_ids.values())] = True  # Splits omit the template.
        is_known[[BOS, EOS]] = True
        return is_known.tolist()


def get_shortlist_path(directory: Direction) -> Path:
    return directory.path / f"shortlist.{directory.source_lang}-{directory.target_lang}.npz"


def load_shortlist(directory: Direction) -> Shortlist | None:
    """Return the cached shortlist of the direction of `directory`, or None if it has none."""
    path = get_shortlist_path(directory)
    return _read_shortlist(path, directory.source, directory.target) if path.is_file() else None


@lru_cache(maxsize=16)
def _read_shortlist(path: Path, source: Vocabulary, target: Vocabulary) -> Shortlist:
    remedy = "restore it, or delete it to search the whole vocabulary"
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            common_tokens, offsets, candidates = (arrays[name] for name in _ARRAY_NAMES)
    except BadZipFile, EOFError, KeyError, TypeError, ValueError:
        raise UserError(f"{path} is damaged; {remedy}") from None
    tokens = np.concatenate([common_tokens, candidates])  # The kernels do not check their indices.
    if not (
        offsets.shape == (len(source) + 1,)
        and offsets[-1] == len(candidates)
        and np.array_equal(common_tokens[: len(SPECIALS)], range(len(SPECIALS)))
        and 0 <= tokens.min() <= tokens.max() < len(target)
    ):
        raise UserError(f"{path} does not match the dictionaries beside it; {remedy}")
    return Shortlist(source, target, common_tokens, offsets, candidates)


def _flatten_rows(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index and the value of each element of `rows`."""
    values = np.array([value for row in rows for value in row], np.int64)
    return np.repeat(np.arange(len(rows)), np.fromiter(map(len, rows), np.int64)), values


def _enumerate_groups(counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(count)` for each of `counts`."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
