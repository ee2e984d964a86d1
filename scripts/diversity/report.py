"""Write curves, scores by source length, and examples from diversity.sh's results.json."""

import argparse
import json
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.corpus.words import count_words
from fairseq_ext.errors import UserError
from fairseq_ext.metrics import Scorer
from fairseq_ext.utils.atomic_io import write_json
lazy from fairseq_ext.utils.plotting import open_figure

Entry = dict[str, Any]

LABELS = {
    "beam": "beam search",
    "mbr": "diverse MBR",
    "sampling": "sampling",
    "nucleus": "nucleus sampling",
    "groups": "diverse beam search",
    "siblings": "sibling penalty",
    "heads": "head sampling",
    "noise": "attention noise",
}
_COLORS = dict(zip(LABELS, ("k", "C3", "C0", "C9", "C2", "C5", "C1", "C4"), strict=True))
_MARKERS = dict(zip(LABELS, "*osv^DPX", strict=True))
# The last length bucket is narrow, because the longest sentences vary most.
_LENGTH_QUANTILES = (0.2, 0.4, 0.6, 0.8, 0.95)
_METRICS = {"pwb": "pwb", "distinct_outputs": "different translations", "rfb": "rfb"}
_ALWAYS_DISTINCT = "beam", "mbr", "siblings"  # plotted in both panels
_EXAMPLE_COUNT = 5


def group_curves(entries: Sequence[Entry]) -> dict[tuple[str, bool], list[tuple[float, float]]]:
    """Return the (rfb, pwb) points of each (strategy, distinct), in the order of `entries`."""
    curves: dict[tuple[str, bool], list[tuple[float, float]]] = {}
    for entry in entries:
        key = entry["settings"]["strategy"], entry["settings"]["distinct"]
        curves.setdefault(key, []).append((entry["scores"]["rfb"], entry["scores"]["pwb"]))
    return curves


def interpolate_pwb(min_rfb: float, curve: Sequence[tuple[float, float]]) -> float | None:
    """Return the lowest pwb with rfb >= `min_rfb` on the polyline through `curve`'s points."""
    candidates = [pwb for rfb, pwb in curve if rfb >= min_rfb]
    for (rfb0, pwb0), (rfb1, pwb1) in map(sorted, pairwise(curve)):
        if rfb0 < min_rfb < rfb1:
            candidates.append(float(np.interp(min_rfb, (rfb0, rfb1), (pwb0, pwb1))))
    return min(candidates, default=None)


def read_hypotheses(entry: Entry) -> list[list[str]]:
    lines = list(read_lines(entry["output"]))
    nbest = entry["settings"]["nbest"]
    return [lines[start : start + nbest] for start in range(0, len(lines), nbest)]


def score_by_length(
    entries: Sequence[Entry], sources: Sequence[str], references: Sequence[str]
) -> list[Entry]:
    """Return each system's scores in buckets of source length."""
    lengths = np.array([count_words(source) for source in sources])
    buckets = np.digitize(lengths, np.quantile(lengths, _LENGTH_QUANTILES), right=True)
    bucket_scores = []
    for entry in entries:
        translations = read_hypotheses(entry)
        for bucket in np.unique(buckets):
            rows = np.flatnonzero(buckets == bucket).tolist()
            scorer = Scorer([references[row] for row in rows], metrics=(), resamples=0)
            scores = scorer.score([translations[row] for row in rows])
            bucket_scores.append(
                {
                    "name": entry["name"],
                    "words": "-".join(map(str, sorted({min(lengths[rows]), max(lengths[rows])}))),
                    "sentences": len(rows),
                    **{name: round(getattr(scores, name), 2) for name in _METRICS},
                }
            )
    return bucket_scores


def format_examples(
    entries: Sequence[Entry], sources: Sequence[str], references: Sequence[str]
) -> str:
    """Format the hypotheses for the first sentences, which avoids selection bias."""
    translations = {entry["name"]: read_hypotheses(entry) for entry in entries}
    lines = []
    for row in range(min(_EXAMPLE_COUNT, len(sources))):
        lines += [f"source: {sources[row]}", f"reference: {references[row]}"]
        for name, hypotheses in translations.items():
            lines += [name, *(f"    {text}" for text in hypotheses[row])]
        lines.append("")
    return "\n".join(lines)


def get_style(strategy: str) -> dict[str, Any]:
    return {"color": _COLORS[strategy], "marker": _MARKERS[strategy], "label": LABELS[strategy]}


def plot_curves(entries: Sequence[Entry]) -> None:
    with open_figure(Path("curves.png"), 9.5, 4.6) as figure:
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        for (strategy, distinct), curve in group_curves(entries).items():
            for axes in panels if strategy in _ALWAYS_DISTINCT else [panels[int(distinct)]]:
                rfb, pwb = zip(*curve, strict=True)
                size = 11 if strategy == "beam" else 4
                zorder = 3 if strategy == "beam" else 2
                axes.plot(pwb, rfb, markersize=size, zorder=zorder, **get_style(strategy))
        for axes, title in zip(panels, ("repeats allowed", "all outputs differ"), strict=True):
            axes.set(title=title, xlabel="pwb: lower is more diverse")
            axes.grid(alpha=0.3)
        panels[0].set(ylabel="rfb: higher is better")
        panels[0].legend(loc="lower right")


def plot_lengths(featured: Sequence[Entry], lengths: Sequence[Entry]) -> None:
    with open_figure(Path("lengths.png"), 9.5, 3.2) as figure:
        panels = figure.subplots(1, len(_METRICS))
        for axes, (metric, title) in zip(panels, _METRICS.items(), strict=True):
            for entry in featured:
                rows = [row for row in lengths if row["name"] == entry["name"]]
                points = [row["words"] for row in rows], [row[metric] for row in rows]
                axes.plot(*points, markersize=4, **get_style(entry["settings"]["strategy"]))
            axes.set(title=title, xlabel="source words")
            axes.tick_params("x", labelsize=8)
            axes.grid(alpha=0.3)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)


def main(source: str, reference: str) -> None:
    entries = json.loads(Path("results.json").read_bytes())
    sources = list(read_lines(source))
    references = list(read_lines(reference))
    featured = [entry for entry in entries if entry["settings"]["featured"]]
    mbr_entry = next(entry for entry in featured if entry["settings"]["strategy"] == "mbr")
    rfb = mbr_entry["scores"]["rfb"]
    rows = [
        [LABELS[strategy] + (", --distinct" if distinct else ""), interpolate_pwb(rfb, curve)]
        for (strategy, distinct), curve in group_curves(entries).items()
    ]
    headers = [f"with an rfb of at least {rfb:.2f}", "lowest pwb"]
    print("\n" + tabulate(rows, headers, floatfmt=".1f", missingval="not reached"))

    lengths = score_by_length(featured, sources, references)
    print("\n" + tabulate(lengths, "keys", floatfmt=".2f"))
    write_json(Path("lengths.json"), lengths)
    Path("examples.txt").write_text(
        format_examples(featured, sources, references), encoding="utf-8"
    )
    plot_curves(entries)
    plot_lengths(featured, lengths)
    print(f"\nSee curves.png, lengths.png and examples.txt in {Path.cwd()}", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("reference")
    try:
        main(**vars(parser.parse_args()))
    except (UserError, OSError) as error:
        sys.exit(f"diversity: error: {error}")
