"""Select the tagger of each factor, and learn the word lists that depend on the training text."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.factors import lexicons, taggers
from fairseq_ext.corpus.factors.factor_set import Factor, read_factors
from fairseq_ext.corpus.factors.taggers import UNKNOWN_TAG, USER_TAGS_METHOD
from fairseq_ext.corpus.manifest import Manifest
from fairseq_ext.corpus.readers.word_lists import NEUTRAL, read_word_list
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing.options import PrepareOptions
from fairseq_ext.preprocessing.split_files import SplitFiles
from fairseq_ext.preprocessing.vocabulary_builder import sample_batches
from fairseq_ext.utils.progress import show_progress
from fairseq_ext.utils.text_io import Encodings

BUILT_IN_FACTORS = ("pos", "case", "sentiment", "semantic", "subword")

# Temporary methods of the word lists that `learn_word_lists` has yet to fill.
_CLUSTERED = "list:clustered"
_PROJECTED = "list:projected"
_SAMPLE_BYTES = 12 << 20


def select_factors(options: PrepareOptions) -> list[Factor]:
    """Return the factors that `options` request, and fail on errors before any corpus is read.

    A factor of --vocab-from is kept unchanged, since checkpoints depend on its table.
    """
    inherited = {factor.name: factor for factor in _read_inherited_factors(options)}
    tagger_flags = dict(options.tagger)
    tag_files = dict(options.factor)
    factors = []
    for name in dict.fromkeys([*(options.factors or inherited), *tagger_flags, *tag_files]):
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name in options.langs:
            raise UserError(
                f"{name!r} cannot name a factor; use letters, digits and _, but no language code"
            )
        has_file = name in tag_files
        if name in tagger_flags:
            factor = _parse_tagger_flag(name, tagger_flags[name], options.reader.encoding)
        elif name in inherited and (inherited[name].method == USER_TAGS_METHOD or not has_file):
            factor = inherited[name]
        elif not has_file and taggers.is_plugin_tagger(name):
            factor = Factor(name, name, fixed=False)
        elif not has_file and name in BUILT_IN_FACTORS:
            factor = _create_shared_factor(name, options.pairs)
        else:
            factor = Factor(name, USER_TAGS_METHOD, fixed=False)
        for lang in dict(options.pairs):
            factor.build_tagger(lang)  # It fails if a library or a model is missing.
        factors.append(factor)
    return factors


def learn_word_lists(
    factors: Sequence[Factor], trains: Sequence[SplitFiles], options: PrepareOptions
) -> list[Factor]:
    """Return `factors` with word lists learned from a bounded sample of all of `trains`."""
    sizes = (max(train.get_path(lang).stat().st_size for lang in train.langs) for train in trains)
    fraction = _SAMPLE_BYTES / sum(sizes)

    def sample_words(side: int) -> list[list[str]]:
        return [
            [sys.intern(word.lower()) for word in taggers.Sentence(line, train.langs[side]).words]
            for train in trains
            for lines in sample_batches(train.get_path(train.langs[side]), fraction, options.seed)
            for line in lines
        ]

    def learn_word_list(factor: Factor) -> Factor:
        if factor.method not in (_CLUSTERED, _PROJECTED):
            return factor
        with show_progress(f"learning the {factor.name} classes"):
            sources = sample_words(0)
            if factor.method == _CLUSTERED:
                words = lexicons.cluster_words(sources, options.semantic_classes, options.seed)
            else:
                targets = sample_words(1)
                words = lexicons.project_lexicon(sources, targets, factor.words)
        return _create_list_factor(factor.name, words, factor.default)

    return list(map(learn_word_list, factors))


def _read_inherited_factors(options: PrepareOptions) -> list[Factor]:
    """Return the factors of --vocab-from, if they are for this source language."""
    if options.vocab_from is None or (manifest := Manifest.read(options.vocab_from)) is None:
        return []
    is_same_language = any(
        languages.score_code(lang, manifest.source_lang) for lang in dict(options.pairs)
    )
    # A multilingual model has the same factors for every source language.
    return read_factors(options.vocab_from) if is_same_language or len(manifest.pairs) > 1 else []


def _create_shared_factor(name: str, pairs: Sequence[tuple[str, str]]) -> Factor:
    """Return the built-in factor `name`, which must have one tagger for all of `pairs`."""
    factor = _create_built_in_factor(name, pairs[0])
    for pair in pairs[1:]:
        if _create_built_in_factor(name, pair).method != factor.method:
            raise UserError(
                f"factor {name} has no common tagger for {pairs[0][0]} and {pair[0]}; choose one "
                f"with --tagger {name}=TAGGER"
            )
    return factor


def _create_built_in_factor(name: str, langs: tuple[str, str]) -> Factor:
    source, target = (languages.parse_code(lang).base for lang in langs)
    match name:
        case "case":
            return Factor(name, "case", list(taggers.CASE_TAGS))
        case "subword":
            return Factor(name, "subword", list(taggers.POSITION_TAGS))
        case "semantic":
            return Factor(name, _CLUSTERED)
        case "pos" if source in taggers.HANTA_MODELS:
            return Factor(name, "hanta", fixed=False)
        case "pos" if source == "zh":
            return Factor(name, "jieba", fixed=False)
        case "sentiment" if "en" in (source, target):
            vader = _create_list_factor(name, lexicons.load_vader_lexicon(), NEUTRAL)
            return vader if source == "en" else replace(vader, method=_PROJECTED)
    supported = "en and any language paired with it; choose"
    if name == "pos":
        supported = f"{', '.join(taggers.HANTA_MODELS)} and zh; choose --tagger pos=spacy:PIPELINE,"
    raise UserError(
        f"factor {name} has no tagger for {langs[0]}, only for {supported} a word list with "
        f"--tagger {name}=list:FILE, or your own tags with --factor {name}=FILE"
    )


def _parse_tagger_flag(name: str, method: str, encoding: Encodings) -> Factor:
    """Return the factor that --tagger `name`=`method` describes."""
    factor = Factor(name, method, fixed=False)
    path = Path(factor.argument).expanduser()
    if factor.tagger_name == "list" and factor.argument:
        words = read_word_list(path, encoding, name)
        return _create_list_factor(name, words, NEUTRAL if name == "sentiment" else UNKNOWN_TAG)
    if factor.tagger_name == "spacy" and factor.argument:
        if path.is_dir() or "/" in factor.argument:
            factor.bundle_pipeline(path)
    elif not taggers.is_plugin_tagger(factor.tagger_name):
        raise UserError(
            f"--tagger {name}={method}: write {name}=spacy:PIPELINE or {name}=list:FILE, or pass "
            f"the --user-dir that registers the tagger {factor.tagger_name}"
        )
    return factor


def _create_list_factor(name: str, words: dict[str, str], default: str) -> Factor:
    return Factor(name, "list", sorted({*words.values(), default} - {UNKNOWN_TAG}), words, default)
