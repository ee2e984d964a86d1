"""Choose the symbols that an existing vocabulary lacks for new text, such as a new language's."""

import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate, groupby

import sentencepiece

from fairseq_ext.corpus.tokenizers import WORD_START, SubwordTokenizer, Tokenizer
from fairseq_ext.corpus.vocabulary import SPECIALS, Vocabulary
from fairseq_ext.preprocessing.vocabulary_builder import RUN_SEPARATOR, pool_words

_MAX_NEW_CHARACTERS = 8000
_MIN_PIECE_COUNT = 3  # A piece with fewer occurrences cannot train its embedding.
_FIRST_CODE_POINT = 0x20000  # of the characters that stand for existing pieces
_BYTE_SYMBOL = re.compile(r"<0x[0-9A-F]{2}>")


def select_new_pieces(
    vocabulary: Vocabulary, word_counts: Mapping[str, int], max_count: int
) -> list[str]:
    """Return the missing characters and most useful subwords, for `SubwordTokenizer.add_pieces`.

    The subwords continue BPE from the present segmentation, so each joins two earlier pieces.
    For a vocabulary of whole words, the result is the most frequent missing words.

    Args:
        vocabulary: The vocabulary to extend.
        word_counts: The frequency of each space-separated word of the new text.
        max_count: The maximum number of subwords or words. Characters do not count.
    """
    tokenizer = vocabulary.tokenizer
    if not isinstance(tokenizer, SubwordTokenizer):
        return _select_words(vocabulary, word_counts, max_count)
    words = pool_words({"": Counter(word_counts)}, seed=0)
    characters = _select_characters(vocabulary, tokenizer, word_counts)
    if characters:
        tokenizer = tokenizer.add_pieces(characters)
    known = {*vocabulary.text_ids, *characters}
    run_counts: Counter[tuple[str, ...]] = Counter()
    for word, count in words.items():
        for run in _split_known_runs(word, tokenizer, known):
            run_counts[run] += count
    excluded = {*SPECIALS, *vocabulary.reserved_symbols, *tokenizer.pieces}
    merges = _learn_merges(run_counts, max_count)
    return characters + [piece for piece in merges if piece not in excluded]


def _select_words(
    vocabulary: Vocabulary, word_counts: Mapping[str, int], max_count: int
) -> list[str]:
    symbol_counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for symbol, _ in vocabulary.tokenizer.tokenize(word):
            symbol_counts[symbol] += count
    known = set(vocabulary.symbols)
    return [symbol for symbol, _ in symbol_counts.most_common() if symbol not in known][:max_count]


def _select_characters(
    vocabulary: Vocabulary, tokenizer: SubwordTokenizer, word_counts: Mapping[str, int]
) -> list[str]:
    """Return the normalized characters that `vocabulary` or `tokenizer` lacks, by frequency."""
    character_counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for character in tokenizer.normalize(word):
            character_counts[character] += count
    # Marian's dictionary also has the characters of the other side's tokenizer.
    known = {WORD_START, *(vocabulary.text_ids.keys() & tokenizer.pieces)}
    missing = [
        character for character, _ in character_counts.most_common() if character not in known
    ]
    return missing[:_MAX_NEW_CHARACTERS]


def _split_known_runs(
    word: str, tokenizer: Tokenizer, known: set[str]
) -> Iterator[tuple[str, ...]]:
    """Yield each sequence of two or more `known` pieces of `word` that a subword may span."""
    parts = word.split(RUN_SEPARATOR)
    # The space makes a byte-level tokenizer treat the word as one inside a sentence.
    boundaries = set(accumulate(map(len, parts), initial=1)) - {1}
    run_index = 0
    keyed_pieces = []
    for piece, (_, end) in tokenizer.tokenize(" " + "".join(parts)):
        is_known = piece in known and not _BYTE_SYMBOL.fullmatch(piece)
        keyed_pieces.append((run_index if is_known else None, piece))
        run_index += end in boundaries
    for key, group in groupby(keyed_pieces, lambda keyed_piece: keyed_piece[0]):
        run = tuple(piece for _, piece in group)
        if key is not None and len(run) > 1:
            yield run


def _learn_merges(run_counts: Mapping[tuple[str, ...], int], max_count: int) -> list[str]:
    """Return up to `max_count` BPE merges of the pieces in `run_counts`, the most frequent first.

    SentencePiece learns them from text in which one character stands for each piece.
    """
    pieces = list(dict.fromkeys(piece for run in run_counts for piece in run))
    if not (pieces and max_count):
        return []
    codes = {piece: chr(_FIRST_CODE_POINT + index) for index, piece in enumerate(pieces)}
    rows = {"".join(map(codes.__getitem__, run)): count for run, count in run_counts.items()}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{row}\t{count}" for row, count in rows.items()),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=1 + len(pieces) + max_count,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        split_by_unicode_script=False,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    merges = [merge for merge in processor.id_to_piece(list(range(1, len(processor)))) if merge[1:]]
    # Past the last frequent merge, SentencePiece goes on to pairs that no longer occur.
    merge_counts: Counter[str] = Counter()
    for row, count in rows.items():
        for merge in processor.encode(row, return_type=str):
            merge_counts[merge] += count
    while merges and merge_counts[merges[-1]] < _MIN_PIECE_COUNT:
        merges.pop()
    table = {ord(code): piece for piece, code in codes.items()}
    return list(dict.fromkeys(merge.translate(table) for merge in merges))
