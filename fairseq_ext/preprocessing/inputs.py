"""From the values of --train, --valid and --test to the corpora of each direction and split."""

from collections.abc import Sequence
from pathlib import Path

from fairseq_ext.corpus.readers.corpora import Corpus, find_corpora, find_sibling, list_prefixes
from fairseq_ext.corpus.readers.coverage import CorpusView, find_views
from fairseq_ext.corpus.readers.options import Pair
from fairseq_ext.errors import UserError
from fairseq_ext.flags import split_path_list
from fairseq_ext.preprocessing.factor_builder import BUILT_IN_FACTORS
from fairseq_ext.preprocessing.options import PrepareOptions
from fairseq_ext.preprocessing.split_files import SplitInput

type Inputs = dict[str, list[SplitInput]]  # of one direction, by split


def find_inputs(options: PrepareOptions, user_factors: Sequence[str]) -> dict[Pair, Inputs]:
    """Return the corpora of each direction that has training data.

    Each corpus has a tag file for each name in `user_factors`. Further validation and test sets
    of a direction are named as in fairseq: test, test1, test2.
    """
    pairs = options.pairs
    inputs: dict[Pair, Inputs] = {pair: {} for pair in pairs}
    for flag_name in ("train", "valid", "test"):
        for values in getattr(options, flag_name):
            if len(options.pairs) > 1:
                views = find_views(values, pairs, options.reader, flag_name != "test")
            else:
                views = [(pairs[0], v) for v in _find_bilingual_views(flag_name, values, pairs[0])]
            for pair, view in views:
                index = sum(name.startswith(flag_name) for name in inputs[pair])
                name = f"{flag_name}{index}" if index and flag_name != "train" else flag_name
                inputs[pair].setdefault(name, []).append(SplitInput(view))
        if flag_name == "train":
            pairs = [pair for pair in pairs if inputs[pair]]
            _require_languages(pairs, options)
    for pair in pairs:
        _add_tag_files(inputs[pair], user_factors, options)
    return {pair: inputs[pair] for pair in pairs}


def _require_languages(pairs: Sequence[Pair], options: PrepareOptions) -> None:
    """Raise `UserError` unless every source and every target language is in one of `pairs`."""
    for side, flag in enumerate(("-s", "-t")):
        covered = {pair[side] for pair in pairs}
        for lang in (pair[side] for pair in options.pairs):
            if lang not in covered:
                raise UserError(
                    f"no corpus of --train holds {lang} with another requested language; add "
                    f"one, or remove {lang} from {flag}"
                )


def _add_tag_files(inputs: Inputs, user_factors: Sequence[str], options: PrepareOptions) -> None:
    names = [name for name in inputs for _ in inputs[name]]
    all_inputs = [split_input for name in inputs for split_input in inputs[name]]
    for factor in user_factors:
        if path_list := dict(options.factor).get(factor):
            paths = split_path_list(path_list, ",")
        else:
            paths = [_find_tag_file(split_input.view.corpus, factor) for split_input in all_inputs]
        if len(paths) != len(names):
            raise UserError(
                f"--factor {factor} needs {len(names)} files with commas between them, for "
                f"{', '.join(names)}; it has {len(paths)}"
            )
        for split_input, path in zip(all_inputs, paths, strict=True):
            split_input.tag_files[factor] = path


def _find_bilingual_views(flag_name: str, values: Sequence[str], langs: Pair) -> list[CorpusView]:
    """Return the corpora of one use of --train, --valid or --test, given its `values`."""
    sources = [_find_unreferenced_source(value, langs) for value in values if flag_name == "test"]
    are_two_files = len(values) == 2 and all(Path(value).expanduser().exists() for value in values)
    if not any(sources) or (are_two_files and not all(sources)):
        return [CorpusView(corpus) for corpus in find_corpora(values, langs)]
    views = []
    for value, source in zip(values, sources, strict=True):
        if source:
            views.append(CorpusView(Corpus((source,)), has_references=False))
        else:
            views += map(CorpusView, find_corpora([value], langs))
    return views


def _find_unreferenced_source(value: str, langs: Pair) -> Path | None:
    """Return P.SOURCE if `value` is that file or its prefix P, and P.TARGET does not exist."""
    path = Path(value).expanduser()
    prefix = list_prefixes(Corpus((path,)))[-1] if path.is_file() else path
    source = find_sibling(prefix, langs[0])
    if find_sibling(prefix, langs[1]) or (path.is_file() and source != path):
        return None
    return source


def _find_tag_file(corpus: Corpus, factor: str) -> Path:
    for stem in list_prefixes(corpus):
        if path := find_sibling(stem, factor):
            return path
    raise UserError(
        f"factor {factor} has no tags for {corpus}; put them in "
        f"{list_prefixes(corpus)[-1]}.{factor}, give "
        f"--factor {factor}=FILE, or pass the --user-dir that registers its tagger (the built-in "
        f"factors are {', '.join(BUILT_IN_FACTORS)})"
    )
