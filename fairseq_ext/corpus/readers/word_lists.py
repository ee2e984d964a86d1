"""Word lists: a word and its tag on each line, delimited or separated by spaces."""

import math
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from statistics import mode

import regex

from fairseq_ext.corpus.cleaning import clean
from fairseq_ext.corpus.readers.tables import MAX_HEADER_ROWS, Row, count_columns, parse_rows
from fairseq_ext.errors import UserError
from fairseq_ext.utils.text_io import Encodings, read_raw_lines

POSITIVE, NEGATIVE, NEUTRAL = "positive", "negative", "neutral"

Entry = tuple[int, str, str]  # the line, the word and its tag

# Semicolons come before commas, which may be decimal points.
_DELIMITERS = "\t", ";", ","
_WORD_NAMES = {"word", "words", "term", "token", "lemma"}
_TAG_NAMES = {"tag", "score", "label", "class", "category", "polarity", "value"}
_NUMERIC = regex.compile(r"\P{L}*\d([eE]?\P{L})*")


def read_word_list(path: Path, encoding: Encodings, factor: str) -> dict[str, str]:
    """Return the tag of each lower-cased word. If `factor` is "sentiment", scores become signs."""
    entries = _extract_entries(_read_rows(path, encoding), path, {*_TAG_NAMES, factor.lower()})
    if factor == "sentiment":
        entries = _convert_sentiments(entries, path)
    words: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for _, word, tag in entries:
        # Tags belong to single words, so an entry for a phrase could never apply.
        if " " not in word:
            words.setdefault(word.lower(), spellings.setdefault(tag.casefold(), tag))
    if not words:
        raise UserError(f"{path} has no line of just one word and its tag; keep two columns")
    return words


def get_polarity(score: float) -> str:
    """Return the sentiment tag for the sign of `score`."""
    return POSITIVE if score > 0 else NEGATIVE if score < 0 else NEUTRAL


def _read_rows(path: Path, encoding: Encodings) -> list[Row]:
    lines = list(read_raw_lines(path, encoding))
    filled = [line for line in lines if line.strip()]
    for delimiter in _DELIMITERS:
        if 2 * sum(delimiter in line for line in filled) > len(filled):
            rows = parse_rows(lines, delimiter, lines, str(path))
            break
    else:
        rows = ((n, line.rsplit(maxsplit=1)) for n, line in enumerate(lines, 1))
    return [
        (number, [clean(cell) for cell in cells])
        for number, cells in rows
        if any(map(str.strip, cells))
    ]


def _extract_entries(rows: Sequence[Row], path: Path, tag_names: set[str]) -> list[Entry]:
    start, word, tag = _find_columns(rows, path, tag_names)
    width = max(count_columns([cells for _, cells in rows[start:]]), word + 1, tag + 1)
    entries = []
    for number, cells in rows[start:]:
        if len(cells) <= max(word, tag) or not (cells[word] and cells[tag]) or any(cells[width:]):
            raise UserError(f"{path}, line {number}: expected one word and its tag")
        entries.append((number, cells[word], cells[tag]))
    return entries


def _find_columns(rows: Sequence[Row], path: Path, tag_names: set[str]) -> tuple[int, int, int]:
    """Return the index of the first entry, and the columns of the word and of its tag."""
    filled = [[i for i, cell in enumerate(cells) if cell] for _, cells in rows]
    columns = list(mode(map(tuple, filled))) if rows else []
    start = filled.index(columns) if rows else 0  # after any titles
    for index, (_, cells) in enumerate(rows[:MAX_HEADER_ROWS]):
        words = [i for i, cell in enumerate(cells) if cell.lower() in _WORD_NAMES]
        tags = [i for i, cell in enumerate(cells) if cell.lower() in tag_names]
        if index == start and not tags:  # Further down, "word" is just a word.
            tags = [i for i in columns if i not in words]
        if len(words) == len(tags) == 1:
            return index + 1, words[0], tags[0]
    if len(columns) != 2:
        raise UserError(
            f"{path}: cannot tell the words and their tags among {len(columns)} columns; "
            "keep two, or head them word and tag"
        )
    counts = [sum(_is_numeric(cells[i]) for _, cells in rows if i < len(cells)) for i in columns]
    word, tag = columns[::-1] if counts[0] > len(rows) / 2 > counts[1] else columns
    return start, word, tag


def _convert_sentiments(entries: list[Entry], path: Path) -> list[Entry]:
    numeric = [_is_numeric(tag) for _, _, tag in entries]
    if 2 * sum(numeric) <= len(entries):
        return [(number, word, tag.lower()) for number, word, tag in entries]
    scored = [
        (number, word, get_polarity(_parse_score(tag, f"{path}, line {number}")))
        for number, word, tag in entries[numeric.index(True) :]  # after a header in any language
    ]
    if all(tag != NEGATIVE for _, _, tag in scored):
        raise UserError(
            f"{path}: a score counts by its sign, but none is below 0; "
            f"centre the scale on 0, or write {POSITIVE} and {NEGATIVE}"
        )
    return scored


def _is_numeric(cell: str) -> bool:
    return _NUMERIC.fullmatch(cell) is not None


def _parse_score(text: str, location: str) -> float:
    try:
        score = float(unicodedata.normalize("NFKC", text).replace("−", "-").replace(",", "."))
        if math.isfinite(score):
            return score
    except ValueError:
        pass
    raise UserError(f"{location}: {text[:40]!r} is not a score; write a number such as -1.5")
