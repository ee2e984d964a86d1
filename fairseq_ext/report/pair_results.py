"""Translate and score all systems on the evaluation set of one language pair."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.inference.model_files import MODEL_FILE
from fairseq_ext.report.eval_set import EvalSet
from fairseq_ext.report.options import ReportOptions
from fairseq_ext.report.runs import Pair, Run
from fairseq_ext.report.scoring import SeedScorer, SystemResult
from fairseq_ext.report.systems import NBestLists, RecipeScoring, System, Trial
lazy from fairseq_ext.report.inference import RunTranslator
lazy from fairseq_ext.translator import import_fairseq


@dataclass(eq=False)
class PairResults:
    """The results of the systems on `eval_set`, once `score_systems` has run."""

    pair: Pair | None  # None for a recipe's outputs without a run that names their languages
    eval_set: EvalSet
    options: ReportOptions
    open_data_directory: Callable[[Run], DataFolder]
    results: dict[System, SystemResult] = field(default_factory=dict)
    errors: dict[Trial, str] = field(default_factory=dict)  # why a trial has no translations
    signatures: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "-".join(self.pair or ())

    def score_systems(
        self, systems: Sequence[System], metrics: Collection[str], recipe: RecipeScoring | None
    ) -> None:
        """Score `systems` by `metrics`, with the tokenizer and case of `recipe` as defaults."""
        defaults = recipe or self.options
        scorer = SeedScorer(
            self.eval_set.references,
            lang=self.pair[1] if self.pair else None,
            tokenize=self.options.tokenize or defaults.tokenize,
            lowercase=self.options.lowercase or defaults.lowercase,
            metrics=metrics,
            resamples=0,
        )
        self.signatures = scorer.signatures
        for system in systems:
            outputs = []
            for trial in system.included_trials:
                try:
                    outputs.append(self._get_outputs(trial))
                except (UserError, FileNotFoundError) as error:
                    self.errors[trial] = str(error)  # The other runs are still reported.
            if outputs:
                self.results[system] = scorer.score_seeds(outputs)

    def _get_outputs(self, trial: Trial) -> NBestLists:
        if trial.entry:
            return trial.entry.read_outputs(len(self.eval_set))
        return self.build_translator(trial).translate()

    def build_translator(self, trial: Trial) -> RunTranslator:
        """Pair the model of `trial` with the evaluation set. Only this imports torch."""
        eval_set = self.eval_set
        if run := trial.run:
            if (checkpoint := run.checkpoint) is None:
                raise UserError("it has no checkpoint")
            directory = self.open_data_directory(run)
            if self.pair is None or self.pair not in run.pairs:
                raise UserError(f"it translates {format_pairs(run.pairs)}")
            directory = directory.select(*self.pair)
            if eval_set.subset:
                eval_set = self._read_own_split(directory, eval_set.subset)
        else:
            assert trial.model_path is not None
            checkpoint = trial.model_path / MODEL_FILE
            directory = DataFolder.open(trial.model_path, *(self.pair or ()))
            # An imported model without a list of pairs translates between all its languages.
            known_pairs = DataFolder.open(trial.model_path).pairs
            if (directory.source_lang, directory.target_lang) not in known_pairs:
                raise UserError(f"it translates {format_pairs(known_pairs)}")
            if not directory.factor_set.user_factor_names:
                eval_set = replace(eval_set, tags={})
        if not eval_set.sources:
            raise UserError("--ref has no sources to translate: add --input")
        import_fairseq()  # A plain import, by `RunTranslator`, would enable debug logging.
        return RunTranslator(checkpoint, directory, eval_set, self.options)

    def _read_own_split(self, directory: DataFolder, subset: str) -> EvalSet:
        """Return a run's copy of the evaluation set, which has that run's tags."""
        split = EvalSet.from_directory(directory, subset)
        if not split or split.references != self.eval_set.references:
            # The baseline's sentences may even be in this run's training set.
            raise UserError(
                f"its {subset} split is not the baseline's: give sentences that suit all runs "
                "with --input and --ref"
            )
        return split


def format_pairs(pairs: Sequence[Pair]) -> str:
    return ", ".join(" to ".join(pair) for pair in pairs)
