"""`fairseq-ext heads`: analyze the cross-attention heads of a Transformer's last layer."""

import argparse
import importlib
import json
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fairseq_ext.cli.model_arguments import add_model_arguments, load_translator
from fairseq_ext.corpus.cleaning import read_line_batches
from fairseq_ext.corpus.sentences import find_sentence_spans
from fairseq_ext.corpus.user_tags import TagFiles, add_factor_argument, split_tags
from fairseq_ext.errors import UserError
from fairseq_ext.utils.atomic_io import check_output_directory, write_json
from fairseq_ext.utils.text_io import add_encoding_argument, print_utf8
lazy from fairseq_ext.analysis import head_report
lazy from fairseq_ext.analysis.attention import SentenceAnalysis
lazy from fairseq_ext.analysis.head_study import HeadStudy, StudyResult
lazy from fairseq_ext.corpus.factors.factor_set import UserTags
lazy from fairseq_ext.translator import Translator

_BATCH_LINES = 500
_SENTENCE_FILES = (Path("sentence.json"), Path("attention.png"))
_STUDY_FILES = (Path("study.json"), Path("ranks.png"), Path("nll.png"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--input", metavar="FILE", help="sentences to study (default: stdin, unless --sentence)")
    add("--sentence", metavar="TEXT", help="to steer and to plot (default: the input's first)")
    add("--prefix", default="", metavar="TEXT", help="steer after these words of its translation")
    add("--beam", type=int, default=5, metavar="N", help="beam size (default: 5)")
    add("--destdir", type=Path, metavar="OUT", help="write the plots and the JSON here")
    add("--json", action="store_true", help="print JSON instead of tables")
    add_encoding_argument(parser)
    add_factor_argument(parser)


def run_command(args: argparse.Namespace) -> None:
    _check_arguments(args)
    translator = load_translator(args).select_direction()

    def build_analysis(text: str, tags: UserTags) -> SentenceAnalysis:
        searcher = translator.get_searcher()
        return SentenceAnalysis(
            searcher, translator.data_directory, text, args.prefix, tags, args.beam
        )

    tag_files = TagFiles(args.factor, args.encoding)
    study = sentence = None
    if args.sentence is not None:
        sentence = build_analysis(args.sentence, tag_files.read_tags([args.sentence]))
    if args.input or sentence is None:
        study, example = _run_study(translator, args, tag_files)
        if example and sentence is None:
            sentence = build_analysis(*example)
    tag_files.require_exhausted()
    if sentence is None:
        raise UserError("the input has no sentence to show: give one with --sentence")
    attention = sentence.compute_attention()
    steering = sentence.steer()

    report: dict[str, Any] = {"study": asdict(study)} if study else {}
    report["sentence"] = {
        "text": sentence.text,
        "prefix": args.prefix,
        "steering": list(map(asdict, steering)),
        "attention": asdict(attention),
    }
    text = head_report.format_steering(sentence.text, args.prefix, attention.translation, steering)
    if study:
        text = f"{head_report.format_study(study)}\n\n{text}"
    print_utf8(json.dumps(report, ensure_ascii=False) if args.json else text)
    if args.destdir:
        args.destdir.mkdir(parents=True, exist_ok=True)
        for name, content in report.items():
            write_json(args.destdir / f"{name}.json", content)
        head_report.plot_attention(attention, args.destdir / "attention.png")
        if study:
            head_report.plot_ranks(study, args.destdir / "ranks.png")
            head_report.plot_nll(study, args.destdir / "nll.png")


def _check_arguments(args: argparse.Namespace) -> None:
    if args.input is None and args.sentence is None and sys.stdin.isatty():
        raise UserError("name source sentences with --input FILE, or one with --sentence TEXT")
    if args.factor and args.input and args.sentence is not None:
        raise UserError("--factor can tag either --input or --sentence; run one at a time")
    if args.destdir:
        importlib.import_module("fairseq_ext.utils.plotting")  # Report a missing extra early.
        output_files = list(_SENTENCE_FILES)
        if args.input or args.sentence is None:
            output_files += _STUDY_FILES
        earlier_files = _list_earlier_files(args.destdir)
        check_output_directory(args.destdir, "heads", earlier_files, output_files=output_files)


def _list_earlier_files(directory: Path) -> list[Path]:
    """Return the files of an earlier run in `directory`, identified by a key of its JSON files."""
    earlier_files: list[Path] = []
    for files, key in (_SENTENCE_FILES, "steering"), (_STUDY_FILES, "nll_by_rank"):
        with suppress(OSError, ValueError):
            content = json.loads((directory / files[0]).read_bytes())
            if isinstance(content, dict) and key in content:
                earlier_files += files
    return earlier_files


def _run_study(
    translator: Translator, args: argparse.Namespace, tag_files: TagFiles
) -> tuple[StudyResult, tuple[str, UserTags] | None]:
    """Return the result, and the first unsplit line (or else the first sentence) with its tags."""
    searcher = translator.get_searcher()
    directory = translator.data_directory
    study = HeadStudy(searcher, directory, args.beam)
    unsplit_line = first_sentence = None
    with tqdm(unit=" lines", disable=None) as progress:
        for lines in read_line_batches(args.input or "-", args.encoding, _BATCH_LINES):
            tags = tag_files.read_tags(lines)
            encoded = directory.encode_source_within(lines, searcher.max_source_length, tags)
            study.add_sentences([part for parts in encoded for part in parts])
            index = next((i for i, parts in enumerate(encoded) if len(parts) == 1), None)
            if unsplit_line is None and index is not None:
                unsplit_line = lines[index], {name: [tags[name][index]] for name in tags}
            if first_sentence is None and any(lines):
                first_sentence = _take_first_sentence(lines, tags, directory.source_lang)
            progress.update(len(lines))
    return study.get_result(), unsplit_line or first_sentence


def _take_first_sentence(lines: list[str], tags: UserTags, lang: str) -> tuple[str, UserTags]:
    """Return the first sentence of `lines`, which are not all blank, with its `tags`."""
    spans = [find_sentence_spans(line, lang) for line in lines]
    index = next(index for index, line in enumerate(lines) if line)
    start, end = spans[index][0]
    sentence_tags = {name: split_tags(name, tags[name], lines, spans)[:1] for name in tags}
    return lines[index][start:end], sentence_tags
