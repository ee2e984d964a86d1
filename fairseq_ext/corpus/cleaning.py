"""Text normalization for training, translation and scoring, and reading of normalized lines."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from fairseq_ext.utils.text_io import Encodings, read_chunks, split_lines

# Before a traditional Mongolian letter, U+202F attaches a suffix. Elsewhere, as in French
# punctuation, it is one more kind of space.
_SPACES = re.compile(r"(?:[^\S\u202f]|\u202f(?![\u1800-\u18af]))+")


def clean(text: str) -> str:
    """Compose accents (NFC) and reduce every run of spaces and line breaks to one plain space."""
    # Every space but the plain one is unprintable, so ordinary lines skip the pattern.
    if not text.isprintable() or "  " in text:
        # Joining files leaves their byte-order marks inside the text.
        text = _SPACES.sub(" ", text.replace("\ufeff", ""))
    return unicodedata.normalize("NFC", text.strip(" "))


def read_lines(path: str | Path, encoding: Encodings | None = None) -> Iterator[str]:
    """Stream the cleaned lines of a file, compressed or not. "-" is standard input.

    `encoding` holds the values of --encoding, or is None for a command without that flag.
    """
    return chain.from_iterable(read_line_batches(path, encoding))


def read_line_batches(
    path: str | Path, encoding: Encodings | None = None, limit: int = 4096
) -> Iterator[list[str]]:
    """Stream cleaned lines in lists of at most `limit`. A list ends early if a pipe would block."""
    batch: list[str] = []
    for lines in split_lines(read_chunks(path), path, encoding):
        batch += map(clean, lines)
        ready_count = len(batch) - len(batch) % limit if lines else len(batch)
        for start in range(0, ready_count, limit):
            yield batch[start : start + limit]
        del batch[:ready_count]
    if batch:
        yield batch
