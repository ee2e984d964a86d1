"""Resumable translation of monolingual text into a data directory, by one of several processes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import chain, compress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, ClassVar

import torch

from fairseq_ext.backtranslation.options import ShardOptions
from fairseq_ext.backtranslation.parallel_data import ParallelData
from fairseq_ext.backtranslation.work_directory import TRUNCATED, Plan, RunConfig, WorkDirectory
from fairseq_ext.corpus.folder import DataFolder, list_languages
from fairseq_ext.corpus.languages import find_matches
from fairseq_ext.corpus.manifest import check_destination, stage_directory
from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag
from fairseq_ext.preprocessing.binarizer import binarize_split
from fairseq_ext.preprocessing.deduplication import SentenceSet
from fairseq_ext.preprocessing.monolingual import MonolingualText
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.translator import Translator
from fairseq_ext.utils.progress import show_progress

Statistics = dict[str, Any]  # a split's entry in the manifest

# The manifest's key and the summary's label for each reason to drop a translation.
_DROP_REASONS = {"blank": "blank", "leaked": "held out", "truncated": "truncated"}


class TranslationShard(ABC):
    """Selects sentences, translates its share of their parts and, if last, writes the directory.

    Args:
        translator: The model, in one direction.
        options: The command's flags.
        data: The parallel data, in the direction of the directory to write.
        input_lang: The language of `data` that the monolingual text has.
    """

    command: ClassVar[str]
    output_flags: RunConfig  # They leave the translations unchanged, so may differ on resuming.

    def __init__(
        self, translator: Translator, options: ShardOptions, data: ParallelData, input_lang: str
    ) -> None:
        self.translator = translator
        self.options = options
        self.data = data
        self.input_lang = input_lang
        (self.output_lang,) = data.vocabularies.keys() - {input_lang} or {input_lang}
        self.destdir = options.destdir.expanduser().resolve()
        self.work = WorkDirectory(self.destdir, self.command)
        translator.engine.check_options(options.search)
        self._check_model()
        text_paths = map(Path, [*options.input, *options.exclude])
        input_paths = [options.data, translator.data_directory.path, *text_paths]
        # `is_complete` enforces --overwrite, as the same command may run again without it.
        check_destination(self.destdir, self.command, overwrite=True, input_paths=input_paths)

    def _check_model(self) -> None:
        """Raise `UserError` unless the model reads and writes text in the form of `data`."""
        model = self.translator.data_directory
        if names := model.factor_set.user_factor_names:
            raise UserError(
                f"the model reads your own {names[0]} tags, which monolingual text lacks; "
                "train it on a data directory without them"
            )
        for vocabulary, lang in (model.source, self.input_lang), (model.target, self.output_lang):
            if vocabulary.takes_raw_text != self.data.vocabularies[lang].takes_raw_text:
                raise UserError(
                    f"one of {model.path} and {self.data.directory.path} takes raw text, the other "
                    "tokenized text; make both with `fairseq-ext prepare`, or add the missing "
                    "sentencepiece.bpe.model"
                )

    @abstractmethod
    def collect_known_lines(self) -> SentenceSet:
        """Return the input lines to drop because the output directory has them anyway."""

    @abstractmethod
    def write_directory(self, path: Path, plan: Plan, held_out: SentenceSet) -> None:
        """Fill the empty directory `path`, without translations that are in `held_out`."""

    @abstractmethod
    def read_stored_config(self) -> RunConfig | None:
        """Return the config in the manifest of --destdir, if this command wrote it."""

    @abstractmethod
    def format_summary(self) -> str:
        """Describe the complete --destdir."""

    def run(self) -> str:
        """Translate this shard's parts, and return the summary to print."""
        options = self.options
        parent = self.destdir.parent  # for the buffers too, as /tmp may be small or in memory
        parent.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=parent) as input_buffer, TemporaryFile(dir=parent) as exclude_buffer:
            text = self.read_input(input_buffer)
            excluded = MonolingualText(options.exclude, options.encoding, exclude_buffer)
            config = self.build_config(text, excluded)
            with self.work.acquire_lock():
                if self.is_complete(config):
                    return self.format_summary()
                plan = self.work.read_plan()
                if not (plan and self.check_same_config(self.work.path, plan.settings, config)):
                    plan = self.create_plan(text, excluded, config)
            held_out = self.data.collect_held_out(self.output_lang, excluded)

        self.translate_parts(plan)
        with self.work.acquire_lock():
            if not self.is_complete(config):  # Another shard may have just finished.
                part_count = len(plan.sizes)
                if pending_count := part_count - sum(map(self.work.is_finished, range(part_count))):
                    return (
                        f"Shard {options.shard_id} is done. {pending_count:,} of {part_count:,} "
                        f"parts remain, and the shard that ends last writes {self.destdir}"
                    )
                with stage_directory(self.destdir, self.command, options.overwrite) as path:
                    self.write_directory(path, plan, held_out)
                self.work.remove_files()
        return self.format_summary()

    def read_input(self, buffer: BinaryIO) -> MonolingualText:
        """Copy --input to `buffer`, and reject text in the wrong language."""
        text = MonolingualText(self.options.input, self.options.encoding, buffer)
        sides = self.input_lang, self.output_lang
        if self.data.has_training_pairs and text.is_wrong_language(
            *(self.data.read_sentences("train", lang) for lang in sides)
        ):
            directory = self.data.directory
            raise UserError(
                f"{text.origin} reads as {self.output_lang}; to improve {directory.source_lang} "
                f"to {directory.target_lang}, {self.command} takes {self.input_lang} text"
            )
        return text

    def build_config(self, text: MonolingualText, excluded: MonolingualText) -> RunConfig:
        return {
            "--input": text.compute_checksum(),
            "--exclude": excluded.compute_checksum(),
            "--data": self.data.compute_checksum(),
            "--path": self.translator.engine.compute_checksum(),
            "--split-sentences": self.options.split_sentences,
            **_format_options(self.options.search),
        }

    def check_same_config(self, path: Path, stored: RunConfig, config: RunConfig) -> bool:
        """Return whether `config` is the one `stored` in `path`. Another requires --overwrite."""
        stored = _format_options(SearchOptions()) | stored  # An earlier release had fewer options.
        changed = ", ".join(key for key in stored | config if stored.get(key) != config.get(key))
        if changed and not self.options.overwrite:
            raise UserError(
                f"{path} was made with another {changed}; name a new --destdir, or add --overwrite"
            )
        return not changed

    def is_complete(self, config: RunConfig) -> bool:
        """Return whether --destdir already holds this run's result, and if so remove its parts."""
        stored = self.read_stored_config()
        if not (
            stored and self.check_same_config(self.destdir, stored, config | self.output_flags)
        ):
            return False
        if (plan := self.work.read_plan()) and plan.settings == config:  # left by a killed run
            self.work.remove_files()
        return True

    def create_plan(
        self, text: MonolingualText, excluded: MonolingualText, config: RunConfig
    ) -> Plan:
        """Select the new lines of `text`, and divide them into parts."""
        lang = self.input_lang
        keep, drop_counts = text.select_lines(
            lang,
            self.data.vocabularies[lang],
            self.data.collect_held_out(lang, excluded),
            self.collect_known_lines(),
            partial(self.data.hash_lines, lang=lang),
        )
        plan = Plan(config, len(keep), drop_counts, sizes=[])
        self.work.start_plan(plan, compress(text, keep), self.options.part_size)
        return plan

    def translate_parts(self, plan: Plan) -> None:
        options = self.options
        shard_parts = range(options.shard_id, len(plan.sizes), options.num_shards)
        pending_parts = [index for index in shard_parts if not self.work.is_finished(index)]
        total = sum(plan.sizes[index] for index in pending_parts)
        with show_progress(f"translating {total:,} sentences", total) as progress:
            for index in pending_parts:
                lines = self.work.read_inputs(index)
                nbest_lists = self.translator.translate_lines(
                    lines, options.search, split_sentences=options.split_sentences, with_words=False
                )
                outputs = (
                    # The literal "<unk>" would be tokenized as three words.
                    TRUNCATED if translation.truncated else translation.text.replace("<unk>", "⁇")
                    for translation in chain.from_iterable(nbest_lists)
                )
                self.work.finish_part(plan, index, outputs)
                progress.update(len(lines))

    def read_pairs(
        self, plan: Plan, held_out: SentenceSet, statistics: Statistics
    ) -> Iterator[list[tuple[str, str]]]:
        """Yield each part's (input, translation) pairs, and count them in `statistics`.

        A translation that is blank, truncated or in `held_out` is dropped.
        """
        lang = self.output_lang
        nbest = self.options.search.nbest
        statistics.update(
            origin=", ".join(self.options.input),
            read=plan.read,
            dropped=plan.dropped,
            sentences=sum(plan.sizes),
            **dict.fromkeys(["pairs", "different", *_DROP_REASONS], 0),
        )
        for part_index, size in enumerate(plan.sizes):
            inputs = self.work.read_inputs(part_index)
            outputs = self.work.read_outputs(part_index)
            if len(outputs) != nbest * size or len(inputs) != size:
                raise UserError(f"part {part_index} is damaged; remove {self.work.path}")
            # A paraphrase of a test sentence may well translate into that sentence's other side.
            leaks = held_out.match_lines(outputs, lang, partial(self.data.hash_lines, lang=lang))
            pairs = []
            for index, output in enumerate(outputs):
                if output == TRUNCATED:
                    statistics["truncated"] += 1
                elif not output:
                    statistics["blank"] += 1
                elif leaks[index]:
                    statistics["leaked"] += 1
                else:
                    pairs.append((inputs[index // nbest], output))
            statistics["pairs"] += len(pairs)
            statistics["different"] += len(set(pairs))
            yield pairs
        if not statistics["pairs"]:
            raise UserError(
                f"every translation is blank, truncated or held out ({statistics['truncated']:,} "
                "truncated); check the model and --max-len-b"
            )


def open_parallel_data(path: Path, source_lang: str, target_lang: str) -> DataFolder:
    """Open `path` in a direction that is named by a model's codes, such as deu_Latn for de."""
    own_langs = list_languages(path)

    def find_own_code(lang: str) -> str:
        matches = [code for code in own_langs if find_matches(code, [lang])]
        return matches[0] if lang not in own_langs and len(matches) == 1 else lang

    return DataFolder.open(path, find_own_code(source_lang), find_own_code(target_lang))


def append_lines(directory: DataFolder, split: str, column: str, lines: list[str]) -> None:
    with directory.get_text_path(split, column).open("a", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def binarize_pairs(directory: DataFolder, split: str, mark_sources: bool = False) -> Statistics:
    """Binarize the text of `split`, and return its token counts for the manifest."""
    sides = binarize_split(directory, split, torch.get_num_threads(), mark_sources)
    return {
        "tokens": {lang: side.token_count for lang, side in sides.items()},
        "unknown": {lang: side.unknown_count for lang, side in sides.items()},
    }


def list_findings(statistics: Statistics, output_name: str) -> list[str]:
    """Return a summary's lines for the nonzero counts. `output_name` names the translations."""
    counts = {
        **{f"dropped: {reason}": count for reason, count in statistics["dropped"].items()},
        **{
            f"{output_name} dropped: {label}": statistics.get(key, 0)
            for key, label in _DROP_REASONS.items()
        },
        "pairs kept that repeat another": statistics["pairs"] - statistics["different"],
        **{f"{lang} tokens not in the vocabulary": n for lang, n in statistics["unknown"].items()},
    }
    return [f"{count:,} {finding}" for finding, count in counts.items() if count > 0]


def _format_options(options: SearchOptions) -> RunConfig:
    return {format_flag(name): value for name, value in asdict(options).items()}
