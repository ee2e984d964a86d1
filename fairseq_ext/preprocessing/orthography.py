"""Where a subword must end: at punctuation, except for the marks that a corpus uses as letters."""

from collections import Counter
from collections.abc import Mapping
from functools import cache

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# With the joiners of Persian and Indic text, and the suffix separators of Mongolian.
_LETTER = rf"[[\p{{L}}\p{{M}}\u200c\u200d\u180e\u202f]--[{_UNSPACED}]]"
# Angle brackets are never letters, so that no subword spells a special or reserved symbol.
_MARK = rf"[[^\s<>{_UNSPACED}]--{_LETTER}]"
_ANY_MARK = regex.compile(_MARK, regex.V1)
_INNER_MARKS = regex.compile(rf"(?<={_LETTER}){_MARK}{{1,2}}(?={_LETTER})", regex.V1)
_APOSTROPHES = "'’"  # letters wherever they stand, since a glottal stop often ends a word
# Full stops and commas stay far below this even in carelessly typed text.
_MIN_INNER_FRACTION = 0.2


def find_letter_marks(word_counts: Mapping[str, int]) -> str:
    """Return the punctuation marks, symbols and digits that one language's text uses as letters.

    These are the apostrophes, and the marks that often stand between letters, such as Wixarika's
    vowel +, a colon for vowel length, or digits for tones.

    Args:
        word_counts: The frequency of each space-separated word.
    """
    total_counts: Counter[str] = Counter()
    inner_counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        if not word.isalpha():
            for mark in _ANY_MARK.findall(word):
                total_counts[mark] += count
            for mark in "".join(_INNER_MARKS.findall(word)):
                inner_counts[mark] += count
    marks = (
        m for m, count in inner_counts.items() if count >= _MIN_INNER_FRACTION * total_counts[m]
    )
    return "".join(sorted({*marks, *_APOSTROPHES}))


def split_word(word: str, letter_marks: str) -> list[str]:
    """Return the runs of `word` that a subword may not cross: letters, or other characters."""
    if word.isascii() and word.isalpha():
        return [word]
    return _compile_run_pattern(letter_marks).findall(word)


@cache
def _compile_run_pattern(letter_marks: str) -> regex.Pattern[str]:
    marks = "".join(f"\\U{ord(mark):08x}" for mark in letter_marks)
    letter = f"[{_LETTER}{marks}]"
    unspaced = rf"[[{_UNSPACED}\p{{M}}]--\p{{P}}]"
    return regex.compile(rf"{letter}+|{unspaced}+|[^{letter}{unspaced}]+", regex.V1)
