"""`fairseq-ext backtranslate`: monolingual text to synthetic training pairs."""

import argparse
import sys

from fairseq_ext.backtranslation.options import BacktranslationOptions, ShardOptions
from fairseq_ext.cli.model_arguments import (
    add_model_arguments,
    load_translator,
    read_search_options,
)
from fairseq_ext.corpus.folder import infer_language_pair, list_languages
from fairseq_ext.corpus.sentences import add_split_sentences_argument
from fairseq_ext.errors import UserError
from fairseq_ext.flags import add_option_arguments, build_options
from fairseq_ext.inference.model_files import locate_model
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.translator import import_fairseq
from fairseq_ext.utils.text_io import add_encoding_argument, print_utf8
lazy from fairseq_ext.backtranslation.pipeline import backtranslate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "DIR and --path name the reverse model, which translates out of the language of --input. "
        "--nbest is the number of sources for each sentence."
    )
    add_shard_arguments(parser, BacktranslationOptions)


def add_shard_arguments(parser: argparse.ArgumentParser, options_class: type[ShardOptions]) -> None:
    """Add the flags of a command that writes a model's translations as a data directory."""
    add_model_arguments(parser)
    add_option_arguments(parser, options_class)
    add_encoding_argument(parser)
    add_split_sentences_argument(parser)
    SearchOptions.add_arguments(parser)


def build_shard_options[T: ShardOptions](options_class: type[T], args: argparse.Namespace) -> T:
    """Return the options of `add_shard_arguments`, which are checked before a model is loaded."""
    data = args.data or locate_model(args.data_directory, args.path).directory
    options = build_options(options_class, args, data=data, search=read_search_options(args))
    list_languages(data)
    return options


def run_command(args: argparse.Namespace) -> None:
    if not args.input and sys.stdin.isatty():
        raise UserError("name the monolingual text with --input, or pipe it in")
    options = build_shard_options(BacktranslationOptions, args)
    data = options.data
    translator = load_translator(args).select_direction()
    import_fairseq()  # It reads the splits, even for a CTranslate2 model.

    source, target = translator.data_directory.source_lang, translator.data_directory.target_lang
    # The forward model would silently produce nonsense.
    if infer_language_pair(data) == [source, target] and not (args.source_lang or args.target_lang):
        if not any(data.glob("train.*.idx")):
            raise UserError(f"{data} has no training pairs; name their directory with --data")
        raise UserError(
            f"the model translates {source} to {target}, as {data} does, but back-translation "
            f"needs the reverse model; if the text is {source} and you mean to improve {target} "
            f"to {source}, add --source-lang {source}"
        )

    print_utf8(backtranslate(translator, options))
