"""fairseq's dictionary and BPE interface, backed by a data directory's vocabulary."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from fairseq.data import Dictionary, data_utils
from sacrebleu.metrics import BLEU, BLEUScore
from torch import Tensor

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.tokenizers import WORD_START
from fairseq_ext.corpus.vocabulary import EOS, Vocabulary
from fairseq_ext.corpus.words import is_unspaced, join_sentences
from fairseq_ext.metrics.tokenizers import select_tokenizer


class Symbols(str):
    """Symbols joined by spaces, as opposed to text that --remove-bpe has already restored."""

    dictionary: TextDictionary
    parts: list[str]  # the same symbols, with one string for each part of a divided line

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Pickle and copy as a plain string, without the dictionary."""
        return str, (str(self),)


class SegmentedText(str):
    """The source symbols of `raw_text`, which a `TextDictionary` segments in its own language.

    fairseq-interactive applies one BPE to both sources and target constraints.
    """

    raw_text: str


class TextDictionary(Dictionary):
    """A `Dictionary` that knows the tokenizer of its language, after `attach_vocabulary`."""

    vocabulary: Vocabulary
    lang: str
    prints_plain_text: bool  # False where fairseq's commands print what plain fairseq does
    # The references of the sentences that fairseq-generate has decoded, in that order. Its scorer
    # is given nothing but this dictionary.
    references: list[str]

    def string(self, tensor: Any, bpe_symbol: str | None = None, *args: Any, **kwargs: Any) -> str:
        if torch.is_tensor(tensor) and tensor.ndim > 1:
            return super().string(tensor, bpe_symbol, *args, **kwargs)
        if torch.is_tensor(tensor):
            # A list iterates much faster. The modulo removes the factors from a packed id.
            tensor = (tensor % len(self)).tolist()
        ids = list(tensor)
        symbols = Symbols(super().string(ids, None, *args, **kwargs))
        symbols.dictionary = self
        symbols.parts = [str(symbols)]
        if EOS in ids[:-1]:
            runs = [list(run) for is_eos, run in groupby(ids, EOS.__eq__) if not is_eos]
            symbols.parts = [Dictionary.string(self, run, None, *args, **kwargs) for run in runs]
        text = data_utils.post_process(symbols, bpe_symbol)
        # A --remove-bpe of another style than the vocabulary's leaves symbols to be joined.
        return symbols if bpe_symbol != "sentencepiece" and text == symbols else text

    def encode_line(self, line: str, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(line, SegmentedText):
            return super().encode_line(line, *args, **kwargs)
        (ids,) = self.vocabulary.encode([line.raw_text])
        if args or kwargs.keys() - {"add_if_not_exist"}:
            symbols = [self.vocabulary.symbols[index] for index in ids[:-1]]
            is_constraint = kwargs.get("append_eos") is False
            if is_constraint and is_unspaced(line.raw_text[:1]):
                symbols[0] = self._remove_leading_space(symbols[0])
            return super().encode_line(" ".join(symbols), *args, **kwargs)
        return torch.tensor(ids, dtype=torch.int)

    def _remove_leading_space(self, symbol: str) -> str:
        """Return `symbol` without its word-start mark, if the dictionary has that form."""
        bare_symbol = symbol.removeprefix(WORD_START)
        return bare_symbol if not bare_symbol or bare_symbol in self else symbol

    @property
    def subword_style(self) -> str | None:
        return self.vocabulary.subword_style

    @cached_property
    def bleu_tokenizer(self) -> str:
        return select_tokenizer(self.lang, self.symbols[self.nspecial :])


def attach_vocabulary(
    dictionary: Dictionary, vocabulary: Vocabulary, lang: str, is_prepared: bool
) -> None:
    """Make `dictionary` a `TextDictionary` of `vocabulary`, keeping a user's overridden methods.

    Args:
        dictionary: The result of the task's `load_dictionary`.
        vocabulary: The same symbols with their tokenizer.
        lang: The language code.
        is_prepared: Whether the data directory has a manifest.
    """
    if type(dictionary) is Dictionary:
        dictionary.__class__ = TextDictionary
    elif not isinstance(dictionary, TextDictionary):
        user_class = type(dictionary)
        dictionary.__class__ = type(user_class.__name__, (user_class, TextDictionary), {})
    dictionary.vocabulary = vocabulary
    dictionary.lang = lang
    dictionary.prints_plain_text = is_prepared and vocabulary.takes_raw_text
    dictionary.references = []


class DirectoryBPE:
    """The data directory's own tokenizer, which fairseq's commands use without --bpe.

    In a `fairseq-preprocess` directory it changes nothing, as in fairseq, until it is given raw
    text that the directory's SentencePiece model has to segment.
    """

    def __init__(self, directory: DataFolder) -> None:
        self.source = directory.source
        self.is_prepared = directory.manifest is not None
        self._has_raw_input = False

    def is_raw(self, text: str) -> bool:
        """Return whether `text` needs segmenting, as opposed to the output of `spm_encode`."""
        return self.source.takes_raw_text and (self.is_prepared or not text.startswith(WORD_START))

    def encode(self, text: str) -> str:
        """Return the source symbols of `text`, joined by spaces."""
        if not (text and self.is_raw(text)):
            return text
        self._has_raw_input = True
        (ids,) = self.source.encode([text])
        segmented = SegmentedText(" ".join(self.source.symbols[index] for index in ids[:-1]))
        segmented.raw_text = text
        return segmented

    def decode(self, text: str) -> str:
        """Return the result of `TextDictionary.string` as plain text, where that is expected."""
        if not isinstance(text, Symbols):
            return text
        vocabulary = text.dictionary.vocabulary
        if vocabulary.takes_raw_text and (self.is_prepared or self._has_raw_input):
            return join_sentences(map(vocabulary.join, text.parts))
        return str(text)


def compute_bleu(metric: BLEU, outputs: Sequence[str], references: Sequence[str]) -> BLEUScore:
    """Return the corpus score of `outputs` by `metric`, skipping each with a blank reference."""
    indices = [index for index, reference in enumerate(references) if reference.strip()]
    # sacreBLEU rejects an empty corpus. One empty pair has the same statistics: all zero.
    scored_outputs = [outputs[index] for index in indices] or [""]
    scored_references = [references[index] for index in indices] or [""]
    return metric.corpus_score(scored_outputs, [scored_references])
