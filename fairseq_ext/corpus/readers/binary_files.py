"""Workbooks, Parquet files and zip archives, which need random access."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
from tempfile import TemporaryFile
from typing import IO

lazy import pyarrow.parquet
lazy import python_calamine

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.readers.files import Format, InputFile, detect_binary_format
from fairseq_ext.corpus.readers.options import MissingLanguagesError, Pair, ReaderOptions
from fairseq_ext.corpus.readers.records import read_records
from fairseq_ext.corpus.readers.tables import find_header, read_rows
from fairseq_ext.errors import UserError
from fairseq_ext.utils.text_io import MAX_LINE_CHARACTERS

MAX_WORKBOOK_BYTES = 1_000_000_000  # uncompressed

_BATCH_ROWS = 1024
_CHUNK_BYTES = 1 << 18
_DOCUMENTATION_STEMS = {"readme", "license", "licence", "_about"}


@contextmanager
def open_seekable(file: InputFile) -> Iterator[IO[bytes]]:
    """Open the bytes of `file` for random access, and report a library's error as `UserError`."""
    with ExitStack() as stack:
        stream: IO[bytes] | None = None
        if file.path.is_file():
            stream = stack.enter_context(file.path.open("rb"))
        if stream is None or not detect_binary_format(stream.read(8)):  # piped or compressed
            stream = stack.enter_context(TemporaryFile())
            stream.writelines(file.chunks)
        stream.seek(0)
        try:
            yield stream
        except UserError, MemoryError, ImportError:
            raise
        except Exception as error:  # Each library and decompressor has its own exception classes.
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"cannot read {file.name}: damaged or truncated ({cause})") from error


def read_parquet(stream: IO[bytes], name: str, options: ReaderOptions) -> Iterator[Pair]:
    """Return a pair for each row of a Parquet file, whose columns are read as a record's keys."""
    batches = pyarrow.parquet.ParquetFile(stream).iter_batches(_BATCH_ROWS, use_threads=False)
    rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
    records = ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
    return read_records(records, name, options)


def is_workbook(stream: IO[bytes], name: str) -> bool:
    """Return whether a zip archive is an Excel or OpenDocument file. Raise if it is too large."""
    archive = zipfile.ZipFile(stream)
    if not {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
        return False
    if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
        raise UserError(
            f"{name} is over the limit of {MAX_WORKBOOK_BYTES:,} uncompressed bytes for a "
            "workbook; save it as CSV"
        )
    return True


def read_workbook(stream: IO[bytes], name: str, options: ReaderOptions) -> Iterator[Pair]:
    """Yield the pairs of the only sheet, or of every sheet whose header names both columns."""
    stream.seek(0)
    workbook = python_calamine.CalamineWorkbook.from_filelike(stream)
    tables = {}
    for sheet in workbook.sheets_metadata:
        if sheet.visible == python_calamine.SheetVisibleEnum.Visible:
            location = f"{name}, sheet {sheet.name}"
            rows = workbook.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            if rows:
                tables[location] = [[_format_cell(cell, location) for cell in row] for row in rows]
    selected = [
        location
        for location, table in tables.items()
        if len(tables) == 1 or find_header(list(filter(any, table)), location, options)
    ]
    if tables and not selected:
        raise MissingLanguagesError(
            f"{name} has {len(tables)} sheets, and none with columns named "
            f"{' and '.join(options.columns or options.langs)}; add that header to each sheet "
            "of pairs"
        )
    for location, table in tables.items():
        if location in selected:
            yield from read_rows(enumerate(table, 1), location, options)
        else:
            options.notes.append(f"{location} is skipped, as no header names both columns")


def open_members(archive: zipfile.ZipFile, file: InputFile, langs: Pair) -> list[InputFile]:
    """Open the two aligned files of an OPUS archive, or an archive's only data file."""
    member_names = {
        PurePosixPath(member.filename): member.filename
        for member in archive.infolist()
        if not (member.is_dir() or member.filename.startswith("__MACOSX/"))
    }
    paths = [path for path in member_names if path.stem.lower() not in _DOCUMENTATION_STEMS]
    selected = paths
    if len(paths) != 1:
        selected = []
        for lang in langs:
            scores = {path: languages.score_code(lang, path.suffix[1:]) for path in paths}
            best_score = max(scores.values(), default=0)
            matches = [path for path in paths if best_score and scores[path] == best_score]
            if len(matches) != 1 or matches[0] in selected:
                raise MissingLanguagesError(
                    f"{file.name} has {len(matches)} files named *.{lang} among "
                    f"{', '.join(map(str, paths))[:200]!r}; unpack it and give the corpus's files"
                )
            selected += matches
    members = [
        InputFile(file.path, str(path), _read_member(archive, member_names[path]))
        for path in selected
    ]
    if members[0].format in (Format.ZIP, Format.XLS, Format.PARQUET):
        raise UserError(f"{members[0].name} cannot be read inside an archive; unpack it")
    return members


def _read_member(archive: zipfile.ZipFile, member_name: str) -> Iterator[bytes]:
    with archive.open(member_name) as member:
        while chunk := member.read(_CHUNK_BYTES):
            yield chunk


def _format_cell(value: object, location: str) -> str:
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    if len(text) > MAX_LINE_CHARACTERS:
        raise UserError(f"{location}: a cell over the limit of {MAX_LINE_CHARACTERS:,} characters")
    return text
