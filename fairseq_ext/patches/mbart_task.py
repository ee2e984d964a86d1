"""A fix for `translation_from_pretrained_bart`, fairseq's task for fine-tuning its mBART."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask

from fairseq_ext.errors import UserError
from fairseq_ext.patches.patching import wrap


def store_arguments(
    original: Callable, task: TranslationFromPretrainedBARTTask, args: Namespace, *others: Any
) -> None:
    """Set `task.args`, which the task reads although its base class now stores only `cfg`."""
    if not getattr(args, "langs", None):
        raise UserError(
            "--task translation_from_pretrained_bart needs --langs, the languages of pretraining"
        )
    original(task, args, *others)
    task.args = args


def install_hooks() -> None:
    wrap(TranslationFromPretrainedBARTTask, "__init__", store_arguments)
