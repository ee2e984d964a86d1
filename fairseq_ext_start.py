"""Lets fairseq be imported on today's Python and torch. Python calls `install` as it starts.

fairseq's commands import fairseq before they read --user-dir, so the package would come too late.
Every program in the environment runs this (PEP 829), so it does nothing until fairseq is imported.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
lazy import dataclasses
lazy import logging
lazy import typing
lazy import warnings
lazy from collections.abc import Sequence
lazy from types import ModuleType
lazy from unittest import mock

lazy import torch


class _RemovedNamesLoader(SourceFileLoader):
    """Restores two removed names during the import only, so no other library sees them."""

    def exec_module(self, module: ModuleType) -> None:
        with (
            mock.patch.object(dataclasses, "_MISSING_TYPE", type(dataclasses.MISSING), create=True),
            mock.patch.object(torch.jit, "script", lambda function: function, create=True),
        ):
            _hide_spurious_messages()
            for handler in logging.getLogger().handlers:  # fairseq's own is removed later.
                vars(handler)["precedes_fairseq"] = True
            super().exec_module(module)


def _hide_spurious_messages() -> None:
    """Hide two messages about fairseq's own code, which precede the import of --user-dir."""
    logging.getLogger("fairseq.tasks.text_to_speech").addFilter(
        lambda record: "install tensorboardX" not in str(record.msg)
    )
    command = r"fairseq_cli\.hydra_train"
    if getattr(sys.modules["__main__"].__spec__, "parent", None) == "fairseq_cli":
        command += "|__main__"
    warnings.filterwarnings("ignore", r"\s*The version_base parameter", module=command)


class _OptionalTypesLoader(SourceFileLoader):
    """Unwraps `Optional[X]`, which fairseq detects by a `repr` that Python has changed."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        original = module.interpret_dc_type

        def get_flag_type(annotation: object) -> object:
            type_args = typing.get_args(annotation)
            return type_args[0] if type(None) in type_args else original(annotation)

        vars(module)["interpret_dc_type"] = get_flag_type


class _UserDirectoryLoader(SourceFileLoader):
    """Makes --user-dir register the plugins if the program imported `fairseq_ext` before fairseq.

    That import registers nothing, and fairseq does not import a package twice.
    """

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        original = module.import_user_module

        def import_user_module(args: object) -> None:
            if getattr(args, "user_dir", None) and "fairseq_ext" in sys.modules:
                importlib.import_module("fairseq_ext.plugin")
            original(args)

        vars(module)["import_user_module"] = import_user_module


_LOADERS = {
    "fairseq": _RemovedNamesLoader,
    "fairseq.dataclass.utils": _OptionalTypesLoader,
    "fairseq.utils": _UserDirectoryLoader,
}


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _LOADERS or not (spec := PathFinder.find_spec(name, path)):
            return None
        if isinstance(spec.loader, SourceFileLoader):  # not a namespace package
            spec.loader = _LOADERS[name](name, spec.loader.path)
        return spec


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
