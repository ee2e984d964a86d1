"""Tokenizers, which convert text into the symbols of a dictionary and back.

In a symbol, ▁ stands for the space before a word, as in SentencePiece. A literal ▁ in the text is
encoded as three byte tokens.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import sentencepiece
lazy import tokenizers

from fairseq_ext.corpus import tokenizer_editing
from fairseq_ext.corpus.words import Span, find_word_spans
from fairseq_ext.errors import UserError

TOKENIZER_JSON = "tokenizer.json"
WORD_START = "▁"
_BYTE_LEVEL_SPACE = "Ġ"  # The alphabet of byte-level BPE has no ▁, so the two are interchangeable.
_WORD_START_BYTES = [f"<0x{byte:02X}>" for byte in WORD_START.encode()]
# Normalized text never contains this character, so it can replace a literal ▁ in SentencePiece.
_PLACEHOLDER = "\x1f"
_PLACEHOLDER_BYTE = "<0x1F>"
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_MIN_THREADED_BATCH_SIZE = 32


class Tokenizer(ABC):
    # Whether tokenizing each space-separated word alone equals tokenizing the sentence.
    splits_at_spaces = True

    @abstractmethod
    def tokenize(self, text: str) -> list[tuple[str, Span]]:
        """Return each symbol of `text` with its character span."""

    def tokenize_batch(self, texts: list[str], threads: int = 1) -> list[list[str]]:
        return [[symbol for symbol, _ in self.tokenize(text)] for text in texts]

    def join(self, symbols: Iterable[str]) -> str:
        symbols = list(symbols)
        text = "".join(symbols)
        if "<0x" not in text:
            return text.replace(WORD_START, " ")
        data = b"".join(
            bytes.fromhex(byte[1])
            if (byte := _BYTE.fullmatch(symbol))
            else symbol.replace(WORD_START, " ").encode()
            for symbol in symbols
        )
        # A model may stop in the middle of a character.
        return data.decode(errors="replace")


class WhitespaceTokenizer(Tokenizer):
    """Splits text that is already tokenized, as `fairseq-preprocess` expects."""

    def tokenize(self, text: str) -> list[tuple[str, Span]]:
        return [(text, (0, len(text)))]

    def join(self, symbols: Iterable[str]) -> str:
        return " ".join(symbols)


class WordTokenizer(Tokenizer):
    """Splits text into words and punctuation marks, reversibly."""

    def __init__(self, lang: str) -> None:
        self.lang = lang

    def tokenize(self, text: str) -> list[tuple[str, Span]]:
        tokens = []
        for start, end in find_word_spans(text, self.lang):
            space = WORD_START if start == 0 else ""
            word = text[start:end]
            symbols = [*space, *_WORD_START_BYTES] if word == WORD_START else [space + word]
            tokens += [(symbol, (start, end)) for symbol in symbols]
        return tokens

    def join(self, symbols: Iterable[str]) -> str:
        # <unk> has no word-start marker, so assume one.
        return super().join(
            f"{WORD_START}<unk>" if symbol == "<unk>" else symbol for symbol in symbols
        )


class SubwordTokenizer(Tokenizer):
    """A tokenizer defined by a file, whose content is `model`."""

    model: bytes

    @property
    @abstractmethod
    def pieces(self) -> list[str]:
        """The symbols of the model, in the order of its own ids."""

    @abstractmethod
    def normalize(self, text: str) -> str:
        """Return the characters that the model segments for `text`, such as its NFKC form."""

    @abstractmethod
    def add_pieces(self, pieces: Sequence[str]) -> SubwordTokenizer:
        """Return a tokenizer that also has `pieces`, in descending priority.

        Each piece is one character, or the concatenation of two existing or earlier pieces.
        """

    @abstractmethod
    def keep_pieces(self, pieces: Collection[str]) -> SubwordTokenizer:
        """Return a tokenizer with only `pieces`, their intermediate merges and all characters.

        Text that was tokenized into `pieces` keeps its symbols. Other text gets shorter ones.
        """


class SentencePieceTokenizer(SubwordTokenizer):
    """Splits text into subwords or characters with SentencePiece (Kudo and Richardson 2018)."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self._has_byte_fallback = processor.is_byte(processor.piece_to_id(_PLACEHOLDER_BYTE))
        # An external model may have pieces that cross spaces, or no ▁ before the first word.
        self.splits_at_spaces = processor.encode("a a") == 2 * processor.encode("a") and not any(
            WORD_START in piece.lstrip(WORD_START) for piece in self.pieces
        )

    @cached_property
    def pieces(self) -> list[str]:
        return self._processor.id_to_piece(list(range(len(self._processor))))

    def normalize(self, text: str) -> str:
        return self._processor.normalize(text)

    def add_pieces(self, pieces: Sequence[str]) -> SentencePieceTokenizer:
        model = tokenizer_editing.add_sentencepiece_pieces(self.model, pieces)
        return SentencePieceTokenizer(model)

    def keep_pieces(self, pieces: Collection[str]) -> SentencePieceTokenizer:
        model = tokenizer_editing.trim_sentencepiece_model(self.model, pieces)
        return SentencePieceTokenizer(model)

    def tokenize(self, text: str) -> list[tuple[str, Span]]:
        if self._has_byte_fallback:
            text = text.replace(WORD_START, _PLACEHOLDER)
        encoded = self._processor.encode(text, return_type="offset_mapping")
        return [
            (symbol, span)
            for piece, span in zip(encoded["pieces"], encoded["offsets"], strict=True)
            for symbol in (_WORD_START_BYTES if piece == _PLACEHOLDER_BYTE else [piece])
        ]

    def tokenize_batch(self, texts: list[str], threads: int = 1) -> list[list[str]]:
        encode = self._processor.encode
        # A call with a list starts threads, which is slower than tokenizing a few words.
        if len(texts) < _MIN_THREADED_BATCH_SIZE:
            results = [encode(text, return_type=str) for text in texts]
        else:
            results = encode(texts, return_type=str, num_threads=threads)
        for index, text in enumerate(texts):
            if WORD_START in text:
                results[index] = [symbol for symbol, _ in self.tokenize(text)]
        return results


class JsonTokenizer(SubwordTokenizer):
    """Runs the normalizer and model of a Hugging Face `tokenizer.json`, without its template."""

    # Byte-level BPE does not mark the first word, and a normalizer may add or remove spaces.
    splits_at_spaces = False

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._backend = tokenizers.Tokenizer.from_buffer(model)
        self.is_byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)

    @cached_property
    def pieces(self) -> list[str]:
        token_ids = self._backend.get_vocab()
        return [self.to_symbol(token) for token in sorted(token_ids, key=token_ids.__getitem__)]

    def normalize(self, text: str) -> str:
        if normalizer := self._backend.normalizer:
            text = normalizer.normalize_str(text)
        if pre_tokenizer := self._backend.pre_tokenizer:
            text = "".join(word for word, _ in pre_tokenizer.pre_tokenize_str(text))
        return self.to_symbol(text)

    def add_pieces(self, pieces: Sequence[str]) -> JsonTokenizer:
        tokens = list(map(self.to_token, pieces))
        return JsonTokenizer(tokenizer_editing.add_json_tokens(self.model, tokens))

    def keep_pieces(self, pieces: Collection[str]) -> JsonTokenizer:
        tokens = list(map(self.to_token, pieces))
        return JsonTokenizer(tokenizer_editing.trim_json_tokenizer(self.model, tokens))

    def to_symbol(self, token: str) -> str:
        """Return the dictionary symbol of a `token` as tokenizer.json spells it."""
        return token.replace(_BYTE_LEVEL_SPACE, WORD_START) if self.is_byte_level else token

    def to_token(self, symbol: str) -> str:
        """Return the spelling in tokenizer.json of the dictionary's `symbol`."""
        return symbol.replace(WORD_START, _BYTE_LEVEL_SPACE) if self.is_byte_level else symbol

    def tokenize(self, text: str) -> list[tuple[str, Span]]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        tokens = []
        for token, (start, end) in zip(encoding.tokens, encoding.offsets, strict=True):
            # A word's first token includes the space before it, which is not part of the word.
            word_start = start + 1 if text[start:end].startswith(" ") else start
            tokens.append((self.to_symbol(token), (word_start, end)))
        return tokens

    def join(self, symbols: Iterable[str]) -> str:
        if self.is_byte_level:
            return self._backend.decoder.decode(list(map(self.to_token, symbols)))
        return super().join(symbols)


def load_subword_tokenizer(path: Path) -> SubwordTokenizer:
    """Load the `tokenizer.json` or SentencePiece model at `path`, or raise `UserError`."""
    is_json = path.suffix == ".json"
    try:
        model = path.read_bytes()
        return JsonTokenizer(model) if is_json else SentencePieceTokenizer(model)
    except OSError, RuntimeError, ValueError:
        kind = "a Hugging Face tokenizer" if is_json else "a SentencePiece model"
        raise UserError(f"{path} is missing or is not {kind}; restore it") from None
