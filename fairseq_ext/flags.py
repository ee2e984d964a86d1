"""Options declared once: a dataclass field is also a command-line flag or a Hydra key."""

import argparse
import os
from dataclasses import MISSING, field, fields, make_dataclass
from pathlib import Path
from typing import Any, get_args

from fairseq_ext.errors import UserError

REQUIRED = MISSING


def option(default: Any, help_text: str, **keywords: Any) -> Any:
    """Return a dataclass field with `default`, which may be `REQUIRED`, and a help text.

    `keywords` go to `add_option_arguments`: keywords of argparse's `add_argument`, `aliases`
    (further flags), `group` (a title in --help) and `minimum` (see `check_minimums`).
    """
    return field(default=default, metadata={"help": help_text, **keywords})


def format_flag(name: str) -> str:
    """Return the command-line flag of the field `name`."""
    return "--" + name.replace("_", "-")


def override_defaults(config: type, **defaults: Any) -> type:
    """Return a subclass of the dataclass `config` whose named fields have other `defaults`."""
    by_name = {config_field.name: config_field for config_field in fields(config)}
    overrides = [
        (name, by_name[name].type, field(default=value, metadata=by_name[name].metadata))
        for name, value in defaults.items()
    ]
    return make_dataclass(config.__name__, overrides, bases=(config,))


def add_option_arguments(parser: argparse.ArgumentParser, options_class: type) -> None:
    """Add a flag for each `option` field of `options_class`. An omitted flag parses as None."""
    groups: dict[str | None, argparse._ActionsContainer] = {None: parser}
    for option_field in fields(options_class):
        if not (keywords := dict(option_field.metadata)):
            continue
        title = keywords.pop("group", None)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        keywords.pop("minimum", None)
        flags = [format_flag(option_field.name), *keywords.pop("aliases", ())]
        flags.sort(key=lambda name: name.startswith("--"))  # short flags first
        value_type, *other_types = get_args(option_field.type) or [option_field.type]
        if value_type is bool:
            keywords["action"] = argparse.BooleanOptionalAction if other_types else "store_true"
        elif value_type in (int, float, Path):
            keywords = {"type": value_type, "metavar": "N", **keywords}
        if isinstance(option_field.default, int) and value_type is int:
            keywords["help"] += f" (default: {option_field.default})"
        is_required = option_field.default is REQUIRED
        groups[title].add_argument(*flags, required=is_required, default=None, **keywords)


def build_options[T](options_class: type[T], args: argparse.Namespace, **overrides: Any) -> T:
    """Build the dataclass `options_class` from `overrides`, the parsed flags and its defaults."""
    values = vars(args) | overrides
    names = [option_field.name for option_field in fields(options_class)]  # type: ignore[arg-type]
    return options_class(**{name: values[name] for name in names if values[name] is not None})


def check_minimums(options: Any) -> None:
    """Raise `UserError` if a field of the dataclass `options` is below its declared `minimum`."""
    for option_field in fields(options):
        minimum = option_field.metadata.get("minimum")
        value = getattr(options, option_field.name)
        if minimum is not None and value is not None and value < minimum:
            raise UserError(
                f"{format_flag(option_field.name)} must be at least {minimum}, not {value}"
            )


def split_path_list(text: str, separator: str) -> list[Path]:
    """Split `text` into paths at each `separator` that is not part of an existing path."""
    parts = text.split(separator)
    paths = []
    while parts:
        for part_count in range(len(parts), 0, -1):
            path = os.path.expanduser(separator.join(parts[:part_count]))  # noqa: PTH111
            if os.path.exists(path):  # noqa: PTH110
                break
        if path:
            paths.append(Path(path))
        del parts[:part_count]
    return paths
