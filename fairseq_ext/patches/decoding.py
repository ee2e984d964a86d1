"""Fixes for how fairseq-generate and fairseq-interactive read, search, print and score."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import batched, chain
from typing import Any
from unittest import mock

import torch
from fairseq import scoring, sequence_generator
from fairseq.data import data_utils
from fairseq.data.encoders.sentencepiece_bpe import SentencepieceBPE
from fairseq.ngram_repeat_block import NGramRepeatBlock
from sacrebleu.metrics import BLEU, BLEUScore
from torch import Tensor

from fairseq_ext.corpus.cleaning import clean
from fairseq_ext.corpus.words import join_sentences
from fairseq_ext.patches import hub
from fairseq_ext.patches.patching import wrap
from fairseq_ext.tasks.dictionary import Symbols, TextDictionary, compute_bleu
from fairseq_ext.utils.text_io import format_path, read_chunks, split_lines

_BYTE_PIECES = re.compile(r"<0x[0-9A-F]{2}>(?: <0x[0-9A-F]{2}>)*")


def _join_pieces(pieces: str, join: Callable[[str], str]) -> str:
    """Join SentencePiece `pieces` with `join`, and decode each run of byte pieces as UTF-8."""
    runs = (bytes.fromhex(re.sub(r"<0x|>", "", run)) for run in _BYTE_PIECES.findall(pieces))
    # A placeholder hides the decoded bytes, which may be a literal ▁, from `join`.
    first, *rest = join(_BYTE_PIECES.sub("\0", pieces)).split("\0")
    decoded = (run.decode(errors="replace") + text for run, text in zip(runs, rest, strict=False))
    return clean(first + "".join(decoded)) if rest else first


class _DecodedText(str):
    """Text whose SentencePiece pieces are joined already."""


def remove_byte_pieces(original: Callable, sentence: str, symbol: str | None) -> str:
    """Decode byte pieces for --remove-bpe sentencepiece. fairseq leaves `<0xE4>` in the text."""
    if symbol != "sentencepiece":
        return original(sentence, symbol)
    return _DecodedText(_decode_pieces(sentence, partial(original, symbol=symbol)))


def decode_byte_pieces(original: Callable, bpe: SentencepieceBPE, pieces: str) -> str:
    """Decode the pieces of --bpe sentencepiece once, byte pieces included.

    fairseq leaves `<0xE4>` in the text, and after --remove-bpe it deletes every space.
    """
    if isinstance(pieces, _DecodedText):
        return str(pieces)
    return _decode_pieces(pieces, partial(original, bpe))


def _decode_pieces(pieces: str, join: Callable[[str], str]) -> str:
    """Convert `pieces` to text with `join`, sentence by sentence if they are a divided line's."""
    parts = pieces.parts if isinstance(pieces, Symbols) else [pieces]
    return join_sentences(_join_pieces(part, join) for part in parts)


class TextScorer(scoring.BaseScorer):
    """sacreBLEU on plain text, against the raw references if the data directory stores them."""

    def __init__(self, dictionary: TextDictionary, tokenize: str, lowercase: bool) -> None:
        super().__init__(None)
        self.dictionary = dictionary
        self.bleu = BLEU(lowercase, force=True, tokenize=tokenize)

    def _compute_bleu(self) -> BLEUScore:
        has_raw_references = len(self.dictionary.references) == len(self.ref)
        references = self.dictionary.references if has_raw_references else self.ref
        return compute_bleu(self.bleu, self.pred, references)

    def score(self) -> float:
        return self._compute_bleu().score

    def result_string(self) -> str:
        return f"{self._compute_bleu()} {self.bleu.get_signature()}"


def score_plain_text(original: Callable, choice: Any, dictionary: Any) -> Any:
    """Score the output for a prepared directory as plain text.

    fairseq's BLEU counts subwords, against references rebuilt from ids, `<unk>` and all.
    """
    name = getattr(choice, "_name", choice)
    if (
        name not in ("bleu", "sacrebleu")
        or not getattr(dictionary, "prints_plain_text", False)
        or getattr(choice, "sacrebleu_char_level", False)
    ):
        return original(choice, dictionary)
    tokenize = str(getattr(choice, "sacrebleu_tokenizer", "13a"))
    if tokenize == "13a":
        tokenize = dictionary.bleu_tokenizer
    return TextScorer(dictionary, tokenize, getattr(choice, "sacrebleu_lowercase", False))


def read_whole_lines(original: Callable, path: str, size: int) -> Iterator[list[str]]:
    """Yield lists of `size` lines. fairseq splits at a lone CR and keeps a byte-order mark."""
    lines = chain.from_iterable(split_lines(read_chunks(path), format_path(path)))
    for batch in batched(lines, size, strict=False):
        yield [line.replace("\r", " ").strip() for line in batch]


@contextmanager
def patch_interactive(command: Any) -> Iterator[None]:
    """Apply `read_whole_lines` to fairseq-interactive, and tell its task when the input ends.

    `command` is the module of the running command. Any other command is left unchanged.
    """
    if not hasattr(command, "buffered_read"):
        yield
        return
    wrap(command, "buffered_read", read_whole_lines)
    task = None
    make_batches = command.make_batches

    def record_task(lines: list[str], cfg: Any, batch_task: Any, *args: Any) -> Any:
        nonlocal task
        task = batch_task
        return make_batches(lines, cfg, task, *args)

    with mock.patch.object(command, "make_batches", record_task):
        yield
    if end_input := getattr(task, "end_interactive_input", None):
        end_input()


class PrefixNGramRepeatBlock(NGramRepeatBlock):
    """fairseq's n-gram blocker, with a CPU implementation that reads only generated tokens."""

    def _no_repeat_ngram(
        self, tokens: Tensor, lprobs: Tensor, bsz: int, beam_size: int, step: int
    ) -> Tensor:
        """Set `lprobs` [N, V] to -inf where a token would repeat an n-gram of `tokens` [N, T]."""
        if step >= self.no_repeat_ngram_size:
            ngrams = tokens[:, 1 : step + 1].unfold(1, self.no_repeat_ngram_size, 1)
            matches = (ngrams[:, :, :-1] == ngrams[:, -1:, 1:]).all(2)
            lprobs[matches.nonzero()[:, 0], ngrams[:, :, -1][matches]] = -torch.inf
        return lprobs


def block_repeated_ngrams(original: Callable, *args: Any, **kwargs: Any) -> NGramRepeatBlock:
    """Make --no-repeat-ngram-size take effect in fairseq's own search.

    Without its CUDA extension, fairseq reads the last n-gram from the padding of its buffer.
    """
    return PrefixNGramRepeatBlock(*args, **kwargs)


def install_hooks() -> None:
    wrap(data_utils, "post_process", remove_byte_pieces)
    wrap(SentencepieceBPE, "decode", decode_byte_pieces)
    wrap(scoring, "build_scorer", score_plain_text)
    wrap(sequence_generator, "NGramRepeatBlock", block_repeated_ngrams)
    hub.install_hooks()
