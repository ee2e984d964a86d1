"""`fairseq-ext report`: compare training runs."""

import argparse
import sys
from pathlib import Path

from fairseq_ext.corpus.sentences import add_split_sentences_argument
from fairseq_ext.flags import add_option_arguments, build_options
from fairseq_ext.report.options import ReportOptions
from fairseq_ext.search.options import OPTION_TYPES, SearchOptions
from fairseq_ext.utils.text_io import add_encoding_argument, print_utf8
lazy from fairseq_ext.report.writer import write_reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    paths_help = "a run's --save-dir, a sweep's directory, a recipe's --out or a model directory"
    parser.add_argument("paths", nargs="+", type=Path, metavar="RUN", help=paths_help)
    add_option_arguments(parser, ReportOptions)
    add_encoding_argument(parser)
    add_split_sentences_argument(parser)
    SearchOptions.add_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    has_search_flags = args.generation_config or OPTION_TYPES.keys() & vars(args).keys()
    search = SearchOptions.from_arguments(args) if has_search_flags else None
    options = build_options(ReportOptions, args, search=search)
    for page_path, text in write_reports(options).items():
        print(f"wrote {page_path}, and tables beside it", file=sys.stderr)
        print_utf8(f"\n{text}")
