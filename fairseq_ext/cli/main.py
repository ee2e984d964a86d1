"""The `fairseq-ext` entry point.

A command is an entry of `COMMANDS` and a module of this package with the same name, which defines
`add_arguments(parser)` and `run_command(args)`. Only the requested module is imported, and it
imports torch lazily, so that --help and commands without a model start quickly.
"""

import argparse
import atexit
import gc
import importlib
import keyword
import os
import signal
import sys
from collections.abc import Sequence
lazy from importlib.metadata import version

from fairseq_ext.errors import UserError
lazy from fairseq_ext.user_directory import import_user_directory

COMMANDS = {
    "prepare": "turn raw parallel text into a data directory that fairseq trains on",
    "import": "convert a published model, such as OPUS-MT or NLLB, to a model directory",
    "translate": "translate plain text with a trained model",
    "serve": "try a model on a local web page",
    "score": "measure the quality and diversity of translations",
    "backtranslate": "turn monolingual text into more training data",
    "distill": "turn a teacher's translations into training data for a faster student",
    "heads": "study what a Transformer's attention heads point at, and where they lead",
    "report": "compare training runs on one page, with tables for Markdown and LaTeX",
    "export": "average checkpoints into a self-contained model directory",
}


def _build_common_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fairseq-ext", add_help=False, allow_abbrev=False)
    parser.add_argument(
        "--user-dir",
        metavar="DIR",
        help="a Python package that registers your own architectures, tasks, criterions, taggers "
        "or search strategies",
    )
    return parser


def build_parser(command_name: str | None) -> argparse.ArgumentParser:
    """Return the parser of all commands, with the arguments of `command_name` only."""
    parser = argparse.ArgumentParser(
        prog="fairseq-ext",
        description="Translation experiments with fairseq. "
        "To train, run `fairseq-train DIR --user-dir fairseq_ext`.",
    )
    if command_name not in COMMANDS:  # Reading the version takes 30 ms.
        parser.add_argument("--version", action="version", version=version("fairseq-ext"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    common_parser = _build_common_parser()
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, parents=[common_parser]
        )
        if name == command_name:
            module_name = f"{name}_" if keyword.iskeyword(name) else name
            module = importlib.import_module(f"fairseq_ext.cli.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run_command)
    return parser


def _skip_final_collections() -> None:
    """Exempt all objects from the garbage collections at exit, which take a second with torch."""
    # Triton, which transformers imports, would print its uncollected objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    command_name = argv[0] if argv else None
    atexit.register(_skip_final_collections)
    try:
        # The command's arguments may depend on what the user's plugins register.
        if user_dir := _build_common_parser().parse_known_args(argv[1:])[0].user_dir:
            import_user_directory(user_dir)
        args = build_parser(command_name).parse_args(argv)
        args.run_command(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes standard output again on exit, which would fail in the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UserError, OSError) as error:
        print(f"fairseq-ext {command_name}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
