"""The entry point of fairseq-train and fairseq-hydra-train.

fairseq keeps its training loop. `TrainingRun` hooks each of the loop's functions once, for the
duration of one run, and calls the components of this package from there.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from fairseq import utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.distributed.utils import is_master
from fairseq.logging import progress_bar
from fairseq.tasks import TASK_REGISTRY, FairseqTask
from omegaconf import DictConfig, open_dict

from fairseq_ext.config.arguments import disable_fp16_on_cpu
from fairseq_ext.config.validation import require_reported_metric
from fairseq_ext.patches.decoding import patch_interactive
from fairseq_ext.patches.distributed import join_torchrun
from fairseq_ext.training import finetuning, resume, run_directory, summary
from fairseq_ext.training.checkpointing import is_update_checkpoint_due
from fairseq_ext.training.config_checks import check_training_config
from fairseq_ext.training.console import open_console, uses_console
from fairseq_ext.training.metrics_log import (
    MetricsLog,
    ObservedProgressBar,
    isolate_tensorboard_writers,
)
from fairseq_ext.training.progress import ProgressDisplay
from fairseq_ext.training.selection_metric import check_selection_metric
from fairseq_ext.training.signals import defer_signals
from fairseq_ext.training.trainer import Trainer
from fairseq_ext.utils.process import tune_process

logger = logging.getLogger(__name__)

# The score on each validation subset, and whether training should stop.
LoopResult = tuple[list[float | None], bool]


def call_main(original: Callable, cfg: DictConfig, main: Callable, **kwargs: Any) -> Any:
    """Run the `main` of any fairseq command, in torchrun's process group if there is one."""
    disable_fp16_on_cpu(cfg.common)  # A Hydra config has not passed through the argument parser.
    command = sys.modules.get(main.__module__)  # This may be `__main__`.
    main = prepare_training(cfg, main)
    with join_torchrun(cfg), patch_interactive(command):
        return original(cfg, main, **kwargs)


def prepare_training(cfg: DictConfig, main: Callable) -> Callable:
    """Check and complete `cfg`, and return the function that each training process runs.

    The `main` of a command that does not train is returned unchanged.
    """
    if not hasattr(sys.modules.get(main.__module__), "validate_and_save"):
        return main
    task_class = TASK_REGISTRY.get(getattr(cfg.task, "_name", None))
    check_training_config(cfg, task_class)
    if hasattr(task_class, "adapt_run"):
        task_class.adapt_run(cfg)
    finetuning.resolve_pretrained_model(cfg)
    run_directory.reuse_sweep_directory(cfg)
    # A spawned worker unpickles this, which imports the package and so installs the hooks.
    return partial(run_training, main)


def run_training(main: Callable, cfg: DictConfig, **kwargs: Any) -> None:
    """Train in this process. `main` is that of fairseq_cli.train, which may be `__main__`."""
    tune_process()
    utils.import_user_module(cfg.common)  # A spawned worker has not imported it yet.
    with open_dict(cfg):
        cfg.pop("job_logging_cfg", None)  # fairseq would apply it again, and drop the log file.
    with ExitStack() as stack:
        run = TrainingRun(sys.modules[main.__module__], cfg, stack)
        run.install_hooks()
        main(cfg, **kwargs)
        run.log_summary()


class TrainingRun:
    """The state of one run in one process. A hook receives fairseq's function as `original`.

    Args:
        command: The module of fairseq's training loop.
        stack: Releases the hooks, the lock and the signal handlers when the run ends.
    """

    trainer: Trainer  # set by `build_trainer`

    def __init__(self, command: ModuleType, cfg: DictConfig, stack: ExitStack) -> None:
        self.command = command
        self.stack = stack
        self.has_started = False
        self.console = stack.enter_context(open_console()) if uses_console(cfg) else None
        self.progress: ProgressDisplay | None = None
        self.writes_files = is_master(cfg.distributed_training) and not cfg.checkpoint.no_save
        self.directory = Path(cfg.checkpoint.save_dir)
        if self.writes_files:
            stack.enter_context(run_directory.open_run_directory(self.directory))
            self.metrics_log = stack.enter_context(MetricsLog(self.directory))
        self.guard = run_directory.RunGuard(cfg)
        self.signal_handler = stack.enter_context(defer_signals())
        resume.reset_function_state(command)
        stack.callback(resume.reset_function_state, command)

    def install_hooks(self) -> None:
        self._hook(self.command, "Trainer", self.build_trainer)
        self._hook(self.command, "train", self.train_epoch)
        self._hook(self.command, "validate_and_save", self.validate_and_save)
        self._hook(self.command, "get_valid_stats", self.get_valid_stats)

    def _hook(self, module: ModuleType, name: str, hook: Callable) -> None:
        hooked = partial(hook, getattr(module, name))
        self.stack.enter_context(mock.patch.object(module, name, hooked))

    def build_trainer(self, original: Callable, *args: Any) -> Trainer:
        """Build the trainer, and reject another run's directory before a checkpoint is loaded."""
        trainer = self.trainer = original(*args)
        self.guard.check_same_run(trainer)
        trainer.launch_config = self.guard.launch_config
        self.command.should_stop_early.__dict__ = trainer.early_stopping_state
        return trainer

    def train_epoch(
        self,
        original: Callable,
        cfg: DictConfig,
        trainer: Trainer,
        task: FairseqTask,
        epoch_iterator: EpochBatchIterator,
    ) -> LoopResult:
        if not self.has_started:
            if resume.has_reached_limit(trainer):
                return [None], True
            self._start(trainer, epoch_iterator)
        with trainer.divergence_detector.report_non_finite_gradients():
            return original(cfg, trainer, task, epoch_iterator)

    def _start(self, trainer: Trainer, epoch_iterator: EpochBatchIterator) -> None:
        """Begin the first epoch. A rejected or finished run never gets here to change a record."""
        check_selection_metric(trainer, epoch_iterator.epoch)
        self.has_started = True
        self.signal_handler.is_training = True
        self.stack.enter_context(isolate_tensorboard_writers(trainer.get_num_updates()))
        if self.writes_files:
            self.metrics_log.log_start(trainer)
            self.guard.write_config()
        if self.console:
            for line in summary.describe_start(trainer):
                logger.info(line)
            self.progress = ProgressDisplay(self.console, trainer)
            self.stack.callback(self.progress.close)
        self._hook(progress_bar, "progress_bar", self.build_progress_bar)
        finetuning.validate_initial_model(self.command, trainer, epoch_iterator)
        if self.progress:
            self.progress.print_validations()

    def build_progress_bar(self, original: Callable, iterator: Any, **options: Any) -> Any:
        """Build fairseq's bar for an epoch or a validation, and observe the values that it logs."""
        if self.progress:
            options["log_format"] = "simple"  # for train.log, as the console omits these lines
            if options.get("prefix"):
                self.progress.begin_validation()
            else:
                self.progress.begin_epoch(options["epoch"], iterator)
        bar = original(iterator, **options)
        if self.writes_files:
            bar = ObservedProgressBar(bar, self.metrics_log.log_values)
        if self.progress:
            bar = ObservedProgressBar(bar, self.progress.record_values)
        return bar

    def log_summary(self) -> None:
        """End the output of a run that has finished."""
        if self.progress:
            self.progress.close()
        if self.console:
            for line in summary.describe_end(self.trainer, self.has_started):
                logger.info(line)

    def validate_and_save(
        self,
        original: Callable,
        cfg: DictConfig,
        trainer: Trainer,
        task: FairseqTask,
        epoch_iterator: EpochBatchIterator,
        subsets: list[str],
        end_of_epoch: bool,
    ) -> LoopResult:
        """After each update: check the loss, validate and save if due, and stop on a signal."""
        trainer.divergence_detector.observe_update()
        # At the end of an epoch fairseq follows --validate-interval alone, which would leave a
        # checkpoint of --save-interval-updates without a score.
        is_update_due = is_update_checkpoint_due(cfg, trainer.get_num_updates())
        scores, should_stop = original(
            cfg, trainer, task, epoch_iterator, subsets, end_of_epoch and not is_update_due
        )
        if self.progress:
            self.progress.refresh()
        is_epoch_due = end_of_epoch and epoch_iterator.epoch % cfg.checkpoint.save_interval == 0
        is_saved = should_stop or is_update_due or is_epoch_due
        # After an unsaved epoch, the learning-rate scheduler must first take its step.
        if is_saved or not end_of_epoch:
            self.signal_handler.stop_if_signaled(trainer, epoch_iterator, is_saved)
        return scores, should_stop

    def get_valid_stats(
        self, original: Callable, cfg: DictConfig, trainer: Trainer, stats: dict, *args: Any
    ) -> dict:
        trainer.divergence_detector.check_validation(stats)
        require_reported_metric(cfg, stats)
        return original(cfg, trainer, stats, *args)
