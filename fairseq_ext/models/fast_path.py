"""The fast path's model interface, and detection of user code that it would bypass.

A fast path reads the weights of a model's layers without calling them. It is therefore valid only
for an allow-list of exact types, with no hook and no replaced method.
"""

import functools
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from types import FunctionType
from typing import ClassVar, cast

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fairseq_ext.ops.softmax import Readout
from fairseq_ext.search.decoder import IncrementalDecoder, Rescorer

_LIBRARIES = frozenset({"fairseq", "fairseq_ext", "torch", *sys.stdlib_module_names})
_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# fairseq's `make_generation_fast_` replaces `train` on the instance.
_UNCHECKED_METHODS = frozenset({"train"})


class FastTranslator(ABC):
    """A mixin that gives one of fairseq's encoder-decoder models fast training and search.

    `forward(..., readout=True)` must return `self.readout(...)`, because data parallelism only
    tracks what passes through `forward`.
    """

    # The exact types of the submodules that the two abstract methods implement.
    layer_types: ClassVar[frozenset[type] | None] = None

    def find_unsupported_feature(self, entry_point: str = "readout") -> str | None:
        """Describe an option or user code that the method `entry_point` would ignore, if any."""
        return find_custom_model_code(cast(nn.Module, self), entry_point, self.layer_types)

    def build_rescorer(self) -> Rescorer | None:
        """Return the function that adds to the scores of finished hypotheses, if there is one."""
        return None

    @abstractmethod
    def readout(self, src_tokens: Tensor, prev_output_tokens: Tensor) -> Readout:
        """Return the teacher-forced states of the non-padding target tokens."""

    @abstractmethod
    def build_incremental_decoder(self) -> IncrementalDecoder:
        """Return a decoder with the current weights, in the precision of `torch.autocast`."""


def is_package_class(cls: type) -> bool:
    """Return whether this package defines `cls`, as opposed to a user or fairseq."""
    return cls.__module__.partition(".")[0] == "fairseq_ext"


def find_custom_model_code(
    model: nn.Module, entry_point: str, layer_types: Collection[type] | None
) -> str | None:
    """Describe the first user code in `model` that its method `entry_point` would bypass.

    Args:
        model: The unwrapped model. Its class is accepted if this package defines it, or if the
            class itself implements `entry_point`.
        entry_point: The fast path's method, `readout` or `build_incremental_decoder`.
        layer_types: The exact types of the submodules that `entry_point` implements, or None to
            accept every type.

    Returns:
        A phrase for the log, or None if the fast path runs everything that the model would.
    """
    model_type = type(model)
    if not (is_package_class(model_type) or entry_point in vars(model_type)):
        return f"the subclass {model_type.__name__}"
    if _has_global_hooks():
        return "a global module hook"

    modules_by_type: dict[type, list[nn.Module]] = {}
    for module in list_modules(model):
        modules_by_type.setdefault(type(module), []).append(module)
    for module_type, modules in modules_by_type.items():
        if not (module_type is model_type or layer_types is None or module_type in layer_types):
            return f"the layer type {module_type.__name__}"
        if any(map(_has_hooks, modules)):
            return f"a hook on {module_type.__name__}"
        if method := find_replaced_method(module_type, modules):
            return f"a replaced {module_type.__name__}.{method}"
    return None


def has_custom_code(module: nn.Module) -> bool:
    """Return whether calling `module` runs a hook or a replaced method."""
    replaced_method = find_replaced_method(type(module), [module])
    return _has_global_hooks() or _has_hooks(module) or replaced_method is not None


def _has_global_hooks() -> bool:
    return any(getattr(torch_module, f"_global{table}") for table in _HOOK_TABLES)


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def find_replaced_method(
    cls: type, instances: Iterable[object], ignored: Collection[str] = _UNCHECKED_METHODS
) -> str | None:
    """Return the name of a library method that user code has replaced by assignment.

    Args:
        cls: The exact type of `instances`. It and its bases are checked for assigned functions.
        instances: The objects to check for attributes that shadow a method.
        ignored: Names of methods that an instance may replace.
    """
    method_names = {"forward"}
    for base in cls.__mro__:
        if base in (nn.Module, object) or base.__module__.partition(".")[0] not in _LIBRARIES:
            continue
        for name, attribute in vars(base).items():
            if type(attribute) is FunctionType:
                if is_user_function(attribute):
                    return name
                method_names.add(name)
    method_names.difference_update(ignored)
    for instance in instances:
        if not method_names.isdisjoint(vars(instance)):
            return min(method_names.intersection(vars(instance)))
    return None


@functools.lru_cache(maxsize=4096)
def is_user_function(function: Callable) -> bool:
    """Return whether `function`, or what its decorators wrap, is defined outside the libraries."""
    return any(
        getattr(code, "__globals__", {}).get("__name__", "").partition(".")[0] not in _LIBRARIES
        for code in (function, inspect.unwrap(function))
    )


def list_modules(model: nn.Module) -> list[nn.Module]:
    """Return what `model.modules()` yields, without the cost of building each module's name."""
    modules = [model]
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return modules
