"""Encoding of input lines, for fairseq-interactive and the Python interfaces."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from fairseq.data import Dictionary
from fairseq.data.encoders.fastbpe import fastBPE
from fairseq.data.encoders.sentencepiece_bpe import SentencepieceBPE
from fairseq.data.encoders.subword_nmt_bpe import SubwordNMTBPE
from fairseq.models import BaseFairseqModel

from fairseq_ext.corpus import sentences
from fairseq_ext.corpus.cleaning import clean
from fairseq_ext.corpus.factors.factor_set import UserTags
from fairseq_ext.corpus.folder import DataFolder, Parts
from fairseq_ext.corpus.tokenizers import WhitespaceTokenizer
from fairseq_ext.corpus.vocabulary import EOS, SPECIALS, UNK, Vocabulary
from fairseq_ext.models.searcher import get_max_source_length
from fairseq_ext.tasks.dictionary import DirectoryBPE, SegmentedText


class LineEncoder:
    """Splits lines into sentences, and encodes them with the task's text pipeline.

    Args:
        dictionary: The task's source dictionary.
        models: The ensemble, whose `max_positions` limit the length of a part.
        tokenizer: The object of --tokenizer, or None.
        bpe: The object of --bpe, a `DirectoryBPE`, or None if the task built its own.
    """

    def __init__(
        self,
        data_directory: DataFolder,
        dictionary: Dictionary,
        models: Sequence[BaseFairseqModel],
        tokenizer: Any,
        bpe: Any,
    ) -> None:
        self.data_directory = data_directory
        self.dictionary = dictionary
        self.tokenizer = tokenizer
        self.bpe = bpe
        self._reserved_ids = set(data_directory.source.reserved_ids.values())
        self.max_part_tokens = get_max_source_length(models)
        self.max_source_positions = min(model.max_positions()[0] for model in models)

    def encode_lines(
        self,
        lines: Sequence[str],
        encode_fn: Callable[[str], str],
        tags: UserTags,
        split_sentences: bool | None,
    ) -> list[Parts]:
        """Return at least one part for each line. `encode_fn` applies the tokenizer and the BPE.

        `tags` and `split_sentences` are those of `DataFolder.split_lines`.
        """
        if tags or self.data_directory.factors:  # Tagging needs the raw text.
            encoded = self.data_directory.encode_source_within(
                lines, self.max_part_tokens, tags, split_sentences
            )
        else:
            encoded = [self._encode_line(line, encode_fn, split_sentences) for line in lines]
        return [parts or [[EOS]] for parts in encoded]

    def _encode_line(
        self, line: str, encode_fn: Callable[[str], str], split_sentences: bool | None
    ) -> Parts:
        is_raw = self._is_raw(line)
        if self.data_directory.manifest:  # `prepare` normalized the training text.
            line = clean(line)
        texts = [line]
        if split_sentences or (split_sentences is None and is_raw):
            line_sentences = sentences.split_sentences(line, self.data_directory.source_lang)
            if len(line_sentences) > 1 and (
                split_sentences or not self.data_directory.multi_sentence_lines
            ):
                texts = line_sentences
        # Tokenized text stays whole wherever fairseq can translate it whole.
        max_tokens = self.max_part_tokens if is_raw else self.max_source_positions
        return [part for text in texts for part in self._encode_text(encode_fn(text), max_tokens)]

    def _encode_text(self, symbols: str, max_tokens: int) -> Parts:
        """Return fairseq's ids of `symbols`, in several parts if they exceed `max_tokens`."""
        ids = self.dictionary.encode_line(symbols, add_if_not_exist=False).tolist()
        if reserved_ids := self._reserved_ids.intersection(ids):  # Text cannot select a language.
            ids = [UNK if token in reserved_ids else token for token in ids]
        if ids != [EOS]:  # A blank line stays blank.
            ids = self.data_directory.add_source_template(ids)
        if len(ids) <= max_tokens:
            return [ids]
        if isinstance(symbols, SegmentedText):
            return self.data_directory.encode_parts(
                [clean(symbols.raw_text)], self.max_part_tokens
            )[0]
        return self._tokenized_directory.encode_parts([clean(symbols)], self.max_part_tokens)[0]

    def _is_raw(self, line: str) -> bool:
        """Return whether `line` is raw text, for a BPE whose training data can be read as text."""
        if type(self.bpe) is DirectoryBPE and self.bpe.source.takes_raw_text:
            return self.bpe.is_raw(line)
        if type(self.bpe) in (DirectoryBPE, SubwordNMTBPE, fastBPE):  # These take tokenized text.
            return self.tokenizer is not None
        return type(self.bpe) is SentencepieceBPE

    @cached_property
    def _tokenized_directory(self) -> DataFolder:
        """The data directory, with a source vocabulary that takes tokenized text."""
        directory = copy.copy(self.data_directory)
        directory.source = Vocabulary(
            directory.source.symbols[len(SPECIALS) :],
            WhitespaceTokenizer(),
            directory.source.reserved_symbols,
        )
        return directory
