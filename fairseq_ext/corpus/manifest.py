"""The manifest of a data or model directory, and atomic replacement of the files that it lists."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fairseq_ext.errors import UserError
from fairseq_ext.utils.atomic_io import (
    check_output_directory,
    list_files,
    write_directory_atomically,
    write_json,
)

MANIFEST_FILE = "manifest.json"
FORMAT = 2  # the newest that can be read; `Manifest.write` uses the oldest that suffices
BACKTRANSLATION_KEY = "backtranslation"  # of a synthetic split's options, in `Manifest.splits`
DISTILLATION_KEY = "distillation"  # of the options of `distill`, in the entry of train
SOURCE_PLACEHOLDER = "{source_lang}"  # in a `Template`
TARGET_PLACEHOLDER = "{target_lang}"

_MODEL_FILES = {"model.pt", "model.bin", "model.safetensors"}
_MONOLINGUAL_FILES = ("dict.txt", "train.bin", "train.idx", "valid.bin", "valid.idx")
_VERSION_2_FIELDS = (
    "pairs",
    "language_tokens",
    "template",
    "reserved_symbols",
    "pair_splits",
    "origin",
    "parent_fingerprints",
)


@dataclass
class Template:
    """The reserved symbols around the text of each sentence.

    "{source_lang}" and "{target_lang}" stand for the tokens of the direction's languages.
    """

    source_prefix: list[str] = field(default_factory=list)
    source_suffix: list[str] = field(default_factory=list)  # before EOS, or around it as </s>
    target_prefix: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.list_symbols())

    def list_symbols(self) -> list[str]:
        return [*self.source_prefix, *self.source_suffix, *self.target_prefix]


@dataclass
class Manifest:
    source_lang: str  # with `target_lang`, the direction that opens by default
    target_lang: str
    units: dict[str, str]  # language -> subword, char, word, or spaced for segmented text
    splits: dict[str, dict[str, Any]] = field(default_factory=dict)  # statistics, by split
    files: list[str] = field(default_factory=list)  # what --overwrite may replace
    monolingual: dict[str, dict[str, Any]] = field(default_factory=dict)  # by language
    # Whether training lines hold several sentences, so that a model takes whole lines.
    multi_sentence_lines: bool | None = None  # None: not recorded
    format: int = 1
    # The [source, target] directions with data, or that a model was trained on. Empty means the
    # default direction alone or, with `language_tokens`, any two languages.
    pairs: list[list[str]] = field(default_factory=list)
    language_tokens: dict[str, str] = field(default_factory=dict)  # language -> reserved symbol
    template: Template = field(default_factory=Template)
    reserved_symbols: list[str] = field(default_factory=list)  # further ones, such as <mask>
    # With several pairs: "SOURCE-TARGET" -> its statistics by split. `splits` has their totals.
    pair_splits: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)  # what `import` records for `export`
    # The fingerprint of each vocabulary that this one extends, by appending symbols to it.
    parent_fingerprints: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def read(cls, directory: Path) -> Manifest | None:
        """Return the manifest of `directory`, or None if it has none."""
        path = directory / MANIFEST_FILE
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
            if content["format"] <= FORMAT:
                return cls(**content | {"template": Template(**content.get("template", {}))})
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{path} is damaged ({error}); restore it, or prepare a new --destdir"
            ) from None
        raise UserError(
            f"{path} has format {content['format']}, and this version reads up to {FORMAT}; "
            "upgrade fairseq-ext"
        )

    def write(self, directory: Path) -> None:
        """Write the manifest, in format 1 unless a field of format 2 is in use."""
        self.format = 2 if any(getattr(self, name) for name in _VERSION_2_FIELDS) else 1
        content = asdict(self)
        if self.format == 1:
            content = {key: content[key] for key in content if key not in _VERSION_2_FIELDS}
        write_json(directory / MANIFEST_FILE, content)

    def collect_reserved_symbols(self) -> set[str]:
        """Return the dictionary symbols that no text is encoded as."""
        symbols = {*self.language_tokens.values(), *self.template.list_symbols()}
        return symbols.union(self.reserved_symbols) - {SOURCE_PLACEHOLDER, TARGET_PLACEHOLDER}

    def record_files(self, directory: Path) -> None:
        """List every file under `directory` in `files`, and write the manifest there."""
        self.files = sorted(map(str, list_files(directory)))
        self.write(directory)

    def list_synthetic_splits(self) -> list[str]:
        """Return the names of the splits that `backtranslate` added, the newest last."""
        return [name for name, entry in self.splits.items() if BACKTRANSLATION_KEY in entry]

    def infer_command(self) -> str:
        """Return the name of the command that wrote the directory."""
        if _MODEL_FILES & set(self.files):
            return "export"
        if self.list_synthetic_splits():
            return "backtranslate"
        return "distill" if DISTILLATION_KEY in self.splits.get("train", {}) else "prepare"


def list_output_files(directory: Path, command: str) -> set[Path]:
    """Return the files that `command` wrote in `directory`, as relative paths.

    The set is empty if `directory` has no manifest, or has one from another command.
    """
    manifest = Manifest.read(directory)
    if manifest is None or manifest.infer_command() != command:
        return set()
    files = {Path(MANIFEST_FILE), *map(Path, manifest.files)}
    for lang in manifest.monolingual:
        subdirectory = Path(f"mono.{lang}")
        if subdirectory in files:  # Earlier releases list it without its files.
            files.remove(subdirectory)
            files |= {subdirectory / name for name in (*_MONOLINGUAL_FILES, f"sentences.{lang}")}
    return files


@contextmanager
def stage_directory(destination: Path, command: str, overwrite: bool) -> Iterator[Path]:
    """Yield an empty directory whose files are installed in `destination` if the block succeeds.

    Args:
        destination: The value of --destdir.
        command: "prepare", "export" or "backtranslate". Only its own output is replaced.
        overwrite: The value of --overwrite.
    """
    destination = destination.expanduser().resolve()
    check_destination(destination, command, overwrite)
    list_earlier_files = partial(list_output_files, command=command)
    with write_directory_atomically(destination, list_earlier_files) as staging:
        yield staging
        check_destination(destination, command, overwrite, output_files=list_files(staging))


def check_destination(
    destination: Path, command: str, overwrite: bool, **paths: Iterable[Path]
) -> None:
    """Raise `UserError` unless `stage_directory` may write `destination`.

    `paths` are the `input_paths` and `output_files` of `check_output_directory`.
    """
    destination = destination.expanduser().resolve()
    earlier_files = list_output_files(destination, command)
    check_output_directory(
        destination, command, earlier_files, exclusive=True, overwrite=overwrite, **paths
    )


def compute_digest(chunks: Iterable[bytes]) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the concatenated `chunks`."""
    sha256 = hashlib.sha256()
    for chunk in chunks:
        sha256.update(chunk)
    return sha256.hexdigest()[:16]
