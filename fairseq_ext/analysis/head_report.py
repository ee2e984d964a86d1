"""Plain-text tables and plots of the head analyses."""

import math
from collections.abc import Sequence
from io import BytesIO
from itertools import pairwise
from pathlib import Path

import numpy as np
from tabulate import tabulate

from fairseq_ext.analysis.attention import AttentionMap, SteeringResult
from fairseq_ext.analysis.head_study import RANK_BINS, CandidateStats, StudyResult
lazy from fairseq_ext.utils.plotting import open_figure

_RANK_LABELS = [
    *(str(low) if high == low + 1 else f"{low}-{high - 1}" for low, high in pairwise(RANK_BINS)),
    f"{RANK_BINS[-1]}+",
]
_CELL_INCHES = 0.17  # for each token, unless the panel would exceed its maximum size
_MAX_PANEL_INCHES = 10
_MAX_LABEL_LENGTH = 16
_MAX_COLUMNS = 4


def format_study(result: StudyResult) -> str:
    candidates = {f"head {index}": head.candidates for index, head in enumerate(result.heads)}
    candidates |= {"all heads": result.all_heads, "any word": result.any_word}
    rank_table = tabulate(
        [[name, *_to_percentages(c), c.median_rank, c.nll] for name, c in candidates.items()],
        ["candidates' rank, %", *_RANK_LABELS, "median", "NLL"],
        floatfmt=[".1f"] * (len(_RANK_LABELS) + 2) + [".2f"],
        missingval="-",
    )
    rows = []
    for index, head in enumerate(result.heads):
        fractions = head.on_word, head.first, head.first_if_forced, head.changes_if_forced
        rows.append([f"head {index}", *(None if x is None else 100 * x for x in fractions)])
    headers = ["%", "on a word", "candidate first", "first if forced", "forcing changes the token"]
    agreement = [100 * fraction for fraction in result.agreement]
    blocks = [
        f"{result.sentences:,} sentences, {result.steps:,} steps. A head's candidate is the "
        "source word that it points at, translated alone.",
        rank_table,
        _format_series("next token of rank", "NLL", result.nll_by_rank, ".2f"),
        tabulate(rows, headers, floatfmt=".1f", missingval="-"),
        _format_series("--sampling-heads-k", "steps sampled, %", agreement, ".1f"),
    ]
    return "\n\n".join(blocks)


def format_steering(
    text: str, prefix: str, unforced: str, results: Sequence[SteeringResult]
) -> str:
    """Tabulate each head's result for the source `text`, below its `unforced` translation."""
    context = [["source", text], ["prefix", prefix], ["unforced", unforced]]
    header = tabulate([row for row in context if row[1]], tablefmt="plain", disable_numparse=True)
    rows = []
    for result in results:
        attended = f"{result.attends_to} {result.weight:.2f}"
        predicted = f"{result.next_token} {result.probability:.2f}"
        rows.append([result.head, attended, predicted, result.translation])
    columns = ["head", "attends to", "next token", "translation when forced"]
    return f"{header}\n\n{tabulate(rows, columns, disable_numparse=True)}"


def plot_ranks(result: StudyResult, path: Path) -> None:
    x = np.arange(len(_RANK_LABELS))
    with open_figure(path, 7.5, 3) as figure:
        axes = figure.subplots()
        axes.bar(x - 0.2, _to_percentages(result.all_heads), 0.4, label="the heads' words")
        axes.bar(
            x + 0.2, _to_percentages(result.any_word), 0.4, color="0.7", label="any source word"
        )
        axes.set_xticks(x, _RANK_LABELS)
        axes.set(xlabel="rank of the word's translation among the next tokens", ylabel="%")
        axes.legend()


def plot_nll(result: StudyResult, path: Path) -> None:
    by_head = [head.candidates.nll or 0 for head in result.heads]
    with open_figure(path, 7.5, 3) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        left.bar(list(map(str, range(len(by_head)))), by_head)
        left.set(xlabel="the word that this head points at", ylabel="mean NLL, nats")
        if result.any_word.nll is not None:
            left.axhline(result.any_word.nll, color="0.4", ls="--", label="any source word")
            figure.legend(loc="outside upper left")
        ranks = list(map(str, range(1, len(result.nll_by_rank) + 1)))
        right.bar(ranks, result.nll_by_rank, color="0.7")
        right.set(xlabel="the next token of this rank")


def plot_attention(attention: AttentionMap, path: Path | BytesIO) -> None:
    """Plot a heat map for each head, with target tokens as rows and source tokens as columns."""
    head_count, height, width = np.shape(attention.weights)
    columns = min(head_count, _MAX_COLUMNS)
    rows = math.ceil(head_count / columns)
    cell = min(_CELL_INCHES, _MAX_PANEL_INCHES / max(height, width))
    font_size = max(1, 8 * cell / _CELL_INCHES)
    source = list(map(_truncate_label, attention.source))
    target = list(map(_truncate_label, attention.target))
    inches = columns * (cell * width + 0.15) + 2, rows * (cell * height + 0.35) + 1.2
    with open_figure(path, *inches) as figure:
        panels = [figure.add_subplot(rows, columns, head + 1) for head in range(head_count)]
        for head, axes in enumerate(panels):
            weights = attention.weights[head]
            image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=1, aspect="auto")
            axes.set(title=f"head {head}" if head_count > 1 else "", xticks=[], yticks=[])
            axes.spines[:].set(visible=True, color="0.7")
            if head + columns >= head_count:
                axes.set_xticks(range(width), source, rotation=90, fontsize=font_size)
            if head % columns == 0:
                axes.set_yticks(range(height), target, fontsize=font_size)
        figure.colorbar(image, ax=panels, shrink=0.5, aspect=30, pad=0.01)


def _to_percentages(candidates: CandidateStats) -> list[float]:
    return [100 * count / max(candidates.count, 1) for count in candidates.ranks]


def _format_series(heading: str, name: str, values: Sequence[float], float_format: str) -> str:
    headers = [heading, *map(str, range(1, len(values) + 1))]
    return tabulate([[name, *values]], headers, floatfmt=float_format)


def _truncate_label(label: str) -> str:
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[:_MAX_LABEL_LENGTH]}…"
