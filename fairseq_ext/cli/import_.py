"""`fairseq-ext import`: convert a published model to a model directory."""

import argparse
import sys

from fairseq_ext.corpus.readers.options import (
    CORPUS_HELP,
    add_reader_arguments,
    build_reader_options,
)
from fairseq_ext.flags import add_option_arguments, build_options
from fairseq_ext.importing.options import ImportOptions
from fairseq_ext.startup import defer_slow_imports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{CORPUS_HELP} P may also be the text of one language, such as news.de."
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hugging Face name or directory (Marian, M2M-100, NLLB, mBART or BART), or a "
        "checkpoint file that fairseq published",
    )
    add_option_arguments(parser, ImportOptions)
    add_reader_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    options = build_options(ImportOptions, args)
    with defer_slow_imports():
        from fairseq_ext.importing.pipeline import import_model
    description = import_model(options, build_reader_options(args))
    print(f"Wrote {options.destdir}: {description}", file=sys.stderr)
