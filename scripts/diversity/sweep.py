"""Translate with every search strategy at several parameter values, loading the model once.

Runs in the recipe's output directory, and prints the arguments of recipe.sh's `system` for each.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.errors import UserError
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.utils.atomic_io import write_atomically
lazy from fairseq_ext import Translator


class Sweep(NamedTuple):
    """The values of one search option to try with a strategy."""

    strategy: str
    fixed_options: dict[str, Any]
    parameter: str
    values: list[float]
    distinct_values: list[float]  # the values to run with --distinct
    featured_value: float | None = None  # used for --quick, the examples and the length analysis


class System(NamedTuple):
    name: str
    search_options: dict[str, Any]
    report_settings: dict[str, Any]


def build_sweeps(head_count: int, nbest: int) -> list[Sweep]:
    """Return the sweeps for a model with `head_count` attention heads, which is 0 for an RNN."""

    def scale_thresholds(*eighths: int) -> list[float]:
        return sorted({max(head_count * count // 8, 1) for count in eighths})

    beam_size = max(nbest, 5)
    mbr = {"diverse_mbr": True}
    mbr_lambda = SearchOptions.diverse_mbr_lambda
    sampling = {"sampling": True}
    temperatures = [0.3, 0.4, 0.5, 0.6, 0.7]
    groups = {"beam": nbest, "diverse_beam_groups": nbest}
    strengths = [0.02, 0.05, 0.1, 0.13, 0.2, 0.5]
    sweeps = [
        Sweep("beam", {}, "beam", [beam_size], [], beam_size),
        Sweep("mbr", mbr, "diverse_mbr_lambda", [0.0, 0.1, 0.2, mbr_lambda, 0.35], [], mbr_lambda),
        Sweep("sampling", sampling, "temperature", temperatures, [0.1, 0.3, 0.5, 0.7], 0.5),
        Sweep("nucleus", sampling, "sampling_topp", [0.4, 0.5, 0.6, 0.7], [0.3, 0.6]),
        Sweep("groups", groups, "diverse_beam_strength", strengths, [0.02, 0.05, 0.2]),
        Sweep("siblings", {}, "diversity_rate", [0.25, 0.5, 1.0, 2.0, 4.0], []),
    ]
    if head_count:
        sweeps += [
            Sweep(
                "heads",
                {"sampling_heads": True},
                "sampling_heads_k",
                values=scale_thresholds(2, 3, 4, 8),
                distinct_values=scale_thresholds(2, 4, 8),
                featured_value=scale_thresholds(4)[0],
            ),
            Sweep("noise", {}, "attention_noise", [1.0, 2.0, 4.0, 8.0], [1.0, 4.0]),
        ]
    return sweeps


def iterate_systems(head_count: int, nbest: int) -> Iterator[System]:
    for sweep in build_sweeps(head_count, nbest):
        for distinct, values in (False, sweep.values), (True, sweep.distinct_values):
            suffix = "-distinct" if distinct else ""
            for value in values:
                options = {sweep.parameter: value, "distinct": distinct, "nbest": nbest}
                featured = value == sweep.featured_value and not distinct
                settings = {"strategy": sweep.strategy, "knob": value, "featured": featured}
                name = f"{sweep.strategy}-{value:g}{suffix}"
                yield System(name, sweep.fixed_options | options, settings)


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as file:
        file.write(text.encode())


def main(args: argparse.Namespace) -> None:
    sources = list(read_lines(args.source))
    references = list(read_lines(args.reference))
    if not sources or len(sources) != len(references):
        raise UserError(f"--source has {len(sources):,} lines, and --reference {len(references):,}")
    translator = Translator.load(args.model)
    systems = list(iterate_systems(translator.get_searcher().head_count, args.nbest))
    if args.quick == "true":
        systems = [system for system in systems if system.report_settings["featured"]]
    for name, options, settings in tqdm(systems, unit=" systems", disable=None):
        output_path = Path(name, "translations.txt")
        if not output_path.exists():
            translator.translate(sources[:2], **options)  # Load the kernels before timing.
            start = os.times()
            hypotheses = translator.translate(sources, **options)
            end = os.times()
            times = end.elapsed - start.elapsed, end.user - start.user, end.system - start.system
            write_text(
                Path("steps", name, "translate.time"), "{:.2f} {:.2f} {:.2f}\n".format(*times)
            )
            write_text(output_path, "".join(f"{text}\n" for nbest in hypotheses for text in nbest))
        words = (f"{key}={str(value).lower()}" for key, value in (settings | options).items())
        print(name, output_path, *words)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for positional in "model", "source", "reference":
        parser.add_argument(positional)
    parser.add_argument("--nbest", type=int, required=True)
    parser.add_argument("--quick", choices=["true", "false"], required=True)
    try:
        main(parser.parse_args())
    except (UserError, OSError) as error:
        sys.exit(f"diversity: error: {error}")
