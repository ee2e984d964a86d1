"""Progress reporting on standard error, and the commands that messages suggest."""

import shlex
import sys
from pathlib import Path

from tqdm import tqdm


def show_progress(step: str, total: int | None = None, unit: str = " lines") -> tqdm:
    """Return a progress bar for `step`. Without a terminal, only `step` is printed."""
    if not sys.stderr.isatty():
        print(step, file=sys.stderr)
    return tqdm(desc=step, total=total, unit=unit, unit_scale=True, disable=None, leave=False)


def format_command(*words: str | Path) -> str:
    """Return `words` quoted for a shell. A `Path` that resembles a flag is prefixed with "./"."""
    return shlex.join(
        f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word)
        for word in words
    )
