"""Which language pairs of a multilingual command each corpus holds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, islice
from pathlib import Path

import regex

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.readers.corpora import Corpus, find_aligned_file, list_prefixes, read_pairs
from fairseq_ext.corpus.readers.files import get_suffix, strip_compression
from fairseq_ext.corpus.readers.options import MissingLanguagesError, Pair, ReaderOptions
from fairseq_ext.errors import UserError

_PROBE_PAIR_COUNT = 100


@dataclass(frozen=True)
class CorpusView:
    """One corpus as it is read for one direction."""

    corpus: Corpus
    has_references: bool = True  # False: `corpus` is one file of source sentences
    is_reversed: bool = False  # The file's pairs are (target, source).
    declares_languages: bool = False  # Its header, keys or tags name both languages.


def find_views(
    values: Sequence[str], pairs: Sequence[Pair], options: ReaderOptions, needs_references: bool
) -> list[tuple[Pair, CorpusView]]:
    """Return each direction that each corpus of one flag holds, in the order of `values`.

    Args:
        values: Prefixes, files that stand for their prefix (P.LANG), or files of pairs.
        pairs: The requested (source, target) directions.
        options: The reading flags. Their languages are ignored.
        needs_references: If false, a prefix with source text alone serves all of its directions.
    """
    langs = list(dict.fromkeys(lang for pair in pairs for lang in pair))
    views: list[tuple[Pair, CorpusView]] = []
    for path in dict.fromkeys(_strip_language(Path(value).expanduser(), langs) for value in values):
        files = _find_language_files(path, langs)
        matches = {
            (source, target): CorpusView(Corpus((files[source], files[target])))
            for source, target in pairs
            if source in files and target in files
        }
        if not matches and not needs_references:
            matches = {
                pair: CorpusView(Corpus((files[pair[0]],)), has_references=False)
                for pair in pairs
                if pair[0] in files
            }
        if not matches and path.is_file():
            matches = _match_declared(path, pairs, options) or _match_name(path, pairs, langs)
        if not matches:
            raise UserError(_describe_mismatch(path, files, pairs[0]))
        views += matches.items()
    return views


def _strip_language(path: Path, langs: Sequence[str]) -> Path:
    """Return the prefix P of a file P.LANG or P.LANG.txt, and any other `path` as it is."""
    if path.is_file():
        for prefix in list_prefixes(Corpus((path.with_name(strip_compression(path)),))):
            if path in _find_language_files(prefix.with_suffix(""), langs).values():
                return prefix.with_suffix("")
    return path


def _find_language_files(prefix: Path, langs: Sequence[str]) -> dict[str, Path]:
    """Return the file of each language at `prefix`. Of pt and pt-BR, P.pt is that of pt alone."""
    claims: dict[Path, list[str]] = {}
    for lang in langs:
        if path := find_aligned_file(prefix, lang):
            claims.setdefault(path, []).append(lang)
    files = {}
    for path, claimants in claims.items():
        if len(claimants) > 1:
            code = strip_compression(path).removeprefix(f"{prefix.name}.").partition(".")[0]
            claimants = languages.find_matches(code, claimants)
        if len(claimants) != 1:
            raise UserError(f"{path} fits several of the languages; put the full code in its name")
        files[claimants[0]] = path
    return files


def _match_declared(
    path: Path, pairs: Sequence[Pair], options: ReaderOptions
) -> dict[Pair, CorpusView]:
    """Return the directions whose two languages the header, keys or tags of `path` name."""
    if options.columns:
        return {}
    corpus = Corpus((path,))
    samples = {}
    for pair in pairs:
        probe_options = replace(
            options.select_languages(*pair),
            notes=[],
            skip_corpus_check=True,
            needs_declared_languages=True,
        )
        complete_pairs = filter(all, read_pairs(corpus, probe_options))
        with suppress(MissingLanguagesError):
            if sample := list(islice(complete_pairs, _PROBE_PAIR_COUNT)):
                samples[pair] = sample
    # A file that declares one language or none, as a gettext catalog does, reads the same for all.
    if any(first == second for first, second in combinations(samples.values(), 2)):
        return {}
    return dict.fromkeys(samples, CorpusView(corpus, declares_languages=True))


def _match_name(path: Path, pairs: Sequence[Pair], langs: Sequence[str]) -> dict[Pair, CorpusView]:
    """Return the directions between the two languages in a name such as news.es-hch.tsv."""
    stem = strip_compression(path)[: -len(get_suffix(path)) or None]
    codes = "|".join(map(regex.escape, sorted(langs, key=len, reverse=True)))
    matches = regex.findall(rf"(?i)(?<!\p{{L}})(?:{codes})(?!\p{{L}})", stem)
    named = tuple(dict.fromkeys(languages.find_matches(code, langs)[0] for code in matches))
    return {
        pair: CorpusView(Corpus((path,)), is_reversed=pair != named)
        for pair in pairs
        if named in (pair, pair[::-1])
    }


def _describe_mismatch(path: Path, files: dict[str, Path], example: Pair) -> str:
    source, target = example
    if path.is_file():
        return (
            f"{path} has no sentence pairs that name two requested languages; they need a header "
            f"or keys such as {source} and {target}, or a file name such as "
            f"{source}-{target}{get_suffix(path)}"
        )
    if files:
        return (
            f"{path} has text in {' and '.join(files)} only, which makes no requested pair; add "
            "its other language to -s or -t, or leave the corpus out"
        )
    if str(path) == "-" or (path.exists() and not path.is_dir()):
        return f"{path} is a pipe, which cannot be read for several pairs; save it as a file"
    return f"found neither a file {path} nor files such as {path}.{source} and {path}.{target}"
