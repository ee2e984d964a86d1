"""`distill`: training data whose targets are a teacher's translations (Kim and Rush 2016)."""

import math
import os
import shlex
from copy import deepcopy
from itertools import count
from pathlib import Path
from typing import BinaryIO

from fairseq_ext.backtranslation.options import ShardOptions
from fairseq_ext.backtranslation.parallel_data import ParallelData
from fairseq_ext.backtranslation.shard import (
    Statistics,
    TranslationShard,
    append_lines,
    binarize_pairs,
    list_findings,
    open_parallel_data,
)
from fairseq_ext.backtranslation.work_directory import Plan, RunConfig
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.manifest import DISTILLATION_KEY, Manifest
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing.deduplication import SentenceSet
from fairseq_ext.preprocessing.monolingual import MonolingualText
from fairseq_ext.translator import Translator
lazy from fairseq_ext.preprocessing.shortlist_builder import write_shortlist

# Without a valid split in --data, at most this many sentences, and one in 20, validate.
_MAX_VALID_SENTENCES = 1000
_MIN_VALID_INTERVAL = 20


def distill(teacher: Translator, options: ShardOptions) -> str:
    """Translate this shard's parts with `teacher`, and return the summary to print.

    The shard that finishes last writes `options.destdir`.
    """
    return _DistillationShard(teacher, options).run()


class _DistillationShard(TranslationShard):
    command = "distill"

    def __init__(self, teacher: Translator, options: ShardOptions) -> None:
        model = teacher.data_directory
        directory = open_parallel_data(options.data, model.source_lang, model.target_lang)
        data = ParallelData(directory)
        if not (options.input or data.has_training_pairs):
            raise UserError(
                f"{options.data} has no training pairs; name {directory.source_lang} text with "
                "--input, or a data directory with --data"
            )
        if names := directory.factor_set.user_factor_names:
            raise UserError(
                f"{options.data} has your own {names[0]} tags, which monolingual text lacks; "
                "name a data directory without them with --data"
            )
        super().__init__(teacher, options, data, directory.source_lang)
        self.output_flags = {"--source-lang": self.input_lang, "--target-lang": self.output_lang}

    def read_input(self, buffer: BinaryIO) -> MonolingualText:
        """Return --input, followed by the sources of the parallel training data."""
        text = super().read_input(buffer)
        if self.data.has_training_pairs:
            buffer.seek(0, os.SEEK_END)
            for lines in self.data.read_sentences("train", self.input_lang):
                buffer.write("".join(f"{line}\n" for line in lines if line).encode())
        return text

    def build_config(self, text: MonolingualText, excluded: MonolingualText) -> RunConfig:
        # A multilingual teacher without splits has the same checksums in every direction.
        return super().build_config(text, excluded) | self.output_flags

    def collect_known_lines(self) -> SentenceSet:
        return SentenceSet([])

    def read_stored_config(self) -> RunConfig | None:
        manifest = Manifest.read(self.destdir)
        return manifest.splits.get("train", {}).get(DISTILLATION_KEY) if manifest else None

    def write_directory(self, path: Path, plan: Plan, held_out: SentenceSet) -> None:
        directory = self.data.copy_held_out_to(path)
        held_out_splits = self.data.list_held_out_splits()
        valid_interval = None
        if "valid" not in held_out_splits:
            sentence_count = sum(plan.sizes)
            valid_interval = max(
                _MIN_VALID_INTERVAL, math.ceil(sentence_count / _MAX_VALID_SENTENCES)
            )
        statistics: Statistics = {}
        pair_counts = {"train": 0, "valid": 0}
        sentence_indices = count()
        for pairs in self.read_pairs(plan, held_out, statistics):
            pairs_by_split: dict[str, list[tuple[str, str]]] = {"train": [], "valid": []}
            # All translations of a sentence go to one split.
            indices = dict(zip(dict(pairs), sentence_indices, strict=False))
            for pair in pairs:
                is_valid = valid_interval and indices[pair[0]] % valid_interval == 1
                pairs_by_split["valid" if is_valid else "train"].append(pair)
            for split, rows in pairs_by_split.items():
                if rows:
                    append_lines(directory, split, self.input_lang, [row[0] for row in rows])
                    append_lines(directory, split, self.output_lang, [row[1] for row in rows])
                    pair_counts[split] += len(rows)

        manifest = directory.manifest
        assert manifest is not None
        original = self.data.directory.split_statistics
        manifest.splits = {name: deepcopy(original.get(name, {})) for name in held_out_splits}
        if valid_count := pair_counts["valid"]:
            valid = {"origin": "the teacher", "pairs": valid_count}
            manifest.splits["valid"] = valid | binarize_pairs(directory, "valid")
            statistics["pairs"] -= valid_count
            statistics["different"] = min(statistics["different"], statistics["pairs"])
        statistics |= binarize_pairs(directory, "train")
        statistics[DISTILLATION_KEY] = plan.settings
        manifest.splits = {"train": statistics} | manifest.splits
        write_shortlist(directory, path)
        manifest.record_files(path)

    def format_summary(self) -> str:
        splits = DataFolder.open(self.destdir).split_statistics
        statistics = splits["train"]
        lines = [
            f"{self.destdir} holds distilled {self.input_lang}-{self.output_lang} data\n"
            f"train: {statistics['pairs']:,} pairs from {statistics['sentences']:,} of "
            f"{statistics['read']:,} {self.input_lang} sentences",
            *list_findings(statistics, "translations"),
        ]
        summary = "\n  ".join(lines)
        if (valid := splits.get("valid", {})).get("origin") == "the teacher":
            summary += (
                f"\nvalid: {valid['pairs']:,} of the teacher's translations, so validation "
                "measures agreement with the teacher"
            )
        return (
            f"{summary}\nNext: fairseq-hydra-train --config-name student "
            f"task.data={shlex.quote(str(self.destdir))}"
        )
