"""Conversion of token probabilities and attention into word confidences and alignment."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import regex

from fairseq_ext.corpus.folder import DataFolder, get_dictionary_path
from fairseq_ext.corpus.vocabulary import EOS, SPECIALS, UNK, Vocabulary
from fairseq_ext.corpus.words import Span, find_whitespace_spans, is_unspaced
from fairseq_ext.inference.engine import DecodedSequence
from fairseq_ext.inference.results import Word

# Punctuation inside a word belongs to it, as in "don't" or the Wixarika "uk+xi".
_WORD = regex.compile(r"\w(?:.*\w)?|\X")
_GRAPHEME = regex.compile(r"\X")


class TokenGroup(NamedTuple):
    """A word: its characters in the text, and its consecutive tokens."""

    span: Span
    tokens: slice


class SourcePart(NamedTuple):
    """A separately translated part of a line."""

    words: list[TokenGroup]  # spans in the line, and token indices that count the source prefix
    unseen_symbols: list[str]


def group_tokens(text: str, token_spans: Sequence[Span]) -> list[TokenGroup]:
    """Divide tokens into the words of `text`. A token that covers several words joins them.

    A token of `token_spans` without characters, such as a lone ▁, belongs to the next word.
    """
    word_spans = []
    for start, end in find_whitespace_spans(text):
        pattern = _GRAPHEME if is_unspaced(text[start:end]) else _WORD
        word_spans += [match.span() for match in pattern.finditer(text, start, end)]
    if not word_spans:
        return []
    word_ends = [end for _, end in word_spans[:-1]]
    groups: list[TokenGroup] = []
    for index, (start, end) in enumerate(token_spans):
        word_start = word_spans[bisect_right(word_ends, start)][0]
        word_end = word_spans[bisect_right(word_ends, max(start, end - 1))][1]
        first_token = index
        if groups and word_start < groups[-1].span[1]:
            previous = groups.pop()
            word_start = previous.span[0]
            word_end = max(word_end, previous.span[1])
            first_token = previous.tokens.start
        groups.append(TokenGroup((word_start, word_end), slice(first_token, index + 1)))
    return groups


def locate_decoded_tokens(vocabulary: Vocabulary, tokens: Sequence[int], text: str) -> list[Span]:
    """Return the characters that each of `tokens` adds to `text`, which is their decoding.

    Decoding each prefix works with any tokenizer, including those that split characters into bytes.
    """
    spans = []
    start = 0
    for count in range(1, len(tokens) + 1):
        prefix = vocabulary.decode(tokens[:count])
        end = len(prefix)
        if not text.startswith(prefix):  # It ends inside a character.
            end = sum(takewhile(bool, map(str.__eq__, prefix, text, strict=False)))
        end = max(start, end)
        spans.append((start, end))
        start = end
    return spans


def describe_words(
    vocabulary: Vocabulary, sequence: DecodedSequence, source: SourcePart, offset: int
) -> list[Word]:
    """Return the words of `sequence`, whose text starts at `offset` in the line's translation."""
    if sequence.log_probs is None:
        return []
    text = sequence.text
    token_spans = locate_decoded_tokens(vocabulary, sequence.tokens, text)
    weights = None
    if sequence.attention is not None and source.words:
        weights = _compute_alignment_weights(sequence.attention, source.words)
    words = []
    for (start, end), tokens in group_tokens(text, token_spans):
        confidence = math.exp(min(0, sum(sequence.log_probs[tokens])))
        span = None if weights is None else source.words[weights[tokens].sum(0).argmax()].span
        words.append(Word(text[start:end], offset + start, offset + end, confidence, span))
    return words


def _compute_alignment_weights(attention: np.ndarray, words: Sequence[TokenGroup]) -> np.ndarray:
    """Return the weights [target tokens, source `words`], given `attention` to source tokens.

    A long or rare word draws attention from the whole translation. So each weight is the geometric
    mean of the attention to a word and of the token's share in all attention to that word.
    """
    starts = [word.tokens.start for word in words]
    weights = np.add.reduceat(attention[:, : words[-1].tokens.stop], starts, 1, dtype=np.float64)
    totals = weights.sum(0).clip(min=np.finfo(np.float64).tiny)
    return weights / np.sqrt(totals)


class SourceAnalyzer:
    """Finds the words and the unseen symbols of sources in the direction of `directory`."""

    def __init__(self, directory: DataFolder) -> None:
        self._vocabulary = directory.source
        self._prefix_length = len(directory.source_prefix)
        self._template_length = len(directory.add_source_template([EOS]))
        self._unseen_ids = _read_unseen_ids(directory)

    def describe_parts(
        self, sentence: str, parts: Sequence[Sequence[int]], offset: int
    ) -> list[SourcePart]:
        """Describe the encoded `parts` of `sentence`, which starts at `offset` in its line."""
        token_spans = self._vocabulary.find_token_spans(sentence)
        results = []
        first_token = 0
        for part in parts:
            token_count = len(part) - self._template_length
            spans = token_spans[first_token : first_token + token_count]
            first_token += token_count
            part_start, part_end = (spans[0][0], spans[-1][1]) if spans else (0, 0)
            text = sentence[part_start:part_end]
            spans = [(start - part_start, end - part_start) for start, end in spans]
            shift = offset + part_start
            words = [
                TokenGroup(
                    (start + shift, end + shift),
                    slice(tokens.start + self._prefix_length, tokens.stop + self._prefix_length),
                )
                for (start, end), tokens in group_tokens(text, spans)
            ]
            ids = part[self._prefix_length :]
            results.append(SourcePart(words, self._find_unseen_symbols(text, ids, spans)))
        return results

    def _find_unseen_symbols(self, text: str, ids: Sequence[int], spans: list[Span]) -> list[str]:
        symbols = (
            # A byte token before the last of its character may have an empty span.
            text[start : max(end, start + 1)].strip()
            for packed_id, (start, end) in zip(ids, spans, strict=False)
            if packed_id % len(self._vocabulary) in self._unseen_ids
        )
        return list(filter(None, symbols))


def _read_unseen_ids(directory: DataFolder) -> set[int]:
    """Return UNK and the ids whose count in the source dictionary is 0, if it has counts."""
    path = get_dictionary_path(directory.path, directory.source_lang)
    lines = path.read_bytes().rstrip().split(b"\n")
    counts = [int(line.replace(b" #fairseq:overwrite", b"").split()[-1]) for line in lines]
    if not any(counts):
        return {UNK}
    return {UNK, *(np.flatnonzero(np.equal(counts, 0)) + len(SPECIALS)).tolist()}
