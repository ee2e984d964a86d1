"""Hydra's config loader for a fairseq-hydra-train run. hydra_plugins/ decides when to use it."""

import copy
import dataclasses
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from fairseq import models
from hydra._internal import hydra as hydra_main
from hydra._internal import utils as hydra_utils
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import OverrideType, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from fairseq_ext.config import command
from fairseq_ext.config.auto.overrides import BUDGET_KEY, resolve_auto_values
from fairseq_ext.config.schema import COMPONENTS, PACKAGE, complete_config, get_component
from fairseq_ext.errors import UserError, format_suggestion
from fairseq_ext.patches.patching import wrap

MAX_JOB_NAME_LENGTH = 150  # A longer name of a job's directory is truncated, and ends in a hash.

# fairseq's Transformer reads `encoder: {layers: 1}` as the whole encoder, and drops the preset.
_NESTED_MODEL_KEYS = "encoder", "decoder", "quant_noise"
# The config keys whose value is a path, or a comma-separated list of splits.
_PATH_KEY = re.compile(r".*[._](data|dir|logdir|file|path|subset)|.*_(model|lm)")


class ValidatingLoader(ConfigLoaderImpl):
    """Composes plain dictionaries, imports `common.user_dir`, and then applies the schema.

    A launcher's worker unpickles `import_user_dir` with this object, which registers the plugins.
    """

    def __init__(self, search_path: ConfigSearchPath, import_user_dir: Callable[[str], None]):
        super().__init__(search_path)
        self.import_user_dir = import_user_dir

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        *args: Any,
        **kwargs: Any,
    ) -> DictConfig:
        command.filter_messages()
        is_multirun = run_mode == RunMode.MULTIRUN
        overrides = [quote_override(override, is_multirun) for override in overrides]
        try:
            cfg = self._compose_with_plugins(config_name, overrides, run_mode, *args, **kwargs)
        except HydraException as error:
            raise UserError(_describe_hydra_error(error)) from None
        _keep_working_directory(cfg.hydra)
        if is_multirun:  # A sweep's master config lacks the swept values, so it stays incomplete.
            _replace_hydra_resolver(cfg.get("checkpoint"), "save_dir")  # The sweeper reads it.
        else:
            config: Any = OmegaConf.to_container(cfg)
            del config["hydra"]
            _flatten_model(config.get("model"))
            with open_dict(cfg):
                if BUDGET_KEY in config:
                    resolve_auto_values(config, _resolve_save_dir(cfg))
                    del cfg[BUDGET_KEY]
                cfg.update(complete_config(config))
        return cfg

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """Give each job a directory named by its swept values, so that a rerun resumes it."""
        # In a launcher's worker, the sources refer to an unpickled copy of the config store.
        self.repository.initialize_sources(self.config_search_path)
        cfg = super().load_sweep_config(master_config, sweep_overrides)
        job_name = format_job_name(list(master_config.hydra.overrides.task), sweep_overrides)
        cfg.hydra.sweep.dir = master_config.hydra.sweep.dir
        cfg.hydra.sweep.subdir = "."
        for section, key in ("checkpoint", "save_dir"), ("common", "tensorboard_logdir"):
            if directory := cfg[section]._get_node(key)._value():  # It is not resolvable yet.
                cfg[section][key] = f"{directory}/{job_name}".rstrip("/")
        return cfg

    def _compose_with_plugins(self, *args: Any, **kwargs: Any) -> DictConfig:
        """Compose the config, and import its `common.user_dir`.

        That directory is known only afterwards, so an unknown option such as `criterion=NAME` is
        composed as a bare name, and looked up after the import.
        """
        try:
            cfg = super().load_configuration(*args, **kwargs)
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            if group not in COMPONENTS or not re.fullmatch(r"[\w-]+", name):
                raise
            with _restore_config_store() as store:
                store.store(group=group, name=name, node={"_name": name})
                cfg = self._compose_with_plugins(*args, **kwargs)
            get_component(group, name, error.options or ())
            return cfg
        common = cfg.get("common")
        _replace_hydra_resolver(common, "user_dir")
        if isinstance(common, DictConfig) and common.get("user_dir"):
            common.user_dir = os.path.expanduser(str(common.user_dir))  # noqa: PTH111
            # A worker unpickles the store before it could import the plugin's dataclasses.
            with _restore_config_store():
                self.import_user_dir(common.user_dir)
            if cfg.hydra.job.chdir:
                common.user_dir = os.path.abspath(common.user_dir)  # noqa: PTH100
        return cfg

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> Any:
        parsed, repo = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        nested_key = rf"^(model\.({'|'.join(_NESTED_MODEL_KEYS)}))\."
        for override in parsed:
            key = override.key_or_group
            if not (override.is_hydra_override() or override.is_delete() or repo.group_exists(key)):
                override.type = OverrideType.FORCE_ADD  # With or without a `+`.
                override.key_or_group = re.sub(nested_key, r"\1_", key)
        return parsed, repo

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        if default.config_path.startswith("hydra/"):
            return super()._load_single_config(default, repo)
        loaded = repo.load_config(default.config_path)
        config: Any
        if not loaded.is_schema_source:
            # Flatten each file separately, so that later files and overrides take precedence.
            config = OmegaConf.to_container(loaded.config)
            if default.package == "model":
                _flatten_model(config)
            elif not default.package:
                _flatten_model(config.get("model"))
        elif default.primary:  # fairseq registers its schema under any --config-name.
            names = set(repo.get_group_options("", ObjectType.CONFIG)) - {default.config_path}
            hint = format_suggestion(default.config_path, names)
            raise UserError(f"unknown --config-name {default.config_path}{hint}")
        else:  # A registered name. `complete_config` adds its defaults, after any preset.
            config = {"_name": default.config_path.rpartition("/")[2]}
        unstructured = dataclasses.replace(loaded, config=OmegaConf.create(config))
        return self._embed_result_config(unstructured, default.package)


@contextmanager
def _restore_config_store() -> Iterator[ConfigStore]:
    """Yield the config store, and undo changes to its component groups on exit."""
    store = ConfigStore.instance()
    groups = {group: dict(store.repo.get(group, {})) for group in COMPONENTS}
    try:
        yield store
    finally:
        store.repo.update(groups)


def quote_override(override: str, is_multirun: bool) -> str:
    """Quote a path or a non-ASCII value that Hydra would reject, or parse as a sweep or a number.

    Args:
        override: A command-line argument such as `task.data=données`.
        is_multirun: Whether commas separate the values of a sweep. They do not in a path that
            exists, or that contains `=` as the directory of a sweep's job does.
    """
    key, _, value = override.partition("=")
    is_path = _PATH_KEY.fullmatch(key)
    is_non_ascii_text = not value.isascii() and not value.startswith(("[", "{"))
    if not (is_path or is_non_ascii_text):
        return override
    is_sweep = is_multirun and "=" not in value and not os.path.exists(value)  # noqa: PTH110
    values = value.split(",") if is_sweep else [value]
    # Hydra would turn 2027_01_09 into 20270109, and 1.10 into 1.1.
    has_number = any(re.fullmatch(r"\d[\d_.e-]*", text) for text in values) and "(" not in value
    with suppress(HydraException):
        (parsed,) = OverridesParser.create().parse_overrides([override])
        if not has_number and (is_sweep or not parsed.is_sweep_override()):
            return override
    quoted_values = [QuotedString(text, Quote.single).with_quotes() for text in values]
    return f"{key}={','.join(quoted_values)}"


def format_job_name(sweep_overrides: list[str], job_overrides: list[str]) -> str:
    """Return a directory name of the swept values, such as "common.seed=2,model.dropout=0.1"."""
    parse = OverridesParser.create().parse_overrides
    # Of two overrides of one key, the later takes effect.
    sweep = {override.key_or_group: override for override in parse(sweep_overrides)}
    job = {override.key_or_group: override for override in parse(job_overrides)}
    constant_keys = {key for key, override in sweep.items() if not override.is_sweep_override()}
    name = ",".join(
        f"{key}={override.get_value_element_as_str().strip('[]')}"
        for key, override in sorted(job.items())
        if key not in {*constant_keys, "checkpoint.save_dir"} and not override.is_hydra_override()
    )
    sanitized = re.sub(r"[^\w.,=+-]", "_", name)[:MAX_JOB_NAME_LENGTH]
    if sanitized == name:
        return name
    return f"{sanitized}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _replace_hydra_resolver(section: Any, key: str) -> None:
    """Make `section[key]` readable before a job starts, when no `hydra` resolver exists."""
    has_key = isinstance(section, DictConfig) and key in section.keys()  # noqa: SIM118 (lazy)
    if has_key and OmegaConf.is_interpolation(section, key):
        section[key] = str(section._get_node(key)).replace("{hydra:", "{hydra.")


def _resolve_save_dir(cfg: DictConfig) -> Path:
    checkpoint = copy.deepcopy(cfg).checkpoint
    _replace_hydra_resolver(checkpoint, "save_dir")
    return Path(checkpoint.save_dir).expanduser()


def _flatten_model(model: Any) -> None:
    """Replace `encoder: {layers: 1}` by `encoder_layers: 1` in a `model` section."""
    for prefix in _NESTED_MODEL_KEYS:
        if isinstance(model, dict) and isinstance(model.get(prefix), dict):
            model.update({f"{prefix}_{key}": value for key, value in model.pop(prefix).items()})


def _describe_hydra_error(error: HydraException) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and name.startswith(("joblib", "submitit")):
            return "this launcher is not installed: pip install 'fairseq-ext[sweep]'"
        return f"unknown {group or 'config'} {name}{format_suggestion(name, error.options or ())}"
    return " ".join(str(error).split()) or " ".join(str(error.__cause__).split())


def _keep_working_directory(hydra: DictConfig) -> None:
    """Keep relative paths valid and write only to save_dir, unless `hydra.job.chdir` is set."""
    if hydra.job.chdir:
        return
    hydra.job.chdir = False
    hydra.output_subdir = None
    hydra.run.dir = "."
    if OmegaConf.is_interpolation(hydra.sweep, "dir"):  # The default is named by the time.
        hydra.sweep.dir = "${oc.select:checkpoint.save_dir,checkpoints}"
    if hydra.runtime.choices["hydra/job_logging"] == "default":
        with open_dict(hydra):
            hydra.job_logging.formatters.simple = {
                "format": command.LOG_FORMAT,
                "datefmt": command.LOG_DATE_FORMAT,
            }
            del hydra.job_logging.handlers.file
            hydra.job_logging.root.handlers = ["console"]
            hydra.job_logging.root.level = "${oc.env:LOGLEVEL,INFO}"


def create_loader(
    original: Callable, config_search_path: ConfigSearchPath, import_user_dir: Callable[[str], None]
) -> ConfigLoaderImpl:
    """Return a `ValidatingLoader`, except for the search path with which fairseq converts flags."""
    if all(entry.provider != PACKAGE for entry in config_search_path.get_path()):
        return original(config_search_path=config_search_path)
    for name in models.ARCH_MODEL_REGISTRY.keys() - models.MODEL_DATACLASS_REGISTRY.keys():
        ConfigStore.instance().store(group="model", name=name, node={"_name": name})
    return ValidatingLoader(config_search_path, import_user_dir)


def report_user_error(original: Callable, step: Callable[[], Any]) -> Any:
    """Run `step`, and exit with one line on a user error. Hydra would print a traceback."""

    def run_step() -> Any:
        try:
            return step()
        except Exception as error:
            if not (message := command.describe_user_error(error)):
                raise
            command.print_error(message)
            sys.exit(1)

    return original(run_step)


def install_hooks(import_user_dir: Callable[[str], None]) -> None:
    """Take over Hydra's config loading and error handling in this process."""
    wrap(hydra_main, "ConfigLoaderImpl", partial(create_loader, import_user_dir=import_user_dir))
    wrap(hydra_utils, "run_and_report", report_user_error)
