"""One interface to a prepared, `fairseq-preprocess` or exported model directory."""

import copy
import difflib
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import chain, islice, pairwise, permutations
from pathlib import Path
from typing import Any

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.chunks import find_chunk_offsets
from fairseq_ext.corpus.cleaning import clean, read_lines
from fairseq_ext.corpus.codes import check_capacity, pack
from fairseq_ext.corpus.factors.factor_set import (
    Factor,
    FactorSet,
    UserTags,
    read_factors,
    write_factors,
)
from fairseq_ext.corpus.manifest import (
    SOURCE_PLACEHOLDER,
    TARGET_PLACEHOLDER,
    Manifest,
    Template,
    compute_digest,
)
from fairseq_ext.corpus.sentences import (
    find_sentence_spans,
    find_sentence_starts,
    has_multi_sentence_lines,
    sample_dataset,
    sample_lines,
)
from fairseq_ext.corpus.tokenizers import (
    TOKENIZER_JSON,
    SubwordTokenizer,
    Tokenizer,
    WhitespaceTokenizer,
    WordTokenizer,
    load_subword_tokenizer,
)
from fairseq_ext.corpus.user_tags import split_tags
from fairseq_ext.corpus.vocabulary import EOS, SPECIALS, Vocabulary, read_dictionary, split_at_eos
from fairseq_ext.errors import UserError

JOINT_MODEL = "sentencepiece.bpe.model"
SHARED_DICTIONARY = "dict.txt"  # of all languages, in format 2

_MAX_LISTED_LANGUAGES = 30

Parts = list[list[int]]  # the packed ids of each separately translated part, ending in EOS


class DataFolder:
    """The vocabularies and factors of one translation direction, and the paths of its splits.

    `source_prefix`, `source_suffix` and `target_prefix` are the ids of the manifest's `Template`
    in this direction. Splits are stored without them.
    """

    def __init__(self, path: Path, source_lang: str, target_lang: str) -> None:
        self.path = path
        self.manifest = Manifest.read(path)
        self._vocabularies: dict[object, Vocabulary] = {}  # shared with the views of `select`
        self._set_direction(source_lang, target_lang)

    def _set_direction(self, source_lang: str, target_lang: str) -> None:
        self.source_lang = source_lang
        self.target_lang = target_lang
        self.source = load_vocabulary(self.path, source_lang, self._vocabularies)
        self.target = load_vocabulary(self.path, target_lang, self._vocabularies)
        manifest = self.manifest
        # One multilingual model reads every source language, so all have the same factors.
        has_factors = manifest and (manifest.source_lang == source_lang or len(manifest.pairs) > 1)
        factors = self._stored_factors if has_factors else []
        self.factor_set = FactorSet(factors, source_lang, self.source)
        check_capacity(len(self.source), self.factors)
        template = manifest.template if manifest else Template()
        # Tag 0 means "no tag", so a reserved symbol's packed id is its token id.
        self.source_prefix = self._encode_template(template.source_prefix, self.source)
        self.source_suffix = self._encode_template(template.source_suffix, self.source)
        self.target_prefix = self._encode_template(template.target_prefix, self.target)

    @cached_property
    def _stored_factors(self) -> list[Factor]:
        """The factors on disk. Views share the objects, whose tables `prepare` fills."""
        return read_factors(self.path)

    def _encode_template(self, symbols: Sequence[str], vocabulary: Vocabulary) -> list[int]:
        langs = {SOURCE_PLACEHOLDER: self.source_lang, TARGET_PLACEHOLDER: self.target_lang}
        language_tokens = self.manifest.language_tokens if self.manifest else {}
        symbol_ids = vocabulary.reserved_ids | {name: i for i, name in enumerate(SPECIALS)}
        ids = []
        for symbol in symbols:
            if lang := langs.get(symbol):
                if lang not in language_tokens:
                    raise UserError(
                        f"{self.path} has no language token for {lang}, only for "
                        f"{_format_languages(sorted(language_tokens))}"
                    )
                symbol = language_tokens[lang]
            if symbol not in symbol_ids:
                raise UserError(f"the dictionary of {self.path} lacks {symbol}; restore it")
            ids.append(symbol_ids[symbol])
        return ids

    @classmethod
    def open(
        cls, path: str | Path, source_lang: str | None = None, target_lang: str | None = None
    ) -> DataFolder:
        """Open `path` in any direction. A language that is None is that of the first match."""
        path = Path(path)
        langs = list_languages(path)
        source_lang = source_lang and resolve_language(path, source_lang)
        target_lang = target_lang and resolve_language(path, target_lang)
        if not (source_lang and target_lang):
            pair = _match_pair(path, source_lang, target_lang) or infer_language_pair(path)
            if pair is None and (source_lang or target_lang) and len(langs) == 2:
                pair = langs
            if pair is None:
                raise UserError(
                    f"{path} does not record its translation direction ({', '.join(langs)}); "
                    "pass --source-lang and --target-lang"
                )
            if source_lang == pair[1] or target_lang == pair[0]:
                pair.reverse()
            source_lang = source_lang or pair[0]
            target_lang = target_lang or pair[1]
        return cls(path, source_lang, target_lang)

    def select(self, source_lang: str, target_lang: str) -> DataFolder:
        """Return a view of another direction, which shares the loaded vocabularies.

        Any two of the directory's languages are accepted, whether or not they are in `pairs`.
        """
        view = copy.copy(self)
        vars(view).pop("multi_sentence_lines", None)
        view._set_direction(
            resolve_language(self.path, source_lang), resolve_language(self.path, target_lang)
        )
        return view

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Every (source, target) direction of the directory. Format 1 has only the opened one."""
        if self.manifest and self.manifest.pairs:
            if len(self.manifest.pairs) > 1 or self.manifest.language_tokens:
                return [(source, target) for source, target in self.manifest.pairs]
        elif self.manifest and self.manifest.language_tokens:
            return list(permutations(self.manifest.language_tokens, 2))
        return [(self.source_lang, self.target_lang)]

    @property
    def has_several_pairs(self) -> bool:
        """Whether the manifest lists several pairs, each of which has splits of its own."""
        return self.manifest is not None and len(self.manifest.pairs) > 1

    @property
    def split_statistics(self) -> dict[str, dict[str, Any]]:
        """The manifest's statistics of this direction, by split."""
        if self.manifest is None:
            return {}
        if self.has_several_pairs:
            return self.manifest.pair_splits.get(self._get_pair_name(), {})
        return self.manifest.splits

    @property
    def factors(self) -> dict[str, int]:
        """The size of each factor's embedding table, in the order of packing."""
        return {factor.name: len(factor.tags) + 2 for factor in self.factor_set.factors}

    @cached_property
    def multi_sentence_lines(self) -> bool:
        """Whether training lines hold several sentences, so that the model takes whole lines.

        The manifest's record decides, or else a sample of the training source. A directory with
        neither gives False.
        """
        if self.manifest and self.manifest.multi_sentence_lines is not None:
            return self.manifest.multi_sentence_lines
        return has_multi_sentence_lines(self._sample_training_source(), self.source_lang)

    def _sample_training_source(self) -> list[str]:
        """Return evenly spaced training source lines, with their subwords joined."""
        text_path = self.get_text_path("train", self.source_lang)
        if self.manifest and text_path.is_file() and self.source.takes_raw_text:
            return sample_lines(text_path)
        for pair in permutations((self.source_lang, self.target_lang)):
            prefix = self.path / f"train.{'-'.join(pair)}.{self.source_lang}"
            if lines := sample_dataset(prefix, self.source):
                return lines
        return []

    def encode_source(
        self, sentences: Sequence[str], tags: UserTags | None = None
    ) -> list[list[int]]:
        """Return the packed ids of raw `sentences`, with the source template and EOS.

        `tags` holds the user's own factors, with one line of tags for each sentence.
        """
        rows = self._encode_without_template(sentences, tags)
        if self.source_prefix or self.source_suffix:
            return [self.add_source_template(ids) for ids in rows]
        return rows

    @property
    def source_template_length(self) -> int:
        """The number of ids that `add_source_template` adds."""
        return len(self.add_source_template([EOS])) - 1

    def add_source_template(self, ids: Sequence[int]) -> list[int]:
        """Return `ids`, which end in EOS, with `source_prefix` and `source_suffix` inserted.

        A suffix that contains EOS, as mBART's does, replaces the final one.
        """
        ending = self.source_suffix if EOS in self.source_suffix else [*self.source_suffix, EOS]
        return [*self.source_prefix, *ids[:-1], *ending]

    def _encode_without_template(
        self, sentences: Sequence[str], tags: UserTags | None
    ) -> list[list[int]]:
        texts = list(map(clean, sentences))
        ids = self.source.encode_flat(texts)
        if tags or self.factor_set.factors:
            user_tags = {name: list(map(clean, lines)) for name, lines in (tags or {}).items()}
            tag_columns = self.factor_set.tag(texts, user_tags)
            columns = [
                ids,
                *map(Factor.encode_tags, self.factor_set.factors, tag_columns, strict=False),
            ]
            ids = pack(columns, [len(self.source), *self.factors.values()])
        return split_at_eos(ids)

    def split_lines(
        self, lines: Sequence[str], tags: UserTags | None, split_sentences: bool | None
    ) -> tuple[list[str], UserTags, list[int]]:
        """Return the normalized sentences of `lines`, their tags, and each line's sentence count.

        Args:
            lines: Raw text. A blank line has no sentence.
            tags: The user's own factors, with one line of tags for each line.
            split_sentences: If false, each line counts as one sentence. By default it is false
                where `multi_sentence_lines` is true or the directory takes tokenized text.
        """
        texts = list(map(clean, lines))
        spans = [[(0, len(text))] if text else [] for text in texts]
        if split_sentences or (split_sentences is None and self.source.takes_raw_text):
            sentence_spans = [find_sentence_spans(text, self.source_lang) for text in texts]
            # The comparison comes first because `multi_sentence_lines` may read training data.
            if split_sentences or (sentence_spans != spans and not self.multi_sentence_lines):
                spans = sentence_spans
        sentences = [texts[i][start:end] for i in range(len(texts)) for start, end in spans[i]]
        tags = {name: split_tags(name, rows, texts, spans) for name, rows in (tags or {}).items()}
        return sentences, tags, list(map(len, spans))

    def encode_parts(
        self, texts: Sequence[str], max_tokens: int, tags: UserTags | None = None
    ) -> list[Parts]:
        """Encode each normalized text as one part, or as several if it exceeds `max_tokens`.

        A long text is divided at its sentence ends and, where that is not enough, at word ends.
        Each part has the source template and EOS, which count towards `max_tokens`.
        """
        max_text_tokens = max_tokens - self.source_template_length - 1
        if max_text_tokens < 1:
            raise UserError(f"a limit of {max_tokens} source tokens is too low for a token and EOS")
        parts = []
        for text, ids in zip(texts, self._encode_without_template(texts, tags), strict=True):
            if len(ids) - 1 <= max_text_tokens:
                rows = [ids] if len(ids) > 1 else []
            else:
                sentence_starts = find_sentence_starts(text, self.source_lang)
                points = find_chunk_offsets(
                    text, self.source.find_token_spans(text), max_text_tokens, sentence_starts
                )
                rows = [[*ids[start:end], EOS] for start, end in pairwise(points)]
            parts.append([self.add_source_template(row) for row in rows])
        return parts

    def encode_source_within(
        self,
        lines: Sequence[str],
        max_tokens: int,
        tags: UserTags | None = None,
        split_sentences: bool | None = None,
    ) -> list[Parts]:
        """Return the parts of each raw line, by `split_lines` and then `encode_parts`."""
        sentences, tags, sentence_counts = self.split_lines(lines, tags, split_sentences)
        parts = iter(self.encode_parts(sentences, max_tokens, tags))
        return [list(chain(*islice(parts, count))) for count in sentence_counts]

    def get_data_prefix(self, split: str, lang: str) -> Path:
        """Return the path of one side of a binarized split, without `.bin` or `.idx`."""
        return self.path / f"{split}.{self._get_pair_name()}.{lang}"

    def get_factor_prefix(self, split: str, name: str) -> Path:
        """Return the prefix of the mmap dataset with a tag id for each source token and EOS."""
        if self.has_several_pairs:
            return self.path / f"{split}.{self.source_lang}-{self.target_lang}.factor.{name}"
        return self.path / f"{split}.factor.{name}"

    def get_text_path(self, split: str, column: str) -> Path:
        """Return the path of a split's text, where `column` is a language or a user's factor."""
        directory = self.path / self._get_pair_name() if self.has_several_pairs else self.path
        return directory / f"{split}.{column}"

    def _get_pair_name(self) -> str:
        """Return the SOURCE-TARGET in the names of this direction's files; it may be reversed."""
        pair = [self.source_lang, self.target_lang]
        if self.manifest:
            default_pair = [self.manifest.source_lang, self.manifest.target_lang]
            stored_pairs = self.manifest.pairs or [default_pair]
            if pair not in stored_pairs and pair[::-1] in stored_pairs:
                pair.reverse()
        return "-".join(pair)

    def text(self, split: str, lang: str) -> list[str] | None:
        """Return the lines of `get_text_path`, or None if the directory does not store them."""
        path = self.get_text_path(split, lang)
        # In a fairseq-preprocess directory, a file of this name holds tokenized text.
        return list(read_lines(path)) if self.manifest and path.is_file() else None

    def compute_fingerprint(self) -> dict[str, str]:
        """Return digests of everything that defines the ids, for a checkpoint to record."""
        digests = {}
        for side, vocabulary in (("source", self.source), ("target", self.target)):
            symbols = vocabulary.symbols
            digests[f"{side} vocabulary"] = f"{len(symbols)} symbols, {_compute_digest(symbols)}"
            tokenizer = vocabulary.tokenizer
            digests[f"{side} SentencePiece model"] = (
                compute_digest([tokenizer.model])
                if isinstance(tokenizer, SubwordTokenizer)
                else "none"
            )
        if self.manifest and self.manifest.template:
            digests["template"] = _compute_digest(asdict(self.manifest.template))
        factors = [f"{f.name} {_compute_digest(asdict(f))}" for f in self.factor_set.factors]
        return digests | {"factors": ", ".join(factors) or "none"}

    def copy_vocabulary(
        self, destination: Path, pairs: Sequence[Sequence[str]] | None = None
    ) -> None:
        """Write everything needed to translate, without the splits.

        Args:
            destination: The directory to write. It opens in this direction by default.
            pairs: The directions for a format 2 manifest to list; by default, the directory's.
        """
        destination.mkdir(parents=True, exist_ok=True)
        manifest = Manifest(self.source_lang, self.target_lang, {})
        langs = [self.source_lang, self.target_lang]
        if self.manifest and self.manifest.format > 1:
            manifest = replace(
                self.manifest,
                source_lang=self.source_lang,
                target_lang=self.target_lang,
                splits={},
                pair_splits={},
                files=[],
                monolingual={},
            )
            if pairs is not None:
                manifest.pairs = [list(pair) for pair in pairs]
            elif len(manifest.pairs) == 1:
                manifest.pairs = [[self.source_lang, self.target_lang]]
            langs = list_languages(self.path)
        else:
            manifest.units = {lang: read_unit(self.path, lang) for lang in langs}
        for path in list_vocabulary_files(self.path, langs):
            shutil.copyfile(path, destination / path.name)
        write_factors(destination, self.factor_set.factors)
        manifest.multi_sentence_lines = self.multi_sentence_lines
        manifest.write(destination)


def get_dictionary_path(directory: Path, lang: str) -> Path:
    """Return the path of the dictionary of `lang`: its own, or else a shared one that exists."""
    path = directory / f"dict.{lang}.txt"
    shared_path = directory / SHARED_DICTIONARY
    return shared_path if shared_path.exists() and not path.exists() else path


def list_vocabulary_files(directory: Path, langs: Sequence[str]) -> list[Path]:
    """Return the dictionaries and tokenizer files of `langs`."""
    paths = {get(directory, lang) for lang in langs for get in (get_dictionary_path, get_spm_path)}
    return sorted(path for path in paths if path.exists())


def get_monolingual_path(directory: Path, lang: str) -> Path:
    return directory / f"mono.{lang}"


def get_separate_spm_path(directory: Path, lang: str) -> Path:
    return directory / f"sentencepiece.{lang}.model"


def get_spm_path(directory: Path, lang: str) -> Path:
    """Return the path of the subword model of `lang`: its own, or else the joint one."""
    for path in get_separate_spm_path(directory, lang), directory / TOKENIZER_JSON:
        if path.exists():
            return path
    return directory / JOINT_MODEL


def list_languages(directory: Path) -> list[str]:
    """Return the sorted languages that have a dictionary, or raise a `UserError` if none has."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory; create one with `fairseq-ext prepare`")
    if (directory / SHARED_DICTIONARY).exists() and (manifest := Manifest.read(directory)):
        return sorted({*manifest.units, *manifest.language_tokens})
    langs = sorted(path.stem.removeprefix("dict.") for path in directory.glob("dict.*.txt"))
    if not langs:
        raise UserError(f"{directory} has no dict.LANG.txt; create it with `fairseq-ext prepare`")
    return langs


def resolve_language(directory: Path, lang: str) -> str:
    """Return the code that a format 2 `directory` has for `lang`, such as eng_Latn for en.

    A directory with a dictionary for each language takes exact codes only, as fairseq does.
    """
    langs = list_languages(directory)
    if lang in langs or not (directory / SHARED_DICTIONARY).exists():
        return lang
    matches = languages.find_matches(lang, langs)
    if len(matches) > 1:
        raise UserError(f"{directory} has {' and '.join(matches)} for {lang}; name one of them")
    if not matches:
        is_long = len(langs) > _MAX_LISTED_LANGUAGES
        if is_long and (similar := difflib.get_close_matches(lang, langs, cutoff=0.4)):
            remedy = f"the most similar codes are {', '.join(similar)}"
        else:
            remedy = f"its languages are {_format_languages(langs)}"
        raise UserError(f"{directory} has no language {lang}; {remedy}")
    return matches[0]


def read_unit(directory: Path, lang: str) -> str:
    """Return the token unit of `lang`: a value of --unit, or "spaced" for tokenized input."""
    manifest = Manifest.read(directory)
    if manifest and lang in manifest.units:
        return manifest.units[lang]
    return "subword" if get_spm_path(directory, lang).exists() else "spaced"


def load_vocabulary(
    directory: Path, lang: str, cache: dict[object, Vocabulary] | None = None
) -> Vocabulary:
    """Return the dictionary and tokenizer of `lang`.

    Args:
        directory: A data or model directory.
        lang: One of its languages.
        cache: The vocabularies already loaded from `directory`, which languages may share.
    """
    if lang not in (langs := list_languages(directory)):
        raise UserError(
            f"{directory} has no dict.{lang}.txt; its languages are {_format_languages(langs)}"
        )
    cache = {} if cache is None else cache
    dictionary_path = get_dictionary_path(directory, lang)
    unit = read_unit(directory, lang)
    key = dictionary_path, unit, lang if unit == "word" else get_spm_path(directory, lang)
    if key not in cache:
        manifest = Manifest.read(directory)
        cache[key] = Vocabulary(
            read_dictionary(dictionary_path),
            _load_tokenizer(directory, lang, unit),
            manifest.collect_reserved_symbols() if manifest else (),
        )
    return cache[key]


def _load_tokenizer(directory: Path, lang: str, unit: str) -> Tokenizer:
    match unit:
        case "spaced":
            return WhitespaceTokenizer()
        case "word":
            return WordTokenizer(lang)
    return load_subword_tokenizer(get_spm_path(directory, lang))


def _format_languages(langs: Sequence[str]) -> str:
    names = ", ".join(langs[:_MAX_LISTED_LANGUAGES])
    if len(langs) > _MAX_LISTED_LANGUAGES:
        names += f" and {len(langs) - _MAX_LISTED_LANGUAGES} more, listed in manifest.json"
    return names


def _match_pair(
    directory: Path, source_lang: str | None, target_lang: str | None
) -> list[str] | None:
    """Return the first of the manifest's pairs, or else of their reverses, with these languages."""
    manifest = Manifest.read(directory)
    if manifest is None:
        return None
    pairs = [[manifest.source_lang, manifest.target_lang], *manifest.pairs]
    for source, target in chain(pairs, map(reversed, pairs)):
        if source_lang in (None, source) and target_lang in (None, target):
            return [source, target]
    return None


def infer_language_pair(directory: Path) -> list[str] | None:
    """Return the source and target language from the manifest or the file names, if unambiguous."""
    if manifest := Manifest.read(directory):
        return [manifest.source_lang, manifest.target_lang]
    # Language codes such as zh-CN contain a hyphen, so the file names cannot simply be split.
    langs = list_languages(directory)
    # A dataset of --dataset-impl raw has no index file.
    names = [path.name for path in list(directory.glob("*.idx")) or directory.iterdir()]
    pairs = [[a, b] for a in langs for b in langs if any(f".{a}-{b}." in name for name in names)]
    return pairs[0] if len(pairs) == 1 else None


def _compute_digest(content: object) -> str:
    return compute_digest([json.dumps(content).encode()])
