"""Pairs from a table: TSV, CSV and other delimited text, or the rows of a worksheet."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from statistics import mode

from fairseq_ext.corpus.readers import columns as column_rules
from fairseq_ext.corpus.readers.directions import UNDECLARED, orient_pairs
from fairseq_ext.corpus.readers.files import remove_code_fence
from fairseq_ext.corpus.readers.options import (
    Columns,
    MissingLanguagesError,
    Pair,
    ReaderOptions,
    Rows,
    TableSample,
)
from fairseq_ext.errors import UserError
from fairseq_ext.utils.text_io import MAX_LINE_CHARACTERS

Row = tuple[int, list[str]]  # the line on which it starts, and its cells

MAX_HEADER_ROWS = 10
_DELIMITERS = ("\t", "|||", ",", ";", "|")
_SAMPLE_LINES = 2000
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def read_table(lines: Iterator[str], name: str, options: ReaderOptions) -> Iterator[Pair]:
    """Return the pairs of the delimited text file `name`, given its uncleaned `lines`."""
    is_fenced, lines = remove_code_fence(lines)
    # Concatenated files have a byte-order mark before each one's header or first quote.
    lines = (line.removeprefix("\ufeff") for line in lines)
    sample = list(islice(lines, _SAMPLE_LINES)) or [""]
    delimiter = options.delimiter
    if declaration := re.fullmatch(r'"?sep=(.)"?\s*', sample[0]):  # Excel's convention
        delimiter = delimiter or declaration[1]
        sample[0] = ""
    if not any(map(str.strip, sample)):
        return iter(())
    delimiter = delimiter or _find_delimiter(sample, name, options)
    rows = parse_rows(chain(sample, lines), delimiter, sample, name)
    return read_rows(islice(rows, 1 if declaration or is_fenced else 0, None), name, options)


def read_rows(rows: Iterator[Row], name: str, options: ReaderOptions) -> Iterator[Pair]:
    """Return one pair for each of `rows` below the header, up to the last that is not blank."""
    return orient_pairs(_select_cells(rows, name, options), name, options)


def parse_rows(lines: Iterable[str], delimiter: str, sample: list[str], name: str) -> Iterator[Row]:
    """Yield every row of the file `name`. Its first lines, `sample`, show whether it is quoted."""
    if not _uses_quotes(sample, delimiter):
        for number, line in enumerate(lines, 1):
            cells = line.split(delimiter)
            yield number, _unquote_cells(cells, f"{name}, line {number}") if '"' in line else cells
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    # A CR is a space, and so is a line break within a quoted cell.
    lines = (line.replace("\r", " ").rstrip(" ") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {number}: broken quoting ({error}); "
            'put the whole cell in quotes, and write each " inside it as ""'
        ) from None


def count_columns(table: Rows) -> int:
    """Return the most common length of the rows that have several cells, or 1 if none has."""
    return mode([len(cells) for cells in table if len(cells) > 1] or [1])


def find_header(table: Rows, name: str, options: ReaderOptions) -> tuple[int, Columns] | None:
    """Return the index of the row of `table` that names both columns, and those columns."""
    full_row_count = 0
    width = max(count_columns(table), 2)
    for index, cells in enumerate(table[:MAX_HEADER_ROWS]):
        if columns := column_rules.match_header(cells, options, name):
            # Names that recur in different rows are values, as in columns of language codes.
            names = set(_get_cells(cells, *columns))
            rows_below = table[index + 1 : index + MAX_HEADER_ROWS]
            other_rows = (row for row in rows_below if set(row) != set(cells))
            if not any(set(_get_cells(row, *columns)) == names for row in other_rows):
                return index, columns
        # Titles may come first, but "English, Deutsch" under rows of pairs is itself a pair.
        full_row_count += sum(map(bool, cells)) >= width
        if full_row_count > 2:
            break
    return None


def find_header_delimiter(sample: list[str], name: str, options: ReaderOptions) -> str | None:
    """Return the delimiter, if any, with which `sample` has a header that names both columns."""
    tables = _parse_sample(sample)
    return next((key for key, table in tables if find_header(table, name, options)), None)


def _select_cells(
    rows: Iterator[Row], name: str, options: ReaderOptions
) -> Iterator[tuple[Pair, Pair]]:
    """Yield the pair and the declared languages of each row."""
    head = list(islice(rows, _SAMPLE_LINES))
    filled_head = [row for row in head if any(map(str.strip, row[1]))]
    if not filled_head:
        return
    (source, target), (header_line, header), max_width = _find_layout(filled_head, name, options)
    names = [cell.strip().casefold() for cell in header]
    tag_columns = column_rules.match_direction_columns(header, (source, target), options)
    blank_row_count = 0
    for line_number, cells in chain((row for row in head if row[0] > header_line), rows):
        if not any(map(str.strip, cells)):
            blank_row_count += 1
            continue
        if blank_row_count:
            yield from repeat((("", ""), UNDECLARED), blank_row_count)
            blank_row_count = 0
        if len(cells) > max_width and any(map(str.strip, cells[max_width:])):
            raise UserError(
                f"{name}, line {line_number}: {len(cells)} columns where the others have "
                f"{max_width}; quote or remove the extra delimiter, or ignore further columns "
                f"with --columns {source + 1},{target + 1}"
            )
        if names and cells[0].strip().casefold() in names:
            new_names = [cell.strip().casefold() for cell in cells]
            # Concatenated files repeat their header, and not always in one order.
            if sorted(new_names) == sorted(names):
                if new_names != names and max(source, target) < len(names):
                    source = new_names.index(names[source])
                    target = new_names.index(names[target])
                    tag_columns = [new_names.index(names[column]) for column in tag_columns]
                names = new_names
                continue
        tags = _get_cells(cells, *tag_columns) if tag_columns else UNDECLARED
        yield _get_cells(cells, source, target), tags


def _get_cells(cells: Sequence[str], first: int, second: int) -> Pair:
    """Return two cells. A missing one is blank, since editors strip trailing delimiters."""
    return cells[first] if first < len(cells) else "", cells[second] if second < len(cells) else ""


def _find_layout(head: list[Row], name: str, options: ReaderOptions) -> tuple[Columns, Row, int]:
    """Return the two columns, the header (line 0 if there is none), and the maximum row length."""
    table = [cells for _, cells in head]
    start = next((i for i, cells in enumerate(table) if sum(map(bool, cells)) > 1), 0)
    first_row = table[start]
    header_index, columns = find_header(table, name, options) or (-1, None)
    max_width = len(table[header_index]) if columns else count_columns(table)
    named_sides = {} if columns else column_rules.find_language_names(table[start:], options.langs)
    names_other_languages = len(named_sides) > 1 and None in named_sides.values()
    if list(named_sides.values()) not in ([0], [1]):  # as in the pair "German, Deutsch"
        named_sides = {}
    is_header_guessed = not columns and (
        named_sides or names_other_languages or column_rules.is_generic_header(table[start:])
    )
    if is_header_guessed:
        header_index = start
    body = table[header_index + 1 :] or table
    reason = "by the header"
    if options.columns and options.columns[0].isdigit():
        columns = int(options.columns[0]) - 1, int(options.columns[1]) - 1
        reason = "as requested"
        max_width = MAX_LINE_CHARACTERS
        if max(columns) >= max(map(len, table)):
            raise UserError(f"{name} has no column {max(columns) + 1}; check --columns")
    elif not columns and (
        options.columns or names_other_languages or options.needs_declared_languages
    ):
        raise MissingLanguagesError(
            f"{name} has no columns named {' and '.join(options.columns or options.langs)}; "
            f"it begins {', '.join(first_row)[:200]!r}; choose two with --columns"
        )
    elif not columns:
        columns, reason = column_rules.choose_columns(body, name, options, named_sides)
    options.table_sample = TableSample(body, columns)

    header = head[header_index] if header_index >= 0 else (0, [])
    shown = " and ".join(repr(cell[:40]) for cell in _get_cells(first_row, *columns))
    note = f"the pairs start after line {header[0]}"
    if header_index < 0:
        note = f"no header, so {shown} are the first pair (if not, name them with --columns)"
    elif is_header_guessed:
        note = (
            f"{shown} on line {header[0]} are taken for a header "
            f"(if they are a pair, put a header of {' and '.join(options.langs)} above them)"
        )
    options.notes.append(
        f"{name}: column {columns[0] + 1} is {options.source_lang} and "
        f"column {columns[1] + 1} is {options.target_lang}, {reason}; {note}"
    )
    return columns, header, max_width


def _find_delimiter(sample: list[str], name: str, options: ReaderOptions) -> str:
    if delimiter := find_header_delimiter(sample, name, options):
        return delimiter
    if options.needs_declared_languages:
        raise MissingLanguagesError(f"{name} has no columns named {' and '.join(options.langs)}")
    candidates = []
    for delimiter, table in _parse_sample(sample):
        width = max(count_columns(table), 2)
        share = sum(len(cells) == width for cells in table) / max(len(table), 1)
        if delimiter in ("\t", "|||") and share >= 0.4:
            return delimiter
        if share >= 0.8:  # Prose has commas too, so nearly every row must have equally many.
            candidates.append(delimiter)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        choices = " and ".join(map(repr, candidates))
        raise UserError(f"{name}: both {choices} could separate the columns; give --delimiter")
    raise UserError(
        f"{name} does not look like a table of pairs; for aligned files give their common "
        "prefix or both paths (not named .csv or .tsv), and for an unusual table give --delimiter"
    )


def _parse_sample(sample: list[str]) -> Iterator[tuple[str, Rows]]:
    """Yield each delimiter that occurs in `sample`, with the non-blank rows that it gives."""
    for delimiter in _DELIMITERS:
        if any(delimiter in line for line in sample):
            table = []
            # A wrong delimiter, or the end of the sample, may fall inside a quoted cell.
            with suppress(UserError):
                for _, cells in parse_rows(sample, delimiter, sample, ""):
                    table.append(cells)
            yield delimiter, [cells for cells in table if any(map(str.strip, cells))]


def _unquote_cells(cells: list[str], location: str) -> list[str]:
    """Unquote those cells of an unquoted table that have doubled quotes, which prose never has."""
    if len(cells) == 1 and cells[0].count('"') % 2:
        raise UserError(
            f"{location}: a quoted cell seems to run over several lines, "
            "though the first rows use no quoting; keep each pair on one line"
        )
    return [
        cell[1:-1].replace('""', '"') if '""' in cell[1:-1] and _QUOTED.fullmatch(cell) else cell
        for cell in cells
    ]


def _uses_quotes(sample: list[str], delimiter: str) -> bool:
    """Return whether quotes are syntax: always in CSV, and in TSV if a spreadsheet wrote it."""
    if delimiter != "\t":
        return len(delimiter) == 1
    text = "\n".join(sample)
    cells = re.findall(r'(?:^|(?<=\t))(?:"(?:[^"]|"")*+"(?=\t|$)|[^\t\n]+)', text, re.M)
    with_quotes = [cell for cell in cells if '"' in cell]
    if not with_quotes or not all(map(_QUOTED.fullmatch, with_quotes)):
        return False
    # Prose opens a quotation in one row and closes it in a later one, and every row stays whole.
    spans_rows = any("\t" in cell and "\n" in cell for cell in with_quotes)
    if spans_rows and len({line.count("\t") for line in sample if line.strip()}) == 1:
        return False
    with_letters = [cell for cell in cells if any(map(str.isalpha, cell))]
    return (
        any(re.search('["\t\n]', cell[1:-1]) for cell in with_quotes)
        or set(with_letters) <= set(with_quotes)
        or with_quotes == [cell for cell in cells if "," in cell]
    )
