"""The options of `prepare`. Each field is also its command-line flag."""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from fairseq_ext.corpus.readers.options import Pair, ReaderOptions
from fairseq_ext.errors import UserError
from fairseq_ext.flags import REQUIRED, check_minimums, option

# One entry for each use of a flag: a prefix or a file, several of them, or two aligned files.
Corpora = Sequence[Sequence[str]]
Assignments = Sequence[tuple[str, str]]

_MAX_PAIRS = 10_000


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not value:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, value


type _Settings = dict[str, Any]
_CORPORA: _Settings = {"nargs": "+", "action": "append", "metavar": "P"}
_FILES: _Settings = {"nargs": "+", "action": "extend", "metavar": "FILE"}
_FILTER: _Settings = {"group": "splitting and filtering the training corpus"}
_VOCABULARY: _Settings = {"group": "vocabulary"}
_UNIT = _VOCABULARY | {"choices": ("subword", "unigram", "word", "char")}
_SIZE = _VOCABULARY | {"minimum": 1}
_FACTOR: _Settings = {"group": "source factors"}
_ASSIGNMENT = _FACTOR | {"type": _parse_assignment, "action": "append"}


@dataclass(frozen=True, kw_only=True)
class PrepareOptions:
    reader: ReaderOptions  # from the flags of `add_reader_arguments`
    source_lang: str = option(
        REQUIRED,
        "such as en or zh-CN; several, with commas, for a multilingual model",
        aliases=["-s"],
        metavar="LANG",
    )
    target_lang: str = option(REQUIRED, "such as de, or de,fr", aliases=["-t"], metavar="LANG")
    both_directions: bool = option(False, "add the reverse of each pair, for one model of both")
    train: Corpora = option(REQUIRED, "several are joined", aliases=["--trainpref"], **_CORPORA)
    valid: Corpora = option((), "default: held out of --train", aliases=["--validpref"], **_CORPORA)
    test: Corpora = option(
        (), "references are optional; several are numbered", aliases=["--testpref"], **_CORPORA
    )
    source_mono: Sequence[str] = option((), "monolingual source-language text", **_FILES)
    target_mono: Sequence[str] = option((), "monolingual target-language text", **_FILES)
    destdir: Path = option(REQUIRED, "the data directory to write", metavar="DIR")
    overwrite: bool = option(False, "replace an earlier output of prepare")
    seed: int = option(1, "for every random choice", minimum=0)
    workers: int = option(os.process_cpu_count() or 1, "the CPU cores to use", minimum=1)
    multi_sentence_lines: bool | None = option(
        None,
        "whether a line holds several sentences, as in dialogue, so that models translate "
        "whole lines and not sentence by sentence (default: detected from --train)",
    )

    valid_size: int | None = option(None, "default: 5%%, at most 1,000", minimum=0, **_FILTER)
    test_size: int | None = option(None, "hold out a test set too", minimum=0, **_FILTER)
    min_words: int | None = option(None, "drop pairs with a shorter side", minimum=1, **_FILTER)
    max_words: int | None = option(None, "drop pairs with a longer side", minimum=1, **_FILTER)
    max_ratio: float | None = option(
        None, "drop pairs with one side R times too long", metavar="R", **_FILTER
    )
    drop_duplicates: bool = option(False, "keep one of each repeated pair", **_FILTER)
    drop_overlap: bool = option(
        False, "drop pairs that share a sentence with --valid or --test (the default)", **_FILTER
    )
    keep_overlap: bool = option(
        False, "keep them, to train on a benchmark's official training set", **_FILTER
    )
    write_dropped: bool = option(
        False, "list each dropped pair and the reason in DIR/dropped.csv", **_FILTER
    )

    unit: str | None = option(None, "default: subword (BPE)", **_UNIT)
    vocab_size: int | None = option(
        None, "default: by the size of the corpus, or 30,000 words", **_SIZE
    )
    separate_vocab: bool = option(False, "one for each side, instead of a joint one", **_VOCABULARY)
    source_unit: str | None = option(None, "implies --separate-vocab", **_UNIT)
    source_vocab_size: int | None = option(None, "implies --separate-vocab", **_SIZE)
    target_unit: str | None = option(None, "implies --separate-vocab", **_UNIT)
    target_vocab_size: int | None = option(None, "implies --separate-vocab", **_SIZE)
    vocab_from: Path | None = option(
        None, "reuse this directory's, for fine-tuning", metavar="DIR", **_VOCABULARY
    )
    extend_vocab: int | None = option(
        None,
        "with --vocab-from: append missing characters and up to N subwords (default: only for a "
        "language that a multilingual or imported DIR lacks; 0 appends none)",
        minimum=0,
        **_VOCABULARY,
    )

    factors: Sequence[str] = option(
        (),
        "any of pos,case,sentiment,semantic,subword, or a tagger from --user-dir; another name "
        "reads tags from P.NAME",
        type=_parse_names,
        metavar="NAMES",
        **_FACTOR,
    )
    factor: Assignments = option(
        (), "your own tags for train[,valid][,test]", metavar="NAME=FILES", **_ASSIGNMENT
    )
    tagger: Assignments = option(
        (), "spacy:PIPELINE, list:FILE or a plugin's tagger", metavar="NAME=TAGGER", **_ASSIGNMENT
    )
    semantic_classes: int = option(64, "the tags of the semantic factor", minimum=2, **_FACTOR)

    @property
    def pairs(self) -> list[Pair]:
        """Every requested (source, target) direction."""
        sides = _parse_names(self.source_lang), _parse_names(self.target_lang)
        pairs = [(source, target) for source, target in product(*sides) if source != target]
        if self.both_directions:
            pairs += [(target, source) for source, target in pairs]
        return list(dict.fromkeys(pairs))

    @property
    def langs(self) -> tuple[str, ...]:
        """Every language. With one direction, they are its source and its target."""
        return tuple(dict.fromkeys(lang for pair in self.pairs for lang in pair))

    def select_pair(self, pair: Pair) -> PrepareOptions:
        """Return these options for the one direction `pair`."""
        reader = self.reader.select_languages(*pair)
        return replace(
            self, source_lang=pair[0], target_lang=pair[1], both_directions=False, reader=reader
        )

    @property
    def has_joint_vocabulary(self) -> bool:
        sides = self.source_unit, self.target_unit, self.source_vocab_size, self.target_vocab_size
        return not (self.separate_vocab or any(sides))

    def __post_init__(self) -> None:
        check_minimums(self)
        for lang in f"{self.source_lang},{self.target_lang}".split(","):
            if not re.fullmatch(r"\w[\w-]*", lang.strip()):
                raise UserError(f"{lang!r} cannot name a language; use a code such as de or zh-CN")
        if not self.pairs or len(set(map(str.casefold, self.langs))) < len(self.langs):
            raise UserError("--source-lang and --target-lang must differ; try src and tgt")
        if len(self.pairs) > 1:
            self._check_multilingual()
        if self.extend_vocab is not None and not self.vocab_from:
            raise UserError("--extend-vocab needs --vocab-from; otherwise give --vocab-size")
        for split in ("valid", "test"):
            if getattr(self, split) and getattr(self, f"{split}_size") is not None:
                raise UserError(f"give either --{split} or --{split}-size, not both")
        if self.drop_overlap and self.keep_overlap:
            raise UserError("give either --drop-overlap or --keep-overlap, not both")
        if self.vocab_from and (self.unit or self.vocab_size or not self.has_joint_vocabulary):
            raise UserError("--vocab-from determines the units and sizes; omit their flags")
        if self.max_ratio is not None and not self.max_ratio > 1:
            raise UserError(f"--max-ratio must be above 1, not {self.max_ratio}")
        if names := dict(self.factor).keys() & dict(self.tagger).keys():
            raise UserError(f"{min(names)} has both a --factor file and a --tagger; keep one")

    def _check_multilingual(self) -> None:
        if len(self.pairs) > _MAX_PAIRS:
            raise UserError(
                f"-s and -t make {len(self.pairs):,} pairs; the limit is {_MAX_PAIRS:,}"
            )
        if not self.has_joint_vocabulary:
            raise UserError(
                "several language pairs share one vocabulary; omit --separate-vocab and the "
                "--source- and --target- units and sizes"
            )
        if self.factor:
            name = self.factor[0][0]
            raise UserError(
                f"--factor takes the files of one language pair; give --factors {name}, and put "
                f"the tags of each source file P.LANG in P.LANG.{name}"
            )
        for side, langs in zip(("source", "target"), zip(*self.pairs, strict=True), strict=True):
            if getattr(self, f"{side}_mono") and len(set(langs)) > 1:
                raise UserError(f"--{side}-mono needs a single {side} language; omit it")
