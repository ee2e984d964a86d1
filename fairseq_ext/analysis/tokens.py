"""Readable labels for tokens, and the words that subword tokens belong to."""

import re
from collections.abc import Sequence
from itertools import groupby

from fairseq_ext.corpus.tokenizers import WORD_START
from fairseq_ext.corpus.vocabulary import SPECIALS, Vocabulary
from fairseq_ext.corpus.words import is_unspaced

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_CONTINUATION_BYTE_TOKEN = re.compile(r"<0x[89AB][0-9A-F]>")  # in UTF-8, 10xxxxxx


def label_tokens(vocabulary: Vocabulary, packed_ids: Sequence[int]) -> list[str]:
    """Return each token's symbol. The byte tokens of a character all get that character."""
    symbols = [vocabulary.symbols[packed_id % len(vocabulary)] for packed_id in packed_ids]
    labels: list[str] = []
    for is_byte, group in groupby(symbols, lambda symbol: bool(_BYTE_TOKEN.fullmatch(symbol))):
        run = list(group)
        labels += _decode_byte_tokens(run) if is_byte else run
    return labels


def _decode_byte_tokens(symbols: list[str]) -> list[str]:
    text = bytes(int(symbol[1:-1], 16) for symbol in symbols).decode(errors="surrogateescape")
    by_byte = (char for char in text for _ in char.encode(errors="surrogateescape"))
    pairs = zip(by_byte, symbols, strict=True)
    return [char if char.isprintable() else symbol for char, symbol in pairs]


def map_tokens_to_words(
    vocabulary: Vocabulary, packed_ids: Sequence[int]
) -> list[tuple[int, ...] | None]:
    """Return the ids of each token's whole word, or None for punctuation, EOS and unknown words.

    In a script without spaces, every subword is a word.
    """
    labels = label_tokens(vocabulary, packed_ids)
    groups: list[list[int]] = []
    for index, label in enumerate(labels):
        symbol = vocabulary.symbols[packed_ids[index] % len(vocabulary)]
        is_mid_character = _CONTINUATION_BYTE_TOKEN.fullmatch(symbol)
        if index and (is_mid_character or _continues_word(vocabulary, labels[index - 1], label)):
            groups[-1].append(index)
        else:
            groups.append([index])
    words: list[tuple[int, ...] | None] = []
    for group in groups:
        is_word = any(_is_lexical(vocabulary, labels[index]) for index in group)
        words += [tuple(packed_ids[index] for index in group) if is_word else None] * len(group)
    return words


def _is_lexical(vocabulary: Vocabulary, label: str) -> bool:
    is_text = label not in SPECIALS and label not in vocabulary.reserved_symbols
    return is_text and any(map(str.isalnum, label))


def _continues_word(vocabulary: Vocabulary, previous: str, label: str) -> bool:
    if not vocabulary.takes_raw_text:
        return previous.endswith("@@")  # subword-nmt's continuation marker
    if label.startswith(WORD_START) or not _is_lexical(vocabulary, label):
        return False
    return previous == WORD_START or (
        _is_lexical(vocabulary, previous) and not is_unspaced(previous + label)
    )
