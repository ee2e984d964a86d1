"""The report's tables, as plain text that each output format escapes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairseq_ext.metrics.table import QUALITY_HEADINGS
from fairseq_ext.report.comparison import Comparison
from fairseq_ext.report.runs import CONVERGENCE_TOLERANCE, Run
from fairseq_ext.report.scoring import RANDOMIZATION_TRIALS, Difference, average_over_pairs
from fairseq_ext.report.systems import System, find_config_differences

MISSING = "–"
SIGNIFICANCE_LEVEL = 0.05

_METRIC_HEADERS = QUALITY_HEADINGS | {
    "precision": "word precision",
    "recall": "word recall",
    "f1": "word F1",
    "length_ratio": "length ratio",
    "repeated_2": "% repeated bigrams",
    "rfb": "reference BLEU",
    "pwb": "pairwise BLEU",
}
_MEAN_NOTE = "Mean ± standard deviation over seeds."
_LENGTH_NOTE = "The length ratio is output length over reference length."

Differences = dict[tuple[System, System], dict[str, Difference]]  # by (system, baseline) and metric


@dataclass
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    note: str = ""
    text_columns: int = 1  # The remaining columns are numeric and right-aligned.
    key_columns: int = 1  # These identify a row, and are repeated if the table is split.


def build_scores_table(comparison: Comparison) -> Table:
    """Tabulate the systems that are scored on all language pairs, with their means over them."""
    results = {system: comparison.get_results(system) for system in comparison.scored_systems}
    results = {system: r for system, r in results.items() if len(r) == len(comparison.by_pair)}
    metrics = [x for x in _METRIC_HEADERS if any(r[0].get_values(x) for r in results.values())]
    rows = []
    for system, by_pair in results.items():
        cells = [_format_score(metric, average_over_pairs(by_pair, metric)) for metric in metrics]
        rows.append([system.label, _format_seed_count(len(by_pair[0].scores), system), *cells])
    notes = [_MEAN_NOTE, _LENGTH_NOTE]
    if len(comparison.by_pair) > 1:
        notes.insert(0, "Each score is the unweighted mean over the language pairs.")
    headers = ["system", "seeds", *(_METRIC_HEADERS[metric] for metric in metrics)]
    return Table("Scores", headers, rows, " ".join([*notes, *_format_signatures(comparison)]))


def _format_signatures(comparison: Comparison) -> list[str]:
    """Return sacreBLEU's signatures, naming the language pairs of one that only some pairs have."""
    pair_names = defaultdict(list)
    for pair in comparison.by_pair:
        for metric, signature in pair.signatures.items():
            pair_names[_METRIC_HEADERS[metric], signature].append(pair.name)
    texts = []
    for (header, signature), names in pair_names.items():
        scope = "" if len(names) == len(comparison.by_pair) else f" of {', '.join(names)}"
        texts.append(f"{header}{scope}: {signature}.")
    return texts


def build_pairs_table(comparison: Comparison) -> Table:
    """Tabulate each metric by language pair. It has no rows unless there are several pairs."""
    pairs = comparison.by_pair
    rows = []
    for metric in [*comparison.metrics, "length_ratio"] if len(pairs) > 1 else []:
        for system in comparison.scored_systems:
            results = comparison.get_results(system)
            mean = average_over_pairs(results, metric) if len(results) == len(pairs) else []
            values = [
                p.results[system].get_values(metric) if system in p.results else [] for p in pairs
            ]
            cells = [_format_score(metric, seeds) for seeds in (mean, *values)]
            rows.append([system.label, _METRIC_HEADERS[metric], *cells])
    headers = ["system", "metric", "mean", *(pair.name for pair in pairs)]
    note = f"{_MEAN_NOTE} The mean over pairs is unweighted. {_LENGTH_NOTE}"
    return Table("Scores by language pair", headers, rows, note, text_columns=2, key_columns=2)


def compute_differences(comparison: Comparison) -> Differences:
    """Test each system against its baseline, if the two share a language pair."""
    differences = {pair: comparison.compare_systems(*pair) for pair in comparison.baselines.items()}
    return {pair: by_metric for pair, by_metric in differences.items() if by_metric}


def build_verdict_table(comparison: Comparison, differences: Differences) -> Table:
    """Tabulate each system's difference from its baseline in the primary metric."""
    metric = comparison.primary_metric
    seed_tests = [by_metric[metric].p_seeds is not None for by_metric in differences.values()]
    is_multilingual = len(comparison.by_pair) > 1
    baseline_labels = {baseline.label for _, baseline in differences}
    rows = []
    for (system, baseline), by_metric in differences.items():
        row = [system.label, baseline.label] if len(baseline_labels) > 1 else [system.label]
        row.append(_format_verdict(system, metric, by_metric[metric]))
        if is_multilingual:
            row.append(str(len(comparison.find_common_pairs(system, baseline))))
        rows.append(row + _format_difference(by_metric[metric], any(seed_tests)))
    title = "Differences from the baseline"
    if len(baseline_labels) == 1:
        title += f": {baseline_labels.pop()}"
        headers = ["system", "verdict"]
    else:
        headers = ["system", "baseline", "verdict"]
    text_columns = len(headers)
    notes = [
        "A p-value is the probability of a difference this large if the systems were equally good.",
        f"The one over sentences is from {RANDOMIZATION_TRIALS:,} trials of paired randomisation.",
    ]
    if is_multilingual:
        headers.append("language pairs")
        notes.insert(0, "The difference is in the mean over the pairs that both systems translate.")
    headers += [f"{_METRIC_HEADERS[metric]} difference", *_list_p_value_headers(any(seed_tests))]
    if any(seed_tests):
        notes.append("The one over seeds is from Welch's t-test.")
    notes.append(f"Better and worse need each p-value to be below {SIGNIFICANCE_LEVEL}.")
    if not all(seed_tests):
        notes.append("With one seed on either side, a difference may be due to the seed.")
    notes.append("No p-value is corrected for multiple comparisons.")
    return Table(title, headers, rows, " ".join(notes), text_columns)


def build_other_metrics_table(comparison: Comparison, differences: Differences) -> Table:
    """Tabulate the differences in every metric but the primary one."""
    items = [
        (system, metric, difference)
        for (system, _), by_metric in differences.items()
        for metric, difference in by_metric.items()
        if metric != comparison.primary_metric
    ]
    has_seed_test = any(difference.p_seeds is not None for *_, difference in items)
    rows = [
        [system.label, _METRIC_HEADERS[metric], *_format_difference(difference, has_seed_test)]
        for system, metric, difference in items
    ]
    headers = ["system", "metric", "difference", *_list_p_value_headers(has_seed_test)]
    return Table("Differences in the other metrics", headers, rows, text_columns=2, key_columns=2)


def _list_p_value_headers(has_seed_test: bool) -> list[str]:
    headers = ["p-value over sentences"]
    return [*headers, "p-value over seeds"] if has_seed_test else headers


def _format_difference(difference: Difference, has_seed_test: bool) -> list[str]:
    cells = [f"{difference.delta:+.2f}", _format_p_value(difference.p_sentences)]
    return [*cells, _format_p_value(difference.p_seeds)] if has_seed_test else cells


def build_length_table(comparison: Comparison, buckets: dict[str, np.ndarray], side: str) -> Table:
    """Tabulate the primary metric on each bucket of the first language pair's sentence indices.

    `side` is "source" or "reference".
    """
    metric = comparison.primary_metric
    pair = comparison.by_pair[0]
    rows = [
        [system.label, *(_format_mean(result.score_subset(metric, x)) for x in buckets.values())]
        for system, result in pair.results.items()
    ]
    rows.append(["sentences", *(f"{len(bucket):,}" for bucket in buckets.values())])
    title = f"{_METRIC_HEADERS[metric]} by {side} length"
    if len(comparison.by_pair) > 1:
        title += f", {pair.name}"
    note = f"{_MEAN_NOTE} Length is in words, or in characters of a script without spaces."
    return Table(title, ["system", *buckets], rows, note)


def build_config_table(comparison: Comparison) -> Table:
    systems = [system for system in comparison.systems if not system.trials[0].model_path]
    differences = find_config_differences(systems)
    names = [system.name for system in systems]
    headers = ["key", *names]
    rows = [[key, *map(_format_config_value, values)] for key, values in differences.items()]
    if rows and len(names) > max(len(rows), 6):  # Transpose the table of a wide sweep.
        headers, *rows = map(list, zip(["system", *names], *rows, strict=True))
    note = f"{MISSING} is off or not set."
    return Table("Config differences", headers, rows, note, text_columns=len(headers))


def build_training_table(comparison: Comparison) -> Table:
    systems = comparison.trained_systems
    # The loss of a language model or of the reverse direction is no target for the others.
    pairs = set(comparison.language_pairs)
    comparable = [system for system in systems if pairs <= set(system.runs[0].pairs)]
    metric = comparison.primary_metric
    if not any(metric in run.valid for system in systems for run in system.runs):
        metric = "bleu"
    targets = comparison.options.target_loss or _find_common_nll(comparable)
    rows = []
    for system in systems:
        runs = system.runs
        nll_curves = [run.nll_curve for run in runs if run.nll_curve]
        score_curves = filter(None, (run.get_finite_curve(metric) for run in runs))
        converged = filter(None, (run.find_near_best(CONVERGENCE_TOLERANCE) for run in runs))
        rows.append(
            [
                system.label,
                _format_seed_count(len(runs), system),
                _format_mean([run.history.updates for run in runs], 0),
                _format_mean([run.history.seconds / 60 for run in runs], 1),
                _format_mean([min(point.value for point in curve) for curve in nll_curves], 3),
                _format_mean([max(point.value for point in curve) for curve in score_curves]),
                _format_mean([points[0].update for points in converged], 0),
                *(cell for target in targets for cell in _format_time_to_nll(runs, target)),
            ]
        )
    headers = [
        "system",
        "seeds",
        "updates",
        "minutes",
        "best NLL",
        f"best {_METRIC_HEADERS[metric]}",
    ]
    headers += ["updates to converge"]
    headers += [
        f"{unit} to NLL {target:g}" for target in targets for unit in ("updates", "minutes")
    ]
    note = (
        f"{_MEAN_NOTE} All scores are on the validation split. NLL is the negative "
        "log-likelihood in bits a token: the log's nll_loss, or its loss where the criterion logs "
        "no other. It counts as reached at the first validation at or below it. A run has "
        f"converged at its first validation score within {CONVERGENCE_TOLERANCE:.0%} of its best. "
        "Minutes include validation."
    )
    fingerprints = (run.data.get("vocabulary", {}) for system in systems for run in system.runs)
    if len({fingerprint.get("target vocabulary") for fingerprint in fingerprints}) > 1:
        note += " These runs have different target vocabularies, so their NLLs do not compare."
    return Table("Training", headers, rows, note)


def build_runs_table(comparison: Comparison) -> Table:
    rows = []
    software_ids: dict[str, int] = {}
    for run in dict.fromkeys(trial.run for trial in comparison.trials if trial.run):
        start = run.history.start
        device = start.get("device", MISSING)
        if start.get("processes", 1) > 1:
            device = f"{start['processes']} × {device}"
        versions = ", ".join(map(" ".join, start.get("versions", {}).items()))
        if versions:
            software_ids.setdefault(versions, len(software_ids) + 1)
        rows.append(
            [
                run.name,
                run.status,
                start.get("date", MISSING)[:10],
                device,
                run.data.get("fingerprint", MISSING),
                str(software_ids.get(versions, MISSING)),
                _format_config_value(run.config.get("common.seed")),
                f"{start['parameters']:,}" if "parameters" in start else MISSING,
                f"{run.history.updates:,}",
            ]
        )
    headers = [
        "run",
        "state",
        "last start",
        "device",
        "data fingerprint",
        "software",
        "seed",
        "parameters",
    ]
    note = " ".join(f"Software {number}: {versions}." for versions, number in software_ids.items())
    return Table("Runs", [*headers, "updates"], rows, note, text_columns=5)


def _find_common_nll(systems: Sequence[System]) -> list[float]:
    """Return the lowest NLL that every finished run reaches, or [] if no run logged one."""
    runs = [run for system in systems for run in system.runs if run.nll_curve]
    runs = [run for run in runs if run.finished] or runs
    minima = [min(point.value for point in run.nll_curve) for run in runs]
    return [math.ceil(round(max(minima) * 100, 6)) / 100] if minima else []


def _format_time_to_nll(runs: Sequence[Run], target: float) -> list[str]:
    """Return the cells for the updates and the minutes until the NLL first reaches `target`."""
    first_points = (next((p for p in run.nll_curve if p.value <= target), None) for run in runs)
    reached = list(filter(None, first_points))
    if not reached:
        return ["not reached" if any(run.nll_curve for run in runs) else MISSING, MISSING]
    suffix = f" ({len(reached)} of {len(runs)})" if len(reached) < len(runs) else ""
    updates = _format_mean([point.update for point in reached], 0)
    minutes = _format_mean([point.seconds / 60 for point in reached], 1)
    return [updates + suffix, minutes + suffix]


def _format_verdict(system: System, metric: str, difference: Difference) -> str:
    # If every best checkpoint is the initial one, the score is not due to the method.
    best_updates = [{point.update for point in run.find_near_best(0)} for run in system.runs]
    if best_updates and all(updates == {0} for updates in best_updates):
        return "no improvement"
    if max(difference.p_sentences, difference.p_seeds or 0) >= SIGNIFICANCE_LEVEL:
        return "no clear difference"
    gain = -difference.delta if metric == "ter" else difference.delta
    return "better" if gain > 0 else "worse"


def _format_score(metric: str, values: Sequence[float]) -> str:
    return _format_mean(values, 3 if metric == "length_ratio" else 2)


def _format_mean(values: Sequence[float], digits: int = 2) -> str:
    if not values:
        return MISSING
    mean = f"{statistics.fmean(values):,.{digits}f}"
    return mean if len(values) == 1 else f"{mean} ± {statistics.stdev(values):,.{digits}f}"


def _format_p_value(value: float | None) -> str:
    if value is None:
        return MISSING
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def _format_seed_count(count: int, system: System) -> str:
    return str(count) if count == len(system.trials) else f"{count} of {len(system.trials)}"


def _format_config_value(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_config_value, value))
    if value is None:
        return MISSING
    return "true" if value is True else str(value)
