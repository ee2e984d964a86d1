"""The one exception that commands show as a single line, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Invalid input. The message names the file, line or flag, and the remedy."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return "; did you mean X?" for the valid name closest to `name`, or "" if none is close."""
    matches = difflib.get_close_matches(name, list(valid_names), n=1)
    return f"; did you mean {matches[0]}?" if matches else ""
