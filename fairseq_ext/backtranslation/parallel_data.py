"""Read-only access to the parallel data that back-translation and distillation start from."""

import re
import shutil
from collections.abc import Container, Iterator
from itertools import count, product
from pathlib import Path

import numpy as np
from fairseq.data import indexed_dataset

from fairseq_ext.corpus.cleaning import read_line_batches
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.manifest import compute_digest
from fairseq_ext.corpus.shortlist import get_shortlist_path
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing.deduplication import SentenceSet, add_inner_sentences, hash_sentences
from fairseq_ext.preprocessing.monolingual import MonolingualText
from fairseq_ext.utils.text_io import read_chunks

_BATCH_SIZE = 4096


class ParallelData:
    """The binarized splits of a data directory, in the direction in which it was opened."""

    def __init__(self, directory: DataFolder) -> None:
        self.directory = directory
        source, target = directory.source_lang, directory.target_lang
        self.vocabularies = {source: directory.source, target: directory.target}
        # (split, language) -> dataset prefix. The files may be named for either direction.
        self.sides: dict[tuple[str, str], Path] = {}
        pair_names = [f"{target}-{source}", f"{source}-{target}"]
        if directory.has_several_pairs:  # Each direction may have splits of its own.
            pair_names = [directory.get_data_prefix("train", source).name.split(".")[1]]
        for pair, lang in product(pair_names, (source, target)):
            suffix = f".{pair}.{lang}.idx"
            for path in sorted(directory.path.glob(f"*{suffix}")):
                self.sides[path.name.removesuffix(suffix), lang] = path.with_suffix("")
        self.has_training_pairs = all(("train", lang) in self.sides for lang in self.vocabularies)
        for prefix in self.sides.values():
            if indexed_dataset.infer_dataset_impl(str(prefix)) != "mmap":
                raise UserError(f"{prefix}.idx is damaged or not an mmap file; prepare it again")
        self._has_text = directory.manifest is not None and all(
            directory.get_text_path(*side).is_file() for side in self.sides
        )

    @property
    def next_split(self) -> str:
        """The first unused name of train1, train2 and so on, which fairseq joins with train."""
        names = (f"train{number}" for number in count(1))
        return next(name for name in names if (name, self.directory.source_lang) not in self.sides)

    def compute_checksum(self) -> str:
        """Return a hash of the vocabulary and of every split."""
        files = (f"{prefix}.bin" for _, prefix in sorted(self.sides.items()))
        digests = [
            self.directory.compute_fingerprint(),
            *(compute_digest(read_chunks(file)) for file in files),
        ]
        return compute_digest([repr(digests).encode()])

    def hash_lines(self, lines: list[str], lang: str) -> np.ndarray:
        """Return `hash_sentences` of `lines`, made comparable with the hashes of the splits."""
        if not self._has_text:
            # The splits can only be decoded from ids, which have lost their unknown words.
            vocabulary = self.vocabularies[lang]
            lines = list(map(vocabulary.decode, vocabulary.encode(lines)))
        return hash_sentences(lines)

    def collect_training(self, lang: str) -> SentenceSet:
        """Return the lines in `lang` of all training splits."""
        return SentenceSet(map(hash_sentences, self._read_splits(lang, is_training=True)))

    def collect_held_out(self, lang: str, excluded: MonolingualText) -> SentenceSet:
        """Return the sentences that synthetic text in `lang` must not repeat.

        They are both sides of every direction's splits but the training ones, and `excluded`,
        from --exclude.
        """
        hashes = [
            hash_sentences(add_inner_sentences(lines, side_lang))
            for data in self._list_directions()
            for side_lang in data.vocabularies
            for lines in data._read_splits(side_lang, is_training=False)
        ]
        for lines in excluded.read_batches():
            hashes.append(self.hash_lines(add_inner_sentences(lines, lang), lang))
        return SentenceSet(hashes)

    def _read_splits(self, lang: str, is_training: bool) -> Iterator[list[str]]:
        for split, side_lang in self.sides:
            if side_lang == lang and _is_training(split) == is_training:
                yield from self.read_sentences(split, lang)

    def list_held_out_splits(self) -> list[str]:
        return list(dict.fromkeys(split for split, _ in self.sides if not _is_training(split)))

    def copy_to(self, destination: Path) -> DataFolder:
        """Copy the vocabulary, and every direction's splits and shortlist, to `destination`.

        Links would tie the two directories.
        """
        directory = self.directory
        default = DataFolder.open(directory.path) if directory.has_several_pairs else directory
        default.copy_vocabulary(destination)
        copy = DataFolder.open(destination, directory.source_lang, directory.target_lang)
        for data in self._list_directions():
            view = copy.select(data.directory.source_lang, data.directory.target_lang)
            data._copy_splits(view, {split for split, _ in data.sides})
            if (path := get_shortlist_path(data.directory)).is_file():
                shutil.copyfile(path, get_shortlist_path(view))
        return copy

    def copy_held_out_to(self, destination: Path) -> DataFolder:
        """Copy the vocabulary, and the held-out splits of this direction alone."""
        pair = self.directory.source_lang, self.directory.target_lang
        self.directory.copy_vocabulary(destination, [pair])
        copy = DataFolder.open(destination)
        self._copy_splits(copy, self.list_held_out_splits())
        return copy

    def _copy_splits(self, copy: DataFolder, splits: Container[str]) -> None:
        origin = self.directory
        for (split, lang), prefix in self.sides.items():
            if split not in splits:
                continue
            prefixes = {prefix: copy.get_data_prefix(split, lang)}
            columns = [lang] if origin.manifest else []
            if lang == copy.source_lang:
                columns += copy.factor_set.user_factor_names
                for name in copy.factors:
                    old_prefix = origin.get_factor_prefix(split, name)
                    prefixes[old_prefix] = copy.get_factor_prefix(split, name)
            for (old, new), suffix in product(prefixes.items(), (".bin", ".idx")):
                shutil.copyfile(f"{old}{suffix}", f"{new}{suffix}")
            for column in columns:
                if (path := origin.get_text_path(split, column)).is_file():
                    copy.get_text_path(split, column).parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, copy.get_text_path(split, column))

    def _list_directions(self) -> list[ParallelData]:
        """Return the data of each direction of the directory."""
        if not self.directory.has_several_pairs:
            return [self]
        return [ParallelData(self.directory.select(*pair)) for pair in self.directory.pairs]

    def read_sentences(self, split: str, lang: str) -> Iterator[list[str]]:
        """Yield the `lang` side of `split` as batches of plain text."""
        if self._has_text:
            yield from read_line_batches(self.directory.get_text_path(split, lang))
            return
        dataset = indexed_dataset.MMapIndexedDataset(str(self.sides[split, lang]))
        for start in range(0, len(dataset), _BATCH_SIZE):
            rows = range(start, min(start + _BATCH_SIZE, len(dataset)))
            yield [self.vocabularies[lang].decode(dataset[row].tolist()) for row in rows]


def _is_training(split: str) -> bool:
    return re.fullmatch(r"train\d*", split) is not None
