"""Fit tables to the width of the HTML page, which has no script to measure them."""

import re
from dataclasses import replace

from fairseq_ext.report.tables import Table

# In characters: the page's 1,240 pixels, a cell's padding, and the width to which text may wrap.
_PAGE_WIDTH = 138
_PADDING = 2
_WRAPPED_TEXT_WIDTH = 22


def split_table(table: Table) -> list[Table]:
    """Return tables that fit the page, each with the key columns and some of the others."""
    widths = [_estimate_width(table, column) for column in range(len(table.headers))]
    key_columns = list(range(table.key_columns))
    groups = [list(key_columns)]
    for column in range(table.key_columns, len(widths)):
        is_full = sum(widths[index] for index in groups[-1]) + widths[column] > _PAGE_WIDTH
        if is_full and groups[-1] != key_columns:
            groups.append(list(key_columns))
        groups[-1].append(column)
    return [
        replace(
            table,
            headers=[table.headers[column] for column in columns],
            rows=[[row[column] for column in columns] for row in table.rows],
            text_columns=sum(column < table.text_columns for column in columns),
        )
        for columns in groups
    ]


def split_for_wrapping(text: str) -> list[str]:
    """Return the parts of a long name or path between which a line may break."""
    if len(text) <= _WRAPPED_TEXT_WIDTH:
        return [text]
    # Each part is as long as fits, and ends in a separator if there is one.
    limit = _WRAPPED_TEXT_WIDTH - 1
    return re.findall(rf"[^,/]{{,{limit}}}(?:[,/]|$)|.{{,{limit}}}[_.=]|.{{{limit}}}", text)


def _estimate_width(table: Table, column: int) -> int:
    """Return the least readable width of a column. A header wraps at spaces, and a number never."""
    header_width = max(map(len, table.headers[column].split()), default=0)
    width = max(header_width, *(len(row[column]) for row in table.rows))
    if column < table.text_columns:
        width = min(width, _WRAPPED_TEXT_WIDTH)
    return width + _PADDING
