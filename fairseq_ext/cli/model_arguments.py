"""The flags that name a trained model, for every command that opens one."""

import argparse

from fairseq_ext.inference.defaults import build_search_options, read_default_options
from fairseq_ext.inference.model_files import locate_model
from fairseq_ext.search.options import OPTION_TYPES, SearchOptions
from fairseq_ext.translator import Translator
lazy from fairseq_ext.utils.process import tune_process


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data_directory", metavar="DIR", help="a model, run or data directory")
    add(
        "--path",
        metavar="CKPT",
        help="checkpoints or run directories, joined by ':' (default: the model in DIR)",
    )
    add("-s", "--source-lang", metavar="LANG", help="needed if the model has several")
    add("-t", "--target-lang", metavar="LANG", help="needed if the model has several")
    add("--cpu", action="store_true", help="use the CPU even if there is a GPU")


def load_translator(args: argparse.Namespace) -> Translator:
    """Load the model that `args` name, in a process that the command owns."""
    if locate_model(args.data_directory, args.path).checkpoints:
        tune_process()
    return Translator.load(
        args.data_directory,
        args.path,
        source_lang=args.source_lang,
        target_lang=args.target_lang,
        device="cpu" if args.cpu else None,
    )


def read_search_options(args: argparse.Namespace) -> SearchOptions:
    """Return the decoding flags in `args`, over the defaults of the model that `args` name."""
    defaults = read_default_options(locate_model(args.data_directory, args.path).directory)
    values = {name: value for name, value in vars(args).items() if name in OPTION_TYPES}
    return build_search_options(defaults, values, args.generation_config)
