"""`backtranslate`: the parallel data, plus a split whose sources come from a reverse model."""

import re
from copy import deepcopy
from pathlib import Path

from fairseq_ext.backtranslation.options import BacktranslationOptions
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
from fairseq_ext.corpus.factors.taggers import UNKNOWN_TAG
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.manifest import BACKTRANSLATION_KEY, Manifest
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing.deduplication import SentenceSet
from fairseq_ext.translator import Translator


def backtranslate(translator: Translator, options: BacktranslationOptions) -> str:
    """Translate this shard's parts with the reverse model, and return the summary to print.

    The shard that finishes last writes `options.destdir`.
    """
    return _BacktranslationShard(translator, options).run()


class _BacktranslationShard(TranslationShard):
    command = "backtranslate"
    options: BacktranslationOptions

    def __init__(self, translator: Translator, options: BacktranslationOptions) -> None:
        reverse = translator.data_directory
        forward = open_parallel_data(options.data, reverse.target_lang, reverse.source_lang)
        self.pair = forward.source_lang, forward.target_lang
        if forward.has_several_pairs and self.pair not in forward.pairs:
            raise UserError(
                f"{options.data} has no {'-'.join(self.pair)} data; --source-lang and "
                "--target-lang name the reverse of the direction to improve"
            )
        data = ParallelData(forward)
        if not data.has_training_pairs:
            raise UserError(
                f"{options.data} has no training pairs; name their directory with --data"
            )
        super().__init__(translator, options, data, forward.target_lang)
        self.output_flags = {"--tag": options.tag, "--upsample-primary": options.upsample_primary}

    def collect_known_lines(self) -> SentenceSet:
        return self.data.collect_training(self.input_lang)

    def read_stored_config(self) -> RunConfig | None:
        manifest = Manifest.read(self.destdir)
        if not (manifest and (splits := manifest.list_synthetic_splits())):
            return None
        return manifest.splits[splits[-1]][BACKTRANSLATION_KEY]

    def write_directory(self, path: Path, plan: Plan, held_out: SentenceSet) -> None:
        directory = self.data.copy_to(path)
        split = self.data.next_split
        statistics: Statistics = {}
        for pairs in self.read_pairs(plan, held_out, statistics):
            sources = [source for _, source in pairs]
            append_lines(directory, split, self.output_lang, sources)
            append_lines(directory, split, self.input_lang, [target for target, _ in pairs])
            for name in directory.factor_set.user_factor_names:  # Synthetic text is untagged.
                tag_lines = [re.sub("[^ ]+", UNKNOWN_TAG, source) for source in sources]
                append_lines(directory, split, name, tag_lines)
        statistics |= binarize_pairs(directory, split, self.options.tag)
        config = {BACKTRANSLATION_KEY: plan.settings | self.output_flags}

        manifest = directory.manifest
        assert manifest is not None
        if original := self.data.directory.manifest:
            manifest.splits = deepcopy(original.splits)
            manifest.pair_splits = deepcopy(original.pair_splits)
        manifest.splits.setdefault("train", {})["upsample"] = self.options.upsample_primary
        if directory.has_several_pairs:
            manifest.pair_splits["-".join(self.pair)][split] = statistics | config
            entries = [splits[split] for splits in manifest.pair_splits.values() if split in splits]
            statistics = {"pairs": sum(entry["pairs"] for entry in entries)}
            manifest.splits.pop(split, None)  # The newest split comes last.
        manifest.splits[split] = statistics | config
        manifest.record_files(path)

    def format_summary(self) -> str:
        directory = DataFolder.open(self.destdir, *self.pair)
        assert directory.manifest is not None
        split = directory.manifest.list_synthetic_splits()[-1]
        statistics = directory.split_statistics[split]
        lines = [
            f"{self.destdir} holds the parallel {'-'.join(self.pair)} data\n"
            f"{split}: {statistics['pairs']:,} synthetic pairs from {statistics['sentences']:,} of "
            f"{statistics['read']:,} {directory.target_lang} sentences",
            *list_findings(statistics, "sources"),
        ]
        for name in directory.factor_set.user_factor_names:
            lines.append(f"your own {name} tags are all {UNKNOWN_TAG} here")
        return "\n  ".join(lines)
