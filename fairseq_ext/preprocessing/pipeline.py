"""The `prepare` pipeline: raw parallel text to a data directory that fairseq trains on."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from fairseq_ext.corpus.codes import check_capacity
from fairseq_ext.corpus.factors.factor_set import write_factors
from fairseq_ext.corpus.factors.taggers import USER_TAGS_METHOD
from fairseq_ext.corpus.folder import DataFolder, get_dictionary_path
from fairseq_ext.corpus.manifest import Manifest, stage_directory
from fairseq_ext.corpus.readers.options import Pair
from fairseq_ext.corpus.sentences import has_multi_sentence_lines, sample_lines
from fairseq_ext.corpus.vocabulary import add_counts, has_counts
from fairseq_ext.preprocessing import parent_vocabulary, vocabulary_builder
from fairseq_ext.preprocessing.binarizer import TokenStatistics, binarize_split
from fairseq_ext.preprocessing.deduplication import SentenceSet
from fairseq_ext.preprocessing.dropped_pairs import DROPPED_FILE, open_dropped_table
from fairseq_ext.preprocessing.factor_builder import learn_word_lists, select_factors
from fairseq_ext.preprocessing.inputs import find_inputs
from fairseq_ext.preprocessing.monolingual import write_monolingual
from fairseq_ext.preprocessing.options import PrepareOptions
from fairseq_ext.preprocessing.shortlist_builder import write_shortlist
from fairseq_ext.preprocessing.split_files import SIDES, SplitFiles
from fairseq_ext.preprocessing.splits import Splits, write_splits
from fairseq_ext.preprocessing.summary import describe_split, format_summary, sum_splits


def prepare_directory(options: PrepareOptions) -> str:
    """Write `options.destdir` atomically, and return the summary to print."""
    destination = options.destdir.expanduser()
    factors = select_factors(options)
    user_factors = [factor.name for factor in factors if factor.method == USER_TAGS_METHOD]
    inputs = find_inputs(options, user_factors)
    pairs = list(inputs)
    manifest = Manifest(*pairs[0], units={})
    if len(pairs) > 1:
        manifest.pairs = [list(pair) for pair in pairs]
    with stage_directory(destination, "prepare", options.overwrite) as path:
        if options.vocab_from:
            new_langs = parent_vocabulary.copy_vocabularies(
                options.vocab_from, pairs, path, manifest
            )
        with open_dropped_table(path) if options.write_dropped else nullcontext() as dropped_writer:
            splits = write_splits(path, inputs, options, dropped_writer)
        trains = [pair_splits["train"] for pair_splits in splits.values()]
        if options.vocab_from:
            parent_vocabulary.extend_vocabularies(path, trains, new_langs, manifest, options)
        else:
            vocabulary_builder.learn_vocabularies(path, trains, manifest, options)
        manifest.multi_sentence_lines = options.multi_sentence_lines
        if options.multi_sentence_lines is None:
            manifest.multi_sentence_lines = _detect_multi_sentence_lines(trains)
        manifest.write(path)
        write_factors(path, learn_word_lists(factors, trains, options))

        directory = DataFolder.open(path)  # Encode with the same code as translation does.
        _binarize_splits(directory, splits, manifest, options)
        for side, lang in zip(SIDES, pairs[0], strict=True):
            if getattr(options, f"{side}_mono"):
                manifest.monolingual[lang] = write_monolingual(directory, side, splits, options)
        vocabulary_builder.check_added_datasets(destination, path, options.langs)
        manifest.record_files(path)
    if options.write_dropped:
        options.reader.notes.append(f"the dropped pairs are in {destination / DROPPED_FILE}")
    return format_summary(DataFolder.open(destination), manifest, options.reader.notes)


def _detect_multi_sentence_lines(trains: Sequence[SplitFiles]) -> bool:
    """Return whether most training pairs are in corpora with several sentences a line."""
    pair_count = 0
    for train in trains:
        lang = train.langs[0]
        if has_multi_sentence_lines(sample_lines(train.get_path(lang)), lang):
            pair_count += len(train)
    return 2 * pair_count > sum(map(len, trains))


def _binarize_splits(
    directory: DataFolder,
    splits: Mapping[Pair, Splits],
    manifest: Manifest,
    options: PrepareOptions,
) -> None:
    """Binarize the `splits` of every direction, and record their statistics in `manifest`."""
    views = {pair: directory.select(*pair) for pair in splits}
    train_statistics = {
        pair: binarize_split(views[pair], "train", options.workers) for pair in splits
    }
    _finalize_tables(directory, list(train_statistics.values()), options)
    training_lines = SentenceSet(
        pair_splits["train"].pairs[side] for pair_splits in splits.values() for side in SIDES
    )
    entries: dict[str, dict[str, dict[str, Any]]] = {}
    for pair, view in views.items():
        write_shortlist(view, directory.path)
        pair_entries = entries["-".join(pair)] = {}
        for name, split in splits[pair].items():
            statistics = train_statistics[pair]
            if name != "train":
                statistics = binarize_split(view, name, options.workers)
            pair_entries[name] = describe_split(split, training_lines, statistics)
    if len(entries) > 1:
        manifest.pair_splits = entries
        manifest.splits = sum_splits(entries.values())
    else:
        manifest.splits = pair_entries


def _finalize_tables(
    directory: DataFolder,
    statistics: Sequence[Mapping[str, TokenStatistics]],
    options: PrepareOptions,
) -> None:
    """Store the tags and token counts of the training splits. No later split adds a tag."""
    check_capacity(len(directory.source), directory.factors)
    for factor in directory.factor_set.factors:
        factor.fixed = True
    write_factors(directory.path, directory.factor_set.factors)
    # A count of 0 means "never seen in training", which is unknown for an imported vocabulary.
    source_path = get_dictionary_path(directory.path, directory.source_lang)
    if options.vocab_from and not has_counts(source_path):
        return
    counts = {lang: side.id_counts for lang, side in statistics[0].items()}
    if directory.source.symbols == directory.target.symbols:
        total = np.sum([side.id_counts for pair in statistics for side in pair.values()], axis=0)
        counts = dict.fromkeys(counts, total)
    path_counts = {get_dictionary_path(directory.path, lang): counts[lang] for lang in counts}
    for path, id_counts in path_counts.items():
        add_counts(path, id_counts.tolist())
