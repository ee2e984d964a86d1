"""The options that all corpus readers share, and their command-line flags."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fairseq_ext.errors import UserError
from fairseq_ext.utils.text_io import Encodings, add_encoding_argument

Pair = tuple[str, str]
Rows = Sequence[Sequence[str]]
Columns = tuple[int, int]  # the indices of the source and target columns

CORPUS_HELP = (
    "P is a prefix (P.en and P.de), two aligned files (text, or WMT's or IWSLT's markup), or "
    "one file of pairs (TSV, CSV, .xlsx, Parquet, JSON Lines, TMX, XLIFF, gettext, WMT's XML or "
    "OPUS's .zip; - is standard input). Any file may be compressed."
)


class MissingLanguagesError(UserError):
    """A file of pairs does not hold the two requested languages."""


@dataclass(frozen=True)
class TableSample:
    """The first rows of a table or of a file of records, and the columns that were read."""

    rows: Rows
    columns: Columns
    keys: Sequence[str] = ()  # of records, whose columns have no numbers


@dataclass
class ReaderOptions:
    """The languages and flags of one command, and the state that its readers share."""

    source_lang: str
    target_lang: str
    encoding: Encodings = ()
    columns: Pair | None = None  # names, or numbers from 1
    delimiter: str | None = None
    skip_corpus_check: bool = False
    # Whether only a header, keys or tags that name both languages may select the text.
    needs_declared_languages: bool = False
    # The readers' automatic decisions, for the summary.
    notes: list[str] = field(default_factory=list)
    # The column order of the last table without a header: the default for the next one.
    source_first: bool | None = None
    # A sample of the current corpus, from which a failed check suggests other columns.
    table_sample: TableSample | None = None

    @property
    def langs(self) -> Pair:
        return self.source_lang, self.target_lang

    def select_languages(self, source_lang: str, target_lang: str) -> ReaderOptions:
        """Return the same flags and list of notes for another direction."""
        return replace(self, source_lang=source_lang, target_lang=target_lang, source_first=None)


def add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare --encoding, --columns, --delimiter and --skip-corpus-check on `parser`."""
    group = parser.add_argument_group("reading")
    add_encoding_argument(group)
    group.add_argument(
        "--columns", type=_parse_columns, metavar="SRC,TGT", help="by name, or by number from 1"
    )
    group.add_argument(
        "--delimiter", type=_parse_delimiter, help="between columns (default: found from the file)"
    )
    group.add_argument(
        "--skip-corpus-check",
        action="store_true",
        help="accept a corpus whose sides look constant, identical, swapped or like markup",
    )


def build_reader_options(arguments: Any) -> ReaderOptions:
    """Return the reader options that the flags of `add_reader_arguments` describe.

    Args:
        arguments: The parsed flags, or any object with their attributes: `source_lang`,
            `target_lang`, `encoding`, `columns`, `delimiter` and `skip_corpus_check`.
    """
    return ReaderOptions(
        arguments.source_lang,
        arguments.target_lang,
        encoding=arguments.encoding,
        columns=tuple(arguments.columns) if arguments.columns else None,
        delimiter=arguments.delimiter,
        skip_corpus_check=arguments.skip_corpus_check,
    )


def _parse_columns(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_delimiter(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text
