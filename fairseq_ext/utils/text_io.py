"""Decompression and decoding of files and pipes into lines, and the --encoding flag."""

import argparse
import codecs
import select
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import webencodings
from xopen import xopen

from fairseq_ext.errors import UserError

# The value of --encoding, or a list of its values: NAME for every file, or FILE=NAME for one.
type Encodings = str | Sequence[str]

MAX_LINE_CHARACTERS = 1_000_000
_STANDARD_INPUT = "/dev/stdin"
_CHUNK_BYTES = 1 << 18


def add_encoding_argument(parser: argparse._ActionsContainer) -> None:
    """Declare --encoding on `parser`. Its parsed value is what `read_lines` takes as `encoding`."""
    parser.add_argument(
        "--encoding",
        action="append",
        default=[],
        metavar="[FILE=]NAME",
        help="of one input file, or of all that have no byte-order mark; may be repeated "
        "(default: utf-8)",
    )


def select_encoding(
    chunks: Iterable[bytes], path: str | Path, encodings: Encodings | None
) -> tuple[Iterable[bytes], webencodings.Encoding]:
    """Return the chunks of a file, and its encoding unless it has a byte-order mark.

    Args:
        chunks: The file's bytes. If the encoding comes from a NAME without FILE, the returned
            chunks raise `UserError` at UTF-8 text that this encoding would corrupt.
        path: The file, or "-" for standard input.
        encodings: The values of --encoding, or None for a command without that flag.
    """
    default = webencodings.UTF8
    file_encoding = None
    for value in list_encodings(encodings or ()):
        file_name, _, label = value.rpartition("=")
        encoding = _lookup_encoding(label)
        if not file_name:
            default = encoding
        elif not _expand_path(file_name).exists():
            raise UserError(f"--encoding {value}: there is no file {file_name}")
        elif _expand_path(file_name).resolve() == _expand_path(path).resolve():
            file_encoding = encoding
    if file_encoding or default.codec_info.name.startswith("utf-8"):
        return chunks, file_encoding or default
    return _reject_utf8(chunks, path, default), default


def list_encodings(encodings: Encodings) -> list[str]:
    """Return the values of --encoding as a new list. A later value overrides an earlier one."""
    return [encodings] if isinstance(encodings, str) else list(encodings)


def format_encoding_flag(path: str | Path, label: str) -> str:
    """Return the flag that sets the encoding of `path` alone to `label`, quoted for a shell."""
    file_name = _STANDARD_INPUT if str(path) == "-" else str(path)
    return f"--encoding {shlex.quote(f'{file_name}={label}')}"


def read_raw_lines(path: str | Path, encoding: Encodings | None = None) -> Iterator[str]:
    """Stream the lines of a file, compressed or not, without normalizing them."""
    return chain.from_iterable(split_lines(read_chunks(path), path, encoding))


def print_utf8(text: str) -> None:
    """Print `text` as UTF-8 in any locale. A file name that is not UTF-8 keeps its bytes."""
    sys.stdout.flush()
    sys.stdout.buffer.write(f"{text}\n".encode(errors="surrogateescape"))


def format_path(path: str | Path) -> str:
    """Return `path` as messages show it."""
    return "standard input" if str(path) == "-" else str(path)


def read_chunks(path: str | Path) -> Iterator[bytes]:
    """Stream decompressed bytes. An empty chunk means that the next read may block."""
    with ExitStack() as stack:
        try:
            raw: Any = (
                sys.stdin.buffer if str(path) == "-" else stack.enter_context(Path(path).open("rb"))
            )
            stream: Any = raw if raw.isatty() else xopen(raw, "rb", threads=0)
            while chunk := stream.read1(_CHUNK_BYTES):
                yield chunk
                if not raw.seekable() and not select.select([raw], [], [], 0)[0]:
                    yield b""
        except MemoryError:
            raise
        except Exception as error:  # Each decompressor has an exception class of its own.
            cause = getattr(error, "strerror", None) or f"damaged or truncated ({error})"
            raise UserError(f"cannot read {format_path(path)}: {cause}") from error


def split_lines(
    chunks: Iterable[bytes],
    path: str | Path,
    encoding: Encodings | None = None,
    max_length: int | None = None,
) -> Iterator[list[str]]:
    """Decode the `chunks` of `read_chunks` into lists of lines. An empty chunk gives an empty list.

    `encoding` is as in `select_encoding`. A line over `max_length` characters raises `UserError`.
    """
    name = format_path(path)
    chunks, file_encoding = select_encoding(chunks, path, encoding)
    decoder = webencodings.IncrementalDecoder(file_encoding, errors="strict")
    pending = ""
    line_count = 0
    newline = "\n"
    max_length = max_length or MAX_LINE_CHARACTERS
    for chunk in chain(chunks, [None]):
        if chunk == b"":
            yield []
            continue
        if chunk and decoder.encoding is None and chunk.startswith(b"PK\x03\x04"):
            raise UserError(f"{name} is a zip archive or a workbook; unpack it, or save it as CSV")
        # The decoder would hold back a very short first line, waiting for a byte-order mark.
        final = chunk is None or (decoder.encoding is None and len(chunk) < 3 and b"\n" in chunk)
        try:
            text = decoder.decode(chunk or b"", final)
        except UnicodeDecodeError as error:
            line = line_count + error.object[: error.start].count(b"\n") + 1
            remedy = "save it as UTF-8"
            if encoding is not None:
                flag = format_encoding_flag(path, "windows-1252")
                remedy += f", or name its encoding, as in {flag}"
            raise UserError(
                f"{name}, line {line}: not {decoder.encoding.name} text; {remedy}"
            ) from None
        pending += text
        if "\0" in text:
            line = line_count + pending.count("\n", 0, pending.index("\0")) + 1
            flag = format_encoding_flag(path, "utf-16le")
            raise UserError(
                f"{name}, line {line}: holds a NUL byte, so it is not plain text; "
                "if it is UTF-16 without a byte-order mark, "
                + ("save it as UTF-8" if encoding is None else f"add {flag}")
            )
        if chunk and newline not in text and len(pending) <= max_length:
            continue
        if line_count == 0 and _ends_lines_with_cr(pending, complete=chunk is None):
            newline = "\r"
        lines = pending.replace("\r\n", "\n").split(newline)
        if len(pending) > max_length:
            _reject_long_lines(lines, name, line_count, max_length)
        pending = lines.pop()
        if chunk is None and pending:
            lines.append(pending)
        if lines:
            line_count += len(lines)
            yield lines


def _ends_lines_with_cr(text: str, complete: bool) -> bool:
    """Return whether CR ends the lines of `text`. If there is any LF, a CR is only a space."""
    is_decided = complete or len(text) > MAX_LINE_CHARACTERS
    return is_decided and "\n" not in text and text.count("\r") > 1


def _reject_long_lines(lines: list[str], name: str, line_count: int, max_length: int) -> None:
    for number, line in enumerate(lines, line_count + 1):
        if len(line) > max_length:
            raise UserError(
                f"{name}, line {number}: longer than the limit of {max_length:,} "
                "characters; put one sentence or paragraph on each line"
            )


def _expand_path(path: str | Path) -> Path:
    return Path(_STANDARD_INPUT if str(path) == "-" else path).expanduser()


def _lookup_encoding(label: str) -> webencodings.Encoding:
    if known := webencodings.lookup(label):
        return known
    try:
        "".encode(label)  # Python has codecs that are not for text, such as hex.
        return webencodings.Encoding(label, codecs.lookup(label))
    except LookupError:
        raise UserError(f"--encoding {label} is unknown; try windows-1252 or gb18030") from None


def _reject_utf8(
    chunks: Iterable[bytes], path: str | Path, encoding: webencodings.Encoding
) -> Iterator[bytes]:
    """Yield `chunks`, but raise at valid UTF-8 that `encoding` would decode to other text."""
    chunks = iter(chunks)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
    extends_ascii = encoding.codec_info.decode(b"a\n", "ignore")[0] == "a\n"
    for chunk in chunks:
        text = decoder.decode(chunk)
        is_invalid = text.encode(errors="ignore").decode() != text
        if is_invalid or "\0" in text or text.startswith("\ufeff"):
            yield chunk
            break
        if text and not (extends_ascii and text.isascii()):
            raise UserError(
                f"{_STANDARD_INPUT if str(path) == '-' else path} is UTF-8 text, which "
                f"--encoding {encoding.name} would corrupt; name each file that needs the flag, "
                f"as in --encoding FILE={encoding.name}"
            )
        yield chunk
    yield from chunks
