"""A model's decoding defaults: generation.yaml, and the equivalent in `transformers`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from fairseq_ext.inference.defaults import GENERATION_FILE
from fairseq_ext.search.options import SearchOptions

Settings = dict[str, Any]

# Our option -> the key of `transformers`, and how much larger its value is. Its lengths count the
# decoder's start token (and the target prefix), and its maximum also counts EOS.
_EQUIVALENTS = {
    "beam": ("num_beams", 0),
    "lenpen": ("length_penalty", 0),
    "no_repeat_ngram_size": ("no_repeat_ngram_size", 0),
    "min_len": ("min_length", 1),
    "max_len_b": ("max_length", 2),
}
# A limit from this length on is a safeguard, which our own limit replaces: that one grows with the
# source and warns when it truncates.
_SAFEGUARD_LENGTH = 200
# Keys of `transformers` that change the output and have no equivalent, with their neutral values.
_UNSUPPORTED_KEYS = {
    "repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "do_sample": False,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
}


def write_settings(directory: Path, settings: Settings) -> None:
    """Write `settings` as the generation.yaml of `directory`, unless they are empty."""
    if settings:
        (directory / GENERATION_FILE).write_text(yaml.safe_dump(settings), encoding="utf-8")


def import_settings(config: Mapping[str, Any], max_positions: int, prefix_length: int) -> Settings:
    """Return the options that the generation `config` of `transformers` changes from our defaults.

    `max_positions` is the decoder's limit, and `prefix_length` the number of forced tokens.
    """
    settings = {}
    for name, key, offset in _list_equivalents(prefix_length):
        if config.get(key) and config[key] > offset:
            settings[name] = config[key] - offset
    if (config.get("max_length") or 0) >= min(_SAFEGUARD_LENGTH, max_positions):
        del settings["max_len_b"]
    return {
        name: value for name, value in settings.items() if value != getattr(SearchOptions, name)
    }


def export_settings(settings: Settings, max_positions: int, prefix_length: int) -> dict[str, Any]:
    """Return the generation config of `transformers` for `settings` and our other defaults.

    The other arguments are those of `import_settings`.
    """
    values = {name: settings.get(name, getattr(SearchOptions, name)) for name in _EQUIVALENTS}
    config = {key: values[name] + offset for name, key, offset in _list_equivalents(prefix_length)}
    if values["max_len_b"] < 0 or "max_len_a" in settings:
        config["max_length"] = max_positions
    return config


def _list_equivalents(prefix_length: int) -> list[tuple[str, str, int]]:
    """Return each option, its key and its offset, given `prefix_length` forced tokens."""
    return [
        (name, key, offset + prefix_length if offset else 0)
        for name, (key, offset) in _EQUIVALENTS.items()
    ]


def list_unsupported_keys(config: Mapping[str, Any]) -> list[str]:
    """Return the keys of the generation `config` that `import_settings` cannot express."""
    # OPUS-MT bans <pad>, which our search never outputs.
    bad_words = config.get("bad_words_ids") or []
    pad_ids = [config.get("pad_token_id")]
    config = {**config, "bad_words_ids": [ids for ids in bad_words if ids != pad_ids]}
    return [key for key, value in _UNSUPPORTED_KEYS.items() if config.get(key) not in (None, value)]


def list_unsupported_options(settings: Settings) -> list[str]:
    """Return the options in `settings` that `export_settings` cannot express."""
    changed = (name for name, value in settings.items() if value != getattr(SearchOptions, name))
    return [name for name in changed if name not in _EQUIVALENTS]
