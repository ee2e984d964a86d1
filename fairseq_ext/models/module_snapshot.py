"""Cheap detection of any assignment to a model's layers, hooks, attributes or classes."""

import operator
from collections.abc import Iterable, Mapping
from itertools import chain

from torch import nn
from torch.nn.modules import module as torch_module

from fairseq_ext.models.fast_path import list_modules

_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


class ModuleSnapshot:
    """Records the identity of each object that the modules of `models` and their classes hold."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        modules = [module for model in models for module in list_modules(model)]
        classes = {base for module in modules for base in type(module).__mro__}
        self._hook_tables = [vars(module)[name] for module in modules for name in _HOOK_TABLES]
        self._hook_tables += [getattr(torch_module, f"_global{name}") for name in _HOOK_TABLES]
        tables: list[Mapping] = [vars(cls) for cls in classes - {nn.Module, object}]
        for module in modules:
            tables += [vars(module), module._modules, module._parameters]
        self._views = [table.values() for table in tables]
        self._modules = modules
        self._hook_counts = list(map(len, self._hook_tables))
        self._values = self._list_values()

    def is_current(self) -> bool:
        """Return whether nothing has been assigned, added or removed since the snapshot."""
        values = self._list_values()
        return (
            len(values) == len(self._values)
            and all(map(operator.is_, values, self._values, strict=True))
            and list(map(len, self._hook_tables)) == self._hook_counts
        )

    def _list_values(self) -> list[object]:
        return [*chain.from_iterable(self._views), *map(type, self._modules)]
