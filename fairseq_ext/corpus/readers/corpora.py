"""Resolve command-line paths to parallel corpora, read them in any format, and check them."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.cleaning import clean
from fairseq_ext.corpus.readers import binary_files
from fairseq_ext.corpus.readers.catalogs import read_catalog
from fairseq_ext.corpus.readers.columns import suggest_columns
from fairseq_ext.corpus.readers.files import (
    Format,
    InputFile,
    get_suffix,
    read_sentences,
    strip_compression,
)
from fairseq_ext.corpus.readers.options import Pair, ReaderOptions
from fairseq_ext.corpus.readers.records import read_json
from fairseq_ext.corpus.readers.tables import find_header_delimiter, read_table
from fairseq_ext.corpus.readers.validation import find_problem, sample_pairs
from fairseq_ext.corpus.readers.xml_formats import read_xml
from fairseq_ext.errors import UserError
from fairseq_ext.utils.text_io import format_path

_PAIR_SUFFIXES = (".tsv", ".csv", ".jsonl", ".json", ".tmx")
_MARKUP_SUFFIXES = (".xml", ".sgm", ".sgml")
_ONE_LANGUAGE_FORMATS = (Format.SGML, Format.TAGGED_TEXT, Format.SUBTITLES)
_NUMBERED_LINE = re.compile(r"\S*\d\t.*")


@dataclass(frozen=True)
class Corpus:
    """One file of pairs, or a source file and a target file."""

    paths: tuple[Path, ...]

    def __str__(self) -> str:
        return " and ".join(map(format_path, self.paths))


def find_corpora(values: Sequence[str], langs: Pair) -> list[Corpus]:
    """Return the corpora in one flag's `values`: prefixes, files of pairs, or two aligned files."""
    paths = [Path(value).expanduser() for value in values]
    if len(paths) == 2 and all(map(_exists, paths)):
        # Language suffixes take precedence over the content and the order of the arguments.
        for order in paths, paths[::-1]:
            codes = [get_suffix(path)[1:] for path in order]
            if all(map(languages.score_code, langs, codes, strict=True)):
                return [Corpus(tuple(order))]
        if not any(_holds_pairs(path, langs) for path in paths):
            # A shell lists train.de.txt before train.en.txt.
            is_reversed = [_find_named_side(path, langs) for path in paths] == [1, 0]
            return [Corpus(tuple(paths[::-1] if is_reversed else paths))]
    corpora = []
    for path in paths:
        # fairseq-preprocess separates prefixes with commas, but a path may hold one too.
        is_one_path = _exists(path) or find_aligned_file(path, langs[0])
        parts = [path] if is_one_path else map(Path, str(path).split(","))
        corpora += [_find_corpus(part, langs) for part in parts]
    return corpora


def find_sibling(prefix: Path, ending: str, suffix: str = ".txt") -> Path | None:
    """Return the file `prefix`.`ending`, which `suffix` and a compression suffix may follow.

    If `ending` is a language code, an equivalent code matches too.
    """
    start = prefix.name.removesuffix(".") + "."
    candidates = sorted(prefix.parent.iterdir()) if prefix.parent.is_dir() else []
    scores = {
        path: languages.score_code(
            ending, strip_compression(path).removesuffix(suffix)[len(start) :]
        )
        for path in candidates
        if path.name.startswith(start)
    }
    best = [path for path, score in scores.items() if score and score == max(scores.values())]
    if len({strip_compression(path) for path in best}) > 1:
        raise UserError(f"{' and '.join(map(str, best))} could each be {ending}; give full paths")
    return best[0] if best else None


def list_prefixes(corpus: Corpus) -> list[Path]:
    """Return the possible prefixes of files that belong to `corpus`: `train.en`, then `train`."""
    plain = corpus.paths[0].with_name(strip_compression(corpus.paths[0]))
    return [plain, plain.with_suffix("")]


def read_pairs(corpus: Corpus, options: ReaderOptions) -> Iterator[Pair]:
    """Yield one cleaned pair for each line, row or unit, in order. A missing side is blank.

    After the last pair, raise `UserError` if a sample of them does not look like parallel text,
    unless `options.skip_corpus_check` is set.
    """
    options.table_sample = None
    sample: list[Pair] = []
    yield from sample_pairs(_read_files(list(map(InputFile, corpus.paths)), options), sample)
    if options.skip_corpus_check or not (problem := find_problem(sample, options.langs)):
        return
    if options.table_sample and (columns := suggest_columns(options.table_sample, options.langs)):
        raise UserError(f"{corpus}: {problem}; give --columns {columns}")
    subject = "the order and names of the files" if len(corpus.paths) == 2 else "the file"
    raise UserError(
        f"{corpus}: {problem}; check {subject}, and -s and -t "
        "(if the corpus is correct, add --skip-corpus-check)"
    )


def find_aligned_file(prefix: Path, lang: str) -> Path | None:
    """Return the text or markup file of `lang` at `prefix`, if there is one."""
    matches = (find_sibling(prefix, lang, suffix) for suffix in (".txt", *_MARKUP_SUFFIXES))
    return next(filter(None, matches), None)


def _find_corpus(path: Path, langs: Pair) -> Corpus:
    source, target = (find_aligned_file(path, lang) for lang in langs)
    if source and target and source != target:
        return Corpus((source, target))
    if not _exists(path):
        missing = [lang for lang, match in zip(langs, (source, target), strict=True) if not match]
        expected = " or ".join(f"{path}.{lang}" for lang in missing or langs)
        raise UserError(f"found neither a file {path} nor {expected}, plain or compressed")
    if any(languages.score_code(lang, get_suffix(path)[1:]) == 3 for lang in langs):
        prefix = path.with_name(strip_compression(path)).with_suffix("")
        raise UserError(f"{path} holds one language; give the prefix {prefix}, or both files")
    return Corpus((path,))


def _read_files(files: Sequence[InputFile], options: ReaderOptions) -> Iterator[Pair]:
    if len(files) == 2:
        return _read_aligned(files, options)
    return ((clean(source), clean(target)) for source, target in _read_file(files[0], options))


def _read_aligned(files: Sequence[InputFile], options: ReaderOptions) -> Iterator[Pair]:
    for file in files:
        is_numbered = len(file.first_lines) > 1 and all(
            map(_NUMBERED_LINE.fullmatch, file.first_lines)
        )
        if is_numbered and not options.skip_corpus_check:
            raise UserError(
                f"{file.name} has an identifier and a tab before each sentence; remove them with "
                "`cut -f2` (if they are part of the text, add --skip-corpus-check)"
            )
    sides = [read_sentences(file, options.encoding) for file in files]
    rows = zip_longest(*sides)
    for min_count, (source, target) in enumerate(rows):
        if source is None or target is None:
            # Empty lines at the end of one file do not affect the alignment.
            rest = chain([(source, target)], rows)
            max_count = max((n for n, row in enumerate(rest, min_count + 1) if any(row)), default=0)
            if max_count:
                counts = (min_count, max_count) if source is None else (max_count, min_count)
                raise UserError(
                    f"{files[0].name} has {counts[0]:,} lines but {files[1].name} has "
                    f"{counts[1]:,}; line i of one must translate line i of the other"
                )
            return
        yield source, target


def _read_file(file: InputFile, options: ReaderOptions) -> Iterator[Pair]:
    match file.format:
        case Format.TEXT:
            return read_table(file.read_raw_lines(options.encoding), file.name, options)
        case Format.JSON:
            return read_json(file, options)
        case Format.XML:
            return read_xml(file, options)
        case Format.GETTEXT:
            return read_catalog(file, options)
        case Format.ZIP | Format.XLS | Format.PARQUET:
            return _read_binary_file(file, options)
    sentences = read_sentences(file, options.encoding)
    if _find_named_side(file.path, options.langs) != 0:
        raise UserError(f"{file.name} holds one language; give both languages' files")
    return ((sentence, "") for sentence in sentences)  # a test set without references


def _read_binary_file(file: InputFile, options: ReaderOptions) -> Iterator[Pair]:
    with binary_files.open_seekable(file) as stream:
        if file.format is Format.PARQUET:
            yield from binary_files.read_parquet(stream, file.name, options)
        elif file.format is Format.XLS or binary_files.is_workbook(stream, file.name):
            yield from binary_files.read_workbook(stream, file.name, options)
        else:
            members = binary_files.open_members(zipfile.ZipFile(stream), file, options.langs)
            options.notes.append(f"read {' and '.join(member.name for member in members)}")
            yield from _read_files(members, options)


def _holds_pairs(path: Path, langs: Pair) -> bool:
    """Decide by the suffix, the format, a header, or a delimiter within each of the first lines."""
    if get_suffix(path) in _PAIR_SUFFIXES:
        return True
    if not path.is_file():  # A pipe can be read only once.
        return False
    file = InputFile(path)
    if file.format is not Format.TEXT:
        return file.format not in _ONE_LANGUAGE_FORMATS
    lines = file.first_lines
    if lines and all("\t" in line or "|||" in line for line in lines):
        return True
    with suppress(UserError):  # raised for a header with several columns of one language
        return find_header_delimiter(lines[:1], file.name, ReaderOptions(*langs)) is not None
    return True


def _find_named_side(path: Path, langs: Pair) -> int | None:
    """Return 0 or 1 if the file's name gives its language: English.txt, or talk.de-en.en.xml."""
    name = strip_compression(path)
    last_part = Path(Path(name).stem).suffix
    for part in last_part, name:
        words = re.findall(r"[^\W\d_]+", part)
        sides = [
            side
            for side, lang in enumerate(langs)
            if any(languages.score_tag(lang, word) for word in words)
        ]
        if len(sides) == 1:
            return sides[0]
    return None


def _exists(path: Path) -> bool:
    return str(path) == "-" or (path.exists() and not path.is_dir())
