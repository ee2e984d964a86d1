"""Score a recipe's systems, print the tables and write results.json, in its output directory."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.errors import UserError
from fairseq_ext.metrics import Scorer, Scores
from fairseq_ext.metrics.table import format_tables
from fairseq_ext.metrics.test_sets import read_test_set
from fairseq_ext.utils.atomic_io import write_json

RESULTS_PATH = Path("results.json")
STEPS_DIRECTORY = Path("steps")
JSON_LITERAL = re.compile(r"true|false|-?(0|[1-9]\d*)(\.\d+)?([eE]-?\d\d?)?")


def parse_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, list[argparse.Namespace]]:
    """Return the options before the first --system, and the options of each system."""
    groups: list[list[str]] = [[]]
    for word in argv:
        if word == "--system":
            groups.append([])
        else:
            groups[-1].append(word)
    parser = argparse.ArgumentParser(prog="results")
    parser.add_argument("--ref", action="append", required=True)
    parser.add_argument("--input")
    parser.add_argument("--target-lang")
    parser.add_argument("--tokenize")
    parser.add_argument("--lowercase", action="store_true")
    parser.add_argument("--metrics", default="bleu,chrf")
    parser.add_argument("--override", action="append", default=[])
    parser.add_argument("--append", action="store_true")
    system_parser = argparse.ArgumentParser(prog="system")
    system_parser.add_argument("name")
    system_parser.add_argument("file")
    system_parser.add_argument("settings", nargs="*")
    system_parser.add_argument("--against")
    system_parser.add_argument("--uses", action="append", default=[])
    systems = [system_parser.parse_intermixed_args(group) for group in groups[1:]]
    return parser.parse_args(groups[0]), systems


def parse_settings(words: Sequence[str]) -> dict[str, Any]:
    """Parse key=value `words`, converting numbers and booleans."""
    settings = {}
    for word in words:
        key, _, value = word.partition("=")
        settings[key] = json.loads(value) if JSON_LITERAL.fullmatch(value) else value
    return settings


def read_step_times(system: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Return the wall-clock and CPU time of each step of `system`, summed over its attempts."""
    paths = [STEPS_DIRECTORY / f"{step}.time" for step in system.uses]
    paths += sorted((STEPS_DIRECTORY / system.name).rglob("*.time"))
    step_times = {}
    for path in paths:
        # The shell writes the locale's decimal mark, and may add a line about a killed command.
        rows = re.findall(r"^([\d.]+) ([\d.]+) ([\d.]+)$", path.read_text().replace(",", "."), re.M)
        step_times[str(path.relative_to(STEPS_DIRECTORY).with_suffix(""))] = {
            "seconds": round(sum(float(real) for real, _, _ in rows), 1),
            "cpu_seconds": round(sum(float(user) + float(kernel) for _, user, kernel in rows), 1),
        }
    return step_times


def build_entry(
    system: argparse.Namespace, scores: Scores, scorer: Scorer, args: argparse.Namespace
) -> dict[str, Any]:
    """Return the entry of results.json for `system`."""
    values = asdict(scores)
    intervals = values.pop("intervals")
    p_values = values.pop("p_values")
    step_times = read_step_times(system)
    total_times = {
        clock: round(sum(times[clock] for times in step_times.values()), 1)
        for clock in ("seconds", "cpu_seconds")
    }
    return {
        "name": system.name,
        "settings": parse_settings([*system.settings, *args.override]),
        "output": system.file,
        "source": args.input,
        "references": args.ref,
        "scores": {name: round(value, 3) for name, value in values.items() if value is not None},
        "intervals": {name: [round(end, 3) for end in ends] for name, ends in intervals.items()},
        "baseline": system.against,
        "p_values": {name: round(value, 5) for name, value in p_values.items()},
        "signatures": scorer.signatures,
        "time": {**total_times, "steps": step_times},
    }


def main(argv: Sequence[str]) -> None:
    args, systems = parse_arguments(argv)
    sentence_count = max(len(list(read_lines(args.ref[0]))), 1)
    hypotheses = {}
    for system in systems:
        nbest = max(len(list(read_lines(system.file))) // sentence_count, 1)
        references, outputs = read_test_set(args.ref, [system.file], nbest)
        hypotheses[system.name] = outputs[0]
    scorer = Scorer(
        references,
        lang=args.target_lang,
        tokenize=args.tokenize,
        lowercase=args.lowercase,
        metrics=args.metrics.split(","),
    )

    names_by_baseline: dict[str, list[str]] = {systems[0].name: []}
    for system in systems[1:]:
        system.against = system.against or systems[0].name
        names_by_baseline.setdefault(system.against, []).append(system.name)
    scores: dict[str, Scores] = {}
    for baseline, compared_names in names_by_baseline.items():
        names = [baseline, *compared_names]
        comparison = scorer.compare(*(hypotheses[name] for name in names))
        named_scores = list(zip(names, comparison, strict=True))
        # A baseline keeps the p-values from the comparison with its own baseline.
        scores.setdefault(baseline, comparison[0])
        scores.update(named_scores[1:])
        print(format_tables(named_scores, scorer.signatures, with_deq=True), end="\n\n")

    entries = [build_entry(system, scores[system.name], scorer, args) for system in systems]
    rows = [
        [entry["name"], entry["time"]["seconds"], entry["time"]["cpu_seconds"]] for entry in entries
    ]
    print(tabulate(rows, ["time", "seconds", "CPU seconds"], floatfmt=",.1f"))
    earlier_entries = json.loads(RESULTS_PATH.read_bytes()) if args.append else []
    write_json(RESULTS_PATH, earlier_entries + entries)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(f"results: error: {error}")
