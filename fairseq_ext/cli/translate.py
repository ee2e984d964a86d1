"""`fairseq-ext translate`: write exactly --nbest results for each input line, in order."""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path

lazy from tqdm import tqdm

from fairseq_ext.cli.model_arguments import (
    add_model_arguments,
    load_translator,
    read_search_options,
)
from fairseq_ext.corpus.cleaning import read_line_batches
from fairseq_ext.corpus.sentences import add_split_sentences_argument
from fairseq_ext.corpus.user_tags import TagFiles, add_factor_argument
from fairseq_ext.inference.output_formats import OUTPUT_FORMATS, format_header, format_translations
from fairseq_ext.inference.results import TruncationCounter
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.utils.text_io import add_encoding_argument, read_raw_lines

# Large enough for batches of similar length, and small enough for streaming output.
_BUFFER_LINE_COUNT = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--input", default="-", metavar="FILE", help="default: standard input")
    add_encoding_argument(parser)
    add(
        "--output-format",
        choices=OUTPUT_FORMATS,
        default="text",
        help="tsv and jsonl add scores, word confidences, alignment and warnings (default: text)",
    )
    add("--batch-size", type=int, metavar="N", help="maximum lines to translate at once")
    add_factor_argument(parser)
    add_split_sentences_argument(parser)
    SearchOptions.add_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    options = read_search_options(args)
    translator = load_translator(args).select_direction()
    translator.engine.check_options(options)  # before waiting for input
    tag_files = TagFiles(args.factor, args.encoding)
    line_count = max(args.batch_size or _BUFFER_LINE_COUNT, 1)
    counter = TruncationCounter()
    header = format_header(args.output_format)
    with _open_progress_bar(args) as progress:
        for lines in read_line_batches(args.input, args.encoding, line_count):
            results = translator.translate_lines(
                lines,
                options,
                tag_files.read_tags(lines),
                args.split_sentences,
                with_words=args.output_format != "text",
            )
            output = format_translations(args.output_format, results, counter.line_count + 1)
            sys.stdout.buffer.write((header + output).encode())
            sys.stdout.buffer.flush()
            header = ""
            counter.add_lines(results)
            if progress is not None:
                progress.update(len(lines))
    sys.stdout.buffer.write(header.encode())  # if the input is empty
    if counter.truncated_count:
        print(f"fairseq-ext translate: warning: {counter.format_warning()}", file=sys.stderr)
    tag_files.require_exhausted()


def _open_progress_bar(args: argparse.Namespace) -> tqdm | nullcontext[None]:
    """Return a bar on a terminal, unless it would interleave with the translations there."""
    if sys.stdout.isatty() or not sys.stderr.isatty():
        return nullcontext()
    total = None
    if args.input != "-" and Path(args.input).is_file():  # A pipe can be read only once.
        total = sum(1 for _ in read_raw_lines(args.input, args.encoding))
    return tqdm(total=total, unit=" lines")
