"""Corpus files: format detection, and the sentences of a file in one language."""

import html
import io
import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import chain, islice
from pathlib import Path

import webencodings

from fairseq_ext.corpus.cleaning import clean
from fairseq_ext.errors import UserError
from fairseq_ext.utils.text_io import (
    MAX_LINE_CHARACTERS,
    Encodings,
    format_path,
    read_chunks,
    split_lines,
)

MAX_DOCUMENT_CHARACTERS = 50_000_000  # for formats that are parsed whole

_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_HEAD_BYTES = 8192
_HEAD_LINES = 20
_SEGMENT_START = re.compile(r"<seg\b[^<>]*>", re.I)
_SEGMENT_END = re.compile(r"</seg\s*>", re.I)
_ENTITY = re.compile(r"&#?\w+;")
_OPENING_FENCE = re.compile(r"```[\w-]*\s*")
_TALK_METADATA = re.compile(
    r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b"
)


class Format(Enum):
    ZIP = auto()  # also .xlsx and .ods
    XLS = auto()
    PARQUET = auto()
    SGML = auto()  # the markup of NIST's mteval, which IWSLT saves as .xml
    TAGGED_TEXT = auto()  # IWSLT's train.tags files
    XML = auto()
    GETTEXT = auto()
    SUBTITLES = auto()
    JSON = auto()
    TEXT = auto()


_MAGIC_NUMBERS = {
    b"PK\x03\x04": Format.ZIP,
    b"\xd0\xcf\x11\xe0": Format.XLS,
    b"PAR1\x15": Format.PARQUET,
}
_SUFFIXES = {
    ".tmx": Format.XML,
    ".po": Format.GETTEXT,
    ".json": Format.JSON,
    ".jsonl": Format.JSON,
    ".tsv": Format.TEXT,
    ".csv": Format.TEXT,
}
_OPENINGS = {
    Format.SGML: r"(?is:(?:<[?!][^>]*>\s*)*<(?:mteval|(?:src|ref|tst)set)\b|<doc\s.*<seg[\s>])",
    Format.TAGGED_TEXT: r"(?:<doc\s[^>]*>\s*)?<url>[^<>]*</url>",
    Format.XML: r"(?s:<!--.*?-->\s*)?<(?:\?xml|!DOCTYPE|tmx|xliff|dataset\b)",
    Format.GETTEXT: r'(?:#.*+\s*+)*+msg(?:id|ctxt)\s+"',
    Format.SUBTITLES: r"WEBVTT|\[Script Info\]|\d+\s+[\d:]+[,.]\d+ *--> *\d",
    Format.JSON: r'(?:\[\s*)?\{\s*"',
}


class InputFile:
    """A stream of bytes that can be consumed once, with its format and its name for messages."""

    def __init__(
        self, path: Path, member_name: str = "", chunks: Iterator[bytes] | None = None
    ) -> None:
        """Open `path`, or wrap the `chunks` of the member `member_name` of the archive `path`."""
        self.path = path
        self.name = format_path(path / member_name)
        chunks = chunks or read_chunks(path)
        head = b""
        while len(head) < _HEAD_BYTES and (chunk := next(chunks, None)) is not None:
            head += chunk
        self.chunks = chain([head], chunks)
        # Formats are recognized by ASCII markers, so this need not be the right encoding.
        self.opening = webencodings.decode(head[:_HEAD_BYTES], "utf-8")[0].replace("\0", "").strip()
        self.first_lines = list(filter(None, map(str.strip, self.opening.split("\n"))))
        if len(head) >= _HEAD_BYTES and len(self.first_lines) > 1:
            del self.first_lines[-1]  # It may be incomplete.
        del self.first_lines[_HEAD_LINES:]
        self.format = self._detect_format(head)

    def read_raw_lines(self, encoding: Encodings, max_length: int | None = None) -> Iterator[str]:
        """Stream the uncleaned lines, of at most `max_length` characters each."""
        return chain.from_iterable(split_lines(self.chunks, self.path, encoding, max_length))

    def read_document(self, encoding: Encodings) -> str:
        """Return the whole uncleaned text, of at most `MAX_DOCUMENT_CHARACTERS`."""
        return join_document(
            self.read_raw_lines(encoding), self.name, "split it into several files"
        )

    def _detect_format(self, head: bytes) -> Format:
        """Prefer the content to the suffix, which a pipe does not have."""
        if binary_format := detect_binary_format(head):
            return binary_format
        by_suffix = _SUFFIXES.get(get_suffix(Path(self.name)))
        for file_format, pattern in _OPENINGS.items():
            is_quoted_cell = file_format is Format.JSON and by_suffix is Format.TEXT
            if re.match(pattern, self.opening) and not is_quoted_cell:
                return file_format
        return by_suffix or Format.TEXT


def join_document(lines: Iterable[str], name: str, remedy: str) -> str:
    """Join the `lines` of the file `name`. Past the size limit, raise an error with `remedy`."""
    document = io.StringIO(newline="")
    for line in lines:
        document.write(line + "\n")
        if document.tell() > MAX_DOCUMENT_CHARACTERS:
            raise UserError(
                f"{name} is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters for a format "
                f"that is parsed whole; {remedy}"
            )
    return document.getvalue()


def detect_binary_format(head: bytes) -> Format | None:
    """Return the format, if any, whose magic number `head` starts with."""
    matches = (value for magic, value in _MAGIC_NUMBERS.items() if head.startswith(magic))
    return next(matches, None)


def strip_compression(path: Path) -> str:
    """Return the file name of `path` without a suffix such as .gz."""
    return path.stem if path.suffix.lower() in _COMPRESSIONS else path.name


def get_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path` that precedes any compression suffix."""
    return Path(strip_compression(path)).suffix.lower()


def read_sentences(file: InputFile, encoding: Encodings) -> Iterator[str]:
    """Return the cleaned sentences of `file` in order, blank ones included."""
    lines: Iterator[str]
    match file.format:
        case Format.SGML:
            lines = _read_segments(file, encoding)
        case Format.TAGGED_TEXT:
            lines = (
                line for line in file.read_raw_lines(encoding) if not _TALK_METADATA.match(line)
            )
        case Format.SUBTITLES:
            raise UserError(
                f"{file.name} holds subtitles, whose cues rarely correspond one to one between "
                "languages; align them into sentences, and give those as text files or a table"
            )
        case Format.XML | Format.GETTEXT | Format.PARQUET | Format.XLS | Format.ZIP:
            raise UserError(
                f"{file.name} is in {file.format.name} format, not a file of sentences in one "
                "language; if it holds pairs, give it without a second file"
            )
        case _:
            is_fenced, lines = remove_code_fence(file.read_raw_lines(encoding))
            lines = islice(lines, 1, None) if is_fenced else lines
    return map(clean, lines)


def remove_code_fence(lines: Iterator[str]) -> tuple[bool, Iterator[str]]:
    """Return whether `lines` begin with a Markdown code fence, and the lines without that fence.

    The opening line becomes blank, which keeps the line numbers. The closing line is removed only
    if no text follows it.
    """
    head = list(islice(lines, 1))
    if not (head and _OPENING_FENCE.fullmatch(head[0])):
        return False, chain(head, lines)
    return True, chain([""], _drop_closing_fence(lines))


def _drop_closing_fence(lines: Iterator[str]) -> Iterator[str]:
    pending: list[str] = []  # a fence and the blank lines after it
    for line in lines:
        if line.strip():
            yield from pending
            pending = []
        if pending or line.strip() == "```":
            pending.append(line)
        else:
            yield line


def _read_segments(file: InputFile, encoding: Encodings) -> Iterator[str]:
    """Yield the text of each `seg`. Official files hold bare & and <, which XML parsers reject."""
    document = file.read_document(encoding)
    for number, part in enumerate(_SEGMENT_START.split(document)[1:], 1):
        end = _SEGMENT_END.search(part, endpos=MAX_LINE_CHARACTERS)
        if end is None and part.strip() and not part.lstrip().startswith("</"):
            raise UserError(
                f"{file.name}: segment {number} has no </seg> within {MAX_LINE_CHARACTERS:,} "
                "characters; check whether the file is truncated"
            )
        text = part[: end.start()] if end else ""  # <seg id="1"/> is blank.
        yield _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
