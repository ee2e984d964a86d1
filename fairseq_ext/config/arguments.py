"""The argument processor of every fairseq command, which is one hook on parsing."""

import ast
import importlib.util
import logging
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from fairseq import options
from omegaconf import DictConfig

from fairseq_ext.config.command import get_command_name, print_error
from fairseq_ext.config.schema import COMPONENTS, PRETRAINED
from fairseq_ext.config.validation import parse_mapping
from fairseq_ext.errors import UserError, format_suggestion
from fairseq_ext.patches.patching import wrap
from fairseq_ext.tasks.arguments import expand_generation_config, resolve_decoding_arguments

logger = logging.getLogger(__name__)


def process_arguments(
    original: Callable,
    parser: ArgumentParser,
    input_args: list[str] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Parse a command line as `options.parse_args_and_arch` does, then validate and adapt it."""
    argv = expand_generation_config(sys.argv[1:] if input_args is None else input_args)
    _set_missing_defaults(parser)
    vars(parser)["error"] = partial(_exit_with_error, parser)
    _defer_help(parser)

    result = original(parser, argv, *args, **kwargs)
    parsed = result[0] if isinstance(result, tuple) else result  # `parse_known` adds the rest.

    _select_shard(parsed)
    _separate_bf16_from_tpu(parsed)
    resolve_decoding_arguments(parsed)
    parse_mapping(getattr(parsed, "model_overrides", "{}"), ast.literal_eval, "--model-overrides")
    disable_fp16_on_cpu(parsed)
    if get_command_name() and getattr(parsed, "path", "") is None:
        raise UserError("no checkpoint: pass --path FILE")
    return result


def _set_missing_defaults(parser: ArgumentParser) -> None:
    """Default --task, which fairseq-validate lacks, and --arch to that of --finetune-from-model."""
    for name, value in ("task", "translation"), ("arch", PRETRAINED):
        if f"--{name}" in parser._option_string_actions and parser.get_default(name) is None:
            parser.set_defaults(**{name: value})


def _defer_help(parser: ArgumentParser) -> None:
    """Hide -h from fairseq's first pass, which precedes the task's and the model's flags."""

    def parse_first_pass(argv: list[str]) -> tuple[Namespace, list[str]]:
        vars(parser).pop("parse_known_args")
        return parser.parse_known_args([word for word in argv if word not in ("-h", "--help")])

    vars(parser)["parse_known_args"] = parse_first_pass


def _exit_with_error(parser: ArgumentParser, message: str) -> NoReturn:
    """Replace argparse's `message` and its hundred lines of usage by one line with a suggestion."""
    actions = parser._option_string_actions
    if match := re.match(r"unrecognized arguments:.*? (--[^\s=]+)", message):
        message = f"unknown flag {match[1]}{format_suggestion(match[1], actions)}"
        if "--arch" in actions and not any(word.startswith(("--arch", "-a")) for word in sys.argv):
            message += " (for a model's own flags, pass --arch NAME)"
    elif match := re.match(r"argument (--[\w-]+)\S*: invalid choice: '(.*?)'", message):
        flag, value = match.groups()
        hint = format_suggestion(value, map(str, actions[flag].choices or ()))
        if actions[flag].dest in ("arch", *COMPONENTS):
            hint += " (for a plugin, pass its directory as --user-dir DIR)"
        if hint:
            message = f"unknown {flag} {value}{hint}"
    print_error(message)
    sys.exit(2)


def shorten_preprocess_errors(original: Callable, parser: ArgumentParser) -> Any:
    """Use `_exit_with_error` in fairseq-preprocess, which never calls `parse_args_and_arch`."""
    vars(parser)["error"] = partial(_exit_with_error, parser)
    return original(parser)


def _select_shard(args: Namespace) -> None:
    """Make fairseq-generate decode one shard. It accepts --num-shards, and ignores it."""
    is_generate = hasattr(args, "beam") and not hasattr(args, "buffer_size")
    if not is_generate or (args.num_shards, args.shard_id) == (1, 0):
        return
    if not 0 <= args.shard_id < args.num_shards:
        raise UserError(
            f"--shard-id {args.shard_id} must be at least 0 and below --num-shards "
            f"{args.num_shards}"
        )
    args.distributed_world_size = args.num_shards
    args.distributed_rank = args.shard_id
    if args.results_path is not None:  # Every shard's file has the same name.
        args.results_path = str(Path(args.results_path, f"shard{args.shard_id}"))


def _separate_bf16_from_tpu(args: Namespace) -> None:
    """Undo the --tpu that fairseq infers from --bf16, unless torch_xla is installed."""
    if getattr(args, "bf16", False) and importlib.util.find_spec("torch_xla") is None:
        args.tpu = False


def disable_fp16_on_cpu(args: Namespace | DictConfig) -> None:
    """Fall back to float32: a CPU is far slower in float16, which the kernels do not support."""
    is_fp16 = getattr(args, "fp16", False) or getattr(args, "memory_efficient_fp16", False)
    if is_fp16 and (getattr(args, "cpu", False) or not torch.cuda.is_available()):
        logger.warning("--fp16 needs a GPU, so float32 is used; on a CPU, try --bf16")
        args.fp16 = False
        args.memory_efficient_fp16 = False


def install_hooks() -> None:
    wrap(options, "parse_args_and_arch", process_arguments)
    wrap(options, "add_preprocess_args", shorten_preprocess_errors)
