"""fairseq's `translation` task, with the data directory's text handling and the fast search."""

import logging
import math
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from fairseq import tasks, utils
from fairseq.criterions import FairseqCriterion
from fairseq.data import Dictionary, LanguagePairDataset
from fairseq.dataclass.configs import GenerationConfig
from fairseq.models import ARCH_MODEL_REGISTRY, MODEL_REGISTRY, BaseFairseqModel
from fairseq.optim import FairseqOptimizer
from fairseq.search import LexicallyConstrainedBeamSearch
from fairseq.sequence_generator import SequenceGenerator
from fairseq.sequence_scorer import SequenceScorer
from fairseq.tasks import translation
from omegaconf import II
from torch import Tensor

from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.corpus.factors.factor_set import UserTags
from fairseq_ext.corpus.folder import DataFolder, get_dictionary_path
from fairseq_ext.corpus.pair_selection import find_pairs, require_one_pair
from fairseq_ext.corpus.sentences import add_split_sentences_argument
from fairseq_ext.corpus.user_tags import TagFiles, add_factor_argument
from fairseq_ext.errors import UserError
from fairseq_ext.flags import option
from fairseq_ext.models.embeddings import add_factor_embeddings
from fairseq_ext.models.freezing import FinetuningOptions, freeze_parameters
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.search.options import (
    OPTION_TYPES,
    UNSET,
    ExtensionOptions,
    SearchOptions,
    add_config_argument,
)
from fairseq_ext.search.searcher import Precision
from fairseq_ext.tasks.augmentation import BIDIRECTIONAL_BATCH_KEY, AugmentationOptions
from fairseq_ext.tasks.dictionary import (
    DirectoryBPE,
    TextDictionary,
    attach_vocabulary,
)
from fairseq_ext.tasks.fallback import find_unsupported_feature, reject_unsupported_options
from fairseq_ext.tasks.generator import SearchGenerator, add_target_prefixes
from fairseq_ext.tasks.interactive import LineEncoder
from fairseq_ext.tasks.line_parts import Hypotheses, LineParts
from fairseq_ext.tasks.replace_unk import UnknownWordReplacer
from fairseq_ext.tasks.splits import (
    build_evaluation_dataset,
    build_training_dataset,
    select_directions,
)
from fairseq_ext.tasks.validation import ValidatingTask, ValidationOptions

logger = logging.getLogger(__name__)

_STANDARD_INPUTS = {"src_tokens", "src_lengths", "prev_output_tokens"}


@dataclass
class TranslationConfig(
    translation.TranslationConfig,
    ExtensionOptions,
    ValidationOptions,
    AugmentationOptions,
    FinetuningOptions,
):
    clip_value: float = option(0.0, "clip each gradient element to this magnitude; 0 disables")
    validate_start: bool = option(False, "let the initial model be the best checkpoint")
    factor: str | None = None
    split_sentences: bool | None = None
    unk_lexicon: str | None = option(None, SUPPRESS)  # the value of --replace-unk
    seed: int = II("common.seed")
    bf16: bool = II("common.bf16")
    max_update: int = II("optimization.max_update")
    max_epoch: int = II("optimization.max_epoch")


# fairseq ignores a second registration of a name, so its own task is unregistered first.
del tasks.TASK_REGISTRY["translation"]
tasks.TASK_CLASS_NAMES.remove("TranslationTask")


@tasks.register_task("translation", dataclass=TranslationConfig)
class TranslationTask(ValidatingTask):
    cfg: TranslationConfig

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        add_factor_argument(parser)
        add_split_sentences_argument(parser)
        if parser.get_default("max_len_b") is not None:  # a command that decodes
            add_config_argument(parser)
            parser.set_defaults(max_len_a=UNSET, max_len_b=UNSET)
        super().add_args(parser)

    @classmethod
    def load_dictionary(cls, filename: str) -> TextDictionary:
        return TextDictionary.load(filename)

    @classmethod
    def setup_task(cls, cfg: TranslationConfig, **kwargs: Any) -> TranslationTask:
        path = utils.split_paths(cfg.data)[0]
        requested_langs = cfg.source_lang, cfg.target_lang
        directory = DataFolder.open(path, *requested_langs)
        directories = select_directions(directory, cfg.source_lang, cfg.target_lang)
        if len(directories) == 1:
            cfg.source_lang = directory.source_lang
            cfg.target_lang = directory.target_lang
        if kwargs.get("from_checkpoint") and not cfg.diverse_mbr:
            # The checkpoint stores the defaults of the release that trained it.
            cfg.diverse_mbr_lambda = ExtensionOptions.diverse_mbr_lambda
            cfg.diverse_mbr_samples = ExtensionOptions.diverse_mbr_samples
        dictionaries = []
        for lang in (directory.source_lang, directory.target_lang):
            dictionaries.append(cls.load_dictionary(str(get_dictionary_path(directory.path, lang))))
            translation.logger.info("[%s] dictionary: %d types", lang, len(dictionaries[-1]))
        task = cls(cfg, *dictionaries)
        task.data_directory = task._attach_vocabularies(directories[0])
        task.directories = directories
        task._requested_langs = requested_langs
        return task

    def __init__(self, cfg: TranslationConfig, src_dict: Dictionary, tgt_dict: Dictionary) -> None:
        super().__init__(cfg, src_dict, tgt_dict)
        self._tag_files = TagFiles(cfg.factor)
        self.read_tags: Callable[[Sequence[str]], UserTags] = self._tag_files.read_tags
        self._models: list[BaseFairseqModel] = []
        self._requested_langs = cfg.source_lang, cfg.target_lang
        self._epoch = 1
        self._has_criterion = False
        self._has_soft_alignment = False
        self._line_parts = LineParts()
        self._text_tokenizer: Any = None  # of --tokenizer, once `build_tokenizer` has run
        self._text_bpe: Any = None  # of --bpe, once `build_bpe` has run

    @cached_property
    def data_directory(self) -> DataFolder:
        """The data directory. `setup_task` assigns it, unless a subclass replaces that method."""
        path = utils.split_paths(self.cfg.data)[0]
        directory = DataFolder.open(path, self.cfg.source_lang, self.cfg.target_lang)
        return self._attach_vocabularies(directory)

    def select_direction(self, directory: DataFolder) -> None:
        """Translate input lines in the direction of `directory`, a view of `data_directory`."""
        self.data_directory = self._attach_vocabularies(directory)
        self.directories = [directory]
        self._requested_langs = directory.source_lang, directory.target_lang

    def _attach_vocabularies(self, directory: DataFolder) -> DataFolder:
        is_prepared = directory.manifest is not None
        attach_vocabulary(self.src_dict, directory.source, directory.source_lang, is_prepared)
        attach_vocabulary(self.tgt_dict, directory.target, directory.target_lang, is_prepared)
        return directory

    def load_dataset(
        self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any
    ) -> None:
        directories = [view for view in self.directories if split in view.split_statistics]
        parts = [
            (directory, self._load_direction(directory, split, epoch, combine, **kwargs))
            for directory in directories or self.directories[:1]
        ]
        if combine and split == self.cfg.train_subset:
            self.datasets[split] = build_training_dataset(parts, self.cfg)
            return
        self.datasets[split] = build_evaluation_dataset(
            parts, None if combine else split, self.directories
        )
        for directory, _ in parts:
            self._record_line_parts(directory, split)

    def _load_direction(
        self, directory: DataFolder, split: str, *args: Any, **kwargs: Any
    ) -> LanguagePairDataset:
        """Return fairseq's dataset of `split` in the direction of `directory`."""
        cfg = self.cfg
        langs = cfg.source_lang, cfg.target_lang
        cfg.source_lang, cfg.target_lang = directory.source_lang, directory.target_lang
        try:
            super().load_dataset(split, *args, **kwargs)
        finally:
            cfg.source_lang, cfg.target_lang = langs
        dataset = self.datasets[split]
        if dataset.tgt is None and self._has_criterion:
            raise UserError(
                f"the split {split} of {directory.path} has no {directory.target_lang} side, "
                "which the loss needs; pass another --valid-subset, or use fairseq-generate"
            )
        return dataset

    def _record_line_parts(self, directory: DataFolder, split: str) -> None:
        """Make `inference_step` translate each sentence of the lines of `split` separately."""
        split_sentences = self.cfg.split_sentences
        lines = directory.text(split, directory.source_lang)
        if lines is None and split_sentences:
            raise UserError(
                f"--split-sentences needs raw text, which {directory.path} does not store; use "
                "`fairseq-ext translate` or fairseq-interactive"
            )
        if lines is None:
            return
        _, _, sentence_counts = directory.split_lines(lines, None, split_sentences)
        indices = [index for index, count in enumerate(sentence_counts) if count > 1]
        if indices:
            tags = {}
            for name in directory.factor_set.user_factor_names:
                tag_lines = list(read_lines(directory.get_text_path(split, name)))
                tags[name] = [tag_lines[index] for index in indices]
            lines = [lines[index] for index in indices]
            parts = directory.encode_source_within(lines, self.cfg.max_source_positions, tags, True)
            self._line_parts.add(directory.encode_source(lines, tags), parts)

    def get_batch_iterator(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.cuda.is_available():
            # A loader process would only compete with the training threads for a core.
            kwargs.update(num_workers=0, data_buffer_size=0)
        return super().get_batch_iterator(*args, **kwargs)

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> BaseFairseqModel:
        require_registered(cfg, "arch", ARCH_MODEL_REGISTRY | MODEL_REGISTRY)
        with _report_missing_library():  # It builds the tokenizer of --eval-bleu-detok.
            model = super().build_model(cfg, from_checkpoint)
        add_factor_embeddings(
            model, cfg, self
        )  # fairseq's own architectures have no factor embeddings.
        freeze_parameters(model, self.cfg)
        self._models.append(model)
        return model

    def build_criterion(self, *args: Any, **kwargs: Any) -> Any:
        # fairseq calls this before it loads any split that needs a loss.
        self._has_criterion = True
        return super().build_criterion(*args, **kwargs)

    @property
    def model(self) -> BaseFairseqModel:
        """The last model that was built, without the wrapper for data parallelism."""
        return self._models[-1]

    def begin_epoch(self, epoch: int, model: BaseFairseqModel) -> None:
        self._epoch = epoch
        super().begin_epoch(epoch, model)

    def train_step(
        self,
        sample: dict[str, Any],
        model: BaseFairseqModel,
        criterion: FairseqCriterion,
        optimizer: FairseqOptimizer,
        update_num: int,
        ignore_grad: bool = False,
    ) -> Any:
        if bidirectional_batch := sample.get(BIDIRECTIONAL_BATCH_KEY):
            progress = max(
                update_num / (self.cfg.max_update or math.inf),
                (self._epoch - 1) / (self.cfg.max_epoch or math.inf),
            )
            sample = {key: value for key, value in sample.items() if key != BIDIRECTIONAL_BATCH_KEY}
            if progress < self.cfg.bidirectional_fraction:
                sample = bidirectional_batch
        return super().train_step(sample, model, criterion, optimizer, update_num, ignore_grad)

    def optimizer_step(
        self, optimizer: FairseqOptimizer, model: BaseFairseqModel, update_num: int
    ) -> None:
        if self.cfg.clip_value > 0:
            if hasattr(optimizer, "_unscale_grads"):  # --fp16 keeps its loss scale until the step
                optimizer._unscale_grads()
            torch.nn.utils.clip_grad_value_(list(optimizer.params), self.cfg.clip_value)
        super().optimizer_step(optimizer, model, update_num)

    def build_searcher(
        self, models: Sequence[BaseFairseqModel], precision: Precision
    ) -> ModelSearcher:
        return ModelSearcher(
            models, self.data_directory.target.decode, precision, self.cfg.left_pad_source
        )

    def build_generator(
        self,
        models: Sequence[BaseFairseqModel],
        args: Any,
        seq_gen_cls: Any = None,
        extra_gen_cls_kwargs: dict[str, Any] | None = None,
        prefix_allowed_tokens_fn: Any = None,
    ) -> Any:
        """Return a `SearchGenerator`, or fairseq's generator for a feature that only it has."""
        values = {name: getattr(args, name, getattr(self.cfg, name, None)) for name in OPTION_TYPES}
        options = SearchOptions(**{name: v for name, v in values.items() if v is not None})
        alignment = getattr(args, "print_alignment", None)
        self._has_soft_alignment = alignment == "soft"
        custom_arguments = seq_gen_cls, extra_gen_cls_kwargs, prefix_allowed_tokens_fn

        def build_fallback(feature: str) -> Any:
            reject_unsupported_options(options, args, feature)
            logger.info("decoding with fairseq's own search, which %s needs", feature)
            fairseq_args = copy(args)
            fairseq_args.beam = options.nbest if options.sampling else options.beam_size
            for name in ("max_len_a", "max_len_b"):
                if getattr(args, name, None) == UNSET:
                    setattr(fairseq_args, name, getattr(GenerationConfig, name))
            parent: Any = super(TranslationTask, self)
            generator = parent.build_generator(models, fairseq_args, *custom_arguments)
            if self.data_directory.target_prefix and isinstance(generator, SequenceGenerator):
                add_target_prefixes(generator, self.directories)
            return generator

        if feature := find_unsupported_feature(models, args, *custom_arguments):
            return build_fallback(feature)
        build_searcher = partial(self.build_searcher, models, Precision(options.bf16, options.int8))
        return SearchGenerator(
            models, options, alignment, build_searcher, build_fallback, self.directories
        )

    def inference_step(
        self,
        generator: Any,
        models: Sequence[BaseFairseqModel],
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> list[Hypotheses]:
        """Return each row's hypotheses. A line that was divided is translated part by part."""
        search = generator.search if isinstance(generator, SequenceGenerator) else None
        if constraints is None and isinstance(search, LexicallyConstrainedBeamSearch):
            raise UserError(
                "--constraints needs constraints, which a data directory does not store; use "
                "fairseq-interactive, with each line's constraints after tabs"
            )
        if references := sample.get("references"):
            tokenizer = self._text_tokenizer
            self.tgt_dict.references += (
                map(tokenizer.decode, references) if tokenizer else references
            )
        generate = partial(super().inference_step, generator, models, prefix_tokens=prefix_tokens)
        if self._should_split(generator, sample, prefix_tokens):
            left_pad = self.cfg.left_pad_source
            results = self._line_parts.generate(generate, sample, constraints, left_pad)
        else:
            results = generate(sample, constraints=constraints)
        if self.cfg.unk_lexicon is not None:
            if not isinstance(generator, SearchGenerator | SequenceGenerator):
                name = type(generator).__name__
                raise UserError(f"--replace-unk does not work with {name}; remove it")
            self._replace_unknown_words(sample, results, self.tgt_dict)
        return results

    def _should_split(self, generator: Any, sample: dict[str, Any], prefix: Tensor | None) -> bool:
        """Return whether `sample` has a line to translate in parts; warn if that is impossible."""
        if isinstance(generator, SequenceScorer) or not self._line_parts.matches(sample):
            return False
        extra_inputs = sample["net_input"].keys() - _STANDARD_INPUTS
        if prefix is not None or extra_inputs or self._has_soft_alignment:
            self._line_parts.warn_whole_lines(
                "a prefix, a soft alignment or an extra model input belongs to a whole line"
            )
            return False
        return True

    @cached_property
    def _replace_unknown_words(self) -> UnknownWordReplacer:
        (split,) = self.datasets  # fairseq-generate loads only --gen-subset.
        lexicon_path = self.cfg.unk_lexicon or ""
        return UnknownWordReplacer(
            self.data_directory, split, lexicon_path, self.cfg.split_sentences
        )

    def build_tokenizer(self, args: Any) -> Any:
        with _report_missing_library():
            self._text_tokenizer = super().build_tokenizer(args)
        return self._text_tokenizer

    def build_bpe(self, args: Any) -> Any:
        with _report_missing_library():
            self._text_bpe = super().build_bpe(args) or DirectoryBPE(self.data_directory)
        return self._text_bpe

    def build_line_encoder(self, tokenizer: Any, bpe: Any) -> LineEncoder:
        """Return an encoder of input lines, given the objects of --tokenizer and --bpe."""
        if not all(self._requested_langs):  # Unlike a split, a line does not name its direction.
            directory = self.data_directory
            require_one_pair(find_pairs(directory, directory.pairs, *self._requested_langs))
        models = self._models or [self]
        return LineEncoder(self.data_directory, self.source_dictionary, models, tokenizer, bpe)

    def get_interactive_tokens_and_lengths(
        self, lines: Sequence[str], encode_fn: Callable[[str], str]
    ) -> tuple[list[Tensor], list[int]]:
        """Return one row for each line, and record its parts for `inference_step`."""
        encoder = self.build_line_encoder(self._text_tokenizer, self._text_bpe)
        tags = self.read_tags(lines)
        parts = encoder.encode_lines(lines, encode_fn, tags, self.cfg.split_sentences)
        rows = self._line_parts.replace(parts)
        return [torch.tensor(row) for row in rows], [max(map(len, line)) for line in parts]

    def end_interactive_input(self) -> None:
        """Report tags or line parts that are left over at the end of the input."""
        self._line_parts.warn_unused()
        self._tag_files.require_exhausted()


def require_registered(cfg: Any, key: str, registry: Container[str]) -> str | None:
    """Return the name of the "arch" or "task" `key` in `cfg`; raise if it is not in `registry`."""
    name = getattr(cfg, "_name", None) or getattr(cfg, key, None)
    if name and name not in registry:
        kind = "architecture" if key == "arch" else key
        raise UserError(
            f"the model needs the {kind} {name}, which is not registered; pass the directory that "
            "defines it as --user-dir DIR (in Python, user_dir=DIR)"
        )
    return name


@contextmanager
def _report_missing_library() -> Iterator[None]:
    """Convert fairseq's request to install a tokenizer's library into a `UserError`."""
    try:
        yield
    except ImportError as error:
        if "pip install" not in str(error):
            raise
        raise UserError(str(error)) from error
