"""Conversion between text and fairseq's token ids."""

import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import repeat
from pathlib import Path

import numpy as np

from fairseq_ext.corpus.cleaning import clean
from fairseq_ext.corpus.tokenizers import WORD_START, Tokenizer, WhitespaceTokenizer
from fairseq_ext.corpus.words import Span, find_whitespace_spans
from fairseq_ext.errors import UserError

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
BOS, PAD, EOS, UNK = range(4)

_OVERWRITE_FLAG = " #fairseq:overwrite"
_EOS_WORD = "\n"  # Normalized text has no line breaks.
_CACHE_BYTES = 48 << 20
_ENTRY_BYTES = 160
_MAX_CACHED_WORD_LENGTH = 16  # Longer words seldom recur.


class Vocabulary:
    """A fairseq dictionary with the tokenizer that converts text into its symbols.

    Args:
        symbols: The dictionary's entries, without `SPECIALS`.
        tokenizer: Converts text into symbols and back.
        reserved_symbols: Entries, such as language tokens, that no text is encoded as and that
            `decode` and `join` omit.
    """

    def __init__(
        self, symbols: Iterable[str], tokenizer: Tokenizer, reserved_symbols: Iterable[str] = ()
    ) -> None:
        self.symbols = [*SPECIALS, *symbols]
        self.tokenizer = tokenizer
        self.takes_raw_text = not isinstance(tokenizer, WhitespaceTokenizer)
        self.reserved_symbols = frozenset(reserved_symbols).difference(SPECIALS)
        self.text_ids = {symbol: i for i, symbol in enumerate(self.symbols) if i > UNK}
        # Text that looks like a special or reserved symbol is only an unknown word.
        self.reserved_ids = {
            symbol: self.text_ids.pop(symbol)
            for symbol in self.reserved_symbols & self.text_ids.keys()
        }
        if not self.takes_raw_text:
            # Input is normalized to NFC, whereas fairseq-preprocess keeps symbols in any form.
            for symbol, index in list(self.text_ids.items()):
                self.text_ids.setdefault(unicodedata.normalize("NFC", symbol), index)
        self._clear_word_cache()
        self._tokenize_cached = lru_cache(maxsize=1 << 15)(tokenizer.tokenize)

    def __len__(self) -> int:
        return len(self.symbols)

    @cached_property
    def subword_style(self) -> str | None:
        """How the symbols mark subwords, as a value of --remove-bpe, or None if they do not."""
        if sum(symbol.startswith(WORD_START) for symbol in self.symbols) > len(self) // 20:
            return "sentencepiece"
        if sum(symbol.endswith("@@") for symbol in self.symbols) > len(self) // 20:
            return "subword_nmt"
        return None

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Return the ids of each raw sentence, ending in EOS."""
        return split_at_eos(self.encode_flat([clean(sentence) for sentence in sentences]))

    def encode_flat(self, sentences: Sequence[str], threads: int = 1) -> np.ndarray:
        """Return the concatenated ids of normalized `sentences`, with EOS after each.

        Most words recur, so each is tokenized once and its ids are cached as bytes.
        """
        if self.tokenizer.splits_at_spaces:
            words = f" {_EOS_WORD} ".join([*sentences, ""]).split(" ")
        else:
            words = [word for sentence in sentences for word in (sentence, _EOS_WORD)]
        cache = self._word_cache
        if new_words := list(set(words).difference(cache)):
            symbol_lists = self.tokenizer.tokenize_batch(new_words, threads)
            for word, symbols in zip(new_words, symbol_lists, strict=True):
                cache[word] = array("i", map(self.text_ids.get, symbols, repeat(UNK))).tobytes()
            self._cached_bytes += _ENTRY_BYTES * len(new_words) + 4 * sum(map(len, new_words))
            if self._cached_bytes > _CACHE_BYTES:
                self._clear_word_cache()
        return np.frombuffer(b"".join(map(cache.__getitem__, words)), dtype=np.intc)

    def find_token_spans(self, text: str) -> list[Span]:
        """Return each token's span in normalized `text`. Byte tokens share their character's."""
        words = find_whitespace_spans(text) if self.tokenizer.splits_at_spaces else [(0, len(text))]
        return [
            (word_start + start, word_start + end)
            for word_start, word_end in words
            for _, (start, end) in self._tokenize(text[word_start:word_end])
        ]

    def decode(self, ids: Sequence[int]) -> str:
        """Return `ids` as one line of plain text, without BOS, PAD, EOS and reserved symbols."""
        return self._detokenize([self.symbols[i] for i in ids if i >= UNK])

    def join(self, pieces: str) -> str:
        """Return the space-separated symbols of fairseq's `Dictionary.string` as plain text."""
        return self._detokenize(pieces.split(" "))

    def _tokenize(self, word: str) -> list[tuple[str, Span]]:
        is_cached = len(word) <= _MAX_CACHED_WORD_LENGTH
        return self._tokenize_cached(word) if is_cached else self.tokenizer.tokenize(word)

    def _detokenize(self, symbols: list[str]) -> str:
        symbols = [symbol for symbol in symbols if symbol not in self.reserved_symbols]
        # Byte tokens can encode a line break, which would misalign every later line.
        return clean(self.tokenizer.join(symbols).replace("\0", ""))

    def _clear_word_cache(self) -> None:
        self._word_cache = {"": b"", _EOS_WORD: array("i", [EOS]).tobytes()}
        self._cached_bytes = 0


def split_at_eos(flat_ids: np.ndarray) -> list[list[int]]:
    """Split concatenated ids after each EOS."""
    ids = flat_ids.tolist()
    sentences = []
    start = 0
    while start < len(ids):
        end = ids.index(EOS, start) + 1
        sentences.append(ids[start:end])
        start = end
    return sentences


def read_dictionary(path: Path) -> list[str]:
    """Return the symbols of a `dict.LANG.txt`, without normalizing them."""
    return [symbol for symbol, _, _ in _read_entries(path)]


def _read_entries(path: Path) -> list[tuple[str, int, str]]:
    """Return the symbol, the count and fairseq's optional flag of each line of a dictionary."""
    try:
        lines = path.read_text(encoding="utf-8").rstrip("\n").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text, as a fairseq dictionary must be") from None
    entries = []
    for line_number, line in enumerate(map(str.rstrip, lines), 1):
        flag = _OVERWRITE_FLAG if line.endswith(_OVERWRITE_FLAG) else ""
        symbol, space, count = line.removesuffix(flag).rpartition(" ")
        if not space or not count.removeprefix("-").isdecimal():
            raise UserError(f"{path}, line {line_number}: expected a symbol, a space and a count")
        entries.append((symbol, int(count), flag))
    return entries


def has_counts(path: Path) -> bool:
    """Return whether any symbol of the dictionary file `path` has a positive count."""
    return any(count > 0 for _, count, _ in _read_entries(path))


def add_counts(path: Path, id_counts: Sequence[int]) -> None:
    """Add `id_counts`, which are indexed by token id, to the counts in the dictionary `path`."""
    rows = zip(_read_entries(path), id_counts[len(SPECIALS) :], strict=True)
    lines = (f"{symbol} {count + extra}{flag}\n" for (symbol, count, flag), extra in rows)
    path.write_text("".join(lines), encoding="utf-8")


def write_dictionary(path: Path, vocabulary: Vocabulary, counts: Iterable[int]) -> None:
    rows = list(zip(vocabulary.symbols, counts, strict=True))[len(SPECIALS) :]
    path.write_text("".join(f"{symbol} {count}\n" for symbol, count in rows), encoding="utf-8")


def append_symbols(path: Path, symbols: Iterable[str]) -> None:
    """Append those of `symbols` that the dictionary file `path` lacks, with a count of 0."""
    known = set(read_dictionary(path))
    lines = [f"{symbol} 0" for symbol in dict.fromkeys(symbols) if symbol not in known]
    old_text = path.read_text(encoding="utf-8").rstrip("\n")
    path.write_text("\n".join([old_text, *lines, ""]), encoding="utf-8")
