"""Encode a split's normalized text and tags as fairseq's memory-mapped datasets."""

import multiprocessing
import os
import signal
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fairseq_ext.corpus.factors.factor_set import NO_TAG, FactorSet, UserTags
from fairseq_ext.corpus.factors.taggers import is_plugin_tagger
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import BOS, EOS, UNK, Vocabulary
from fairseq_ext.preprocessing.split_files import read_text_batches
from fairseq_ext.utils.progress import show_progress

MAX_POSITIONS = 1024  # fairseq's default limit on a sentence's tokens

_INDEX_HEADER = b"MMIDIDX\x00\x00" + struct.pack("<Q", 1)  # the magic number and the version
_DTYPE_CODES = {"<u2": 8, "<u4": 9}
_TAGGING_BATCH_CHARACTERS = 1 << 15
_MIN_PARALLEL_BYTES = 200_000  # Below this, starting processes costs more than they save.


_worker_factor_set: FactorSet


@dataclass
class TokenStatistics:
    """The statistics of one binarized side of a split."""

    id_counts: np.ndarray
    token_count: int  # without EOS
    unknown_count: int
    too_long_count: int  # sentences over `MAX_POSITIONS`


@contextmanager
def write_dataset(
    prefix: Path, id_count: int, start_id: int | None = None
) -> Iterator[Callable[[np.ndarray, np.ndarray], None]]:
    """Write PREFIX.bin and PREFIX.idx for ids below `id_count`, with `start_id` before each row.

    Yields a function that appends sentences, given their concatenated ids and their lengths.
    """
    dtype = np.dtype("<u2" if id_count <= 2**16 else "<u4")
    length_batches = [np.empty(0, "<i4")]
    with Path(f"{prefix}.bin").open("wb") as file:

        def append_sentences(ids: np.ndarray, lengths: np.ndarray) -> None:
            if start_id is not None:
                ids = np.insert(ids, lengths.cumsum() - lengths, start_id)
                lengths = lengths + 1
            file.write(ids.astype(dtype).tobytes())
            length_batches.append(lengths.astype("<i4"))

        yield append_sentences
    sizes = np.concatenate(length_batches)
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * dtype.itemsize
    header = _INDEX_HEADER + struct.pack("<BQ", _DTYPE_CODES[dtype.str], len(sizes))
    with Path(f"{prefix}.idx").open("wb") as index:
        index.writelines([header, sizes.data, offsets.data])


def binarize_split(
    directory: DataFolder, split: str, workers: int = 1, mark_sources: bool = False
) -> dict[str, TokenStatistics]:
    """Binarize SPLIT.LANG for both languages, tag the source, and return statistics by language.

    `mark_sources` starts each source with <s>, an id that no text is encoded as.
    """
    statistics = {}
    for lang, vocabulary, start_id in (
        (directory.source_lang, directory.source, BOS if mark_sources else None),
        (directory.target_lang, directory.target, None),
    ):
        if (path := directory.get_text_path(split, lang)).exists():  # References are optional.
            prefix = directory.get_data_prefix(split, lang)
            statistics[lang] = binarize_text(path, vocabulary, prefix, workers, start_id)
    if directory.factors:
        _binarize_factors(directory, split, workers, start_id=0 if mark_sources else None)
    return statistics


def binarize_text(
    path: Path, vocabulary: Vocabulary, prefix: Path, threads: int = 1, start_id: int | None = None
) -> TokenStatistics:
    """Binarize the normalized text in `path`. `prefix` and `start_id` are `write_dataset`'s."""
    id_counts = np.zeros(len(vocabulary), np.int64)
    too_long_count = 0
    dataset = write_dataset(prefix, len(vocabulary), start_id)
    with dataset as append_sentences, show_progress(f"encoding {path.name}") as progress:
        for sentences in read_text_batches(path):
            ids = vocabulary.encode_flat(sentences, threads)
            lengths = np.diff(np.flatnonzero(ids == EOS), prepend=-1)
            append_sentences(ids, lengths)
            id_counts += np.bincount(ids, minlength=len(vocabulary))
            too_long_count += int((lengths > MAX_POSITIONS).sum())
            progress.update(len(sentences))
    token_count = int(id_counts.sum() - id_counts[EOS])
    return TokenStatistics(id_counts, token_count, int(id_counts[UNK]), too_long_count)


def _binarize_factors(
    directory: DataFolder, split: str, workers: int, start_id: int | None
) -> None:
    factors = directory.factor_set.factors
    with ExitStack() as stack:
        progress = stack.enter_context(show_progress(f"tagging {split}.{directory.source_lang}"))
        writers = []
        for factor in factors:
            id_count = len(factor.table) if factor.fixed else 2**32
            prefix = directory.get_factor_prefix(split, factor.name)
            writers.append(stack.enter_context(write_dataset(prefix, id_count, start_id)))
        for columns in _tag_split(directory, split, workers):
            lengths = np.diff(np.flatnonzero([tag == NO_TAG for tag in columns[0]]), prepend=-1)
            for factor, append_sentences, column in zip(factors, writers, columns, strict=True):
                append_sentences(factor.encode_tags(column), lengths)
            progress.update(len(lengths))


def _tag_split(directory: DataFolder, split: str, workers: int) -> Iterator[list[list[str]]]:
    """Yield `FactorSet.tag` of each batch of the split's sources, in order."""
    factor_set = directory.factor_set
    path = directory.get_text_path(split, directory.source_lang)
    tag_lines = {
        name: chain.from_iterable(read_text_batches(directory.get_text_path(split, name)))
        for name in factor_set.user_factor_names
    }
    batches = (
        (texts, {name: list(islice(lines, len(texts))) for name, lines in tag_lines.items()})
        for texts in read_text_batches(path, _TAGGING_BATCH_CHARACTERS)
    )
    # A plugin's tagger is registered in this process only.
    has_plugin = any(is_plugin_tagger(factor.tagger_name) for factor in factor_set.factors)
    if workers == 1 or has_plugin or path.stat().st_size < _MIN_PARALLEL_BYTES:
        yield from (factor_set.tag(*batch) for batch in batches)
        return
    arguments = directory.path, directory.source_lang, directory.target_lang
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _start_worker, arguments) as pool:
        yield from pool.map(_tag_in_worker, batches, buffersize=2 * workers)


def _start_worker(path: Path, source_lang: str, target_lang: str) -> None:
    global _worker_factor_set
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_factor_set = DataFolder.open(path, source_lang, target_lang).factor_set


def _exit_with_parent() -> None:
    """End this worker when its parent is killed; a pool's workers would wait indefinitely."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _tag_in_worker(batch: tuple[list[str], UserTags]) -> list[list[str]]:
    return _worker_factor_set.tag(*batch)
