"""`Translator`, which translates raw text with a trained model. `fairseq-ext translate` runs it.

This module handles text for every engine, and imports torch only to load a fairseq checkpoint.
"""

import copy
import importlib
import logging
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from fairseq_ext.corpus.cleaning import clean
from fairseq_ext.corpus.factors.factor_set import UserTags
from fairseq_ext.corpus.folder import DataFolder, Parts
from fairseq_ext.corpus.pair_selection import Pair, find_pairs, require_one_pair
from fairseq_ext.corpus.words import join_sentences
from fairseq_ext.errors import UserError
from fairseq_ext.inference.ctranslate2_engine import CTranslate2Engine
from fairseq_ext.inference.defaults import build_search_options, read_default_options
from fairseq_ext.inference.engine import DecodedSequence, Engine
from fairseq_ext.inference.model_files import MODEL_FILE, Paths, locate_model
from fairseq_ext.inference.results import Translation, TruncationCounter
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.startup import defer_slow_imports
from fairseq_ext.utils.string_arguments import require_string, to_lines, to_tag_lines
lazy from fairseq_ext.analysis.attention import AttentionMap, SentenceAnalysis, SteeringResult
lazy from fairseq_ext.inference.fairseq_engine import FairseqEngine
lazy from fairseq_ext.inference.words import SourceAnalyzer, describe_words
lazy from fairseq_ext.patches.global_state import isolate_fairseq_import
lazy from fairseq_ext.user_directory import import_user_directory

if TYPE_CHECKING:
    import torch
    from fairseq.models import BaseFairseqModel

    from fairseq_ext.models.searcher import ModelSearcher
    from fairseq_ext.tasks.translation import TranslationTask

__all__ = ["MODEL_FILE", "Translator"]

logger = logging.getLogger(__name__)


class _SentenceResult(NamedTuple):
    sentence: str
    parts: Parts  # several if the sentence is too long for the model
    nbest_lists: list[list[DecodedSequence]]  # one for each part


class Translator:
    """A trained model or an ensemble, with the data directory that tokenizes and tags its text.

    Attributes:
        pairs: Every (source, target) direction that the model translates.
        data_directory: The vocabularies, in the first direction that matches the languages.
        default_options: The content of the model's generation.yaml.
    """

    def __init__(
        self, engine: Engine, source_lang: str | None = None, target_lang: str | None = None
    ) -> None:
        self.engine = engine
        self.pairs = engine.pairs
        self.data_directory = engine.data_directory
        self.default_options = read_default_options(self.data_directory.path)
        self._views: dict[tuple[str | None, str | None], Translator] = {}
        self._set_languages(source_lang, target_lang)

    def _set_languages(self, source_lang: str | None, target_lang: str | None) -> None:
        directory = self.data_directory
        self._langs = source_lang, target_lang
        self._matches: list[Pair] = find_pairs(directory, self.pairs, source_lang, target_lang)
        if self._matches[0] != (directory.source_lang, directory.target_lang):
            self.data_directory = directory.select(*self._matches[0])
        self._source_analyzer: SourceAnalyzer | None = None

    @classmethod
    def load(
        cls,
        folder: str | Path,
        path: Paths | None = None,
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        device: str | torch.device | None = None,
        user_dir: str | Path | None = None,
    ) -> Translator:
        """Load a model.

        Args:
            folder: A model directory in fairseq's or CTranslate2's format, a run directory, or
                a data directory.
            path: A checkpoint or a run directory, or several for an ensemble. By default, the
                model or the best checkpoint in `folder`.
            source_lang: The default source language. If it is None, the checkpoint's applies.
            target_lang: The default target language, likewise. A multilingual model needs the
                languages either here or in each call.
            device: Where to run. By default a GPU, if there is one.
            user_dir: A package to import first, which registers your own plugins.
        """
        if user_dir:
            import_fairseq()
            import_user_directory(user_dir)
        files = locate_model(folder, path)
        if not files.checkpoints:
            directory = DataFolder.open(files.directory)
            return cls(CTranslate2Engine(directory, device), source_lang, target_lang)
        import_fairseq()
        engine = FairseqEngine.load(files, source_lang, target_lang, device)
        return cls(engine, source_lang, target_lang)

    def select_direction(
        self, source_lang: str | None = None, target_lang: str | None = None
    ) -> Translator:
        """Return a translator for one direction, which shares the loaded model.

        A language that is None is that of `load`, or else the only choice. If several choices
        remain, this raises a `UserError` that lists them.
        """
        langs = source_lang or self._langs[0], target_lang or self._langs[1]
        if langs != self._langs and langs not in self._views:
            view = copy.copy(self)
            view._set_languages(*langs)
            self._views[langs] = view
        translator = self if langs == self._langs else self._views[langs]
        require_one_pair(translator._matches)
        return translator

    def translate(
        self,
        sentences: str | Sequence[str],
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        details: bool = False,
        factors: Mapping[str, str | Sequence[str]] | None = None,
        split_sentences: bool | None = None,
        generation_config: str | None = None,
        **options: Any,
    ) -> Any:
        """Return one translation for each line or, with `nbest`, a list of that many.

        Args:
            sentences: Lines of raw text. A single string gives a single result.
            source_lang: The source language, where the model has several.
            target_lang: The target language, where the model has several.
            details: Whether to return `Translation` objects in place of strings.
            factors: Your own tags by factor name, with one line of tags for each line.
            split_sentences: Whether to translate each sentence of a line separately. By default
                that is done unless the training data had several sentences a line.
            generation_config: The name or path of a set of `options`.
            options: The flags of `fairseq-ext translate`, such as `beam=5` or `sampling=True`.
                They override `generation_config`, which overrides `default_options`.
        """
        lines = to_lines(sentences, "sentences")
        search_options = build_search_options(self.default_options, options, generation_config)
        tags = to_tag_lines(factors)
        translator = self.select_direction(source_lang, target_lang)
        translate = translator.translate_lines if details else translator.translate_nbest
        results: list[Any] = translate(lines, search_options, tags, split_sentences)
        if "nbest" not in options and search_options.nbest == 1:
            results = [translations[0] for translations in results]
        return results[0] if isinstance(sentences, str) else results

    def translate_nbest(
        self,
        lines: Sequence[str],
        options: SearchOptions,
        tags: UserTags | None = None,
        split_sentences: bool | None = None,
    ) -> list[list[str]]:
        """Return the texts of `translate_lines`, and log one warning if any is truncated."""
        results = self.translate_lines(lines, options, tags, split_sentences, with_words=False)
        counter = TruncationCounter()
        counter.add_lines(results)
        if counter.truncated_count:
            logger.warning("%s", counter.format_warning())
        return [[translation.text for translation in nbest] for nbest in results]

    def translate_lines(
        self,
        lines: Sequence[str],
        options: SearchOptions,
        tags: UserTags | None = None,
        split_sentences: bool | None = None,
        with_words: bool = True,
    ) -> list[list[Translation]]:
        """Return exactly `options.nbest` translations for each line, best first.

        The k-th translation of a line joins the k-th translations of its sentences.

        Args:
            lines: Raw text.
            options: All decoding options. `default_options` do not apply.
            tags: The argument `factors` of `translate`.
            split_sentences: As for `translate`.
            with_words: If false, `words` and `unseen_symbols` stay empty, which is faster.
        """
        require_one_pair(self._matches)
        sentences, tags, sentence_counts = self.data_directory.split_lines(
            lines, tags, split_sentences
        )
        results = iter(self._search(sentences, tags, options, with_words))
        return [
            self._join_results(clean(line), list(islice(results, count)), options, with_words)
            for line, count in zip(lines, sentence_counts, strict=True)
        ]

    def _search(
        self, sentences: list[str], tags: UserTags, options: SearchOptions, with_words: bool
    ) -> list[_SentenceResult]:
        directory = self.data_directory
        if not isinstance(self.engine, CTranslate2Engine) and self._fairseq_engine.needs_task:
            rows = self._fairseq_engine.generate_with_task(directory, sentences, tags, options)
            ids = map(directory.add_source_template, directory.source.encode(sentences))
            return [
                _SentenceResult(sentence, [source], [nbest])
                for sentence, source, nbest in zip(sentences, ids, rows, strict=True)
            ]
        self.engine.check_options(options)
        encoded = directory.encode_parts(sentences, self._get_max_part_length(), tags)
        # The result depends only on the source and the seed, so equal parts share one search.
        sources = list(dict.fromkeys(map(tuple, chain.from_iterable(encoded))))
        rows = self.engine.search(directory, sources, options, with_words)
        by_source = dict(zip(sources, rows, strict=True))
        return [
            _SentenceResult(sentence, parts, [by_source[tuple(part)] for part in parts])
            for sentence, parts in zip(sentences, encoded, strict=True)
        ]

    def _get_max_part_length(self) -> int:
        """Return the number of source tokens above which a text is divided into parts.

        A summarizer takes whole lines and has a constant length limit, so unlike a translator it
        needs no target positions in proportion to the source.
        """
        defaults = self.default_options
        has_constant_limit = "max_len_b" in defaults and "max_len_a" not in defaults
        if has_constant_limit and self.data_directory.multi_sentence_lines:
            return self.engine.get_max_source_positions()
        return self.engine.get_max_source_length()

    def _join_results(
        self, line: str, results: list[_SentenceResult], options: SearchOptions, with_words: bool
    ) -> list[Translation]:
        """Return the n-best list of the normalized `line`, given its sentences' `results`."""
        source_parts = []
        if with_words:
            self._source_analyzer = self._source_analyzer or SourceAnalyzer(self.data_directory)
            offset = 0
            for sentence, parts, _ in results:
                offset = line.index(sentence, offset)
                source_parts += self._source_analyzer.describe_parts(sentence, parts, offset)
                offset += len(sentence)
        unseen = dict.fromkeys(symbol for part in source_parts for symbol in part.unseen_symbols)
        translations = []
        for rank in range(options.nbest):
            sequences = [nbest[rank] for result in results for nbest in result.nbest_lists]
            text = join_sentences(sequence.text for sequence in sequences)
            words = []
            offset = 0
            for sequence, part in zip(sequences, source_parts, strict=False):
                offset = text.index(sequence.text, offset)
                words += describe_words(self.data_directory.target, sequence, part, offset)
                offset += len(sequence.text)
            score = sum(sequence.score for sequence in sequences) / max(len(sequences), 1)
            truncated = any(sequence.truncated for sequence in sequences)
            translations.append(Translation(text, line, score, truncated, words, list(unseen)))
        return translations

    def compute_attention(
        self,
        sentence: str,
        translation: str | None = None,
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        factors: Mapping[str, str] | None = None,
    ) -> AttentionMap:
        """Return the tokens, and each head's weights in a Transformer's last cross-attention.

        Args:
            sentence: One sentence of raw text.
            translation: The text to trace. By default, the translation by beam search.
            source_lang: As for `translate`.
            target_lang: As for `translate`.
            factors: As for `translate`.
        """
        if translation is not None:
            require_string(translation, "translation")
        translator = self.select_direction(source_lang, target_lang)
        return translator._analyze_sentence(sentence, "", factors).compute_attention(translation)

    def steer(
        self,
        sentence: str,
        prefix: str = "",
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        factors: Mapping[str, str] | None = None,
        beam: int = 5,
    ) -> list[SteeringResult]:
        """Return, for each head of a Transformer, its translation of `sentence` after `prefix`."""
        translator = self.select_direction(source_lang, target_lang)
        return translator._analyze_sentence(sentence, prefix, factors, beam).steer()

    def _analyze_sentence(
        self, sentence: str, prefix: str, factors: Mapping[str, str] | None, beam: int = 5
    ) -> SentenceAnalysis:
        require_string(sentence, "sentence")
        require_string(prefix, "prefix")
        searcher = self.get_searcher()
        tags = to_tag_lines(factors)
        return SentenceAnalysis(searcher, self.data_directory, sentence, prefix, tags, beam)

    def get_searcher(self, options: SearchOptions | None = None) -> ModelSearcher:
        """Return the cached searcher of the models, in the precision that `options` request.

        It takes and returns ids. `apply_template` adapts it to a direction's template.
        """
        return self._fairseq_engine.get_searcher(options)

    @property
    def task(self) -> TranslationTask:
        return self._fairseq_engine.task

    @property
    def models(self) -> Sequence[BaseFairseqModel]:
        return self._fairseq_engine.models

    @property
    def _fairseq_engine(self) -> FairseqEngine:
        if isinstance(self.engine, CTranslate2Engine):
            raise UserError(
                f"{self.data_directory.path} is a CTranslate2 export, which can only translate; "
                "use the model that it was exported from"
            )
        return cast("FairseqEngine", self.engine)


def import_fairseq() -> None:
    """Import fairseq and register the plugins, quickly and without changing global state."""
    # If fairseq is loaded already, the plugins undo its logging setup, which isolation would hide.
    isolation = nullcontext() if "fairseq" in sys.modules else isolate_fairseq_import()
    with defer_slow_imports(), isolation:
        importlib.import_module("fairseq_ext.inference.fairseq_engine")
