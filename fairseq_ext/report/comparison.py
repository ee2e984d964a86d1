"""Choose the language pairs and their evaluation sets, and score all systems on them."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.flags import split_path_list
from fairseq_ext.metrics.scorer import METRICS
from fairseq_ext.metrics.validation import get_base_metric
from fairseq_ext.report.eval_set import EvalSet, read_training_sentences
from fairseq_ext.report.options import ReportOptions
from fairseq_ext.report.pair_results import PairResults, format_pairs
from fairseq_ext.report.runs import Pair
from fairseq_ext.report.scoring import Difference, SystemResult, compare_results
from fairseq_ext.report.systems import (
    System,
    Trial,
    find_system,
    group_trials,
    select_trained_systems,
)


class Comparison:
    """The systems of `trials`, baseline first, with their results and the caveats in `notes`.

    Attributes:
        primary_metric: The metric of the verdict.
        by_pair: The results on each language pair that has an evaluation set.
        scored_systems: The systems with a result on any pair.
    """

    def __init__(self, options: ReportOptions, trials: Sequence[Trial]) -> None:
        self.options = options
        self.trials = trials
        self.systems = group_trials(trials)
        if options.baseline:
            baseline = find_system(self.systems, options.baseline)
        else:
            baseline = max(self.systems, key=lambda system: system.finished)
        self.systems.sort(key=lambda system: system is not baseline)
        self.trained_systems = select_trained_systems(self.systems)
        self._runs = [run for system in self.trained_systems for run in system.runs]
        self._recipe = next((trial.entry.scoring for trial in trials if trial.entry), None)
        self._open_data = cache(lambda run: run.open_data_directory(options.data))
        self.primary_metric = options.primary_metric or self._find_selection_metric()
        self.notes: list[str] = []

        self.language_pairs = self._select_language_pairs()
        eval_sets = self._read_eval_files() or self._read_eval_splits()
        self.by_pair = [
            PairResults(pair, eval_set, options, self._open_data)
            for pair, eval_set in eval_sets.items()
        ]
        self._score_systems()
        self.scored_systems = [system for system in self.systems if self.get_results(system)]
        if options.baseline and self.by_pair and baseline not in self.scored_systems:
            error = self.by_pair[0].errors[baseline.included_trials[0]]
            raise UserError(f"--baseline {options.baseline} cannot be scored: {error}")
        self._note_overlap()
        self._note_incomplete_trials()

    @property
    def metrics(self) -> list[str]:
        """The computed metrics among `METRICS`, the primary one first."""
        requested = {"bleu", "chrf", *self.options.metrics}
        requested.update(self._recipe.metrics if self._recipe else ())
        return list(dict.fromkeys([self.primary_metric, *(x for x in METRICS if x in requested)]))

    @property
    def baselines(self) -> dict[System, System]:
        """The baseline of each other scored system: the first system, or a recipe's choice."""
        scored = self.scored_systems
        by_path = {t.entry.path: system for system in scored for t in system.trials if t.entry}
        baselines = {}
        for system in scored[1:]:
            entry = system.trials[0].entry
            baseline = scored[0]
            if entry and entry.baseline_path and not self.options.baseline:
                baseline = by_path.get(entry.baseline_path, baseline)
            baselines[system] = scored[0] if baseline is system else baseline
        return baselines

    def get_results(self, system: System) -> list[SystemResult]:
        """Return the results of `system` on the language pairs that it translates."""
        return [pair.results[system] for pair in self.by_pair if system in pair.results]

    def find_common_pairs(self, system: System, baseline: System) -> list[PairResults]:
        return [pair for pair in self.by_pair if {system, baseline} <= pair.results.keys()]

    def compare_systems(self, system: System, baseline: System) -> dict[str, Difference]:
        """Test each metric's mean over the language pairs that both translate, if there is any."""
        if not (pairs := self.find_common_pairs(system, baseline)):
            return {}
        results = [pair.results[system] for pair in pairs]
        baselines = [pair.results[baseline] for pair in pairs]
        return compare_results(results, baselines, [*self.metrics, "f1"])

    def _find_selection_metric(self) -> str:
        """Return the first translation metric that selected a run's checkpoints, or else BLEU."""
        metrics = (get_base_metric(run.selection_metric) for run in self._runs)
        return next((metric for metric in metrics if metric in METRICS), "bleu")

    def _select_language_pairs(self) -> list[Pair]:
        """Return the pairs of the multilingual runs or else the first model's, within -s and -t."""
        source_lang = self.options.source_lang
        target_lang = self.options.target_lang
        pairs = list(dict.fromkeys(pair for run in self._runs for pair in run.pairs))
        if not pairs:
            return self._select_model_pairs()
        if source_lang or target_lang:
            matches = [
                pair
                for pair in pairs
                if source_lang in (None, pair[0]) and target_lang in (None, pair[1])
            ]
            if not matches:
                raise UserError(
                    f"--source-lang and --target-lang match no run; choose from "
                    f"{format_pairs(pairs)}"
                )
            pairs = matches
        multilingual = {pair for run in self._runs if len(run.pairs) > 1 for pair in run.pairs}
        return [pair for pair in pairs if pair in multilingual] or pairs[:1]

    def _select_model_pairs(self) -> list[Pair]:
        """Return the pair of -s and -t in the first model directory, for a report without runs."""
        path = next((trial.model_path for trial in self.trials if trial.model_path), None)
        if path is None:
            return []
        source_lang = self.options.source_lang
        target_lang = self.options.target_lang
        directory = DataFolder.open(path, source_lang, target_lang)
        opened_pair = directory.source_lang, directory.target_lang
        return [
            pair
            for pair in directory.pairs
            if (not source_lang or pair[0] == opened_pair[0])
            and (not target_lang or pair[1] == opened_pair[1])
        ]

    def _read_eval_files(self) -> dict[Pair | None, EvalSet]:
        """Read the recipe's test set or --ref, if there is either."""
        options = self.options
        if recipe := self._recipe:
            source = options.input or recipe.source
            pair = self._match_pair(source, recipe.references[0])
            if source is None and pair:  # Look for test.en beside test.de.
                sibling = recipe.references[0].with_suffix(f".{pair[0]}")
                source = sibling if sibling.is_file() else None
            return {pair: EvalSet.from_files(source, recipe.references)}
        if not options.ref:
            return {}
        pair = self._match_pair(options.input, options.ref[0])
        if self.language_pairs and not pair:
            raise UserError(
                f"--ref needs one of {len(self.language_pairs):,} language pairs: pass "
                "--source-lang and --target-lang"
            )
        return {pair: EvalSet.from_files(options.input, options.ref, options.encoding)}

    def _match_pair(self, source: str | Path | None, reference: str | Path) -> Pair | None:
        """Return the only language pair, or the only one whose codes are the files' suffixes."""
        pairs = self.language_pairs
        for side, path in (1, reference), (0, source):
            lang = Path(path or "").suffix.removeprefix(".")
            pairs = [pair for pair in pairs if pair[side] == lang] or pairs
        return pairs[0] if len(pairs) == 1 else None

    def _read_eval_splits(self) -> dict[Pair | None, EvalSet]:
        """Read one split for each pair, from the first run that still has its data directory."""
        directories: dict[Pair, DataFolder] = {}
        for pair in self.language_pairs:
            for run in (run for run in self._runs if pair in run.pairs):
                with suppress(UserError):
                    directories[pair] = self._open_data(run).select(*pair)
                    break
        if not directories:
            if any(run.pairs for run in self._runs):
                self.notes.append("Nothing is scored: the data directory is missing. Pass --data.")
            elif self.language_pairs:
                raise UserError("a model directory has no test split: pass --input and --ref")
            return {}
        requested_subset = self.options.split
        for subset in [requested_subset] if requested_subset else ["test", "valid"]:
            splits = {pair: EvalSet.from_directory(d, subset) for pair, d in directories.items()}
            if any(splits.values()):
                break
        else:
            if requested_subset:
                path = next(iter(directories.values())).path
                raise UserError(
                    f"--split {subset}: {path} has no such split with text and references"
                )
            self.notes.append("Nothing is scored: give test sentences with --input and --ref.")
            return {}
        if subset == "valid" and not requested_subset:
            self.notes.append(
                "There is no test split with references. The validation split also chose the "
                "checkpoints, so its scores are optimistically biased: give other sentences with "
                "--input and --ref."
            )
        if missing := [pair for pair in self.language_pairs if not splits.get(pair)]:
            self.notes.append(f"There is no {subset} split for {format_pairs(missing)}.")
        return {pair: split for pair, split in splits.items() if split}

    def _score_systems(self) -> None:
        if not self.by_pair:
            return
        line_count = len(self.by_pair[0].eval_set)
        for line in self.options.sentence:
            if not 1 <= line <= line_count:
                raise UserError(f"--sentence {line}: choose a line from 1 to {line_count:,}")
        for pair in self.by_pair:
            pair.score_systems(self.systems, self.metrics, self._recipe)
        sentence_count = sum(len(pair.eval_set) for pair in self.by_pair)
        scored_count = sum(len(pair.eval_set.scored_indices) for pair in self.by_pair)
        if scored_count < sentence_count:
            self.notes.append(
                f"{sentence_count - scored_count:,} of the {sentence_count:,} sentences have a "
                "blank reference and are not scored."
            )

    def _note_overlap(self) -> None:
        """Add a note for each training set of a scored run that has evaluation sentences."""
        directories = {}
        for run in (run for system in self.scored_systems for run in system.runs):
            train_subset = run.config.get("dataset.train_subset", "train")
            uses_monolingual = run.config.get("task._name") == "dual"
            other_shards = split_path_list(run.config.get("task.data") or "", os.pathsep)[1:]
            with suppress(UserError):  # A recipe's outputs are scored even without its data.
                for directory in self._open_data(run), *map(run.open_data_directory, other_shards):
                    directories[directory.path, train_subset, uses_monolingual] = directory
        sentence_count = sum(len(pair.eval_set) for pair in self.by_pair)
        notes = []
        for (path, train_subset, uses_monolingual), directory in directories.items():
            try:
                training = read_training_sentences(directory, train_subset, uses_monolingual)
            except UserError as error:
                notes.append(f"Overlap with the training data is not checked: {error}.")
                continue
            default_pair = directory.source_lang, directory.target_lang
            overlap_count = sum(
                pair.eval_set.count_overlap(training, *(pair.pair or default_pair))
                for pair in self.by_pair
            )
            if overlap_count:
                notes.append(
                    f"{overlap_count:,} of the {sentence_count:,} test sentences overlap the "
                    f"training data in {path}, so scores and p-values are optimistically biased: "
                    "prepare it again with these sentences as --test, and retrain."
                )
        self.notes += dict.fromkeys(notes)

    def _note_incomplete_trials(self) -> None:
        names_by_error: dict[str, list[str]] = defaultdict(list)
        for system in self.systems:
            effect = "is left out of the means" if system.finished else "may yet improve"
            for trial in system.trials:
                for error in self._list_errors(trial):
                    names_by_error[error].append(trial.name)
                if trial.run and not trial.finished:
                    update = trial.run.history.updates
                    self.notes.append(
                        f"{trial.name} is unfinished at update {update:,}, and {effect}."
                    )
                elif trial.run and trial.run.reached_time_limit:
                    update = trial.run.history.updates
                    max_update = trial.run.config["optimization.max_update"]
                    self.notes.append(
                        f"{trial.name} reached its time limit at update {update:,} of "
                        f"{max_update:,}, so its scores depend on the machine's speed and load."
                    )
        for error, names in names_by_error.items():
            self.notes.append(f"Not scored: {', '.join(names)} ({error}).")

    def _list_errors(self, trial: Trial) -> list[str]:
        """Return why `trial` is not scored, naming the pairs if it is scored on others."""
        names_by_error: dict[str, list[str]] = defaultdict(list)
        for pair in self.by_pair:
            if trial in pair.errors:
                names_by_error[pair.errors[trial]].append(pair.name)
        return [
            error if len(names) == len(self.by_pair) else f"on {', '.join(names)}: {error}"
            for error, names in names_by_error.items()
        ]
