"""--vocab-from: reuse a parent directory's vocabulary, and append to it for a new language."""

import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.folder import (
    SHARED_DICTIONARY,
    DataFolder,
    get_dictionary_path,
    get_separate_spm_path,
    get_spm_path,
    list_languages,
    load_vocabulary,
    read_unit,
)
from fairseq_ext.corpus.manifest import SOURCE_PLACEHOLDER, TARGET_PLACEHOLDER, Manifest
from fairseq_ext.corpus.readers.options import Pair
from fairseq_ext.corpus.tokenizers import SubwordTokenizer
from fairseq_ext.corpus.vocabulary import Vocabulary, append_symbols
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing import vocabulary_builder
from fairseq_ext.preprocessing.options import PrepareOptions
from fairseq_ext.preprocessing.split_files import SplitFiles
from fairseq_ext.preprocessing.vocabulary_extension import select_new_pieces
from fairseq_ext.utils.progress import show_progress

# By default a new language gets this fraction of a vocabulary of its own, which has two languages.
_NEW_SUBWORD_FRACTION = 1 / 3


def copy_vocabularies(
    parent: Path, pairs: Sequence[Pair], directory: Path, manifest: Manifest
) -> list[str]:
    """Copy the vocabularies of `parent` to `directory`, and record them in `manifest`.

    Returns:
        The languages of `pairs` to append subwords for by default: those that `parent` lacks,
        unless it and the new directory are both plain bilingual ones.
    """
    langs = list(dict.fromkeys(lang for pair in pairs for lang in pair))
    parent_manifest = Manifest.read(parent)
    if parent_manifest:
        manifest.parent_fingerprints = list(parent_manifest.parent_fingerprints)
    if parent_manifest and (parent_manifest.origin or (parent / SHARED_DICTIONARY).exists()):
        new_langs = _copy_all_languages(parent, parent_manifest, pairs, directory, manifest)
    else:
        new_langs = _copy_by_language(parent, langs, directory, manifest)
        if len(pairs) == 1:
            return []
        _share_dictionary(parent, langs, directory)
    manifest.pairs = [list(pair) for pair in pairs]
    for side_langs in zip(*pairs, strict=True):
        models = (get_spm_path(directory, lang) for lang in set(side_langs))
        if len({model.read_bytes() for model in models if model.exists()}) > 1:
            raise UserError(
                f"--vocab-from {parent} has a tokenizer for each side, so it cannot serve both "
                "directions; prepare one direction"
            )
    return new_langs


def _copy_by_language(
    parent: Path, langs: Sequence[str], directory: Path, manifest: Manifest
) -> list[str]:
    """Copy a dictionary for each of `langs`, and return those that `parent` lacks."""
    parent_langs = list_languages(parent)
    # A joint vocabulary serves a new language too, as in transfer learning.
    is_joint = len({get_dictionary_path(parent, lang).read_bytes() for lang in parent_langs}) == 1
    new_langs = []
    for lang in langs:
        matches = languages.find_matches(lang, parent_langs)
        if not (is_joint or matches):
            names = ", ".join(parent_langs)
            raise UserError(f"--vocab-from {parent} has vocabularies for {names}, but not {lang}")
        if not matches:
            new_langs.append(lang)
        parent_lang = (matches or parent_langs)[0]
        load_vocabulary(parent, parent_lang)  # An error must name the original file, not the copy.
        _copy_language(parent, parent_lang, directory, lang)
        manifest.units[lang] = read_unit(parent, parent_lang)
    return new_langs


def _share_dictionary(parent: Path, langs: Sequence[str], directory: Path) -> None:
    """Replace the identical dictionaries of `langs` in `directory` by one file."""
    paths = [get_dictionary_path(directory, lang) for lang in langs]
    if len({path.read_bytes() for path in paths}) > 1:
        raise UserError(
            f"several language pairs need a joint vocabulary, which --vocab-from {parent} lacks; "
            "prepare one pair"
        )
    for path in paths:
        path.replace(directory / SHARED_DICTIONARY)


def _copy_all_languages(
    parent: Path,
    parent_manifest: Manifest,
    pairs: Sequence[Pair],
    directory: Path,
    manifest: Manifest,
) -> list[str]:
    """Copy a multilingual or imported vocabulary, and return the new languages of `pairs`."""
    _check_fixed_direction(parent, parent_manifest, pairs)
    # The parent's language whose vocabulary a new language takes: the default one of its side.
    side_defaults = parent_manifest.source_lang, parent_manifest.target_lang
    defaults = {lang: side_defaults[side] for pair in pairs for side, lang in enumerate(pair)}
    codes = _rename_languages(parent, list(defaults))
    origins = {code: parent_lang for parent_lang, code in codes.items()}
    new_langs = [lang for lang in defaults if lang not in origins]
    DataFolder.open(parent)  # An error must name the original file, not the copy.
    for lang, parent_lang in (defaults | origins).items():
        _copy_language(parent, parent_lang, directory, lang)
        manifest.units[lang] = parent_manifest.units.get(parent_lang) or read_unit(
            parent, parent_lang
        )
    manifest.language_tokens = {
        codes[lang]: token for lang, token in parent_manifest.language_tokens.items()
    }
    manifest.template = parent_manifest.template
    manifest.reserved_symbols = parent_manifest.reserved_symbols
    manifest.origin = parent_manifest.origin
    return new_langs


def _check_fixed_direction(parent: Path, manifest: Manifest, pairs: Sequence[Pair]) -> None:
    """Raise `UserError` if `parent` was imported for one direction, and `pairs` has another.

    mBART-25's template has no target language token, as that is the model's start symbol.
    """
    symbols = manifest.template.list_symbols()
    if SOURCE_PLACEHOLDER not in symbols or TARGET_PLACEHOLDER in symbols:
        return
    parent_pair = manifest.source_lang, manifest.target_lang
    for pair in pairs:
        if not all(map(languages.score_code, pair, parent_pair, strict=True)):
            raise UserError(
                f"--vocab-from {parent} was imported for {' to '.join(parent_pair)} only; import "
                f"the model again with -s {pair[0]} -t {pair[1]}, and prepare that direction"
            )


def _rename_languages(parent: Path, langs: Sequence[str]) -> dict[str, str]:
    """Map each language of `parent` to the equivalent code in `langs`, or else to itself."""
    codes = {lang: lang for lang in list_languages(parent)}
    for lang in langs:
        if lang not in codes and (matches := languages.find_matches(lang, codes)):
            if len(matches) > 1:
                names = " and ".join(matches)
                raise UserError(f"--vocab-from {parent} has {names} for {lang}; name one of them")
            parent_lang = matches[0]
            # Of two varieties, such as pt and pt-BR, only one takes over the parent's token.
            if codes[parent_lang] not in langs:
                codes[parent_lang] = lang
    return codes


def _copy_language(parent: Path, parent_lang: str, directory: Path, lang: str) -> None:
    """Copy the dictionary and tokenizer of `parent_lang` for `lang`, shared files only once."""
    dictionary = get_dictionary_path(parent, parent_lang)
    model = get_spm_path(parent, parent_lang)
    copy_paths = {path: directory / path.name for path in (dictionary, model) if path.exists()}
    if dictionary.name != SHARED_DICTIONARY:
        copy_paths[dictionary] = get_dictionary_path(directory, lang)
    if model == get_separate_spm_path(parent, parent_lang):
        copy_paths[model] = get_separate_spm_path(directory, lang)
    for path, copy_path in copy_paths.items():
        if not copy_path.exists():
            shutil.copyfile(path, copy_path)


def extend_vocabularies(
    directory: Path,
    trains: Sequence[SplitFiles],
    new_langs: Sequence[str],
    manifest: Manifest,
    options: PrepareOptions,
) -> None:
    """Append language tokens, characters and subwords to the copies in `directory`.

    Every existing symbol keeps its id. `manifest` records the parent's fingerprint if anything
    changes, so that fine-tuning accepts the parent's checkpoints.

    Args:
        directory: The directory that `copy_vocabularies` wrote.
        trains: The training split of each direction.
        new_langs: The result of `copy_vocabularies`.
        manifest: The new directory's manifest.
        options: The command's options.
    """
    assert options.vocab_from is not None
    old_template = manifest.template
    tokens = _add_language_tokens(directory, new_langs, manifest)
    langs = new_langs if options.extend_vocab is None else options.langs
    manifest.write(directory)
    pieces = _add_pieces(directory, trains, langs, options) if options.extend_vocab != 0 else []
    if tokens or pieces:
        options.reader.notes.append(
            f"appended {len(tokens):,} language tokens and {len(pieces):,} other symbols to the "
            f"vocabulary of {options.vocab_from}, whose ids are unchanged"
        )
    if tokens or pieces or manifest.template != old_template:
        parent = options.vocab_from
        pair = [] if Manifest.read(parent) else _match_pair(parent, trains[0].langs)
        manifest.parent_fingerprints.append(DataFolder.open(parent, *pair).compute_fingerprint())


def _match_pair(parent: Path, langs: Sequence[str]) -> list[str]:
    """Return the languages of `parent` whose vocabularies `_copy_by_language` gives to `langs`."""
    parent_langs = list_languages(parent)
    return [(languages.find_matches(lang, parent_langs) or parent_langs)[0] for lang in langs]


def _add_language_tokens(
    directory: Path, new_langs: Sequence[str], manifest: Manifest
) -> list[str]:
    """Give the languages of `manifest.pairs` the tokens that they need, and return the new ones."""
    template = manifest.template
    sources = [source for source, _ in manifest.pairs]
    targets = [target for _, target in manifest.pairs]
    langs = []
    if len(manifest.pairs) > 1 and TARGET_PLACEHOLDER not in template.list_symbols():
        manifest.template = replace(
            template, source_prefix=[*template.source_prefix, TARGET_PLACEHOLDER]
        )
        langs += sources
    if TARGET_PLACEHOLDER in manifest.template.list_symbols():
        langs += [*targets, *new_langs]
    if SOURCE_PLACEHOLDER in template.list_symbols():
        langs += sources
    tokens = {
        lang: vocabulary_builder.format_language_token(lang)
        for lang in langs
        if lang not in manifest.language_tokens
    }
    if tokens:
        manifest.language_tokens |= tokens
        for path in {get_dictionary_path(directory, lang) for lang in manifest.units}:
            append_symbols(path, tokens.values())
    return list(tokens.values())


def _add_pieces(
    directory: Path, trains: Sequence[SplitFiles], langs: Sequence[str], options: PrepareOptions
) -> list[str]:
    """Extend each distinct vocabulary of `langs` for their training text. Return the new pieces."""
    corpora = vocabulary_builder.list_distinct_corpora(trains)
    paths = vocabulary_builder.group_text_paths(corpora)
    all_pieces = []
    for group in _group_languages(directory, list_languages(directory)):
        extended_langs = [lang for lang in langs if lang in group]
        if not extended_langs:
            continue
        max_count = options.extend_vocab or sum(
            _choose_subword_count(corpora, lang) for lang in extended_langs
        )
        if read_unit(directory, group[0]) == "char":
            max_count = 0
        vocabulary = load_vocabulary(directory, extended_langs[0])
        with show_progress(f"extending the vocabulary for {', '.join(extended_langs)}"):
            lang_paths = {lang: paths[lang] for lang in extended_langs}
            word_counts = vocabulary_builder.count_words(lang_paths, options.seed)
            pieces = select_new_pieces(vocabulary, sum(word_counts.values(), Counter()), max_count)
        if pieces:
            _write_pieces(directory, group, vocabulary, pieces)
        all_pieces += pieces
    return all_pieces


def _choose_subword_count(corpora: Iterable[SplitFiles], lang: str) -> int:
    pair_count = sum(len(corpus) for corpus in corpora if lang in corpus.langs)
    return round(_NEW_SUBWORD_FRACTION * vocabulary_builder.choose_vocabulary_size(pair_count))


def _group_languages(directory: Path, langs: Iterable[str]) -> list[list[str]]:
    """Partition `langs` into those whose dictionaries and tokenizers have the same content."""
    read_content = cache(lambda path: path.read_bytes() if path.exists() else b"")
    groups: dict[tuple[bytes, ...], list[str]] = {}
    for lang in langs:
        paths = get_dictionary_path(directory, lang), get_spm_path(directory, lang)
        groups.setdefault(tuple(map(read_content, paths)), []).append(lang)
    return list(groups.values())


def _write_pieces(
    directory: Path, langs: Sequence[str], vocabulary: Vocabulary, pieces: Sequence[str]
) -> None:
    if isinstance(vocabulary.tokenizer, SubwordTokenizer):
        model = vocabulary.tokenizer.add_pieces(pieces).model
        for path in {get_spm_path(directory, lang) for lang in langs}:
            path.write_bytes(model)
    for path in {get_dictionary_path(directory, lang) for lang in langs}:
        append_symbols(path, pieces)
