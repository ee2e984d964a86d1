"""Scores as plain-text tables."""

from collections.abc import Callable, Mapping, Sequence

from tabulate import tabulate

from fairseq_ext.metrics.scorer import Scores

QUALITY_HEADINGS = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "chrf++": "chrF++",
    "ter": "TER",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "length_ratio": "length",
    "repeated_2": "repeats",
}
_DIVERSITY = {
    "rfb": "rfb",
    "pwb": "pwb",
    "deq": "DEQ",
    "distinct_outputs": "different",
    "distinct_1": "distinct-1",
    "distinct_2": "distinct-2",
}
_HEADINGS = QUALITY_HEADINGS | _DIVERSITY

NamedScores = Sequence[tuple[str, Scores]]


def format_tables(
    systems: NamedScores, signatures: Mapping[str, str], with_deq: bool = False
) -> str:
    """Return tables of quality, diversity and p-values against the first of `systems`."""
    baseline, first = systems[0]
    is_nbest = first.pwb is not None
    hidden = {name for name in _HEADINGS if first.get_value(name) is None}
    if with_deq and is_nbest:
        hidden.remove("deq")
    if not is_nbest:
        hidden.add("distinct_outputs")

    def format_cell(scores: Scores, name: str) -> str:
        return "baseline" if name == "deq" and scores is first else _format_score(scores, name)

    title = "quality of the first output" if is_nbest else "quality"
    blocks = [
        _format_table(
            title, systems, [name for name in QUALITY_HEADINGS if name not in hidden], format_cell
        ),
        _format_table(
            "diversity", systems, [name for name in _DIVERSITY if name not in hidden], format_cell
        ),
    ]
    if len(systems) > 1 and (tested := list(systems[1][1].p_values)):
        blocks.append(_format_table(f"p against {baseline}", systems[1:], tested, _format_p_value))

    notes = []
    if first.intervals:
        notes.append("± is half of the 95% confidence interval.")
    if any(scores.p_values for _, scores in systems):
        notes.append("* marks p < 0.05 in a paired randomisation test.")
    if "deq" not in hidden and any(scores.deq is None for _, scores in systems[1:]):
        notes.append(
            "DEQ is undefined where rfb is not below the baseline's BLEU: no quality is lost."
        )
    width = max(len(_HEADINGS[name]) for name in signatures)
    notes += [f"{_HEADINGS[name]:<{width}}  {signature}" for name, signature in signatures.items()]
    return "\n\n".join([*blocks, "\n".join(notes)])


def _format_table(
    title: str,
    systems: NamedScores,
    names: Sequence[str],
    format_cell: Callable[[Scores, str], str],
) -> str:
    return tabulate(
        [[system, *(format_cell(scores, name) for name in names)] for system, scores in systems],
        headers=[title, *(_HEADINGS[name] for name in names)],
        colalign=["left", *["right"] * len(names)],
        disable_numparse=True,
    )


def _format_score(scores: Scores, name: str) -> str:
    value = scores.get_value(name)
    if value is None:
        return "undefined"
    if name in scores.intervals:
        low, high = scores.intervals[name]
        return f"{value:.2f} ± {(high - low) / 2:.2f}"
    return f"{value:.3f}" if name == "length_ratio" else f"{value:.2f}"


def _format_p_value(scores: Scores, name: str) -> str:
    value = scores.p_values[name]
    return f"{'* ' if value < 0.05 else ''}{value:.4f}"
