"""Validation of the text arguments of the Python interfaces."""

from collections.abc import Iterable, Mapping

from fairseq_ext.errors import UserError


def require_string(value: object, name: str) -> None:
    """Raise a `UserError` that names the argument `name` unless `value` is a string."""
    if not isinstance(value, str):
        raise UserError(f'{name} must be a string, not {value!r:.60}; pass "" for a missing value')


def to_lines(lines: str | Iterable[str], name: str) -> list[str]:
    """Return the argument `name`, one string or several, as a list of strings."""
    if isinstance(lines, bytes) or not isinstance(lines, Iterable):
        raise UserError(f"{name} must be a string or a list of strings, not {lines!r:.60}")
    line_list = [lines] if isinstance(lines, str) else list(lines)
    for index, line in enumerate(line_list):
        require_string(line, f"{name}[{index}]")
    return line_list


def to_tag_lines(factors: Mapping[str, str | Iterable[str]] | None) -> dict[str, list[str]]:
    """Return the argument `factors` with a list of strings for each factor."""
    return {name: to_lines(lines, f"factors[{name!r}]") for name, lines in (factors or {}).items()}
