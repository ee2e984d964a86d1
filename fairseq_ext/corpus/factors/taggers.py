"""The tagger registry and the built-in taggers. A tagger gives one tag to each word."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.words import Span, find_word_spans, import_tagger, locate_parts
from fairseq_ext.errors import UserError

if TYPE_CHECKING:
    from fairseq_ext.corpus.factors.factor_set import Factor

HANTA_MODELS = {"en": "morphmodel_en.pgz", "de": "morphmodel_ger.pgz", "nl": "morphmodel_dutch.pgz"}
CASE_TAGS = ["lower", "title", "upper", "mixed", "none"]
POSITION_TAGS = ["begins", "inside", "ends", "whole"]
UNKNOWN_TAG = "<unk>"
USER_TAGS_METHOD = "given"  # the `Factor.method` of tags that come from the user's files

# HanTa's time is superlinear in a word's length, and its scores underflow on very long input.
_HANTA_MAX_LETTERS = 40
_HANTA_MAX_WORDS = 200

TaggedWords = tuple[Sequence[Span], Sequence[str]]  # character offsets and tags, in order

TAGGER_REGISTRY: dict[str, type[Tagger]] = {}


def register_tagger[T: type[Tagger]](name: str) -> Callable[[T], T]:
    """Return a decorator that makes a `Tagger` subclass available as `prepare --factors name`."""

    def register_class(cls: T) -> T:
        if name in TAGGER_REGISTRY or name == USER_TAGS_METHOD:
            raise ValueError(f"the tagger {name!r} is already registered")
        TAGGER_REGISTRY[name] = cls
        return cls

    return register_class


class Sentence:
    """Normalized text that is split into words once, for all taggers."""

    def __init__(self, text: str, lang: str) -> None:
        self.text = text
        self.lang = lang

    @cached_property
    def spans(self) -> list[Span]:
        return find_word_spans(self.text, self.lang)

    @cached_property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]


class Tagger:
    """The base class of taggers. Override `tag_words`, or `tag_sentences` to find words too."""

    def __init__(self, factor: Factor, lang: str) -> None:
        self.factor = factor
        self.lang = lang

    def tag_words(self, words: list[str]) -> list[str]:
        """Return a non-empty tag for each of one sentence's words and punctuation marks."""
        raise NotImplementedError

    def tag_sentences(self, sentences: Sequence[Sentence]) -> list[TaggedWords]:
        """Return the word spans and the tags of each sentence."""
        return [(sentence.spans, self.tag_words(sentence.words)) for sentence in sentences]

    def tag_tokens(self, word_tags: Sequence[str], word_indices: list[int]) -> list[str]:
        """Return each token's tag, given the index of the word that it belongs to."""
        return [word_tags[index] for index in word_indices]


@register_tagger("case")
class CaseTagger(Tagger):
    def tag_words(self, words: list[str]) -> list[str]:
        return list(map(_classify_case, words))


def _classify_case(word: str) -> str:
    if word.islower():
        return "lower"
    if word.istitle():
        return "title"
    if word.isupper():
        return "upper"
    return "none" if word.lower() == word.upper() else "mixed"


@register_tagger("subword")
class SubwordPositionTagger(Tagger):
    def tag_words(self, words: list[str]) -> list[str]:
        return ["whole"] * len(words)

    def tag_tokens(self, word_tags: Sequence[str], word_indices: list[int]) -> list[str]:
        tags = []
        for _, tokens in groupby(word_indices):
            inner_count = len(list(tokens)) - 2
            tags += ["whole"] if inner_count < 0 else ["begins", *["inside"] * inner_count, "ends"]
        return tags


@register_tagger("list")
class WordListTagger(Tagger):
    """Looks up lowercased words in `Factor.words`, as for sentiment and semantic classes."""

    def tag_words(self, words: list[str]) -> list[str]:
        return [self.factor.words.get(word.lower(), self.factor.default) for word in words]


@register_tagger("hanta")
class HanTaTagger(Tagger):
    """The Hanover Tagger (Wartena 2019)."""

    def __init__(self, factor: Factor, lang: str) -> None:
        super().__init__(factor, lang)
        module = import_tagger("HanTa.HanoverTagger")
        # Given a bare name, HanTa would unpickle a file of that name from the working directory.
        model_path = Path(str(module.__file__)).with_name(
            HANTA_MODELS[languages.parse_code(lang).base]
        )
        self._model = module.HanoverTagger(str(model_path))

    def tag_words(self, words: list[str]) -> list[str]:
        words = [word[-_HANTA_MAX_LETTERS:].replace("’", "'") for word in words]
        tags: list[str] = []
        for start in range(0, len(words), _HANTA_MAX_WORDS):
            window = words[start : start + _HANTA_MAX_WORDS]
            try:
                tags += self._model.tag_sent(window, taglevel=0)
            except KeyError:  # Its beam search found no path through the sentence.
                tags += [UNKNOWN_TAG] * len(window)
        return tags


@register_tagger("jieba")
class JiebaTagger(Tagger):
    def __init__(self, factor: Factor, lang: str) -> None:
        super().__init__(factor, lang)
        self._jieba = import_tagger("rjieba")

    def tag_sentences(self, sentences: Sequence[Sentence]) -> list[TaggedWords]:
        return [
            (locate_parts(word for word, _ in pairs), [tag for word, tag in pairs if word != " "])
            for pairs in (self._jieba.tag(sentence.text) for sentence in sentences)
        ]


@register_tagger("spacy")
class SpacyTagger(Tagger):
    """Any spaCy pipeline, by package name or path, with its own tokenization."""

    def __init__(self, factor: Factor, lang: str) -> None:
        super().__init__(factor, lang)
        spacy = import_tagger("spacy")
        name = factor.pipeline_path or factor.argument
        try:
            self._pipeline = spacy.load(name, exclude=["parser", "ner", "lemmatizer"])
        except OSError:
            if factor.pipeline_path:
                raise UserError(f"the spaCy pipeline {name} is missing or damaged") from None
            raise UserError(
                f"spaCy has no pipeline {name!r}; run: python -m spacy download {name}"
            ) from None

    def tag_sentences(self, sentences: Sequence[Sentence]) -> list[TaggedWords]:
        return [
            (
                [(word.idx, word.idx + len(word)) for word in document],
                [word.pos_ or word.tag_ or UNKNOWN_TAG for word in document],
            )
            for document in self._pipeline.pipe(sentence.text for sentence in sentences)
        ]


_BUILT_IN_TAGGERS = frozenset(TAGGER_REGISTRY)


def is_plugin_tagger(name: str) -> bool:
    """Return whether `name` is a tagger that a user's plugin registered."""
    return name in TAGGER_REGISTRY and name not in _BUILT_IN_TAGGERS
