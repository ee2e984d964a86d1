"""The corpus check, which tests a sample of pairs in any format, and language identification."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from statistics import median

import regex
lazy from py3langid.langid import MODEL_FILE, LanguageIdentifier

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.readers.options import Pair
from fairseq_ext.corpus.words import count_words

MAX_SAMPLE_PAIRS = 256

# Fewer pairs than this can be constant or identical by chance.
_MIN_PAIRS = 4
_NUMERIC_IDENTIFIER = regex.compile(r"[A-Za-z_#:.-]*+\d[\w:.-]*+", regex.ASCII)
_MARKUP = regex.compile(r'<([\w:-]+)[^<>]*+>.*</\1>|<[/?!]?\w[^<>]*+>|\{".*\},?')
_MAX_CHARACTERS = 300
_MIN_BYTES = 15  # A shorter text can have a low probability in its own language.
_UNICODE_SCRIPTS = {"Hans": "Han", "Hant": "Han", "Jpan": "Hiragana", "Kore": "Hangul"}
# The model's labels that differ from CLDR's codes for the same languages.
_LABELS = {"nb": "no", "fil": "tl", "gn": "gug", "ki": "kik"}


def sample_pairs(pairs: Iterable[Pair], sample: list[Pair]) -> Iterator[Pair]:
    """Yield `pairs`, and fill `sample` with a seeded uniform sample of those with two sides."""
    generator = random.Random(0)
    probability = 1.0
    for pair in pairs:
        if generator.random() < probability and all(pair):
            sample.append(pair)
            if len(sample) > MAX_SAMPLE_PAIRS:
                sample[:] = generator.sample(sample, MAX_SAMPLE_PAIRS // 2)
                probability /= 2
        yield pair


def find_problem(sample: Sequence[Pair], langs: Pair) -> str | None:
    """Describe why `sample` is not parallel text from `langs[0]` to `langs[1]`, or return None."""
    if len(sample) < 2:
        return None
    sides = list(zip(*sample, strict=True))
    for side, lang in enumerate(langs):
        texts = sides[side]
        most_common = Counter(texts).most_common(1)[0][0]
        is_language_code = set(texts) == {most_common} and languages.score_code(lang, most_common)
        if is_language_code or _is_constant(texts, sides[1 - side]):
            return f"the {lang} side repeats a title or label, such as {most_common[:60]!r}"
        if languages.is_code(lang) and _are_identifiers(texts, sides[1 - side]):
            return f"the {lang} side holds numbers or identifiers, such as {most_common[:60]!r}"
        markup = list(filter(_MARKUP.fullmatch, texts))
        if 2 * len(markup) > len(texts) >= _MIN_PAIRS:
            return f"the {lang} side is markup, such as {markup[0][:60]!r}"
    if _are_sides_identical(sample, langs):
        return f"the {langs[0]} and {langs[1]} sides are identical"
    return _find_swap(sample, langs) or _find_shared_language(sides, langs)


def _is_constant(texts: Sequence[str], other_texts: Sequence[str]) -> bool:
    """Return whether `texts` vary too little to be translations of `other_texts`."""
    distinct_count = len(set(texts))
    other_count = len(set(other_texts))
    if other_count < _MIN_PAIRS:
        return False
    are_labels = all(text.isascii() and text.replace("/", "").isalpha() for text in texts)
    # A corpus with several references repeats each source sentence a few times.
    max_ratio = 2 if are_labels and _are_sentences(other_texts) else 20
    return distinct_count == 1 or other_count >= max_ratio * distinct_count


def _are_identifiers(texts: Sequence[str], other_texts: Sequence[str]) -> bool:
    """Return whether `texts` are numbers beside words, or codes such as s12 beside sentences."""
    if _are_sentences(other_texts):
        return all(map(_NUMERIC_IDENTIFIER.fullmatch, texts))
    return all(map(str.isdigit, texts)) and not all(regex.search(r"\d", t) for t in other_texts)


def _are_sentences(texts: Sequence[str]) -> bool:
    return median(map(count_words, texts)) >= 4


def _are_sides_identical(sample: Sequence[Pair], langs: Pair) -> bool:
    # Small sets in en-US and en-GB may not differ at all.
    if (
        len(set(sample)) < _MIN_PAIRS
        or len({languages.parse_code(lang).base for lang in langs}) == 1
    ):
        return False
    identical_share = sum(source == target for source, target in sample) / len(sample)
    # In normalization or error correction, most pairs may be identical.
    return identical_share >= (0.95 if are_distinct_languages(langs) else 1)


def _find_swap(sample: Sequence[Pair], langs: Pair) -> str | None:
    forward_count = 0
    swapped_pairs = []
    for pair in sample:
        if _has_direction(pair, langs):
            forward_count += 1
        elif _has_direction((pair[1], pair[0]), langs):
            swapped_pairs.append(pair)
    if len(swapped_pairs) < max(2, len(sample) / 10, forward_count / 4):
        return None
    extent = "in some pairs" if forward_count > len(swapped_pairs) / 4 else "throughout"
    source, target = swapped_pairs[0]
    return (
        f"the languages are swapped {extent}, with {source[:60]!r} as {langs[0]} "
        f"and {target[:60]!r} as {langs[1]}"
    )


def _has_direction(pair: Pair, langs: Pair) -> bool:
    """Return whether some side is clearly in its own language while the other side is not."""
    for side in 0, 1:
        scores = score_language(pair, langs, side)
        if (
            scores[side] >= 0.5
            and scores[1 - side] < 0.02
            and is_decidable(pair[1 - side], langs, side)
        ):
            return True
    return False


def _find_shared_language(sides: Sequence[Sequence[str]], langs: Pair) -> str | None:
    if len(sides[0]) < _MIN_PAIRS or not _are_identifiable(langs):
        return None
    for side, texts in enumerate(sides):
        # A closely related language may rank first, but leaves the right one some probability.
        foreign_texts = [
            text
            for text in texts
            if _estimate_probability(text, langs, 1 - side) >= 0.5
            and _estimate_probability(text, langs, side) < 0.002
        ]
        if len(foreign_texts) >= 0.6 * len(texts):
            example = foreign_texts[0][:60]
            return f"the {langs[side]} side is in {langs[1 - side]}, such as {example!r}"
    return None


def score_language(texts: Sequence[str], langs: Pair, side: int) -> list[float]:
    """Return the evidence, from 0 to 1, that each of the `texts` of one row is in `langs[side]`.

    It is conclusive if only one text has that language's script. Otherwise the evidence is
    py3langid's probability, which is 0 for a language that it does not know.
    """
    if pattern := _compile_script_pattern(langs, side):
        matches = [float(pattern.search(text) is not None) for text in texts]
        if sum(matches) <= 1:
            return matches
    return [_estimate_probability(text, langs, side) for text in texts]


def is_decidable(text: str, langs: Pair, side: int) -> bool:
    """Return whether a low `score_language` would show that `text` is not in `langs[side]`."""
    pattern = _compile_script_pattern(langs, side)
    return len(text.encode()) >= _MIN_BYTES or (pattern is not None and not pattern.search(text))


def _estimate_probability(text: str, langs: Pair, side: int) -> float:
    """Return py3langid's probability that `text` is in `langs[side]`, or 0 if it cannot say."""
    if not are_distinct_languages(langs):
        return 0.0
    return _identify_text(text[:_MAX_CHARACTERS], langs)[side]


def _are_identifiable(langs: Pair) -> bool:
    """Return whether `langs` are two different languages that py3langid knows."""
    if not are_distinct_languages(langs):
        return False
    return set(map(_get_label, langs)) <= set(_load_identifier().labels)


@cache
def are_distinct_languages(langs: Pair) -> bool:
    """Return False for variants such as en-US and en-GB, and for roles such as src and tgt."""
    labels = set(map(_get_label, langs))
    has_codes = all(regex.fullmatch("[a-z]{2,3}", label) for label in labels)
    return len(labels) == 2 and has_codes and not languages.ROLE_CODES & set(map(str.lower, langs))


@cache
def _compile_script_pattern(langs: Pair, side: int) -> regex.Pattern | None:
    """Return a pattern for the script of `langs[side]`, if it tells the two languages apart."""
    scripts = [
        _UNICODE_SCRIPTS.get(code, code) for code in map(languages.get_default_script, langs)
    ]
    # Latin letters occur in text of every language.
    if scripts[0] == scripts[1] or scripts[side] == "Latn" or not languages.is_code(langs[side]):
        return None
    try:
        return regex.compile(rf"\p{{Script={scripts[side]}}}")
    except regex.error:  # ISO 15924 has more scripts than Unicode.
        return None


def _get_label(lang: str) -> str:
    base = languages.parse_code(lang).base
    return _LABELS.get(base, base)


@cache
def _load_identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


@lru_cache(maxsize=2048)
def _identify_text(text: str, langs: Pair) -> list[float]:
    probabilities = dict(_load_identifier().rank(text))
    return [probabilities.get(_get_label(lang), 0.0) for lang in langs]
