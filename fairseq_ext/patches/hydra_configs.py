"""Fixes for how fairseq converts between flags and Hydra configs."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from fairseq import checkpoint_utils
from fairseq.models.transformer import TransformerConfig
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf import DictConfig

from fairseq_ext.patches.patching import wrap


def keep_extra_model_options(original: Callable, cls: type, args: Any) -> Any:
    """Copy the options of a Transformer's subclass from `args` into its `TransformerConfig`.

    fairseq looks for them in `vars(args)`, which lacks the keys of a Hydra config. Its own
    non-autoregressive models then fail, and a model that has defaults uses them in silence.
    """
    config = original(cls, args)
    if isinstance(args, DictConfig):
        for key in map(str, args):
            if getattr(config, key, None) is None:  # Any `encoder_*` key reads as None.
                setattr(config, key, args.get(key))
    return config


def preserve_hydra_state(original: Callable, args: Namespace) -> DictConfig:
    """Convert an old checkpoint's `args` in a temporary Hydra. fairseq clears the caller's."""
    instances: dict[type, Any] = {cls: cls() for cls in (GlobalHydra, JobRuntime, VersionBase)}
    for cls in instances:
        del Singleton._instances[cls]
    try:
        with warnings.catch_warnings(action="ignore"):  # about fairseq's use of Hydra
            return original(args)
    finally:
        Singleton._instances.update(instances)


def install_hooks() -> None:
    wrap(TransformerConfig, "from_namespace", keep_extra_model_options)
    wrap(checkpoint_utils, "convert_namespace_to_omegaconf", preserve_hydra_state)
