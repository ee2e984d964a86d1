"""Subword dropout (Provilkov et al. 2020), applied to token ids.

Each BPE merge removes one boundary between characters. Dropping the merge keeps the boundary, and
so undoes every later merge that contains it. Unlike SentencePiece's sampling, this forms no token
across the boundaries of the plain segmentation. In exchange it needs neither the text nor the
tokenizer, so it serves any subword vocabulary, and each piece keeps its word's factors.
"""

import re
from collections.abc import Sequence

import numpy as np

from fairseq_ext.corpus.codes import pack, unpack
from fairseq_ext.corpus.factors.factor_set import Factor
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import Vocabulary
from fairseq_ext.tasks.sequences import Sequences

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_CONTINUATION = "@@"  # subword-nmt's mark of a piece that does not end its word
# The tags of the `subword` factor, by whether a token begins and whether it ends its word.
_POSITION_TAGS = {(0, 0): "inside", (0, 1): "ends", (1, 0): "begins", (1, 1): "whole"}


def has_subwords(directory: DataFolder) -> bool:
    """Return whether tokens can be divided. In text that is split at spaces, that adds words."""
    vocabularies = directory.source, directory.target
    return all(side.takes_raw_text or side.subword_style for side in vocabularies)


class SubwordDropout:
    """Divides the tokens of `vocabulary` into smaller ones, undoing a merge with `probability`."""

    def __init__(self, vocabulary: Vocabulary, probability: float) -> None:
        self.probability = probability
        self.vocabulary_size = len(vocabulary)
        mark = _CONTINUATION if vocabulary.subword_style == "subword_nmt" else ""
        ids = {
            symbol: index
            for symbol, index in vocabulary.text_ids.items()
            if not _BYTE_TOKEN.fullmatch(symbol)
        }
        pieces = [[index] for index in range(len(vocabulary))]
        self.lengths = np.ones(len(vocabulary), np.int64)  # in characters
        for symbol, index in ids.items():
            self.lengths[index] = len(symbol.removesuffix(mark))
            pieces[index] = _divide_symbol(symbol, ids, mark) or [index]
        self.pieces = Sequences.from_rows(pieces)

    def __call__(
        self, rows: Sequences, rng: np.random.Generator, factors: Sequence[Factor] = ()
    ) -> Sequences:
        """Return `rows` segmented anew. Their ids are packed with the tags of `factors`."""
        table_sizes = [self.vocabulary_size, *(len(factor.table) for factor in factors)]
        tokens, *tag_columns = unpack(rows.ids.astype(np.int64), table_sizes)
        divided = self._divide_tokens(tokens, rng)
        tag_columns = [
            _retag_positions(tags, divided, factor)
            if factor.tagger_name == "subword"
            else tags.repeat(divided.sizes)
            for factor, tags in zip(factors, tag_columns, strict=True)
        ]
        packed_ids = pack([divided.ids, *tag_columns], table_sizes)
        return Sequences(packed_ids, divided.sizes).join(rows.sizes)

    def _divide_tokens(self, tokens: np.ndarray, rng: np.random.Generator) -> Sequences:
        """Return one row of pieces for each of `tokens`."""
        # Element i counts the kept boundaries up to the one before character i.
        boundary_counts = (rng.random(self.lengths[tokens].sum()) < self.probability).cumsum()
        divided = Sequences(tokens, np.ones(len(tokens), np.int64))
        while True:
            lengths = self.lengths[divided.ids]
            ends = lengths.cumsum()
            has_boundary = boundary_counts[ends - 1] > boundary_counts[ends - lengths]
            is_divided = has_boundary & (self.pieces.sizes[divided.ids] > 1)
            if not is_divided.any():
                return divided
            sizes = np.where(is_divided, self.pieces.sizes[divided.ids], 1)
            ids = divided.ids.repeat(sizes)
            ids[is_divided.repeat(sizes)] = self.pieces.take(divided.ids[is_divided]).ids
            divided = Sequences(ids, sizes).join(divided.sizes)


def _divide_symbol(symbol: str, ids: dict[str, int], mark: str) -> list[int] | None:
    """Return the ids of the fewest other symbols that spell `symbol`, or None if none do.

    A tie goes to the lowest ids, which BPE learned first. All pieces but the last end in `mark`.
    """
    length = len(symbol.removesuffix(mark))
    best: dict[int, list[int]] = {length: []}  # by offset: the pieces from there to the end
    for start in reversed(range(length)):
        candidates = []
        for end, rest in best.items():
            piece = symbol[start:end] + mark if rest else symbol[start:]
            if piece != symbol and piece in ids:
                candidates.append([ids[piece], *rest])
        if candidates:
            best[start] = min(candidates, key=lambda pieces: (len(pieces), max(pieces)))
    return best.get(0)


def _retag_positions(tags: np.ndarray, divided: Sequences, factor: Factor) -> np.ndarray:
    """Return the `subword` factor's tag of each piece in `divided`, given its token's in `tags`."""
    tag_ids = factor.encode_tags(list(_POSITION_TAGS.values())).reshape(2, 2)
    begins = np.zeros(len(divided.ids), np.int64)
    ends = np.zeros(len(divided.ids), np.int64)
    begins[divided.ends - divided.sizes] = np.isin(tags, tag_ids[1])
    ends[divided.ends - 1] = np.isin(tags, tag_ids[:, 1])
    is_unchanged = (divided.sizes == 1).repeat(divided.sizes)
    return np.where(is_unchanged, tags.repeat(divided.sizes), tag_ids[begins, ends])
