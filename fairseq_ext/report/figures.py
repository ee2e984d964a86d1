"""The report's plots. Their legend is in the HTML page, where a long name can wrap."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from fairseq_ext.metrics.table import QUALITY_HEADINGS
from fairseq_ext.metrics.validation import VALIDATION_METRICS, get_base_metric
from fairseq_ext.report.runs import Point, Run
from fairseq_ext.report.scoring import SystemResult
from fairseq_ext.report.systems import System
from fairseq_ext.utils.plotting import open_figure

MAX_PANELS = 24

# Throughput, sizes, counters, and values derived from another curve.
_OMITTED_METRICS = re.compile(r"wps|ups|wpb|bsz|num_updates|(train_)?wall|gb_free|ppl|best_.*")
_LOSS_TITLES = "valid nll_loss", "train nll_loss", "valid loss", "train loss"
_LAST_TITLES = "train lr", "train gnorm", "train clip"
_MAX_MARKERS = 40

Colors = dict[str, str]  # by system name
Line = tuple[list[Point], str, str, bool]  # points, label, color, whether the run finished


@dataclass
class Plot:
    title: str
    draw: Callable[[Axes], None]

    @property
    def name(self) -> str:
        """The file stem that selects this plot in --figure."""
        return re.sub(r"[^\w+]+", "-", self.title.lower())

    def to_svg(self, width: float = 3.9) -> bytes:
        with open_figure(svg := BytesIO(), width, 2.7) as figure:
            # Fixed margins align the panels; automatic layout would double the drawing time.
            figure.set_layout_engine(None)
            self.draw(figure.add_axes((0.65 / width, 0.17, 1 - 0.85 / width, 0.77)))
        return svg.getvalue()

    def save(self, path: Path) -> None:
        """Write the plot as a standalone figure with a legend."""
        with open_figure(path, 7.5, 3.6) as figure:
            self.draw(axes := figure.subplots())
            axes.set_ylabel(axes.get_ylabel() or self.title.removesuffix(" by time"))
            # Pass the labels explicitly, or matplotlib skips one that begins with an underscore.
            lines = {str(line.get_label()): line for line in reversed(axes.lines)}
            labels = list(dict.fromkeys(str(line.get_label()) for line in axes.lines))
            figure.legend([lines[label] for label in labels], labels, loc="outside right upper")


def assign_colors(systems: Sequence[System]) -> Colors:
    tab20 = [to_hex(colormaps["tab20"](index)) for index in range(20)]
    dark_then_light = tab20[0::2] + tab20[1::2]
    return dict(zip(dict.fromkeys(system.name for system in systems), cycle(dark_then_light)))


def plot_learning_curves(
    systems: Sequence[System], colors: Colors, primary_metric: str
) -> list[tuple[Plot, Plot]]:
    """Return plots by update and by time for each logged metric, with a line for each run.

    The plot of `primary_metric` comes first, and it alone is also plotted for each language pair.
    """
    lines: dict[str, list[Line]] = defaultdict(list)
    for system in systems:
        for run in dict.fromkeys(trial.run for trial in system.trials if trial.run):
            for title, points in _get_titled_curves(run).items():
                lines[title].append((points, system.label, colors[system.name], run.finished))
    score_titles = [f"valid {metric}" for metric in VALIDATION_METRICS]
    pair_titles = [title for title in lines if get_base_metric(title) in VALIDATION_METRICS]
    first_titles = f"valid {primary_metric}", *_LOSS_TITLES, *score_titles
    other_titles = [title for title in lines if title not in (*pair_titles, *_LAST_TITLES)]
    primary_pair_titles = [x for x in pair_titles if get_base_metric(x) == primary_metric]
    titles = dict.fromkeys([*first_titles, *other_titles, *primary_pair_titles, *_LAST_TITLES])
    return [
        (
            Plot(title, partial(_draw_curves, lines=lines[title], by_time=False)),
            Plot(f"{title} by time", partial(_draw_curves, lines=lines[title], by_time=True)),
        )
        for title in titles
        if title in lines
    ][:MAX_PANELS]


def _get_titled_curves(run: Run) -> dict[str, list[Point]]:
    curves_by_split = {"valid": run.valid, "train": run.train}
    curves_by_split |= {split: run.history.get_curves(split) for split in run.valid_splits[1:]}
    return {
        f"{split} {metric}": points
        for split, curves in curves_by_split.items()
        for metric, points in curves.items()
        if not _OMITTED_METRICS.fullmatch(metric)
    }


def _draw_curves(axes: Axes, lines: Sequence[Line], by_time: bool) -> None:
    max_seconds = max(points[-1].seconds for points, *_ in lines)
    unit, unit_seconds = ("hours", 3600) if max_seconds > 3 * 3600 else ("minutes", 60)
    for points, label, color, finished in lines:
        updates, seconds, values = np.array(points).T
        marker = "." if len(points) <= _MAX_MARKERS else ""
        x = seconds / unit_seconds if by_time else updates
        axes.plot(x, values, marker + ("-" if finished else "--"), color=color, label=label, lw=1.3)
    axes.set_xlabel(unit if by_time else "updates")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=not by_time, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,g}" if by_time else "{x:,.0f}")
    axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.grid(color="0.92")


def plot_score_by_length(
    results: dict[System, SystemResult],
    metric: str,
    buckets: dict[str, np.ndarray],
    side: str,
    colors: Colors,
) -> Plot:
    """Plot the mean and standard deviation of `metric` on each bucket of sentence indices."""
    heading = QUALITY_HEADINGS[metric]

    def draw(axes: Axes) -> None:
        for system, result in results.items():
            scores = np.array(
                [result.score_subset(metric, indices) for indices in buckets.values()]
            )
            mean = scores.mean(1)
            color = colors[system.name]
            style = ".-" if system.finished else ".--"
            axes.plot(list(buckets), mean, style, color=color, label=system.label, lw=1.3)
            if scores.shape[1] > 1:
                std = scores.std(1, ddof=1)
                axes.vlines(list(buckets), mean - std, mean + std, color, lw=1)
        axes.set(xlabel=f"{side} length", ylabel=heading)
        axes.grid(color="0.92")

    return Plot(f"{heading} by length", draw)
