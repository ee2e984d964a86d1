"""Print scores of results.json by the settings `row` and `column`, with each row's mean."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from tabulate import tabulate


def format_pivot_table(entries: list[dict[str, Any]], metric: str) -> str:
    """Return the table of `metric` for the `entries` of results.json."""
    rows: dict[str, dict[str, float]] = defaultdict(dict)
    for entry in entries:
        settings = entry["settings"]
        rows[settings["row"]][settings["column"]] = entry["scores"][metric]
    table = [{metric: name, **cells, "mean": fmean(cells.values())} for name, cells in rows.items()]
    return tabulate(table, "keys", floatfmt=".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("metrics", nargs="+", help="keys of an entry's scores")
    metrics = parser.parse_args().metrics
    entries = json.loads(Path("results.json").read_bytes())
    print("\n\n".join(format_pivot_table(entries, metric) for metric in metrics))


if __name__ == "__main__":
    main()
