"""Learning of shortlists from sentence pairs, in bounded time and memory."""

import re
import shutil
import struct
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.shortlist import Shortlist, get_shortlist_path
from fairseq_ext.corpus.vocabulary import PAD, SPECIALS, Vocabulary

COMMON_COUNT = 400  # the most frequent target tokens, which every sentence gets
CANDIDATE_COUNT = 100  # for each source token
MIN_VOCABULARY_SIZE = 1500  # A smaller target vocabulary gains nothing from a shortlist.
MIN_RECALL = 0.92  # of the target tokens of held-out pairs
_SCALES = 1, 2, 4  # factors for both counts; the first that reaches `MIN_RECALL` is used

_HELD_OUT_COUNT = 500
_MAX_PAIRS = 200_000
_MAX_COOCCURRENCES = 60_000_000  # the sum of source length times target length
_BLOCK_COOCCURRENCES = 2_000_000  # counted at once
_BYTE_SYMBOL = re.compile(r"<0x[0-9A-F]{2}>")

_INDEX_HEADER = struct.Struct("<9sQBQ")  # magic number, version, dtype code, sentence count
_INDEX_DTYPES = {4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}

type Rows = Sequence[Sequence[int]] | Sequence[np.ndarray]


class _Ranking(NamedTuple):
    """Target tokens, best first."""

    by_frequency: np.ndarray
    by_source_token: list[np.ndarray]


def write_shortlist(directory: DataFolder, destination: Path) -> bool:
    """Copy the shortlist of one direction to `destination`, or learn it from the training split.

    Returns:
        Whether a file was written. See `learn_shortlist` for when none is.
    """
    path = get_shortlist_path(directory)
    if path.is_file():
        shutil.copyfile(path, destination / path.name)
        return True
    sources = _sample_training_rows(directory, directory.source_lang)
    targets = _sample_training_rows(directory, directory.target_lang)
    return len(sources) == len(targets) and _write_learned(directory, destination, sources, targets)


def write_shortlist_from_text(
    directory: DataFolder, destination: Path, sources: Sequence[str], targets: Sequence[str]
) -> bool:
    """Learn a shortlist from raw `sources` and their translations `targets`, such as a model's.

    Returns:
        Whether a file was written to `destination`. See `learn_shortlist` for when none is.
    """
    source_rows = directory.source.encode(sources)
    return _write_learned(directory, destination, source_rows, directory.target.encode(targets))


def _write_learned(directory: DataFolder, destination: Path, sources: Rows, targets: Rows) -> bool:
    shortlist = learn_shortlist(directory.source, directory.target, sources, targets)
    if shortlist:
        shortlist.write(destination / get_shortlist_path(directory).name)
    return shortlist is not None


def learn_shortlist(
    source: Vocabulary, target: Vocabulary, sources: Rows, targets: Rows
) -> Shortlist | None:
    """Return the shortlist of the pairs of token ids `sources` and `targets`, or of a sample.

    The result is None if `target` is too small to gain from one, or if the pairs are too few or
    too loosely related: a shortlist must contain `MIN_RECALL` of the tokens of held-out targets,
    within half of the vocabulary.
    """
    if len(target) < MIN_VOCABULARY_SIZE or len(sources) < 2 * _HELD_OUT_COUNT:
        return None
    order = np.random.default_rng(0).permutation(len(sources))
    costs = np.cumsum([len(sources[index]) * len(targets[index]) for index in order])
    order = order[: max(costs.searchsorted(_MAX_COOCCURRENCES), 2 * _HELD_OUT_COUNT)]
    source_matrix = _build_incidence_matrix([sources[index] for index in order], len(source))
    target_matrix = _build_incidence_matrix([targets[index] for index in order], len(target))

    held_out = order[:_HELD_OUT_COUNT]
    held_out_sources = [list(map(int, sources[index])) for index in held_out]
    ranking = _rank_tokens(source_matrix[_HELD_OUT_COUNT:], target_matrix[_HELD_OUT_COUNT:])
    for scale in _SCALES:
        selected = _build_shortlist(source, target, ranking, scale).select_tokens(held_out_sources)
        if (selected != PAD).sum(1).mean() > len(target) / 2:
            break
        matches = [np.isin(targets[i], row) for i, row in zip(held_out, selected, strict=True)]
        if np.concatenate(matches).mean() >= MIN_RECALL:
            return _build_shortlist(
                source, target, _rank_tokens(source_matrix, target_matrix), scale
            )
    return None


def _build_incidence_matrix(rows: list, vocabulary_size: int) -> sparse.csr_array:
    """Return the matrix [sentences, tokens] that is 1 where a sentence contains a token."""
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    tokens = np.concatenate(rows, dtype=np.int32, casting="unsafe")
    matrix = sparse.csr_array(
        (np.ones(len(tokens), np.float32), tokens, offsets), (len(rows), vocabulary_size)
    )
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def _rank_tokens(source_matrix: sparse.csr_array, target_matrix: sparse.csr_array) -> _Ranking:
    """Rank the target tokens by frequency and, for each source token, by Dice coefficient."""
    source_counts = source_matrix.sum(0)
    target_counts = target_matrix.sum(0)
    max_count = CANDIDATE_COUNT * _SCALES[-1]
    occurrences = source_matrix.T.tocsr()
    costs = (occurrences @ target_matrix.sum(1)).clip(max=len(target_counts))
    blocks = costs.cumsum(dtype=np.int64) // _BLOCK_COOCCURRENCES
    rows = []
    for start, stop in pairwise([*np.flatnonzero(np.diff(blocks, prepend=-1)), len(costs)]):
        counts = occurrences[start:stop] @ target_matrix
        for token, (first, last) in enumerate(pairwise(counts.indptr.tolist()), start):
            tokens = counts.indices[first:last]
            dice = counts.data[first:last] / (source_counts[token] + target_counts[tokens])
            rows.append(tokens[np.argsort(-dice)[:max_count]])
    return _Ranking(np.argsort(-target_counts, kind="stable"), rows)


def _build_shortlist(
    source: Vocabulary, target: Vocabulary, ranking: _Ranking, scale: int
) -> Shortlist:
    byte_tokens = [i for i, symbol in enumerate(target.symbols) if _BYTE_SYMBOL.fullmatch(symbol)]
    frequent_tokens = ranking.by_frequency[: COMMON_COUNT * scale]
    common_tokens = np.union1d(frequent_tokens, [*range(len(SPECIALS)), *byte_tokens])
    rows = [row[: CANDIDATE_COUNT * scale] for row in ranking.by_source_token]
    offsets = np.cumsum([0, *map(len, rows)])
    return Shortlist(source, target, common_tokens, offsets, np.concatenate(rows, dtype=np.int32))


def _sample_training_rows(directory: DataFolder, lang: str) -> list[np.ndarray]:
    """Return up to `_MAX_PAIRS` evenly spaced rows of a memory-mapped training split, if any."""
    prefix = directory.get_data_prefix("train", lang)
    index_path = Path(f"{prefix}.idx")
    if not index_path.is_file():
        return []
    index = np.memmap(index_path, mode="r")
    magic, _, dtype_code, count = _INDEX_HEADER.unpack_from(index.data)
    if not magic.startswith(b"MMIDIDX") or not count:
        return []
    dtype = np.dtype(_INDEX_DTYPES[dtype_code])
    stride = -(-count // _MAX_PAIRS)
    sizes = np.frombuffer(index, "<i4", count, _INDEX_HEADER.size)
    offsets = np.frombuffer(index, "<i8", count, _INDEX_HEADER.size + sizes.nbytes)
    starts = (offsets[::stride] // dtype.itemsize).tolist()
    tokens = np.asarray(np.memmap(f"{prefix}.bin", dtype, "r"))
    return [tokens[i : i + size] for i, size in zip(starts, sizes[::stride].tolist(), strict=True)]
