"""Collect trials from runs and recipes, and group those that differ only in seed into systems."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.errors import UserError
from fairseq_ext.inference.model_files import MODEL_FILE
from fairseq_ext.metrics.test_sets import read_test_set
from fairseq_ext.report.names import SEED_IN_NAME, find_common_name, shorten_names
from fairseq_ext.report.options import ReportOptions
from fairseq_ext.report.runs import Run, find_runs
from fairseq_ext.run_config import (
    METRICS_LOG_FILE,
    RUN_CONFIG_FILE,
    FlatConfig,
    affects_weights,
    is_disabled,
    serialize_value,
)

MAX_RUNS = 200

NBestLists = list[list[str]]  # each sentence's translations, best first


@dataclass(eq=False)
class System:
    name: str
    config: FlatConfig
    trials: list[Trial] = field(default_factory=list)
    full_name: str = ""  # before the parts that all systems share were removed

    @property
    def finished(self) -> bool:
        return any(trial.finished for trial in self.trials)

    @property
    def label(self) -> str:
        return self.name if self.finished else f"{self.name} (unfinished)"

    @property
    def included_trials(self) -> list[Trial]:
        """The trials that enter the means: the finished ones, or all if none has finished."""
        return [trial for trial in self.trials if trial.finished == self.finished]

    @property
    def runs(self) -> list[Run]:
        return list(dict.fromkeys(trial.run for trial in self.included_trials if trial.run))


@dataclass(frozen=True)
class RecipeScoring:
    """The test set and metric options of one call of a recipe's `results`."""

    references: tuple[Path, ...]
    source: Path | None
    tokenize: str
    lowercase: bool
    metrics: tuple[str, ...]


@dataclass(eq=False)
class RecipeEntry:
    """One system in a recipe's results.json."""

    path: Path  # the recipe's directory joined with the system's name
    baseline_path: Path | None
    config: FlatConfig
    output_path: Path
    run_path: Path | None  # the run that trained its model
    scoring: RecipeScoring

    def read_outputs(self, sentence_count: int) -> NBestLists:
        """Return `sentence_count` n-best lists, dropping or adding unscored ones at the end."""
        references = list(map(str, self.scoring.references))
        line_count = len(list(read_lines(self.output_path)))
        nbest = max(line_count // len(list(read_lines(references[0]))), 1)
        _, (outputs,) = read_test_set(references, [str(self.output_path)], nbest)
        return outputs[:sentence_count] + [[""] * nbest] * (sentence_count - len(outputs))


@dataclass(eq=False)
class Trial:
    """One seed of a system: a run, a recipe's output, both, or a model directory."""

    name: str
    run: Run | None
    entry: RecipeEntry | None = None
    model_path: Path | None = None  # the directory of an imported or exported model

    @property
    def seed(self) -> object:
        run_seed = self.run.config.get("common.seed") if self.run else None
        return self.entry.config.get("seed", run_seed) if self.entry else run_seed

    @property
    def finished(self) -> bool:
        return self.run is None or self.run.finished


def find_trials(options: ReportOptions) -> list[list[Trial]]:
    """Return a list of trials for each test set. A run outside a recipe is in every list."""
    entries: dict[tuple[Path, RecipeScoring], RecipeEntry] = {}
    standalone_by_real_path: dict[Path, Path] = {}
    model_paths: dict[Path, None] = {}
    for argument in options.paths:
        path = Path(os.path.abspath(argument))  # noqa: PTH100  A symbolic link keeps its name.
        run_paths = [path / run_path.relative_to(argument) for run_path in find_runs(argument)]
        if recipe_entries := _read_recipe_entries(path, run_paths, options):
            entries |= {(entry.path, entry.scoring): entry for entry in recipe_entries}
        elif run_paths:
            standalone_by_real_path |= {run_path.resolve(): run_path for run_path in run_paths}
        elif (path / MODEL_FILE).is_file():
            model_paths[path] = None
        else:
            raise UserError(
                f"{argument} holds no run (a directory with {METRICS_LOG_FILE} and "
                f"{RUN_CONFIG_FILE}): name a --save-dir that was trained with fairseq_ext, a "
                "sweep, a recipe's --out or a model directory"
            )
    in_recipes = dict.fromkeys(entry.run_path for entry in entries.values() if entry.run_path)
    standalone = [path for path in standalone_by_real_path.values() if path not in in_recipes]
    run_paths = [*in_recipes, *standalone]
    if len(run_paths) > MAX_RUNS:
        raise UserError(f"found {len(run_paths):,} runs, and a report takes {MAX_RUNS}: name fewer")

    name_paths = {path: path.parent if path.name == "checkpoints" else path for path in run_paths}
    root = _find_name_root([*name_paths.values(), *(entry.path for entry in entries.values())])
    runs = {path: Run.read(path, str(name_paths[path].relative_to(root))) for path in run_paths}
    trials_by_test_set: dict[RecipeScoring, list[Trial]] = {}
    for entry in entries.values():
        run = runs[entry.run_path] if entry.run_path else None
        trial = Trial(str(entry.path.relative_to(root)), run, entry)
        trials_by_test_set.setdefault(entry.scoring, []).append(trial)
    shared_trials = [Trial(runs[path].name, runs[path]) for path in standalone]
    for path in model_paths:
        is_ambiguous = any(trial.name == path.name for trial in shared_trials)
        trial = Trial(str(path) if is_ambiguous else path.name, None, model_path=path)
        shared_trials.append(trial)
    shared_trials.sort(key=partial(_find_argument_index, options.paths))
    return [trials + shared_trials for trials in trials_by_test_set.values() or [[]]]


def _find_argument_index(arguments: Sequence[Path], trial: Trial) -> int:
    """Return the index of the first of `arguments` that contains the run or model of `trial`."""
    path = trial.run.path if trial.run else trial.model_path
    assert path is not None
    directories = map(os.path.abspath, arguments)
    return list(map(path.is_relative_to, directories)).index(True)


def _find_name_root(paths: Sequence[Path]) -> Path:
    """Return the common parent of `paths`, or its parent if they differ only in their seeds."""
    if not paths:
        return Path()
    root = Path(os.path.commonpath([path.parent for path in paths]))
    only_seeds_differ = all(SEED_IN_NAME.fullmatch(str(path.relative_to(root))) for path in paths)
    return root.parent if only_seeds_differ else root


def _read_recipe_entries(
    directory: Path, run_paths: Sequence[Path], options: ReportOptions
) -> list[RecipeEntry]:
    """Return the entries of results.json, unless `options` require the runs to translate again."""
    if options.search or options.split or options.split_sentences is not None:
        return []
    entries = []
    with suppress(FileNotFoundError, ValueError):
        match json.loads((directory / "results.json").read_bytes()):
            case [{"output": _, "references": _, "signatures": _}, *_] as records:
                entries = [_parse_entry(directory, record, run_paths) for record in records]
    requested = [Path(path).resolve() for path in options.ref]
    return [
        entry
        for entry in entries
        if not requested or requested == [path.resolve() for path in entry.scoring.references]
    ]


def _parse_entry(directory: Path, record: dict, run_paths: Sequence[Path]) -> RecipeEntry:
    bleu_signature = dict(re.findall(r"(\w+):([^|]*)", record["signatures"]["bleu"]))
    scoring = RecipeScoring(
        tuple(directory / path for path in record["references"]),
        directory / record["source"] if record.get("source") else None,
        # A signature appends the tokenizer's version to its name: ja-mecab-0.996-IPA.
        tokenize=re.sub(r"(?<=mecab)-.*", "", bleu_signature["tok"]),
        lowercase=bleu_signature["case"] == "lc",
        metrics=tuple(record["signatures"]),
    )
    # A system with no run of its own decodes the one that it --uses, or the recipe's only one.
    names = [record["name"], *(step.removesuffix("/train") for step in record["time"]["steps"])]
    candidates = (directory / name / "checkpoints" for name in names)
    only_run_path = run_paths[0] if len(run_paths) == 1 else None
    return RecipeEntry(
        path=directory / record["name"],
        baseline_path=directory / record["baseline"] if record["baseline"] else None,
        config=record["settings"],
        output_path=directory / record["output"],
        run_path=next((path for path in candidates if path in run_paths), only_run_path),
        scoring=scoring,
    )


def group_trials(trials: Sequence[Trial]) -> list[System]:
    """Group a recipe's trials by name, and other trials by config and data fingerprint."""
    runs = [trial.run for trial in reversed(trials) if trial.run]
    data_paths = {run.data.get("fingerprint"): run.config.get("task.data") for run in runs}
    systems: dict[tuple[str, int], System] = {}
    seen: list[tuple[str, object]] = []
    for trial in trials:
        config = _get_comparable_config(trial, data_paths)
        group = SEED_IN_NAME.sub("", trial.name) if trial.entry else serialize_value(config)
        # A repeated seed starts another system: the code, which no config shows, may differ.
        key = group, seen.count((group, trial.seed))
        seen.append((group, trial.seed))
        systems.setdefault(key, System("", config)).trials.append(trial)
    trial_names = {system: [trial.name for trial in system.trials] for system in systems.values()}
    common_names = list(map(find_common_name, trial_names.values()))
    for system, name in zip(trial_names, common_names, strict=True):
        is_unique = common_names.count(name) == 1
        system.full_name = name if is_unique else " + ".join(trial_names[system])
    short_names = shorten_names([system.full_name for system in systems.values()])
    for system, name in zip(systems.values(), short_names, strict=True):
        system.name = name
    return list(systems.values())


def select_trained_systems(systems: Sequence[System]) -> list[System]:
    """Return one system for each set of runs, which a recipe may decode in several ways."""
    by_first_run: dict[Run, System] = {}
    for system in systems:
        if runs := system.runs:
            owns_runs = all(trial.run and trial.name == trial.run.name for trial in system.trials)
            name = system.name if owns_runs else find_common_name([run.name for run in runs])
            by_first_run.setdefault(runs[0], System(name, system.config, system.trials))
    return list(by_first_run.values())


def find_system(systems: Sequence[System], name: str) -> System:
    """Return the system called `name`, or else the one that has a run of that name or path."""
    paths = Path(name).resolve(), Path(name, "checkpoints").resolve()
    matches = [system for system in systems if name in (system.name, system.full_name)] + [
        system
        for system in systems
        for trial in system.trials
        if trial.name == name
        or (trial.run and trial.run.path.resolve() in paths)
        or (trial.model_path and trial.model_path.resolve() in paths)
    ]
    if not matches:
        choices = ", ".join(system.name for system in systems)
        raise UserError(f"--baseline {name} is none of the systems; choose from: {choices}")
    return matches[0]


def find_config_differences(systems: Sequence[System]) -> dict[str, list[Any]]:
    """Return each config key that differs between `systems`, with their values or None."""
    rows: dict[tuple[str, str], tuple[str, list[Any]]] = {}
    for key in dict.fromkeys(key for system in systems for key in system.config):
        values = [system.config.get(key) for system in systems]
        if len(set(map(serialize_value, values))) > 1:
            # Keep one row for values that fairseq copies, such as optimization.lr to optimizer.lr.
            rows.setdefault((key.split(".", 1)[-1], serialize_value(values)), (key, values))
    # Sort by section, with each section's `_name` first.
    return dict(sorted(rows.values(), key=lambda row: (row[0].split(".")[0], "._" not in row[0])))


def _get_comparable_config(trial: Trial, data_paths: dict[Any, Any]) -> FlatConfig:
    """Return the config values that affect the weights, without the seed.

    `data_paths` has one path for each data fingerprint, so that copies of a corpus compare equal.
    """
    if trial.model_path:
        return {"model": str(trial.model_path)}
    config = dict(trial.entry.config) if trial.entry else {}
    if run := trial.run:
        fingerprint = run.data.get("fingerprint")
        config |= run.config | {"task.data": f"{data_paths[fingerprint]} ({fingerprint})"}
        if run.languages:  # They may have been inferred from the data directory.
            config["task.source_lang"], config["task.target_lang"] = run.languages
        if len(run.pairs) > 1:
            config["task.source_lang"], config["task.target_lang"] = (
                ",".join(dict.fromkeys(langs)) for langs in zip(*run.pairs, strict=True)
            )
    # Each seed may fine-tune its own checkpoint, such as base/seed2/checkpoint_best.pt.
    seed_in_path = re.compile(rf"(?<=seed)[-_=]?{re.escape(str(trial.seed))}(?!\d)")
    return {
        key: seed_in_path.sub("N", value) if isinstance(value, str) else value
        for key, value in config.items()
        if affects_weights(key) and key.split(".")[-1] != "seed" and not is_disabled(value)
    }
