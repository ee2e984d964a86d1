"""Word boundaries and word counts of normalized text, and joining of sentences."""

import importlib
from collections.abc import Iterable
from types import ModuleType

import regex

from fairseq_ext.corpus import languages
from fairseq_ext.errors import UserError

Span = tuple[int, int]  # character offsets, as in a slice

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー"
_LETTER = rf"[[\w\u180e\u202f]--[{_UNSPACED}]]"
_WORD = regex.compile(
    rf"{_LETTER}+?(?=n['’]t\b)|n['’]t\b|(?<=\w)['’](?:s|d|m|re|ve|ll)\b"  # English clitics
    rf"|{_LETTER}+(?:(?:-|(?<=\d)[.,](?=\d)){_LETTER}+)*"
    r"|\p{Han}+|\p{Hiragana}+|[\p{Katakana}ー]+|[^ ]",
    regex.V1,
)
_COUNTED_WORD = regex.compile(
    rf"[{_UNSPACED}]{{1,2}}|\p{{Thai}}{{1,4}}|[\p{{L}}\p{{N}}][^ {_UNSPACED}]*"
)
_HAS_UNSPACED = regex.compile(rf"[{_UNSPACED}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}]")
_TAKES_NO_SPACE = regex.compile(rf"[{_UNSPACED}\u3001-\u303f\uff01-\uff5e]")


def find_word_spans(text: str, lang: str) -> list[Span]:
    """Return the spans of words and punctuation marks, which cover all but the spaces."""
    if languages.parse_code(lang).base == "zh":
        return locate_parts(import_tagger("rjieba").cut(text))
    return [match.span() for match in _WORD.finditer(text)]


def find_whitespace_spans(text: str) -> list[Span]:
    return [match.span() for match in regex.finditer("[^ ]+", text)]


def locate_parts(parts: Iterable[str]) -> list[Span]:
    """Return the spans of the consecutive `parts` of a text, omitting the spaces."""
    spans = []
    start = 0
    for part in parts:
        if part != " ":
            spans.append((start, start + len(part)))
        start += len(part)
    return spans


def count_words(text: str) -> int:
    """Count words, not punctuation. A word is two Chinese or Japanese characters, or four Thai."""
    return len(_COUNTED_WORD.findall(text))


def is_unspaced(text: str) -> bool:
    """Return whether `text` contains a script that is written without spaces."""
    return _HAS_UNSPACED.search(text) is not None


def join_sentences(sentences: Iterable[str]) -> str:
    """Join `sentences` with spaces, except beside Chinese or Japanese text or punctuation."""
    parts: list[str] = []
    for sentence in filter(None, sentences):
        needs_space = parts and not _TAKES_NO_SPACE.search(parts[-1][-1] + sentence[0])
        parts.append(f" {sentence}" if needs_space else sentence)
    return "".join(parts)


def import_tagger(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"this needs {module.split('.')[0]}; run: pip install 'fairseq-ext[tag]'"
        ) from error
