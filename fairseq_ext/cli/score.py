"""`fairseq-ext score`: quality, diversity and significance of translations."""

import argparse
import json
import sys
from dataclasses import replace

from fairseq_ext.errors import UserError
from fairseq_ext.metrics.scorer import (
    DEFAULT_METRICS,
    METRICS,
    RESAMPLES,
    TRIALS_PER_RESAMPLE,
    Scorer,
)
from fairseq_ext.metrics.significance import SEED
from fairseq_ext.metrics.table import format_tables
from fairseq_ext.metrics.test_sets import read_test_set
from fairseq_ext.metrics.tokenizers import TOKENIZERS
from fairseq_ext.utils.text_io import add_encoding_argument, print_utf8

_MAX_RESAMPLES = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "hypotheses",
        nargs="*",
        metavar="HYP",
        help="a system's translations: plain text, or the output of fairseq-generate "
        "(default: standard input)",
    )
    add("-r", "--ref", action="append", required=True, help="references; repeat for several")
    add("--nbest", type=int, default=1, metavar="M", help="outputs for each sentence (default: 1)")
    add(
        "--baseline",
        metavar="HYP",
        help="the system to test the others against (default: the first); "
        "with --nbest, the M best of a beam search, for DEQ",
    )
    add("--json", action="store_true", help="print JSON instead of tables")
    add("-t", "--target-lang", metavar="LANG", help="chooses the tokenizer (default: by script)")
    add("--tokenize", choices=TOKENIZERS, help="sacreBLEU's tokenizer (default: by language)")
    add("--lowercase", action="store_true", help="ignore case (TER always does)")
    add(
        "--metrics",
        default=",".join(DEFAULT_METRICS),
        metavar="LIST",
        help=f"any of {','.join(METRICS)}; BLEU is always computed (default: %(default)s)",
    )
    add(
        "--resamples",
        type=int,
        default=RESAMPLES,
        metavar="N",
        help=f"for confidence intervals; paired tests run {TRIALS_PER_RESAMPLE} times as many "
        "trials, and 0 skips both (default: %(default)s)",
    )
    add("--seed", type=int, default=SEED, help="for resampling (default: %(default)s)")
    add_encoding_argument(parser)


def run_command(args: argparse.Namespace) -> None:
    _validate_arguments(args)
    paths = ([args.baseline] if args.baseline else []) + (args.hypotheses or ["-"])
    references, systems = read_test_set(args.ref, paths, args.nbest, args.encoding)
    scorer = Scorer(
        references,
        lang=args.target_lang,
        tokenize=args.tokenize,
        lowercase=args.lowercase,
        metrics=args.metrics.lower().replace(",", " ").split(),
        resamples=args.resamples,
        seed=args.seed,
    )
    results = scorer.compare(*systems)
    if not args.baseline:
        # Nothing says that the first system is a beam search.
        results = [replace(scores, deq=None) for scores in results]
    named = list(zip(paths, results, strict=True))

    if not args.json:
        print_utf8(format_tables(named, scorer.signatures, with_deq=bool(args.baseline)))
        if scorer.skipped_count:
            print_utf8(
                f"Skipped {scorer.skipped_count:,} of {len(references[0]):,} sentences "
                "with a blank reference."
            )
        return
    report = {
        "sentences": len(references[0]),
        "skipped_sentences": scorer.skipped_count,
        "nbest": args.nbest,
        "baseline": paths[0] if len(paths) > 1 else None,
        "resamples": args.resamples,
        "seed": args.seed,
        "signatures": scorer.signatures,
        "systems": [{"name": name, **scores.to_dict()} for name, scores in named],
    }
    print(json.dumps(report, indent=2))


def _validate_arguments(args: argparse.Namespace) -> None:
    if args.nbest < 1:
        raise UserError(f"--nbest must be at least 1, not {args.nbest}")
    if not 0 <= args.resamples <= _MAX_RESAMPLES:
        raise UserError(f"--resamples must be from 0 to {_MAX_RESAMPLES:,}, not {args.resamples}")
    if args.seed < 0:
        raise UserError(f"--seed must be at least 0, not {args.seed}")
    if not args.hypotheses and sys.stdin.isatty():
        raise UserError("name a file of translations after the options, or pipe one in")
