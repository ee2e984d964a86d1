"""Initial embeddings from a text file of word vectors or a language model's checkpoint."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch
from fairseq import utils
from torch import nn

from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.corpus.tokenizers import WORD_START
from fairseq_ext.corpus.vocabulary import PAD, SPECIALS, read_dictionary
from fairseq_ext.corpus.words import is_unspaced
from fairseq_ext.errors import UserError

logger = logging.getLogger(__name__)

Vectors = dict[str, np.ndarray]


def load_word_vectors(
    table: nn.Embedding, symbols: Sequence[str], path: str, side: str, has_factors: bool = False
) -> None:
    """Overwrite the rows of `table` whose `symbols` have a vector in the file.

    `side` is "encoder" or "decoder"; `has_factors` says that factors take part of the dimension.
    """
    flag = f"--{side}-embed-path {path}"
    if not Path(path).exists():
        raise UserError(f"{flag}: no such file; to resume a run, leave the flag out")
    if Path(path).suffix == ".bin":
        raise UserError(f"{flag}: binary vectors cannot be read; use the .vec or .txt form")
    uses_subwords = any(symbol.startswith(WORD_START) for symbol in symbols)
    candidates = [[symbol, *_list_matching_words(symbol, uses_subwords)] for symbol in symbols]
    if Path(path).suffix == ".pt":
        vectors = _read_language_model(Path(path))
    else:
        vectors = _read_text_vectors(path, {word for words in candidates for word in words})

    if any(word.startswith(WORD_START) for word in vectors):  # the file has subword vectors too
        candidates = [[symbol] for symbol in symbols]
    elif uses_subwords:
        candidates = [words[1:] for words in candidates]
    matches = {
        row: vectors[word]
        for row, words in enumerate(candidates)
        for word in reversed(words)
        if word in vectors and row != PAD
    }
    if all(row < len(SPECIALS) for row in matches):
        raise UserError(f"{flag}: none of its words is in the vocabulary; is it another language?")
    rows = torch.from_numpy(np.stack(list(matches.values())))
    if (dimension := rows.shape[1]) != table.embedding_dim:
        factor_hint = " and --factor-combine sum" if has_factors else ""
        raise UserError(
            f"{flag}: its vectors have width {dimension}, not {table.embedding_dim}; "
            f"pass --{side}-embed-dim {dimension}{factor_hint}"
        )
    table.weight.data[list(matches)] = rows.to(table.weight)
    logger.info(
        "%s has vectors for %d of the %s's %d symbols", path, len(matches), side, len(symbols)
    )


def _list_matching_words(symbol: str, uses_subwords: bool) -> list[str]:
    """Return the words whose vectors may initialize `symbol`, in order of preference."""
    word = symbol.removeprefix(WORD_START)
    # The piece "art" of "st art" is not the word "art". Punctuation and Chinese need no space.
    if uses_subwords and word == symbol and word.isalpha() and not is_unspaced(word):
        return []
    return [word, word.lower()]


def _read_text_vectors(path: str, requested_words: Collection[str]) -> Vectors:
    """Read lines of a word and its vector: GloVe's format or, after a header, word2vec's."""
    vectors: Vectors = {}
    dimension = 0
    for line_number, line in enumerate(read_lines(path), 1):
        if not line:
            continue
        word, _, numbers = line.partition(" ")
        count = line.count(" ")
        if not dimension and re.fullmatch(r"\d+ \d+", line):
            dimension = int(numbers)
            continue
        dimension = dimension or count
        # Published files hold a few "words" with spaces in them, or that are a kind of space.
        if count > dimension or (count == dimension - 1 and re.match(r"-?\d*\.\d", word)):
            continue
        try:
            if count < dimension or not count:
                raise ValueError
            if word in requested_words and word not in vectors:
                vectors[word] = np.asarray_chkfinite(numbers.split(" "), np.float32)
        except ValueError:
            expected_format = f"a word and {dimension or 'its'} numbers, with spaces between"
            raise UserError(f"{path}, line {line_number}: expected {expected_format}") from None
    return vectors


def _read_language_model(path: Path) -> Vectors:
    state = read_checkpoint(path)
    table = state["model"].get("decoder.embed_tokens.weight")
    if table is None or any(name.startswith("encoder.") for name in state["model"]):
        raise UserError(f"{path} is not a language model, such as one trained with --arch lstm_lm")
    # A checkpoint does not hold its dictionary.
    data = getattr(state["cfg"]["task"], "data", None) or ""
    dictionary_paths = [
        Path(directory, "dict.txt") for directory in (path.parent, *utils.split_paths(data))
    ]
    for file in filter(Path.is_file, dictionary_paths):
        symbols = [*SPECIALS, *read_dictionary(file)]
        if len(symbols) == len(table):
            return dict(zip(symbols, table.float().numpy(), strict=True))
    raise UserError(f"{path}: copy the dict.txt that it was trained with into {path.parent}")
