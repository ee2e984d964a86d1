"""Assemble a report, and render it as HTML, Markdown and LaTeX with every value escaped."""

import base64
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from tabulate import tabulate

import fairseq_ext.utils.plotting  # noqa: F401  First, so that a missing extra is a UserError.
from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag
from fairseq_ext.report import examples, figures, tables
from fairseq_ext.report.comparison import Comparison
from fairseq_ext.report.layout import split_for_wrapping, split_table
from fairseq_ext.report.options import ReportOptions
from fairseq_ext.report.scoring import bucket_by_length, count_words
from fairseq_ext.report.systems import find_trials
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.utils.atomic_io import check_output_directory, write_atomically

FILE_NAMES = "report.html", "tables.md", "tables.tex"

_HEADER_COMMENT = b"Written by fairseq-ext report"  # near the top of each template
# Control characters, bidirectional overrides, and the surrogates of an undecodable file name.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# An underscore inside a word is literal. The last three alternatives would create a link.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|@|:(?=//)|(?<=www)\.")
_LATEX_LIGATURE = re.compile(r"([-',])(?=\1)")
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # A row's leading [ or * would be an argument of the preceding \\.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar\allowbreak{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "Δ": r"$\Delta$",
    "\ufffd": "?",
}


def write_reports(options: ReportOptions) -> dict[Path, str]:
    """Write a report for each test set, the second in the subdirectory `2`, and so on.

    Returns:
        The summary and main tables as plain text, by the path of each HTML page.
    """
    texts = {}
    output_files = [Path(name) for name in (*FILE_NAMES, *options.figure)]
    for number, trials in enumerate(find_trials(options), 1):
        directory = options.destdir if number == 1 else options.destdir / str(number)
        earlier_files = _list_earlier_files(directory, options.figure)
        check_output_directory(directory, "report", earlier_files, output_files=output_files)
        texts[directory / FILE_NAMES[0]] = _write_report(Comparison(options, trials), directory)
    return texts


def _write_report(comparison: Comparison, directory: Path) -> str:
    metric = comparison.primary_metric
    colors = figures.assign_colors([*comparison.systems, *comparison.trained_systems])
    curves = figures.plot_learning_curves(comparison.trained_systems, colors, metric)
    plots = {plot.name: plot for pair in curves for plot in pair}
    differences = tables.compute_differences(comparison)
    sections = {
        "scores": tables.build_scores_table(comparison),
        "pairs": tables.build_pairs_table(comparison),
        "significance": tables.build_verdict_table(comparison, differences),
        "other-metrics": tables.build_other_metrics_table(comparison, differences),
        "config": tables.build_config_table(comparison),
        "training": tables.build_training_table(comparison),
    }
    length_plot = None
    first_results = comparison.by_pair[0].results if comparison.by_pair else {}
    if first_results:
        eval_set = comparison.by_pair[0].eval_set
        side = "source" if eval_set.sources else "reference"
        indices = np.array(eval_set.scored_indices)
        lengths = count_words(eval_set.sources or eval_set.references[0])[indices]
        buckets = {name: indices[rows] for name, rows in bucket_by_length(lengths).items()}
        if len(buckets) > 1:
            sections["lengths"] = tables.build_length_table(comparison, buckets, side)
            length_plot = figures.plot_score_by_length(first_results, metric, buckets, side, colors)
            plots[length_plot.name] = length_plot
    sections["runs"] = tables.build_runs_table(comparison)
    sections = {name: table for name, table in sections.items() if table.rows}

    for name in comparison.options.figure:
        if Path(name).stem not in plots:
            choices = ", ".join(stem for stem in plots if not stem.endswith("-by-time"))
            raise UserError(f"--figure {name} is none of the plots; choose from: {choices}")
    summary = _format_summary(comparison)
    values = {
        "summary": summary,
        "notes": comparison.notes,
        "tables": sections,
        "colors": colors,
        "trained_systems": comparison.trained_systems,
        "scored_systems": list(first_results),
        "example_pair": comparison.by_pair[0].name if len(comparison.by_pair) > 1 else "",
        "curves": curves,
        "length_plot": length_plot,
        "examples": examples.select_examples(comparison),
        "attention": examples.plot_attention_maps(comparison),
    }
    texts = {name: _render_template(name, **values) for name in FILE_NAMES}
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        with write_atomically(directory / name) as file:
            file.write(text.encode())
    for name in comparison.options.figure:
        plots[Path(name).stem].save(directory / name)

    header = "\n".join(map(_replace_unprintable, [summary, *comparison.notes]))
    printed = filter(None, map(sections.get, ("training", "significance", "scores", "pairs")))
    return "\n\n".join([header, *map(_format_table, printed)])


def _list_earlier_files(directory: Path, figure_names: Sequence[str]) -> list[Path]:
    """Return the files of an earlier report in `directory`. Figures beside one count as its own."""
    names = []
    for name in FILE_NAMES:
        if (directory / name).is_file():
            with (directory / name).open("rb") as file:
                if _HEADER_COMMENT in file.read(200):
                    names.append(name)
    if names:
        names += figure_names
    return list(map(Path, names))


def _format_summary(comparison: Comparison) -> str:
    """Describe the systems, the evaluation set and the decoding options."""
    trials = comparison.trials
    text = _format_count(len(comparison.systems), "system")
    if runs := {trial.run for trial in trials if trial.run}:
        text += f" from {_format_count(len(runs), 'run')}"
    if not comparison.scored_systems:
        return f"{text}."
    pairs = comparison.by_pair
    sentence_count = _format_count(sum(len(pair.eval_set) for pair in pairs), "sentence")
    text += f", scored on {pairs[0].eval_set.name}: {sentence_count}"
    if len(pairs) > 1:
        text += f" in {len(pairs):,} language pairs"
    elif pairs[0].pair:
        text += f", {' to '.join(pairs[0].pair)}"
    text += "."
    if any(trial.entry for trial in trials):
        text += " A recipe's systems are scored on its own translations."
    if any(not system.trials[0].entry for system in comparison.scored_systems):
        defaults = SearchOptions()
        flags = [
            format_flag(name) if value is True else f"{format_flag(name)} {value}"
            for name, value in asdict(comparison.options.search or defaults).items()
            if name == "beam" or value != getattr(defaults, name)
        ]
        if (split_sentences := comparison.options.split_sentences) is not None:
            flags.append("--split-sentences" if split_sentences else "--no-split-sentences")
        text += f" Runs translate with their best checkpoint and {' '.join(flags)}."
        if not comparison.options.search and any(trial.model_path for trial in trials):
            text += " A model directory uses its generation.yaml, if it has one."
    return text


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _replace_unprintable(value: object) -> str:
    return _UNPRINTABLE.sub("\ufffd", str(value))


def escape_markdown(value: object) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _replace_unprintable(value))


def escape_latex(value: object) -> str:
    escaped = _replace_unprintable(value).translate(str.maketrans(_LATEX_ESCAPES))
    return _LATEX_LIGATURE.sub(r"\1{}", escaped).replace("–", "--")


def _format_table(
    table: tables.Table,
    style: str = "simple",
    escape: Callable[[object], str] = _replace_unprintable,
) -> str:
    """Return `table` with aligned columns, in tabulate's format `style`."""
    numeric_columns = len(table.headers) - table.text_columns
    return tabulate(
        [list(map(escape, row)) for row in table.rows],
        list(map(escape, table.headers)),
        style,
        colalign=["left"] * table.text_columns + ["right"] * numeric_columns,
        disable_numparse=True,
    )


def _render_template(name: str, **values: Any) -> str:
    """Render the template `name`, whose extension selects the escaping."""
    extension = name.rpartition(".")[2]
    escape = {"html": _replace_unprintable, "md": escape_markdown, "tex": escape_latex}[extension]
    environment = Environment(
        loader=PackageLoader("fairseq_ext.report"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        autoescape=extension == "html",
        finalize=lambda value: value if isinstance(value, Markup) else escape(value),
    )
    if extension == "tex":  # Braces are LaTeX syntax.
        environment.variable_start_string, environment.variable_end_string = "<<", ">>"
        environment.block_start_string, environment.block_end_string = "<%", "%>"
    environment.filters.update(
        svg=lambda data: f"data:image/svg+xml;base64,{base64.b64encode(data).decode()}",
        split_table=split_table,
        wrappable=lambda text: Markup("<wbr>").join(split_for_wrapping(_replace_unprintable(text))),
        pipe_table=lambda table: Markup(_format_table(table, "pipe", escape_markdown)),
        row=lambda cells: Markup(" & ".join(map(escape_latex, cells)) + r" \\"),
    )
    return environment.get_template(name).render(values)
