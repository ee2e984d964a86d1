"""Which columns of a table hold the source and the target.

Take the columns that --columns or a header names, and otherwise the obvious ones. If none are
obvious, raise an error that names --columns. `validation` then checks the resulting pairs.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations, pairwise, product, zip_longest
from pathlib import Path
from statistics import StatisticsError, correlation

import regex

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.readers import validation
from fairseq_ext.corpus.readers.options import Columns, Pair, ReaderOptions, Rows, TableSample
from fairseq_ext.errors import UserError

_SOURCE = {"source", "src", "original", "input"}
_TARGET = {"target", "tgt", "trg", "translation", "translated", "output", "reference"}
_TEXT = {"text", "texts", "sentence", "sentences", "sent", "segment", "phrase", "phrases", "string"}
# A name of each kind marks a header but, as on flash cards, does not give the column order.
_PROMPT = regex.compile(
    "source|src|original|input|question|q|query|prompt|instruction|context|post|message|request|"
    "utterance|front|from|frage|pregunta|问题|вопрос|satz|原文"
)
_RESPONSE = regex.compile(
    "target|tgt|trg|translation|translated|output|reference|answer|a|response|reply|completion|"
    "back|to|antwort|réponse|respuesta|答案|回答|ответ|übersetzung|译文"
)
# Two names, with a tab between, that differ only in a counter: "text1" and "text2", or a and b.
_NUMBERED = regex.compile(r"(\p{L}.*)(?:0\t\g<1>1|1\t\g<1>2|\ba\t\g<1>b)")
_NUMBER = regex.compile(r"-?\d+(?:\.\d+)?")
_NAME = regex.compile(r"[\w#()/:-]*(?: [\w#()/:-]+){0,2}")
_SHORT_WORD = regex.compile(r"\p{Lu}\p{Ll}{1,2}")  # "No" and "Hi" are text, not language codes.
_IDENTIFIER = regex.compile(r"\P{L}*|(?=.*\d|\w+://)[!-~]+")
_INDEX_NAMES = {"id", "no"}  # These are more often row numbers than Indonesian and Norwegian.
_MAX_NAME_LENGTH = 60
_MAX_TEXT_COLUMNS = 16  # Without a header, further columns are not considered.


def match_header(names: Sequence[str], options: ReaderOptions, location: str) -> Columns | None:
    """Return the source and target columns if `names` give both: by flag, language or role."""
    if options.columns and not options.columns[0].isdigit():
        folded = [name.strip().casefold() for name in names]
        scores = [[int(name == flag.casefold()) for name in folded] for flag in options.columns]
    else:
        scores = [[_score_name(name, lang) for name in names] for lang in options.langs]
        names_both = all(map(any, scores))
        if options.needs_declared_languages and not (names_both or _find_direction_columns(names)):
            return None
        if sum(map(any, scores)) == 1:  # as in "English, Translation"
            scores = [row if any(row) else _score_role(names, _SOURCE | _TARGET) for row in scores]
        if not all(map(any, scores)):
            scores = [_score_role(names, _SOURCE), _score_role(names, _TARGET)]
        if not any(scores[0]):  # as in "text, translation"
            scores[0] = [int(name.strip().casefold() in _TEXT) for name in names]
    if not all(map(any, scores)):
        return None
    source, target = (row.index(max(row)) for row in scores)
    for lang, row in zip(options.langs, scores, strict=True):
        best = [name for name, score in zip(names, row, strict=True) if score == max(row)]
        if len(best) > 1 and source != target and not options.columns:
            raise UserError(
                f"{location}: {' and '.join(best)} could each be {lang}; choose with --columns"
            )
    return (source, target) if source != target else None


def match_direction_columns(
    names: Sequence[str], columns: Columns, options: ReaderOptions
) -> list[int]:
    """Return the indices of names such as source_lang and target_lang, or [] if they do not apply.

    They apply only if the text `columns` were chosen by role, and not by a language or --columns.
    """
    if options.columns or max(columns) >= len(names) or not _score_role(names, _TARGET)[columns[1]]:
        return []
    if any(_score_name(names[columns[0]], lang) for lang in options.langs):
        return []
    return _find_direction_columns(names)


def _find_direction_columns(names: Sequence[str]) -> list[int]:
    words = [set(_split_name(regex.sub("(?i)(?=lang)", " ", name))) for name in names]
    indices = [i for i, parts in enumerate(words) if parts & {"lang", "language", "locale"}]
    source, target = ([i for i in indices if words[i] & role] for role in (_SOURCE, _TARGET))
    return [source[0], target[0]] if source and target else []


def find_language_names(table: Rows, langs: Pair) -> dict[int, int | None]:
    """Return the columns whose first cell names a language, each with its index in `langs`."""
    if not all(_NAME.fullmatch(cell.strip()) for cell in table[0]):
        return {}
    sides: dict[int, int | None] = {}
    next_row = table[1] if len(table) > 1 else []
    for column, cell in enumerate(table[0]):
        name = cell.strip()
        # A code that recurs in the next row is a value.
        if not _SHORT_WORD.fullmatch(name) and cell not in next_row:
            matches = [side for side, lang in enumerate(langs) if _score_name(name, lang)]
            if matches or (name.lower() not in _INDEX_NAMES and languages.is_common_language(name)):
                sides[column] = matches[0] if len(matches) == 1 else None
    return sides


def is_generic_header(table: Rows) -> bool:
    """Return whether the first row of `table` is a header, although it names no language."""
    cells = [cell.strip() for cell in table[0]]
    if not all(map(_NAME.fullmatch, cells)):
        return False
    roles = [" ".join(set(_split_name(cell.removesuffix("s"))) - _TEXT) for cell in cells]
    has_roles = any(map(_PROMPT.fullmatch, roles)) and any(map(_RESPONSE.fullmatch, roles))
    names = [cell.casefold().replace("_", " ") for cell in cells]
    is_numbered = any(_NUMBERED.fullmatch("\t".join(pair)) for pair in pairwise(names))
    is_range = cells == list(map(str, range(len(cells))))  # pandas' default names
    is_above_numbers = len(table) > 3 and any(
        not regex.search(r"\d", name) and all(map(_NUMBER.fullmatch, values))
        for name, *values in _transpose(table)
    )
    return has_roles or is_numbered or is_range or is_above_numbers


def choose_columns(
    rows: Rows, name: str, options: ReaderOptions, named_sides: dict[int, int | None]
) -> tuple[Columns, str]:
    """Return the obvious source and target columns of `rows`, and the reason for their order.

    `name` is the file's. `named_sides` maps a column to the language (0 or 1) in its header.
    """
    langs = options.langs
    cells = _transpose(rows)
    # scores[column][side] is the evidence that a column of text is in langs[side].
    scores = {column: [0.0, 0.0] for column in _find_text_columns(cells)}
    for row, side in product(zip(*(cells[column] for column in scores), strict=True), (0, 1)):
        for column, score in zip(scores, validation.score_language(row, langs, side), strict=True):
            scores[column][side] += score
    left, right = _choose_two(cells, scores, name, langs, named_sides)
    forward = scores[left][0] + scores[right][1]
    backward = scores[left][1] + scores[right][0]
    # The margin must exceed the sampling noise, as related languages score on both sides.
    is_clear = abs(forward - backward) >= max(0.9, math.sqrt(forward + backward))
    header_orders = {(column == left) == (side == 0) for column, side in named_sides.items()}
    for source_first, reason in (
        (header_orders.pop() if header_orders else None, "by the header"),
        (forward > backward if is_clear else None, "by their languages"),
        (_is_source_first_in_name(name, langs), "by the file's name"),
        (options.source_first, "as in the earlier file"),
    ):
        if source_first is not None:
            options.source_first = source_first
            return ((left, right) if source_first else (right, left)), reason
    return (left, right), "in the file's order (if that is wrong, give --columns)"


def suggest_columns(table: TableSample, langs: Pair) -> str | None:
    """Return a value of --columns, other than the current one, that passes the corpus check."""
    with suppress(UserError):
        columns, _ = choose_columns(table.rows, "", ReaderOptions(*langs), {})
        cells = _transpose(table.rows)
        pairs = list(filter(all, zip(cells[columns[0]], cells[columns[1]], strict=True)))
        if columns != table.columns and not validation.find_problem(pairs, langs):
            return ",".join(table.keys[i] if table.keys else str(i + 1) for i in columns)
    return None


def _split_name(name: str) -> list[str]:
    """Return the lower-case words of a column name, and none for a sentence."""
    if len(name) > _MAX_NAME_LENGTH or name.rstrip().endswith((".", "!", "?")):
        return []
    spaced_name = regex.sub(r"(?<=\p{Ll}{3})(?=\p{Lu})", " ", name)
    return regex.findall(r"[\p{L}\p{M}]+", spaced_name.casefold())


def _score_name(name: str, lang: str) -> int:
    """Return how well the column name `name` denotes the language `lang`, or 0."""
    if score := languages.score_code(lang, name.strip()):
        return 1 + score
    words = [word for word in _split_name(name) if word not in _TEXT | _SOURCE | _TARGET]
    # A qualifier, as in "Chinese (Simplified)", need not match.
    unqualified = [word for word in _split_name(name.partition("(")[0]) if word in words]
    is_code = languages.score_code(lang, "-".join(words))
    return int(
        any([is_code, *(languages.is_name(lang, " ".join(w)) for w in (words, unqualified))])
    )


def _score_role(names: Sequence[str], role: set[str]) -> list[int]:
    words = (set(_split_name(name)) - _TEXT for name in names)
    return [int(bool(parts) and parts <= role) for parts in words]


def _transpose(rows: Rows) -> list[list[str]]:
    """Return the columns of a sample of evenly spaced rows."""
    sample = rows[:: len(rows) // validation.MAX_SAMPLE_PAIRS + 1]
    return [list(map(str.strip, column)) for column in zip_longest(*sample, fillvalue="")]


def _find_text_columns(cells: Rows) -> list[int]:
    """Return the columns that are not empty and, if there are over two, not metadata."""
    filled = {column: [*filter(None, texts)] for column, texts in enumerate(cells) if any(texts)}
    if len(filled) <= 2:
        return list(filled)
    columns = [column for column, texts in filled.items() if not _is_metadata(texts)]
    # Titles and speakers repeat. So does a source with several references, which must be kept.
    varied = [column for column in columns if 2 * len(set(filled[column])) > len(filled[column])]
    return (varied if len(varied) >= 2 else columns)[:_MAX_TEXT_COLUMNS]


def _is_metadata(texts: Sequence[str]) -> bool:
    """Return whether a column holds numbers, identifiers, URLs, labels or credits."""
    identifier_count = sum(bool(_IDENTIFIER.fullmatch(text)) for text in texts)
    are_words = all(text.isascii() and " " not in text for text in texts)
    are_labels = are_words and len(set(texts)) <= max(len(texts) / 4, min(len(texts) // 3, 2))
    # Tatoeba's "CC-BY 2.0 (France) Attribution: …" has one prefix, and then a number.
    prefixes = Counter(text[:5] for text in texts if regex.search(r"\d", text))
    are_credits = max(prefixes.values(), default=0) >= max(0.9 * len(texts), 3)
    return identifier_count >= 0.9 * len(texts) or are_labels or are_credits


def _choose_two(
    cells: Rows,
    scores: dict[int, list[float]],
    name: str,
    langs: Pair,
    named_sides: dict[int, int | None],
) -> Columns:
    """Return the only two columns that fit `langs` and agree in length, or else the first two."""

    def fits_language(column: int, side: int) -> bool:
        if side in named_sides.values():
            return named_sides.get(column) == side
        best_score = max(score[side] for score in scores.values())
        # Short sentences would otherwise lose to a third column of long comments.
        long_count = sum(validation.is_decidable(text, langs, side) for text in cells[column])
        is_short = 2 * long_count <= sum(map(bool, cells[column]))
        return is_short or best_score < 0.9 or scores[column][side] >= best_score / 4

    pairs = list(combinations(scores, 2))
    if not pairs:
        raise UserError(
            f"{name} has fewer than two columns of sentences; if each language has its own "
            "table, save each sentence column as a text file and give both files"
        )
    sources, targets = ({i for i in scores if fits_language(i, side)} for side in (0, 1))
    candidates = [
        (i, j)
        for i, j in pairs
        if (i in sources and j in targets) or (j in sources and i in targets)
    ] or pairs
    # A sentence and its translation agree in length, unlike a post and its response.
    if validation.are_distinct_languages(langs):
        correlations = {(i, j): _correlate_lengths(cells[i], cells[j]) for i, j in candidates}
        threshold = max(correlations.values()) - max(0.3, 3 / math.sqrt(len(cells[0])))
        candidates = [pair for pair in candidates if correlations[pair] >= threshold]
    if len(candidates) > 1 and candidates[0] != pairs[0]:
        numbers = ", ".join(str(column + 1) for column in scores)
        raise UserError(
            f"{name}: columns {numbers} all hold text; choose two with --columns SRC,TGT"
        )
    return candidates[0]


def _correlate_lengths(texts: Sequence[str], other_texts: Sequence[str]) -> float:
    pairs = list(filter(all, zip(texts, other_texts, strict=True)))
    try:
        value = correlation([len(pair[0]) for pair in pairs], [len(pair[1]) for pair in pairs])
    except StatisticsError:  # fewer than two pairs, or a constant length
        return 0.0
    return value * len(pairs) / len(texts)


def _is_source_first_in_name(name: str, langs: Pair) -> bool | None:
    words = regex.findall("[A-Za-z]+", Path(name).name)
    sides = [side for word in words for side in (0, 1) if languages.score_code(langs[side], word)]
    return sides[0] == 0 if sorted(sides) == [0, 1] else None
