"""`fairseq-ext distill`: a teacher's translations as training data for a student."""

import argparse

from fairseq_ext.backtranslation.options import ShardOptions
from fairseq_ext.cli.backtranslate import add_shard_arguments, build_shard_options
from fairseq_ext.cli.model_arguments import load_translator
from fairseq_ext.translator import import_fairseq
from fairseq_ext.utils.text_io import print_utf8
lazy from fairseq_ext.backtranslation.distillation import distill


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "DIR and --path name the teacher. It translates --input and the training sources of DATA. "
        "The student gets the vocabulary and the held-out splits of DATA."
    )
    add_shard_arguments(parser, ShardOptions)


def run_command(args: argparse.Namespace) -> None:
    options = build_shard_options(ShardOptions, args)
    teacher = load_translator(args).select_direction()
    import_fairseq()  # It reads the splits, even for a CTranslate2 teacher.
    print_utf8(distill(teacher, options))
