"""Short names for systems, from the paths of their runs."""

import os
import re
from collections import Counter
from collections.abc import Sequence

_SEED = r"(common\.)?seed[-_=]?\d+"
SEED_IN_NAME = re.compile(rf"{_SEED}[-_.,/]|[-_.,/]?{_SEED}$")

_MAX_UNSHORTENED_LENGTH = 24
# A directory name or a sweep's KEY=VALUE, with its separator. A list value may contain commas.
_COMPONENT = re.compile(r"(.+?)(/|,(?=[\w.]+=)|$)")
_CONFIG_KEY = re.compile(r"(?<![^/,])[a-z_]+\.([a-z_][\w.]*)(?==)")


def find_common_name(names: Sequence[str]) -> str:
    """Return the most frequent of `names` without its seed: `pos` for pos/seed1 or pos-1."""
    unseeded = [SEED_IN_NAME.sub("", name) for name in names]
    stems = [re.sub(r"[-_.,/=]*\d+$", "", name) for name in unseeded]
    counts = Counter(unseeded) | Counter(stems)
    # The first wins a tie, so a number is removed only if that makes more names equal.
    return max(filter(None, unseeded + stems), key=counts.__getitem__, default=" + ".join(names))


def shorten_names(names: Sequence[str]) -> list[str]:
    """Return the parts in which `names` differ. The results are distinct and not empty."""
    names = list(names)
    if len(names) < 2:
        return names
    for shorten in _remove_common_components, _remove_config_sections, _remove_common_words:
        shortened = shorten(names)
        if all(shortened) and len(set(shortened)) == len(names):
            names = shortened
    return names


def _remove_common_components(names: list[str]) -> list[str]:
    """Remove each directory name and KEY=VALUE that all `names` have."""
    rows = [_COMPONENT.findall(name) for name in names]
    common = set.intersection(*({text for text, _ in row} for row in rows))
    return [
        "".join(text + separator for text, separator in row if text not in common).rstrip("/,")
        for row in rows
    ]


def _remove_config_sections(names: list[str]) -> list[str]:
    """Replace model.dropout=0.1 by dropout=0.1, unless another section has a key of that name."""
    keys = {match[0]: match[1] for name in names for match in _CONFIG_KEY.finditer(name)}
    counts = Counter(keys.values())
    return [
        _CONFIG_KEY.sub(lambda match: match[1] if counts[match[1]] == 1 else match[0], name)
        for name in names
    ]


def _remove_common_words(names: list[str]) -> list[str]:
    """Remove the leading and trailing words that long `names` share, outside any KEY=VALUE."""
    if max(map(len, names)) <= _MAX_UNSHORTENED_LENGTH or any("=" in name for name in names):
        return names
    for step in 1, -1:
        oriented = [name[::step] for name in names]
        shared = os.path.commonprefix(oriented)  # noqa: RUF071  The names are not paths.
        # A word stays with its number, as in dropout_0.1.
        boundary = r"[-_](?!\d)" if step == 1 else r"[-_]"
        ends = [match.end() for match in re.finditer(boundary, oriented[0])]
        start = max((end for end in ends if end <= len(shared)), default=0)
        names = [name[start:][::step] for name in oriented]
    return names
