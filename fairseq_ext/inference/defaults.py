"""A model's default decoding options, which its directory holds in generation.yaml."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fairseq_ext.errors import UserError
from fairseq_ext.search.options import SearchOptions, read_config

GENERATION_FILE = "generation.yaml"


def read_default_options(directory: Path) -> dict[str, Any]:
    """Return the options in `directory`/generation.yaml, or none if there is no such file."""
    path = directory.resolve() / GENERATION_FILE
    return read_config(str(path)) if path.is_file() else {}


def build_search_options(
    defaults: Mapping[str, Any], values: Mapping[str, Any], generation_config: str | None
) -> SearchOptions:
    """Apply `generation_config` and then `values` to a model's `defaults`.

    A strategy that the caller selects replaces that of `defaults`, with the strategy's options.
    """
    overrides = (read_config(generation_config) if generation_config else {}) | dict(values)
    if defaults:
        with suppress(UserError):  # `overrides` may be valid only together with `defaults`.
            default_options = SearchOptions.from_mapping(defaults)
            strategies = {default_options.strategy, SearchOptions.from_mapping(overrides).strategy}
            if len(strategies - {"beam"}) == 2:
                defaults = asdict(default_options.as_beam_search())
    return SearchOptions.from_mapping({**defaults, **overrides})
