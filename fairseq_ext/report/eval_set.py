"""The sentences on which systems are compared, and their overlap with training data."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, repeat, takewhile
from pathlib import Path

import numpy as np

from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.corpus.folder import DataFolder, get_monolingual_path
from fairseq_ext.errors import UserError
from fairseq_ext.metrics.test_sets import read_test_set
from fairseq_ext.preprocessing.deduplication import SentenceSet, add_inner_sentences, hash_sentences
from fairseq_ext.preprocessing.split_files import read_text_batches
from fairseq_ext.utils.text_io import Encodings
lazy from fairseq_ext.backtranslation.parallel_data import ParallelData
lazy from fairseq_ext.translator import import_fairseq

MAX_SENTENCES = 100_000


@dataclass
class EvalSet:
    name: str
    sources: list[str] | None
    references: list[list[str]]  # the lines of each reference file
    subset: str | None = None  # the split's name, if it is from a data directory
    tags: dict[str, list[str]] = field(default_factory=dict)  # the user's own factors

    def __post_init__(self) -> None:
        if len(self) > MAX_SENTENCES:
            raise UserError(
                f"{self.name} has {len(self):,} sentences, and a report takes {MAX_SENTENCES:,}: "
                "give a part of it with --input and --ref"
            )

    def __len__(self) -> int:
        return len(self.references[0])

    @classmethod
    def from_directory(cls, directory: DataFolder, subset: str) -> EvalSet | None:
        """Read the split `subset`, or return None if its sources or references are not stored."""
        sources = directory.text(subset, directory.source_lang)
        references = directory.text(subset, directory.target_lang)
        if not (sources and references and any(references)):
            return None
        factors = directory.factor_set.user_factor_names
        tags = {name: list(read_lines(directory.get_text_path(subset, name))) for name in factors}
        name = f"the {subset} split of {directory.path.name}"
        return cls(name, sources, [references], subset, tags)

    @classmethod
    def from_files(
        cls,
        source_path: str | Path | None,
        reference_paths: Sequence[str | Path],
        encoding: Encodings = "utf-8",
    ) -> EvalSet:
        paths = [str(path) for path in reference_paths]
        source_path = str(source_path) if source_path else None
        files, _ = read_test_set(paths, [], encoding=encoding, source_path=source_path)
        sources = files.pop() if source_path else None
        return cls(Path(reference_paths[0]).name, sources, files)

    @property
    def scored_indices(self) -> list[int]:
        """The indices of the sentences with a reference that is not blank."""
        return [index for index, row in enumerate(zip(*self.references, strict=True)) if any(row)]

    def count_overlap(self, training: SentenceSet, source_lang: str, target_lang: str) -> int:
        """Return how many lines have a source or a reference in the sentences of `training`."""
        is_overlap = np.zeros(len(self), bool)
        sides = [(lines, target_lang) for lines in self.references]
        if self.sources:
            sides.append((self.sources, source_lang))
        for lines, lang in sides:
            has_text = np.array(list(map(bool, lines)))
            is_overlap |= has_text & training.match_lines(lines, lang)
        return int(is_overlap.sum())


def read_training_sentences(
    directory: DataFolder, train_subset: str, uses_monolingual: bool
) -> SentenceSet:
    """Return the sentences on both sides of the training data, of all language pairs.

    Args:
        directory: The run's data directory.
        train_subset: The run's --train-subset. Its numbered continuations are included.
        uses_monolingual: Whether the run also trained on the directory's monolingual text.
    """
    # The two directions of a pair have the same text.
    pairs = {frozenset(pair): pair for pair in directory.pairs}.values()
    views = (
        [directory.select(*pair) for pair in pairs] if directory.has_several_pairs else [directory]
    )
    return SentenceSet(
        hash_sentences(add_inner_sentences(*batch))
        for view in views
        for batch in _read_training_batches(view, train_subset, uses_monolingual)
    )


def _read_training_batches(
    directory: DataFolder, train_subset: str, uses_monolingual: bool
) -> Iterator[tuple[list[str], str]]:
    """Yield batches of training lines, each with its language."""
    langs = directory.source_lang, directory.target_lang
    subsets = chain([train_subset], (f"{train_subset}{number}" for number in count(1)))
    if directory.manifest and directory.get_text_path(train_subset, langs[0]).is_file():
        files = (
            (directory.get_text_path(subset, lang), lang) for subset in subsets for lang in langs
        )
        for path, lang in takewhile(lambda file: file[0].is_file(), files):
            yield from zip(read_text_batches(path), repeat(lang))
    else:
        import_fairseq()  # Decoding the binarized splits needs it.
        data = ParallelData(directory)
        for subset, lang in data.sides:
            if re.fullmatch(rf"{re.escape(train_subset)}\d*", subset):
                yield from zip(data.read_sentences(subset, lang), repeat(lang))
    for lang in langs if uses_monolingual else ():
        path = get_monolingual_path(directory.path, lang) / f"sentences.{lang}"
        if path.is_file():
            yield from zip(read_text_batches(path), repeat(lang))
