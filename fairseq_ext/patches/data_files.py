"""Fixes for how fairseq reads corpora, dictionaries, and `cached` or `lazy` datasets."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from fairseq import file_chunker_utils
from fairseq.data import Dictionary, indexed_dataset
from fairseq.data.indexed_dataset import IndexedCachedDataset, IndexedDataset
from fairseq.file_io import PathManager
from torch import Tensor

from fairseq_ext.errors import UserError
from fairseq_ext.patches.patching import wrap


def end_lines_at_line_feeds(original: Callable, path: str, mode: str = "r", **options: Any) -> IO:
    """Split text at LF only. fairseq also splits at a lone CR, which misaligns the corpus."""
    if mode == "r":
        options["newline"] = "\n"
    return original(path, mode, **options)


def read_dictionary_file(original: Callable, dictionary: Dictionary, file: str | IO) -> None:
    """Add the entries of `file` to `dictionary`, ignoring blank lines and a byte-order mark.

    fairseq makes the mark part of the first word, which then never matches, and raises a traceback
    without the file or the line for a repeated word or a malformed entry.
    """
    if not isinstance(file, str):
        original(dictionary, file)
        return
    try:
        lines = Path(PathManager.get_local_path(file)).read_text("utf-8-sig").split("\n")
    except UnicodeError:
        raise UserError(f"the dictionary {file} is not UTF-8: save it as UTF-8") from None
    initial_size = len(dictionary.symbols)
    try:
        original(dictionary, io.StringIO("\n".join(filter(str.strip, lines))))
    except (RuntimeError, ValueError) as error:
        # Each entry before the invalid one has added one symbol.
        entries = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        line_number, line = entries[len(dictionary.symbols) - initial_size]
        word = line.rstrip().rpartition(" ")[0]
        if isinstance(error, ValueError):
            problem = f"expected a word, a space and a count, not {line[:80]!r}"
        elif dictionary.index(word) < initial_size:
            problem = f"{word!r} is a special symbol that fairseq adds itself: delete the line"
        else:
            first_line_number, _ = entries[dictionary.index(word) - initial_size]
            problem = (
                f"the word {word!r} is already on line {first_line_number}: delete the line, or "
                "append ' #fairseq:overwrite' to it to preserve the ids of later words"
            )
        raise UserError(f"{file}, line {line_number}: {problem}") from error


def read_uncached_sentence(original: Callable, dataset: IndexedCachedDataset, index: int) -> Tensor:
    """Read a sentence from the file if `dataset` has not prefetched it.

    fairseq raises KeyError for it, and its trainer reads the first batch before any prefetch.
    """
    if index in dataset.cache_index:
        return original(dataset, index)
    return IndexedDataset.__getitem__(dataset, index)


def reopen_after_fork(original: Callable, dataset: IndexedDataset, index: int) -> Tensor:
    """Give each process its own file descriptor for `dataset`.

    fairseq's forked data loaders share one descriptor and thus one file offset, so that a seek in
    one process makes another read the wrong tokens.
    """
    if getattr(dataset, "reader_pid", None) != os.getpid():
        dataset.reader_pid = os.getpid()
        if dataset.data_file:
            dataset.data_file.close()
            dataset.data_file = None
    return original(dataset, index)


def install_hooks() -> None:
    wrap(IndexedDataset, "__getitem__", reopen_after_fork)
    wrap(IndexedCachedDataset, "__getitem__", read_uncached_sentence)
    wrap(Dictionary, "add_from_file", read_dictionary_file)
    wrap(file_chunker_utils, "open", end_lines_at_line_feeds)
    wrap(indexed_dataset, "open", end_lines_at_line_feeds)  # --dataset-impl raw
