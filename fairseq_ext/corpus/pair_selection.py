"""Selection of one translation direction of a model."""

from collections.abc import Sequence

from fairseq_ext.corpus.folder import DataFolder, resolve_language
from fairseq_ext.errors import UserError

_MAX_LISTED_CHOICES = 30
_FLAGS = "--source-lang", "--target-lang"

Pair = tuple[str, str]


def match_pairs(
    pairs: Sequence[Pair], source_lang: str | None, target_lang: str | None
) -> list[Pair]:
    """Return the `pairs` that have these languages. None matches any."""
    return [
        (source, target)
        for source, target in pairs
        if (source_lang or source) == source and (target_lang or target) == target
    ]


def find_pairs(
    directory: DataFolder, pairs: Sequence[Pair], source_lang: str | None, target_lang: str | None
) -> list[Pair]:
    """Return at least one direction with these languages, or raise a `UserError`.

    Two given languages need not be one of the model's `pairs`: a source language can be combined
    with any target language, and a model that was pretrained keeps all of its languages.
    """
    source_lang = source_lang and resolve_language(directory.path, source_lang)
    target_lang = target_lang and resolve_language(directory.path, target_lang)
    if matches := match_pairs(pairs, source_lang, target_lang):
        return matches
    if source_lang == target_lang:
        raise UserError(f"--source-lang and --target-lang are both {source_lang}; change one")
    manifest = directory.manifest
    pretrained_langs = manifest.language_tokens if manifest and manifest.origin else {}
    if source_lang in pretrained_langs and target_lang in pretrained_langs:
        return [(source_lang, target_lang)]
    for index, lang in enumerate((source_lang, target_lang)):
        choices = {pair[index] for pair in pairs}
        if lang and lang not in choices:
            raise UserError(
                f"{_FLAGS[index]} {lang}: the model does not translate {('from', 'into')[index]} "
                f"{lang}; choose from {_format_choices(choices)}"
            )
    assert source_lang and target_lang
    return [(source_lang, target_lang)]


def require_one_pair(pairs: Sequence[Pair]) -> Pair:
    """Return the only one of `pairs`, or raise a `UserError` that lists the choices."""
    if len(pairs) == 1:
        return pairs[0]
    requests = [
        f"{flag} ({_format_choices(choices)})"
        for index, flag in enumerate(_FLAGS)
        if len(choices := {pair[index] for pair in pairs}) > 1
    ]
    raise UserError(f"the model translates in several directions; pass {' and '.join(requests)}")


def _format_choices(langs: set[str]) -> str:
    names = sorted(langs)
    if len(names) > _MAX_LISTED_CHOICES:
        return f"{len(names)} codes such as {names[0]}, which the model's manifest.json lists"
    return ", ".join(names)
