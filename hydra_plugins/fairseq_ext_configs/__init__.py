"""Adds fairseq-ext's configs and config loader to a fairseq-hydra-train run that requests them.

Hydra imports this in every program that uses it, so it imports `fairseq_ext` only on request.
"""

import difflib
import importlib.util
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import yaml
from hydra._internal.utils import get_args
from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

PACKAGE = "fairseq_ext"
# A train.yaml whose `user_dir` is a user's plugin names the package as `common._name`.
_NAMES_PACKAGE = re.compile(rf"^[^#\n]*\b(user_dir|_name)\s*[:=][^#\n]*\b{PACKAGE}\b", re.MULTILINE)
_USER_DIR = re.compile(r"^[^#\n]*\buser_dir\s*[:=]([^#\n,}]+)", re.MULTILINE)
_IMPORTS_PACKAGE = re.compile(rf"^(from|import) {PACKAGE}\b".encode(), re.MULTILINE)


class FairseqExtConfigs(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if not _is_hydra_train_starting():
            return
        spec = importlib.util.find_spec(PACKAGE)
        if spec is None or spec.origin is None:
            return
        args = get_args()
        packaged_directory = Path(spec.origin).with_name("configs")
        directories = [Path(path).resolve() for path in (args.config_path, args.config_dir) if path]
        texts = list(_read_configs(args.config_name, [*directories, packaged_directory]))
        # If the config is missing, the run fails anyway, and our loader suggests a name.
        packaged_names = [path.stem for path in packaged_directory.glob("*.yaml")]
        is_typo = not texts and difflib.get_close_matches(args.config_name or "", packaged_names)
        if not (is_typo or any(map(_requests_package, [*args.overrides, *texts]))):
            return

        from fairseq_ext.config import hydra_loader
        from fairseq_ext.report import sweep_table
        from fairseq_ext.user_directory import import_user_directory

        hydra_loader.install_hooks(import_user_directory)
        sweep_table.install_hooks()
        if args.config_dir:  # Hydra would put the user's files after ours.
            search_path.append("command-line", f"file://{directories[-1]}")
        search_path.append(PACKAGE, f"file://{packaged_directory}")


def _is_hydra_train_starting() -> bool:
    """Return False for another program, and for fairseq's conversion of flags through Hydra."""
    for frame, _ in traceback.walk_stack(None):
        file = Path(frame.f_code.co_filename)
        if file.parent.name == "fairseq_cli" or "fairseq" in file.parts[-3:-1]:
            return file.name == "hydra_train.py" and frame.f_code.co_name == "cli_main"
    return False


def _requests_package(text: str) -> bool:
    """Return whether the `user_dir` in a config or an override is the package, or imports it."""
    if _NAMES_PACKAGE.search(text):
        return True
    for value in _USER_DIR.findall(text):
        user_dir = Path(value.strip(" '\"") or "null").expanduser()
        if any(_IMPORTS_PACKAGE.search(path.read_bytes()) for path in user_dir.rglob("*.py")):
            return True
    return False


def _read_configs(config_name: str | None, directories: list[Path]) -> Iterator[str]:
    """Yield the text of `config_name`, and of each config that its defaults list includes."""
    pending = [] if config_name in (None, "config") else [config_name]  # "config" is fairseq's.
    visited = set()
    while pending:
        file_name = str(pending.pop()).strip("/").removesuffix(".yaml") + ".yaml"
        path = next(filter(Path.is_file, (parent / file_name for parent in directories)), None)
        if path is not None and path not in visited:
            visited.add(path)
            text = path.read_text(encoding="utf-8")
            yield text
            pending += _list_defaults(text)


def _list_defaults(text: str) -> list[str]:
    """Return the names in a config's defaults list. Hydra reports a malformed file itself."""
    try:
        return [
            entry if isinstance(entry, str) else "{}/{}".format(*entry.popitem())
            for entry in yaml.safe_load(text)["defaults"]
        ]
    except yaml.YAMLError, AttributeError, LookupError, TypeError:
        return []
