"""Example sentences: the largest differences between two systems, and attention maps."""

import re
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from fairseq_ext.corpus.words import is_unspaced
from fairseq_ext.errors import UserError
from fairseq_ext.report.comparison import Comparison
from fairseq_ext.report.scoring import SystemResult, count_words
from fairseq_ext.report.systems import System

MAX_ATTENTION_SYSTEMS = 8

_READABLE_WORD_COUNTS = range(4, 21)  # of the default sentence for attention maps

Diff = list[tuple[str, bool]]  # spans of text, and whether the other translation lacks each


@dataclass
class Example:
    line: int
    gain: float
    source: str | None
    reference: str
    baseline: Diff
    system: Diff


@dataclass
class AttentionMaps:
    """One sentence's (translation, SVG image) or error message, by system label."""

    line: int
    source: str
    images: dict[str, tuple[str, bytes]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def select_examples(comparison: Comparison) -> dict[tuple[System, System], list[Example]]:
    """Return the largest changes in chrF on the first language pair, by (system, baseline)."""
    if not (comparison.by_pair and comparison.options.examples):
        return {}
    eval_set = comparison.by_pair[0].eval_set
    examples: dict[tuple[System, System], list[Example]] = {}
    for pair, (system, baseline) in _get_compared_results(comparison).items():
        examples[pair] = []
        for index, gain in system.find_largest_changes(baseline, comparison.options.examples):
            source = eval_set.sources[index] if eval_set.sources else None
            reference = eval_set.references[0][index]
            diffs = _diff_words(
                baseline.get_typical_output(index), system.get_typical_output(index)
            )
            examples[pair].append(Example(index + 1, gain, source, reference, *diffs))
    return examples


def _get_compared_results(
    comparison: Comparison,
) -> dict[tuple[System, System], tuple[SystemResult, SystemResult]]:
    """Return the results of each (system, baseline) that both translate the first language pair."""
    results = comparison.by_pair[0].results
    return {
        (system, baseline): (results[system], results[baseline])
        for system, baseline in comparison.baselines.items()
        if system in results and baseline in results
    }


def _diff_words(first: str, second: str) -> tuple[Diff, Diff]:
    pattern = r"." if is_unspaced(first + second) else r"\s*(?:\w+|\S)"
    a = re.findall(pattern, first)
    b = re.findall(pattern, second)
    edits = SequenceMatcher(None, list(map(str.strip, a)), list(map(str.strip, b))).get_opcodes()
    return (
        [("".join(a[i:j]), kind != "equal") for kind, i, j, _, _ in edits if j > i],
        [("".join(b[i:j]), kind != "equal") for kind, _, _, i, j in edits if j > i],
    )


def plot_attention_maps(comparison: Comparison) -> list[AttentionMaps]:
    """Plot the attention of each system's first seed that still has a checkpoint."""
    sources = comparison.by_pair[0].eval_set.sources if comparison.by_pair else None
    labeled_trials = [(t.name, t) for t in comparison.trials if t.model_path]
    for system in comparison.trained_systems:
        for trial in system.included_trials:
            if trial.run and trial.run.checkpoint and trial.run.languages:
                labeled_trials.append((system.label, trial))
                break
    if not (sources and labeled_trials):
        return []
    lines = dict.fromkeys(comparison.options.sentence) or [_choose_line(comparison, sources)]
    sentences = [AttentionMaps(line, sources[line - 1]) for line in lines]
    for label, trial in labeled_trials[:MAX_ATTENTION_SYSTEMS]:
        translator = None
        for maps in sentences:
            try:
                translator = translator or comparison.by_pair[0].build_translator(trial)
                maps.images[label] = translator.plot_attention(maps.line - 1)
            except UserError as error:
                maps.errors[label] = str(error)
    return sentences


def _choose_line(comparison: Comparison, sources: list[str]) -> int:
    """Return the line number of a short sentence, preferably one on which two systems differ."""
    indices = list(range(len(sources)))
    if results := list(_get_compared_results(comparison).values()):
        system, baseline = results[0]
        indices = [index for index, _ in system.find_largest_changes(baseline, 50)] + indices
    word_counts = count_words(sources)
    return 1 + next((index for index in indices if word_counts[index] in _READABLE_WORD_COUNTS), 0)
