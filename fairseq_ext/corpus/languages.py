"""Matching of language codes and names, such as de, deu, DE_at, German and Deutsch."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

lazy import langcodes
lazy from language_data.names import code_to_names, name_to_code

# These are also codes of languages, such as Sardinian, but in a corpus they name roles.
ROLE_CODES = {"src", "tgt", "trg", "in", "out", "ref", "hyp"}

_PLAIN_CODE = re.compile(r"[A-Za-z]{2,3}([-_]([A-Za-z]{2}|[A-Za-z]{4}|\d{3}))*")


class Language(NamedTuple):
    """The normalized subtags of a code. `script` and `region` are "" if it does not imply them."""

    base: str
    script: str
    region: str


@lru_cache(maxsize=4096)
def parse_code(code: str) -> Language:
    """Return the subtags of a BCP 47 tag or POSIX locale. Any other name is its own `base`."""
    code = re.split("[@.]", code.strip().lower())[0]
    try:
        tag = langcodes.get(code).prefer_macrolanguage()
    except ValueError:
        return Language(re.split("[-_]", code)[0], "", "")
    script = tag.maximize().script if tag.territory else tag.script
    return Language(tag.language or code, script or "", tag.territory or "")


def get_default_script(code: str) -> str:
    """Return the ISO 15924 name of the language's script, or "" if `code` is not a language."""
    language = parse_code(code)
    if language.script or not langcodes.tag_is_valid(language.base):
        return language.script
    return langcodes.get(language.base).maximize().script or ""


def score_code(requested: str, actual: str) -> int:
    """Return 3 for equal codes, 2 for equivalent ones, 1 if one is more specific, and else 0."""
    if requested.casefold() == actual.casefold():
        return 3
    return _compare_subtags(requested, actual) if _PLAIN_CODE.fullmatch(actual) else 0


@lru_cache(maxsize=4096)
def score_tag(lang: str, tag: str) -> float:
    """Return `score_code` for a `tag` that is known to denote a language, such as de-DE-1996.

    A tag may also be the language's name. One that matches only without its variant scores less.
    """
    tag = unicodedata.normalize("NFKC", tag).strip()
    return score_code(lang, tag) or is_name(lang, tag) or max(_compare_subtags(lang, tag) - 0.5, 0)


def find_matches(lang: str, codes: Iterable[str]) -> list[str]:
    """Return those of `codes` that denote `lang` most closely, by `score_code`."""
    scores = {code: score_code(lang, code) for code in codes}
    best_score = max(scores.values(), default=0)
    return [code for code, score in scores.items() if score and score == best_score]


def is_code(lang: str) -> bool:
    """Return whether `lang` is a registered language code, and not a role such as src or post."""
    return lang.lower() not in ROLE_CODES and langcodes.tag_is_valid(parse_code(lang).base)


def is_name(lang: str, text: str) -> bool:
    """Return whether `text` is the name of `lang` in any language, ignoring case."""
    # Shorter Latin names would collide with codes. The prefix search avoids loading all names.
    if (text.isascii() and len(text) < 3) or not name_to_code("language", text):
        return False
    return text.casefold() in _load_names(parse_code(lang).base)


def is_common_language(text: str) -> bool:
    """Return whether `text` is the code or English name of a language that CLDR has speakers for.

    Nearly any word of three letters is the code of some rarer language.
    """
    code = text if _PLAIN_CODE.fullmatch(text) else name_to_code("language", text, "en")
    if not code or not is_code(code) or not (code == text or is_name(code, text)):
        return False
    return langcodes.get(parse_code(code).base).speaking_population() > 0


@cache
def _load_names(base: str) -> set[str]:
    return {name.casefold() for name in code_to_names(base).values()}


def _compare_subtags(code: str, other_code: str) -> int:
    subtags = list(zip(parse_code(code), parse_code(other_code), strict=True))
    if all(first == second for first, second in subtags):
        return 2
    is_compatible = all(first == second or not (first and second) for first, second in subtags[1:])
    return int(is_compatible and subtags[0][0] == subtags[0][1])
