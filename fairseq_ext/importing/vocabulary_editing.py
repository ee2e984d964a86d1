"""--extend-vocab and --trim-vocab: the vocabularies that a corpus needs."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from fairseq_ext.corpus.tokenizers import SubwordTokenizer
from fairseq_ext.corpus.vocabulary import SPECIALS, Vocabulary
from fairseq_ext.errors import UserError
from fairseq_ext.export.huggingface_tokenizer import UNUSED_ROW
from fairseq_ext.importing.corpora import SOURCE, TARGET
from fairseq_ext.preprocessing.vocabulary_extension import select_new_pieces

Vocabularies = tuple[Vocabulary, Vocabulary]  # source and target
TextBatches = Iterable[tuple[int, Sequence[str]]]  # as from `read_text_batches`


def extend_vocabularies(
    vocabularies: Vocabularies,
    batches: TextBatches,
    language_tokens: Collection[str],
    max_subword_count: int,
) -> Vocabularies:
    """Append the missing `language_tokens`, and the characters and subwords that `batches` lack.

    `max_subword_count` limits the subwords of each tokenizer.
    """
    word_counts: list[Counter[str]] = [Counter(), Counter()]
    for side, lines in batches:
        word_counts[side].update(" ".join(lines).split())
    if not any(word_counts):
        raise UserError("the corpora of --extend-vocab are empty")
    tokenizers = list(map(get_tokenizer, vocabularies))
    new_pieces: list[list[str]] = [[], []]
    for sides in _group_sides(tokenizers[SOURCE].model == tokenizers[TARGET].model):
        counts = sum((word_counts[side] for side in sides), Counter())
        pieces = select_new_pieces(vocabularies[sides[0]], counts, max_subword_count)
        tokenizer = tokenizers[sides[0]].add_pieces(pieces)
        for side in sides:
            tokenizers[side] = tokenizer
            new_pieces[side] = pieces
    extended = list(vocabularies)
    for sides in _group_sides(vocabularies[SOURCE].symbols == vocabularies[TARGET].symbols):
        original = vocabularies[sides[0]]
        added = [piece for side in sides for piece in new_pieces[side]]
        known = set(original.symbols)
        added = [
            symbol for symbol in dict.fromkeys([*language_tokens, *added]) if symbol not in known
        ]
        symbols = [*original.symbols[len(SPECIALS) :], *added]
        reserved = original.reserved_symbols.union(language_tokens)
        for side in sides:
            extended[side] = Vocabulary(symbols, tokenizers[side], reserved)
    return extended[SOURCE], extended[TARGET]


def trim_vocabularies(vocabularies: Vocabularies, batches: TextBatches) -> Vocabularies:
    """Keep the symbols that `batches` need, all characters, and the reserved symbols."""
    used_pieces: list[set[str]] = [set(), set()]
    for side, lines in batches:
        vocabulary = vocabularies[side]
        ids = np.unique(vocabulary.encode_flat(lines))
        used_pieces[side].update(vocabulary.symbols[index] for index in ids[ids >= len(SPECIALS)])
    for name, pieces in zip(("source", "target"), used_pieces, strict=True):
        if not pieces:
            raise UserError(
                f"the corpora of --trim-vocab have no {name} text, so that side would keep only "
                "characters; add some"
            )
    tokenizers = list(map(get_tokenizer, vocabularies))
    for sides in _group_sides(tokenizers[SOURCE].model == tokenizers[TARGET].model):
        tokenizer = tokenizers[sides[0]].keep_pieces(set().union(*(used_pieces[s] for s in sides)))
        for side in sides:
            tokenizers[side] = tokenizer
    trimmed = list(vocabularies)
    for sides in _group_sides(vocabularies[SOURCE].symbols == vocabularies[TARGET].symbols):
        original = vocabularies[sides[0]]
        reserved = {symbol for symbol in original.reserved_symbols if not UNUSED_ROW.match(symbol)}
        kept = reserved.union(*(tokenizers[side].pieces for side in sides))
        symbols = [symbol for symbol in original.symbols[len(SPECIALS) :] if symbol in kept]
        for side in sides:
            trimmed[side] = Vocabulary(symbols, tokenizers[side], reserved)
    return trimmed[SOURCE], trimmed[TARGET]


def get_tokenizer(vocabulary: Vocabulary) -> SubwordTokenizer:
    """Return the tokenizer of an imported `vocabulary`."""
    assert isinstance(vocabulary.tokenizer, SubwordTokenizer)
    return vocabulary.tokenizer


def _group_sides(is_shared: bool) -> list[list[int]]:
    """Return the groups of sides that have a tokenizer or a dictionary in common."""
    return [[SOURCE, TARGET]] if is_shared else [[SOURCE], [TARGET]]
