"""`Scorer` computes all metrics, for any number of systems on one test set."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF, TER

from fairseq_ext.errors import UserError
from fairseq_ext.metrics import diversity, quality
from fairseq_ext.metrics.ngrams import map_batches
from fairseq_ext.metrics.significance import (
    SEED,
    MetricStatistics,
    compute_confidence_intervals,
    compute_p_values,
)
from fairseq_ext.metrics.tokenizers import build_word_splitter, select_tokenizer

METRICS = ("bleu", "chrf", "chrf++", "ter")
DEFAULT_METRICS = ("bleu", "chrf", "ter")
RESAMPLES = 1000
TRIALS_PER_RESAMPLE = 10
_MAX_TER_WORDS = 2000

# One reference for each sentence, or several such lists. None and NaN mark a missing reference.
References = Sequence[str | None] | Sequence[Sequence[str | None]]
# For each sentence one string, or M strings with the best first.
Outputs = Sequence[str] | Sequence[Sequence[str]]


@dataclass(frozen=True, kw_only=True)
class Scores:
    """One system's results. None marks what was not asked for or is undefined."""

    # Of each sentence's first output.
    bleu: float
    chrf: float | None = None
    chrf_plus_plus: float | None = None  # "chrf++" wherever a string names it
    ter: float | None = None
    length_ratio: float
    precision: float
    recall: float
    f1: float
    repeated_2: float
    # Of all M outputs of each sentence.
    rfb: float | None = None
    pwb: float | None = None
    deq: float | None = None
    distinct_outputs: float
    distinct_1: float
    distinct_2: float
    # Keyed by the field names above.
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    p_values: dict[str, float] = field(default_factory=dict)

    def get_value(self, name: str) -> float | None:
        """Return the score called `name`, such as "bleu" or "chrf++"."""
        return getattr(self, _to_field_name(name))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the names that --metrics and the JSON output use."""
        return {name.replace("_plus_plus", "++"): value for name, value in asdict(self).items()}


class Scorer:
    """Scores systems against `references`: a list of sentences, or several such lists.

    `lang`, or else the references' script, chooses the tokenizer unless `tokenize` names one. BLEU
    and the other word counts are always computed; `metrics` selects among chrF, chrF++ and TER.
    With `resamples=0` there are no intervals or p-values.

    A reference that is blank, None or NaN is ignored. A sentence with no other reference still
    needs an output, but counts in no score; `skipped_count` is the number of such sentences.
    """

    def __init__(
        self,
        references: References,
        *,
        lang: str | None = None,
        tokenize: str | None = None,
        lowercase: bool = False,
        metrics: Collection[str] = DEFAULT_METRICS,
        resamples: int = RESAMPLES,
        seed: int = SEED,
    ) -> None:
        if unknown := set(metrics) - set(METRICS):
            raise UserError(f"unknown metric {min(unknown)!r}: choose from {', '.join(METRICS)}")
        self._references = _group_references(references)
        self._scored_indices = [index for index, row in enumerate(self._references) if row]
        self.skipped_count = len(self._references) - len(self._scored_indices)
        scored_references = [row for row in self._references if row]
        reference_counts = set(map(len, scored_references))
        count = max(reference_counts)
        # Batches need equally many references. A repeated one changes no BLEU, chrF or F1.
        self._padded_references = [row + row[:1] * (count - len(row)) for row in scored_references]
        self._metrics = metrics
        self._resamples = resamples
        self._seed = seed

        default_tokenizer = select_tokenizer(lang, [row[0] for row in scored_references])
        self.tokenize = tokenize or default_tokenizer
        split = build_word_splitter(self.tokenize)
        case: Callable[[str], str] = str.lower if lowercase else str
        self._case = case
        self._words = cache(lambda line: split(case(line)))
        self._characters = cache(lambda line: quality.remove_spaces(case(line)))

        # sacreBLEU's own objects write the signatures, for which they need to see references.
        blank = [[""]] * count
        # By default TER splits at spaces alone, so a Chinese or Thai sentence would be one word.
        unit = "none" if tokenize == "none" else default_tokenizer
        tercom = TER(normalized=unit == "zh", asian_support=unit == "zh", references=blank)
        signatures = {
            "bleu": BLEU(lowercase, tokenize=self.tokenize, references=blank).get_signature(),
            "chrf": CHRF(lowercase=lowercase, references=blank).get_signature(),
            "chrf++": CHRF(
                word_order=quality.CHRF_WORD_ORDER, lowercase=lowercase, references=blank
            ).get_signature(),
            "ter": tercom.get_signature(),
        }
        if len(reference_counts) > 1:
            for signature in signatures.values():
                signature.update("nrefs", "var")
        split_ter = build_word_splitter("char" if unit == "char" else "none")
        if unit == "char":
            signatures["ter"].update("tok", "char")
        self._ter_words = cache(lambda line: split_ter(tercom.tokenizer(line.rstrip())))
        self._tercom = tercom.tokenizer
        self._ter_statistics = cache(self._collect_ter_statistics)
        self.signatures = {
            name: str(signatures[name]) for name in METRICS if name in ("bleu", *metrics)
        }

    def score(self, outputs: Outputs) -> Scores:
        """Score one system."""
        return self._evaluate(outputs)[0]

    def compare(self, baseline: Outputs, *systems: Outputs) -> list[Scores]:
        """Score the baseline, then each system with its p-values against it.

        DEQ takes the baseline to be the M best of one beam search.
        """
        beam, beam_measures = self._evaluate(baseline)
        results = [beam]
        for outputs in systems:
            scores, measures = self._evaluate(outputs)
            if self._resamples:
                trials = TRIALS_PER_RESAMPLE * self._resamples
                scores = replace(
                    scores, p_values=compute_p_values(measures, beam_measures, trials, self._seed)
                )
            if scores.rfb is not None and scores.pwb is not None and beam.pwb is not None:
                scores = replace(
                    scores, deq=diversity.compute_deq(scores.rfb, scores.pwb, beam.bleu, beam.pwb)
                )
            results.append(scores)
        return results

    def _evaluate(self, outputs: Outputs) -> tuple[Scores, dict[str, MetricStatistics]]:
        """Return the scores, and the measures with a row of statistics for every sentence."""
        all_rows = _group_outputs(outputs, len(self._references))
        rows = [all_rows[index] for index in self._scored_indices]
        words = [list(map(self._words, row)) for row in rows]
        word_rows = [
            [*map(self._words, references), *row]
            for references, row in zip(self._padded_references, words, strict=True)
        ]
        count = len(self._padded_references[0])
        bleu = map_batches(
            partial(quality.collect_bleu_statistics, reference_count=count), word_rows
        )
        unigrams = map_batches(
            quality.collect_unigram_statistics, [row[: count + 1] for row in word_rows]
        )

        measures = {"bleu": MetricStatistics(bleu[:, 0], quality.compute_bleu)}
        if "chrf" in self._metrics:
            characters = [
                list(map(self._characters, (*references, row[0])))
                for references, row in zip(self._padded_references, rows, strict=True)
            ]
            measures["chrf"] = MetricStatistics(
                map_batches(quality.collect_chrf_statistics, characters), quality.compute_chrf
            )
        if "chrf++" in self._metrics:
            texts = [
                list(map(self._case, (*references, row[0])))
                for references, row in zip(self._padded_references, rows, strict=True)
            ]
            measures["chrf++"] = MetricStatistics(
                map_batches(quality.collect_chrf_plus_plus_statistics, texts), quality.compute_chrf
            )
        if "ter" in self._metrics:
            edits = [self._ter_statistics(i, all_rows[i][0]) for i in self._scored_indices]
            measures["ter"] = MetricStatistics(np.array(edits), quality.compute_ter)
        measures["f1"] = MetricStatistics(unigrams, quality.compute_f1)
        if len(rows[0]) > 1:
            measures["rfb"] = MetricStatistics(bleu, diversity.compute_rfb)
            measures["pwb"] = MetricStatistics(
                map_batches(diversity.collect_pwb_statistics, words), quality.compute_bleu
            )

        all_words = [output for row in words for output in row]
        scores = Scores(
            **{_to_field_name(name): measure.value for name, measure in measures.items()},
            length_ratio=MetricStatistics(bleu[:, 0], quality.compute_length_ratio).value,
            precision=MetricStatistics(unigrams, quality.compute_precision).value,
            recall=MetricStatistics(unigrams, quality.compute_recall).value,
            repeated_2=diversity.compute_repetition_rate((row[0] for row in words), 2),
            distinct_outputs=diversity.count_distinct_outputs(rows),
            distinct_1=diversity.compute_distinct_n(all_words, 1),
            distinct_2=diversity.compute_distinct_n(all_words, 2),
            intervals=compute_confidence_intervals(measures, self._resamples, self._seed)
            if self._resamples
            else {},
            p_values={},
        )
        return scores, {name: self._pad_skipped(measure) for name, measure in measures.items()}

    def _pad_skipped(self, measure: MetricStatistics) -> MetricStatistics:
        """Insert zero statistics for skipped sentences, so that row i belongs to sentence i."""
        shape = len(self._references), *measure.statistics.shape[1:]
        statistics = np.zeros(shape, measure.statistics.dtype)
        statistics[self._scored_indices] = measure.statistics
        return replace(measure, statistics=statistics)

    def _collect_ter_statistics(self, index: int, output: str) -> tuple[float, float]:
        """Return the TER statistics of `output` as the hypothesis of sentence `index`."""
        words = self._ter_words(output)
        # sacreBLEU tokenises references twice, which splits a little more of a normalised text.
        references = [self._ter_words(self._tercom(line)) for line in self._references[index]]
        if (word_count := max(map(len, (words, *references)))) > _MAX_TER_WORDS:
            raise UserError(
                f"sentence {index + 1} has {word_count:,} words, and TER takes at most "
                f"{_MAX_TER_WORDS:,}: put one sentence on a line, or pass --metrics bleu,chrf"
            )
        return quality.collect_ter_statistics(words, references)


def _to_field_name(metric: str) -> str:
    return metric.replace("++", "_plus_plus")


def _group_references(references: References) -> list[list[str]]:
    """Return the references of each sentence, without those that are blank, None or NaN."""
    if isinstance(references, str) or not isinstance(references, Iterable):
        raise UserError("the references must be a list of sentences, not one string or value")
    entries: list[Any] = list(references)
    reference_sets = entries if any(map(_is_list, entries)) else [entries]
    if not all(map(_is_list, reference_sets)):
        raise UserError("the references must be all sentences or all lists, not a mixture")
    if len(sizes := set(map(len, reference_sets))) > 1:
        raise UserError(f"the lists of references differ in length: {sorted(sizes)}")
    rows = []
    for number, row in enumerate(zip(*reference_sets, strict=True), 1):
        present = [reference for reference in row if not _is_missing(reference)]
        _require_strings(present, f"a reference of sentence {number}")
        rows.append([reference for reference in present if reference.strip()])
    if not any(rows):
        cause = f": all {len(rows):,} are blank" if rows else ""
        raise UserError(f"there are no references to score against{cause}")
    return rows


def _group_outputs(outputs: Outputs, sentence_count: int) -> list[list[str]]:
    """Return the M hypotheses of each sentence, of which there must be `sentence_count`."""
    if not _is_list(outputs):
        raise UserError(
            "the outputs must be a list with an entry for each sentence, not one string or value"
        )
    if len(outputs) != sentence_count:
        raise UserError(
            f"got outputs for {len(outputs):,} sentences, and references for {sentence_count:,}"
        )
    rows: list[list[Any]] = [list(row) if _is_list(row) else [row] for row in outputs]
    for number, row in enumerate(rows, 1):
        _require_strings(row, f"an output of sentence {number}")
    sizes = set(map(len, rows))
    if len(sizes) > 1 or 0 in sizes:
        raise UserError(
            f"every sentence needs equally many outputs, at least one: got {sorted(sizes)}"
        )
    return rows


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _require_strings(values: Iterable[object], description: str) -> None:
    for value in values:
        if not isinstance(value, str):
            raise UserError(
                f'{description} is {value!r:.40}, not a string; pass text, or "" for an empty one'
            )
