"""The factors of a data directory: their stored form, and the tagging of tokenized text."""

import json
import shutil
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import repeat
from pathlib import Path

import numpy as np

from fairseq_ext.corpus.factors import taggers
from fairseq_ext.corpus.factors.taggers import UNKNOWN_TAG, USER_TAGS_METHOD, Sentence, Tagger
from fairseq_ext.corpus.manifest import compute_digest
from fairseq_ext.corpus.vocabulary import Vocabulary
from fairseq_ext.corpus.words import find_whitespace_spans, is_unspaced
from fairseq_ext.errors import UserError
from fairseq_ext.utils.atomic_io import write_json

FACTORS_FILE = "factors.json"
NO_TAG = ""  # of padding and EOS

_BUNDLED_SPACY = "spacy:./"  # precedes the name of a pipeline's copy beside factors.json

UserTags = Mapping[str, Sequence[str]]  # factor name -> one line of tags for each sentence


@dataclass
class Factor:
    """One factor as plain data. Its fields are hashed into every checkpoint's fingerprint."""

    name: str
    method: str  # TAGGER, TAGGER:ARGUMENT or `USER_TAGS_METHOD`
    tags: list[str] = field(default_factory=list)  # ids from 2; see `table`
    words: dict[str, str] = field(default_factory=dict)  # for a word list: word -> tag
    default: str = UNKNOWN_TAG  # for a word list: the tag of every other word
    fixed: bool = True  # False only while `prepare` collects the tags of the training split

    def __post_init__(self) -> None:
        self.tagger_name, _, self.argument = self.method.partition(":")
        self.pipeline_path: Path | None = None  # the current location of a bundled spaCy pipeline

    @property
    def table(self) -> list[str]:
        return [NO_TAG, UNKNOWN_TAG, *self.tags]

    @cached_property
    def _tag_ids(self) -> dict[str, int]:
        return {tag: index for index, tag in enumerate(self.table)}

    def encode_tags(self, tags: Sequence[str]) -> np.ndarray:
        """Return the ids of `tags`. A new tag extends the table, or is unknown once `fixed`."""
        tag_ids = self._tag_ids
        if not self.fixed:
            for tag in dict.fromkeys(tags):
                if tag not in tag_ids:
                    tag_ids[tag] = len(tag_ids)
                    self.tags.append(tag)
        return np.fromiter(map(tag_ids.get, tags, repeat(tag_ids[UNKNOWN_TAG])), np.int64)

    def build_tagger(self, lang: str) -> Tagger:
        if self.method == USER_TAGS_METHOD:
            return Tagger(self, lang)  # Only `tag_tokens` is needed.
        return taggers.TAGGER_REGISTRY[self.tagger_name](self, lang)

    def bundle_pipeline(self, path: Path) -> None:
        """Tag with the spaCy pipeline at `path`, which `write_factors` then copies.

        The copy is named by a digest, so that the fingerprint depends on its content alone.
        """
        if not (path / "config.cfg").is_file():
            raise UserError(
                f"factor {self.name}: {path} is not a spaCy pipeline, as it has no config.cfg"
            )
        files = sorted(file for file in path.rglob("*") if file.is_file())
        self.method = f"{_BUNDLED_SPACY}spacy-{compute_digest(file.read_bytes() for file in files)}"
        self.pipeline_path = path


class FactorSet:
    """The ordered factors of a data directory. Training and translation both tag through it."""

    def __init__(self, factors: Sequence[Factor], lang: str, vocabulary: Vocabulary) -> None:
        self.factors = list(factors)
        self.lang = lang
        self.vocabulary = vocabulary
        self.user_factor_names = [
            factor.name for factor in factors if factor.method == USER_TAGS_METHOD
        ]

    @cached_property
    def _taggers(self) -> list[Tagger]:
        return [factor.build_tagger(self.lang) for factor in self.factors]

    def tag(self, texts: Sequence[str], user_tags: UserTags) -> list[list[str]]:
        """Return each factor's concatenated token tags of the normalized `texts`, with EOS."""
        self._check_user_tags(user_tags, len(texts))
        sentences = [Sentence(text, self.lang) for text in texts]
        token_offsets = list(map(self._find_token_midpoints, texts))
        columns = []
        for factor, tagger in zip(self.factors, self._taggers, strict=True):
            if factor.name in user_tags:
                tagged_sentences = [
                    align_user_tags(texts[index], line, f"factor {factor.name}, line {index + 1}")
                    for index, line in enumerate(user_tags[factor.name])
                ]
            else:
                tagged_sentences = tagger.tag_sentences(sentences)
            column: list[str] = []
            for (spans, tags), offsets in zip(tagged_sentences, token_offsets, strict=True):
                if len(tags) != len(spans) or not all(isinstance(tag, str) and tag for tag in tags):
                    raise UserError(
                        f"the tagger {factor.tagger_name} returned {tags!r:.80} for {len(spans)} "
                        "words; it must return one non-empty string for each word"
                    )
                word_starts = [start for start, _ in spans[1:]]
                word_indices = [bisect_right(word_starts, offset) for offset in offsets]
                column += tagger.tag_tokens(tags, word_indices)
                column.append(NO_TAG)
            columns.append(column)
        return columns

    def _find_token_midpoints(self, text: str) -> list[int]:
        """Return the offset of the character that decides each token's tag; it may span words."""
        midpoints = [(start + end) // 2 for start, end in self.vocabulary.find_token_spans(text)]
        return [offset + text.startswith(" ", offset) for offset in midpoints]

    def _check_user_tags(self, user_tags: UserTags, sentence_count: int) -> None:
        for name, lines in user_tags.items():
            if name not in self.user_factor_names:
                expected = ", ".join(self.user_factor_names) or "none"
                raise UserError(f"this model takes no tags named {name}; it takes: {expected}")
            if len(lines) != sentence_count:
                raise UserError(
                    f"factor {name}: {len(lines):,} lines of tags for {sentence_count:,} sentences"
                )
        for name in self.user_factor_names:
            if name not in user_tags:
                raise UserError(
                    f"this model reads your own {name} tags; give them with --factor {name}=FILE"
                )


def align_user_tags(text: str, tag_line: str, location: str) -> taggers.TaggedWords:
    """Match `tag_line` to the words of `text`, or to its characters if it is an unspaced script.

    `location` prefixes the error message for a wrong number of tags.
    """
    tags = tag_line.split()
    spans = find_whitespace_spans(text)
    expected = f"{len(spans)} words"
    if len(tags) != len(spans) and is_unspaced(text):
        spans = [(i, i + 1) for i, character in enumerate(text) if character != " "]
        expected += f" or {len(spans)} characters"
    if len(tags) != len(spans):
        raise UserError(f"{location}: {len(tags)} tags for {expected}; give one tag for each")
    return spans, tags


def read_factors(directory: Path) -> list[Factor]:
    """Return the factors stored in `directory`, whose taggers must all be registered."""
    path = directory / FACTORS_FILE
    try:
        entries = json.loads(path.read_bytes()) if path.exists() else []
        factors = [Factor(**entry) for entry in entries]
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}); prepare the directory again") from None
    for factor in factors:
        if factor.tagger_name not in (*taggers.TAGGER_REGISTRY, USER_TAGS_METHOD):
            raise UserError(
                f"{directory} needs the tagger {factor.tagger_name}, which is not registered; pass "
                "the directory that defines it as --user-dir DIR (in Python, user_dir=DIR)"
            )
        if factor.method.startswith(_BUNDLED_SPACY):
            factor.pipeline_path = directory.absolute() / factor.argument
    return factors


def write_factors(directory: Path, factors: Sequence[Factor]) -> None:
    """Write `factors` into `directory`, with a copy of each bundled spaCy pipeline."""
    if factors:
        write_json(directory / FACTORS_FILE, [asdict(factor) for factor in factors])
    for factor in factors:
        copy_path = directory / Path(factor.method).name
        if factor.pipeline_path and not copy_path.exists():
            shutil.copytree(factor.pipeline_path, copy_path, copy_function=shutil.copyfile)


def bundle_pipelines(directory: Path) -> None:
    """Copy into `directory` each spaCy pipeline that its factors name by an absolute path."""
    factors = read_factors(directory)
    for factor in factors:
        if factor.method.startswith("spacy:/"):
            factor.bundle_pipeline(Path(factor.argument))
    write_factors(directory, factors)
