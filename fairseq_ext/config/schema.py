"""The keys that a training config may hold, their types and their defaults.

fairseq describes a component either by a dataclass or, as for `transformer`, by argparse flags.
"""

import math
import os
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from fairseq import models, tasks
from fairseq.dataclass.configs import FairseqConfig
from fairseq.registry import REGISTRIES
from omegaconf import BooleanNode, DictConfig, FloatNode, IntegerNode, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fairseq_ext.errors import UserError, format_suggestion

Section = dict[str, Any]

PACKAGE = "fairseq_ext"
PRETRAINED = "pretrained"  # The architecture that stands for that of --finetune-from-model.

SECTIONS = {field.name: field.type for field in fields(FairseqConfig) if field.name != "_name"}
# The sections that name a registered class, such as `criterion`.
COMPONENTS = [section for section, schema in SECTIONS.items() if not is_dataclass(schema)]

_POSITION_KEYS = "max_source_positions", "max_target_positions"
# Keys of other sections that some models read, because fairseq-train passes them every flag.
_FOREIGN_KEYS = {
    "criterion": ("criterion", "_name"),
    "tokens_per_sample": ("task", "tokens_per_sample"),
}
_SCALAR_NODES: dict[Any, tuple[Any, str]] = {
    bool: (BooleanNode, "true or false"),
    int: (IntegerNode, "an integer"),
    float: (FloatNode, "a number"),
}
# The keys of `distributed_training` that a launcher sets for each process.
_PER_PROCESS_KEYS = (
    "device_id",
    "distributed_backend",
    "distributed_init_method",
    "distributed_no_spawn",
    "distributed_num_procs",
    "distributed_port",
    "distributed_rank",
    "distributed_world_size",
)


def complete_config(config: dict[str, Any]) -> dict[str, Any]:
    """Validate every key of a composed `config`, and return it with presets and defaults added."""
    for section, values in config.items():
        if section not in SECTIONS and section != "_name":
            first_key = next(iter(values), "") if isinstance(values, dict) else None
            raise UserError(_describe_unknown_key(section, first_key))
    result: dict[str, Any] = dict.fromkeys(SECTIONS)
    for section, schema in SECTIONS.items():
        values = config.get(section)
        if section not in COMPONENTS:
            result[section] = _merge_with_dataclass(section, schema, values or {})
        elif values is not None:
            values = {"_name": values} if isinstance(values, str) else values
            result[section] = _complete_component(section, values)
    if model := result["model"]:
        task = result["task"] or {}
        model_keys = _get_valid_keys("model", model["_name"])
        for key in _POSITION_KEYS:  # In fairseq-train, one flag sets the task's and the model's.
            if task.get(key) and key in model_keys and key not in config["model"]:
                model[key] = task[key]
        for key in _get_foreign_keys(model["_name"]):
            section, name = _FOREIGN_KEYS[key]
            model.setdefault(key, (result[section] or {}).get(name))
    return result


def to_hydra_config(cfg: DictConfig) -> dict[str, Any]:
    """Return a run's resolved `cfg` in the form of train.yaml, which fairseq-hydra-train reads."""
    config: Any = OmegaConf.to_container(cfg, resolve=True, enum_to_str=True)
    for section, values in config.items():
        if isinstance(values, Namespace):  # It holds every flag of the command line.
            keys = _get_valid_keys(section, values._name)
            config[section] = {key: value for key, value in vars(values).items() if key in keys}
    common = config["common"]
    user_dir = common.get("user_dir") or PACKAGE
    if Path(user_dir).name == PACKAGE:
        common["user_dir"] = PACKAGE
    else:
        common["_name"] = PACKAGE  # hydra_plugins/ recognizes the config by this.
        if Path(user_dir).exists():  # fairseq also accepts a path relative to its own package.
            common["user_dir"] = os.path.abspath(user_dir)  # noqa: PTH100 (keeps a link's name)
    for key in _PER_PROCESS_KEYS:
        config["distributed_training"].pop(key, None)
    return {section: config[section] for section in SECTIONS if config.get(section) is not None}


def get_optional_keys(flat_config: Mapping[str, Any]) -> set[str]:
    """Return the dotted keys of flags without a default, for the components of `flat_config`."""
    optional_keys = set()
    for section in COMPONENTS:
        name = flat_config.get(f"{section}._name")
        if name and not get_component(section, name)[1]:
            default_keys = {*_complete_component(section, {"_name": name}), *_POSITION_KEYS}
            keys = _get_valid_keys(section, name) - default_keys
            optional_keys |= {f"{section}.{key}" for key in keys}
    return optional_keys


def get_component(section: str, name: Any, file_names: Iterable[str] = ()) -> tuple[Any, Any]:
    """Return the class registered as `name` in `section`, and its dataclass or None.

    The error for an unknown `name` also suggests `file_names`, the options of its config group.
    """
    if section == "model":
        classes = models.ARCH_MODEL_REGISTRY
        dataclass = models.MODEL_DATACLASS_REGISTRY.get(models.ARCH_MODEL_NAME_REGISTRY.get(name))
    elif section == "task":
        classes = tasks.TASK_REGISTRY
        dataclass = tasks.TASK_DATACLASS_REGISTRY.get(name)
    else:
        classes = REGISTRIES[section]["registry"]
        dataclass = REGISTRIES[section]["dataclass_registry"].get(name)
    if name is None:
        raise UserError(f"the {section} has keys but no name: set {section}._name")
    if name not in classes:
        hint = format_suggestion(str(name), [*classes, *file_names])
        raise UserError(f"unknown {section} {name}{hint} (for a plugin, set common.user_dir=DIR)")
    return classes[name], dataclass


def _complete_component(section: str, values: Section) -> Section:
    name: Any = values.get("_name")
    component, dataclass = get_component(section, name)
    if not dataclass:
        values = _convert_flag_values(section, component, values)
    valid_keys = _get_valid_keys(section, name)
    if section == "model":
        valid_keys |= _get_foreign_keys(name)
        if name == PRETRAINED and (extra_keys := sorted(values.keys() - valid_keys)):
            raise UserError(
                f"model.{extra_keys[0]} is taken from the checkpoint; to change it, name the "
                "architecture too, with model=NAME"
            )
        _check_keys(section, values, valid_keys)
        # The preset takes precedence over the defaults, and the user's values over both.
        preset = _apply_preset(name, values)
        values = {key: value for key, value in preset.items() if key in valid_keys}
    if dataclass:
        return _merge_with_dataclass(section, dataclass, values)
    _check_keys(section, values, valid_keys)
    defaults = _get_flag_defaults(component)
    if section in ("optimizer", "lr_scheduler"):
        defaults["lr"] = "${optimization.lr}"
    return defaults | values


def _get_actions(component: Any) -> dict[str, Action]:
    parser = ArgumentParser(add_help=False, argument_default=SUPPRESS)
    if hasattr(component, "add_args"):
        component.add_args(parser)
    return {action.dest: action for action in parser._actions}


def _get_flag_defaults(component: Any) -> Section:
    actions = _get_actions(component).items()
    return {key: action.default for key, action in actions if action.default is not SUPPRESS}


def _apply_preset(arch: str, values: Section) -> Section:
    """Return `values` as the function of `register_model_architecture` completes them."""
    complete_args = models.ARCH_CONFIG_REGISTRY[arch]
    args = Namespace(**values)
    try:
        complete_args(args)
    except AttributeError:  # It reads a flag's default, as that of lightconv_lm does.
        args = Namespace(**_get_flag_defaults(models.ARCH_MODEL_REGISTRY[arch]) | values)
        complete_args(args)
    return vars(args)


def _get_foreign_keys(arch: str) -> set[str]:
    """Return the `_FOREIGN_KEYS` that `arch` reads without declaring them in a dataclass."""
    model, dataclass = get_component("model", arch)
    return set() if dataclass else _FOREIGN_KEYS.keys() & model.build_model.__code__.co_names


def _get_valid_keys(section: str, name: str) -> set[str]:
    component, dataclass = get_component(section, name)
    if dataclass:
        return {field.name for field in fields(dataclass)}
    keys = {"_name", *_get_actions(component)}
    if section == "model":  # fconv reads the position keys, but declares no such flags.
        keys |= {*_apply_preset(name, {}), *_POSITION_KEYS}
    elif section in ("optimizer", "lr_scheduler"):
        keys.add("lr")
    return keys


def _convert_flag_values(section: str, component: Any, values: Section) -> Section:
    """Convert `values` to the types of the flags of `component`, so that "no" is false."""
    actions = _get_actions(component)
    converted = dict(values)
    for key, value in values.items():
        action = actions.get(key)
        if action is None or value is None or action.nargs not in (None, 0) or "${" in str(value):
            continue
        value_type = bool if isinstance(action.const, bool) else action.type
        if value_type in _SCALAR_NODES:
            node_class, expected = _SCALAR_NODES[value_type]
            try:
                converted[key] = node_class(value)._value()
            except OmegaConfBaseException:
                raise UserError(f"{section}.{key} must be {expected}, not {value!r}") from None
        if action.choices and converted[key] not in action.choices:
            choices = ", ".join(map(str, action.choices))
            raise UserError(f"{section}.{key} cannot be {value}; choose from {choices}")
    return converted


def _merge_with_dataclass(section: str, dataclass: Any, values: Any) -> Section:
    if not isinstance(values, dict):
        raise UserError(f"{section} is a section with keys, so it cannot be {values!r}")
    schema = OmegaConf.structured(dataclass)
    _check_keys(section, values, set(schema.keys()))
    for key, value in values.items():
        if isinstance(value, int | float) and OmegaConf.is_list(schema._get_node(key)):
            value = [value]  # optimization.lr=0.001
        elif value == ".inf":  # Hydra's command line parses YAML's spelling as a string.
            value = math.inf
        elif value is False and isinstance(schema._get_node(key), IntegerNode):
            value = 0  # The presets of transformer_lm set base_shuffle to False.
        try:
            schema.merge_with({key: value})
        except (OmegaConfBaseException, TypeError) as error:
            raise UserError(f"{section}.{key}: {str(error).splitlines()[0]}") from None
    merged: Any = OmegaConf.to_container(schema, enum_to_str=True)
    return merged


def _check_keys(section: str, values: Section, valid_keys: set[str]) -> None:
    for key in values.keys() - valid_keys:
        raise UserError(_describe_unknown_key(section, key, valid_keys))


def _describe_unknown_key(section: str, key: str | None, valid_keys: Iterable[str] = ()) -> str:
    """Suggest a similar section if it is unknown, else the key elsewhere, else a similar key."""
    name = section if key is None else f"{section}.{key}"
    hint = "" if section in SECTIONS else format_suggestion(section, SECTIONS)
    for other_section, schema in SECTIONS.items():
        if not hint and (key or section) in getattr(schema, "__dataclass_fields__", ()):
            hint = f"; did you mean {other_section}.{key or section}?"
    hint = hint or format_suggestion(str(key), valid_keys).replace("mean ", f"mean {section}.")
    return f"unknown key {name}{hint}"
