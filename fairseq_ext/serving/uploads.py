"""Decode an uploaded file into lines, as `fairseq-ext translate --input` would read it."""

from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from fairseq_ext.corpus.cleaning import read_line_batches
from fairseq_ext.errors import UserError

MAX_UPLOAD_BYTES = 5_000_000
MAX_UPLOAD_CHARACTERS = 5_000_000  # after decompression
MAX_UPLOAD_LINES = 100_000
MAX_TEXT_CHARACTERS = 10_000  # of typed text, and of one line of a file

# From each choice's label to its value of --encoding. A byte-order mark overrides the choice.
ENCODINGS = {
    "Unicode (UTF-8, UTF-16)": "utf-8",
    "Western European (Windows-1252)": "windows-1252",
    "Central European (Windows-1250)": "windows-1250",
    "Cyrillic (Windows-1251)": "windows-1251",
    "Greek (Windows-1253)": "windows-1253",
    "Turkish (Windows-1254)": "windows-1254",
    "Hebrew (Windows-1255)": "windows-1255",
    "Arabic (Windows-1256)": "windows-1256",
    "Chinese, simplified (GB18030)": "gb18030",
    "Chinese, traditional (Big5)": "big5",
    "Japanese (Shift JIS)": "shift_jis",
    "Korean (EUC-KR)": "euc-kr",
}
OVERSIZE_MESSAGE = (
    f"The file is larger than the limit of {MAX_UPLOAD_BYTES // 10**6} MB. Split it into parts."
)


class _LimitError(UserError):
    """An upload is readable but exceeds a size limit."""


def read_upload(name: str, content: bytes, encoding: str) -> list[str]:
    """Return the cleaned lines of an upload, and leave no copy of it on disk.

    Args:
        name: The client's file name. It appears in messages, and is never used as a path.
        content: The file's bytes, which may be compressed.
        encoding: A value of `ENCODINGS`.
    """
    if len(content) > MAX_UPLOAD_BYTES:
        raise UserError(OVERSIZE_MESSAGE)
    if encoding not in ENCODINGS.values():
        raise UserError("Choose the file's encoding from the list.")
    with TemporaryDirectory(prefix="fairseq-ext-upload-") as directory:
        path = Path(directory, "upload")
        path.write_bytes(content)
        try:
            lines = _read_within_limits(path, name, encoding)
        except _LimitError:
            raise
        except UserError as error:
            # The reader's remedy follows a semicolon, and names flags that the page lacks.
            cause = str(error).partition(";")[0].replace("--encoding ", "")
            raise UserError(
                f"{cause.replace(str(path), name)}. Save the document as plain text (.txt), "
                "and choose the encoding that it was saved in."
            ) from None
    if not any(lines):
        raise UserError(f"{name} contains no text.")
    return lines


def _read_within_limits(path: Path, name: str, encoding: str) -> list[str]:
    """Stream the lines of `path`, so that decompression stops at the first exceeded limit."""
    lines = []
    character_count = 0
    batches = read_line_batches(path, encoding, limit=1)
    for number, line in enumerate(chain.from_iterable(batches), 1):
        character_count += len(line)
        if len(line) > MAX_TEXT_CHARACTERS:
            raise _LimitError(
                f"{name}, line {number}: longer than the limit of {MAX_TEXT_CHARACTERS:,} "
                "characters. Put each paragraph on its own line."
            )
        if number > MAX_UPLOAD_LINES or character_count > MAX_UPLOAD_CHARACTERS:
            raise _LimitError(
                f"{name} exceeds the limit of {MAX_UPLOAD_LINES:,} lines or "
                f"{MAX_UPLOAD_CHARACTERS:,} characters. Split it into parts."
            )
        lines.append(line)
    return lines
