"""Importing this module registers every plugin with fairseq, and patches fairseq's bugs."""

from fairseq_ext import criterions, models, rl, tasks
from fairseq_ext.config import arguments, command, validation
from fairseq_ext.optim import muon
from fairseq_ext.patches import (
    batching,
    data_files,
    decoding,
    expressions,
    hydra_configs,
    logs,
    mbart_task,
    numpy_aliases,
    paths,
    upsampling,
)
from fairseq_ext.training import installation

__all__ = ["criterions", "models", "muon", "rl", "tasks"]


def install_hooks() -> None:
    """Install every hook; later ones wrap earlier ones. Repeating the call has no effect."""
    logs.install_hooks()
    command.configure_process()
    numpy_aliases.install_hooks()
    paths.install_hooks()
    data_files.install_hooks()
    batching.install_hooks()
    upsampling.install_hooks()
    mbart_task.install_hooks()
    expressions.install_hooks()
    installation.install_hooks()
    hydra_configs.install_hooks()
    decoding.install_hooks()
    validation.install_hooks()
    arguments.install_hooks()


install_hooks()
