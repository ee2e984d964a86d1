"""Run the chosen cases, and print the table of all stored results."""

import argparse
import sys
import time
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks import busy, commands, cuda, decoding, preprocessing, pretrained, training
from benchmarks.context import Context
from benchmarks.results import JsonStore, Row, format_table
from benchmarks.workers import ROOT, JobError, Workers

CASES = training.CASES | decoding.CASES | preprocessing.CASES | commands.CASES | cuda.CASES
CASES |= busy.CASES | pretrained.CASES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time fairseq-ext and its peers alternately on the same workload.",
        epilog=f"The cases: {' '.join(CASES)}",
    )
    add = parser.add_argument
    shared = ROOT.parent / "shared"
    add(
        "--only",
        nargs="+",
        metavar="NAME",
        help="cases by name, prefix or pattern, such as train or '*-128-*' "
        "(default: all but scaling and cuda)",
    )
    add("--quick", action="store_true", help="tiny slices, to check that everything runs")
    add("--report", action="store_true", help="run nothing, and print the table again")
    add("--repeats", type=int, metavar="N", help="trials for each side (default: 3; 1 if quick)")
    directory_argument: dict[str, Any] = {"type": Path, "metavar": "DIR"}
    add(
        "--data", **directory_argument, default=shared / "data", help="holds multi30k/raw and ntrex"
    )
    add(
        "--model",
        **directory_argument,
        default=shared / "models/multi30k-en-de",
        help="the trained model",
    )
    add(
        "--work",
        **directory_argument,
        default=ROOT / "runs/benchmarks",
        help="keeps prepared data and the peers' best settings; "
        "use a new one with another --data or --model",
    )
    add("--json", type=Path, metavar="FILE", help="default: results.json in the --work directory")
    args = parser.parse_args()

    for pattern in args.only or []:
        if not select_cases([pattern]):
            parser.error(f"--only {pattern} matches no case; --help lists them")
    if args.repeats is not None and args.repeats < 1:
        parser.error("--repeats must be 1 or more")
    for flag, path in ("--data", args.data / "multi30k"), ("--model", args.model / "model.pt"):
        if not args.report and not path.exists():
            parser.error(f"{path} is missing; give {flag}")
    return args


def select_cases(patterns: list[str] | None) -> list[str]:
    if patterns is None:
        return [name for name in CASES if not name.startswith(("scaling", "cuda"))]
    return [name for name in CASES if any(fnmatch(name, f"{prefix}*") for prefix in patterns)]


def run_case(ctx: Context, name: str, results: JsonStore) -> bool:
    """Run and store a case, and return whether it succeeded with agreeing outputs."""
    print(name, file=sys.stderr)
    start = time.perf_counter()
    try:
        rows = list(CASES[name](ctx))
    except JobError as error:
        print(f"  failed: {error}", file=sys.stderr)
        results[name] = {"machine": ctx.describe_machine(), "rows": [], "error": str(error)}
        return False
    results[name] = {"machine": ctx.describe_machine(), "rows": list(map(asdict, rows))}
    for row in rows:
        print(f"  {row.work}: {' | '.join(filter(None, row.format_cells()[3:]))}", file=sys.stderr)
    print(f"  took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return all(row.agrees for row in rows)


def print_report(results: JsonStore) -> None:
    stored = {name: results[name] for name in CASES if name in results}
    print(format_table(Row(**row) for result in stored.values() for row in result["rows"]))
    print(
        "\nTimes are medians. A ratio is the peer's time over ours: the median, and the range, "
        "over trials. Memory and agreement give ours first."
    )
    for machine in dict.fromkeys(result["machine"] for result in stored.values()):
        print(f"Measured on {machine}.")
    for name, result in stored.items():
        if "error" in result:
            print(f"{name} failed: {result['error']}")


def main() -> int:
    args = parse_arguments()
    work = (args.work / ("quick" if args.quick else "full")).resolve()
    work.mkdir(parents=True, exist_ok=True)
    results = JsonStore(args.json or work / "results.json")
    repeats = args.repeats or (1 if args.quick else 3)
    with Workers(work / "workers.log") as workers:
        ctx = Context(args.data.resolve(), args.model.resolve(), work, args.quick, repeats, workers)
        passed = [
            run_case(ctx, name, results) for name in select_cases(args.only) if not args.report
        ]
    print_report(results)
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
