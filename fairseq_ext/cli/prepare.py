"""`fairseq-ext prepare`: raw parallel text to a data directory."""

import argparse
import signal
import sys

from fairseq_ext.corpus.readers.options import (
    CORPUS_HELP,
    add_reader_arguments,
    build_reader_options,
)
from fairseq_ext.errors import UserError
from fairseq_ext.flags import add_option_arguments, build_options
from fairseq_ext.preprocessing.options import PrepareOptions
lazy from fairseq_ext.preprocessing.pipeline import prepare_directory
lazy from fairseq_ext.utils.text_io import print_utf8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = CORPUS_HELP
    add_option_arguments(parser, PrepareOptions)
    add_reader_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    options = build_options(PrepareOptions, args, reader=build_reader_options(args))
    if columns := args.columns:
        numbers = [int(column) for column in columns if column.isdecimal()]
        if len(columns) != 2 or columns[0] == columns[1] or len(numbers) == 1 or 0 in numbers:
            raise UserError("--columns takes two names or two numbers from 1, such as 2,1")
    # A scheduler's SIGTERM removes the staging directory, as Ctrl-C does.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        print_utf8(prepare_directory(options))
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
