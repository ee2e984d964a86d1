"""`fairseq-ext export`: write a self-contained model directory."""

import argparse
import sys
from pathlib import Path

from fairseq_ext.export.options import ExportOptions
from fairseq_ext.flags import add_option_arguments, build_options
from fairseq_ext.startup import defer_slow_imports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DIR", help="a data, model or run directory")
    add_option_arguments(parser, ExportOptions)


def run_command(args: argparse.Namespace) -> None:
    options = build_options(ExportOptions, args)
    with defer_slow_imports():
        from fairseq_ext.export.model_directory import export_model
    checkpoints = export_model(options)
    origin = "the average of " if len(checkpoints) > 1 else ""
    print(f"Wrote {args.destdir} from {origin}{', '.join(map(str, checkpoints))}", file=sys.stderr)
