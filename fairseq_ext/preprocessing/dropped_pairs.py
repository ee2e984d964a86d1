"""The table of the pairs that `prepare` dropped, for --write-dropped."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

DROPPED_FILE = "dropped.csv"

_HEADER = ("source_lang", "target_lang", "split", "corpus", "pair", "reason", "source", "target")
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


class DroppedPairWriter:
    """Writes one CSV row for each dropped pair."""

    def __init__(self, file: TextIO) -> None:
        self._writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        self._writer.writerow(_HEADER)

    def write_row(self, cells: Iterable[str | int]) -> None:
        """Write `cells`, with an apostrophe before text that a spreadsheet would evaluate."""
        self._writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
            for cell in cells
        )


@contextmanager
def open_dropped_table(directory: Path) -> Iterator[DroppedPairWriter]:
    """Yield the writer of `DROPPED_FILE` in `directory`."""
    # Without a byte-order mark, Excel does not read the file as UTF-8.
    with (directory / DROPPED_FILE).open("w", encoding="utf-8-sig", newline="") as file:
        yield DroppedPairWriter(file)
