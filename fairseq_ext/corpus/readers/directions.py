"""Pairs that declare their own languages, as rows with source_lang and target_lang do."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.readers.options import MissingLanguagesError, Pair, ReaderOptions

UNDECLARED: Pair = ("", "")

_MAX_LISTED_DIRECTIONS = 10


def orient_pairs(
    declared_pairs: Iterable[tuple[Pair, Pair]], name: str, options: ReaderOptions
) -> Iterator[Pair]:
    """Yield each pair in the direction of `options`, or blank if it is in other languages.

    Args:
        declared_pairs: Each pair with its two language tags, either of which may be "".
        name: The file's name, for the error raised if no pair is in the requested languages.
        options: The requested languages.
    """
    has_match = False
    other_count = 0
    other_directions: set[str] = set()
    for pair, tags in declared_pairs:
        if tags == UNDECLARED or _matches(options.langs, tags):
            has_match = has_match or any(pair)
            yield pair
        elif _matches(options.langs, tags[::-1]):
            has_match = True
            yield pair[1], pair[0]
        else:
            other_count += 1
            if len(other_directions) < _MAX_LISTED_DIRECTIONS:
                other_directions.add(" to ".join(tag[:20] or "?" for tag in tags))
            yield "", ""
    listing = ", ".join(sorted(other_directions))
    if other_count and not has_match:
        raise MissingLanguagesError(
            f"{name} has no pairs in {' and '.join(options.langs)}, only {listing}; "
            "give its languages as -s and -t"
        )
    if other_count:
        options.notes.append(f"{name}: {other_count:,} pairs count as blank, being {listing}")


@lru_cache(maxsize=1024)
def _matches(langs: Pair, tags: Pair) -> bool:
    """Return whether `tags` fit `langs`. Roles such as src and tgt fit any tags."""
    if not any(map(languages.is_code, langs)):
        return True
    return all(
        not tag or languages.score_tag(lang, tag) for lang, tag in zip(langs, tags, strict=True)
    )
