"""The progress of a whole run: its update count, the time remaining and the validation scores."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fairseq.data.iterators import CountingIterator
from fairseq.trainer import Trainer
from tqdm import tqdm

from fairseq_ext.training.console import Console
from fairseq_ext.training.summary import format_best_score, format_score, get_best_score

# The logged training values that a plain line shows. The bar shows only the first one present.
_TRAINING_VALUES = "loss", "reward", "discriminator_accuracy"


class ProgressDisplay:
    """Shows one progress bar, or else a line every --log-interval, and a line per validation."""

    def __init__(self, console: Console, trainer: Trainer) -> None:
        self.console = console
        self.trainer = trainer
        self._epoch = 0
        self._total: int | None = None
        self._training_value = ""
        self._validations: list[tuple[str, Mapping[str, Any]]] = []  # not yet printed
        self._best_score = get_best_score()
        # The update count and the time after this process's first update, which compiles kernels.
        self._origin: tuple[int, float] | None = None
        self._bar = tqdm(
            desc="starting",
            bar_format="{desc}",
            initial=trainer.get_num_updates(),
            disable=not console.supports_bar,
            dynamic_ncols=True,
            leave=False,
            miniters=0,
        )

    def close(self) -> None:
        self._bar.close()

    def begin_epoch(self, epoch: int, updates: CountingIterator) -> None:
        """Estimate the run's total updates from `updates`, the iterator of `epoch`."""
        self._epoch = epoch
        limits = self.trainer.cfg.optimization
        totals = [limits.max_update] if limits.max_update > 0 else []
        if limits.max_epoch > 0:
            remaining = (limits.max_epoch - epoch + 1) * len(updates) - updates.n
            totals.append(self.trainer.get_num_updates() + remaining)
        self._total = min(totals, default=None)
        self._draw_bar(force=True)

    def begin_validation(self) -> None:
        self._draw_bar("validating", force=True)

    def record_values(self, stats: Mapping[str, Any], tag: str) -> None:
        """Take the `stats` that fairseq logs. `tag` is train_inner, train or a validation split."""
        if tag not in ("train_inner", "train"):
            self._validations.append((tag, stats))
            return
        values = [format_score(name, stats[name]) for name in _TRAINING_VALUES if name in stats]
        if values:
            values[0] = f"train {values[0]}"
        self._training_value = values[0] if values else ""
        if tag == "train_inner" and not self.console.supports_bar:
            speed = [f"{stats['wps']:,.0f} tokens/s"] if stats.get("wps") else []
            self._print_line(*values, *speed, self._format_time_remaining())

    def refresh(self) -> None:
        """Show the state after an update, and after its validation and its save."""
        self._origin = self._origin or (self.trainer.get_num_updates(), time.monotonic())
        self.print_validations()
        self._draw_bar()

    def print_validations(self) -> None:
        """Print the recorded validations. Only the save that follows one determines the best."""
        metric = self.trainer.cfg.checkpoint.best_checkpoint_metric
        for split, stats in self._validations:
            names = [name for name in dict.fromkeys(["loss", metric]) if name in stats]
            scores = ", ".join(format_score(name, stats[name]) for name in names)
            is_best = get_best_score() != self._best_score
            self._best_score = get_best_score()
            self._print_line(f"{split} {scores}", "new best" if is_best else "")
        self._validations.clear()

    def _print_line(self, *fields: str) -> None:
        position = [f"update {self._format_count()}"]
        if self._epoch:
            position.append(f"epoch {self._epoch}")
        with suppress(OSError):  # As in `logging`, a closed pipe does not end the run.
            self.console.print_line(" | ".join(filter(None, [*position, *fields])))

    def _format_count(self) -> str:
        count = f"{self.trainer.get_num_updates():,}"
        return f"{count}/{self._total:,}" if self._total else count

    def _format_time_remaining(self) -> str:
        """Return the time to the nearest limit at the mean speed so far, or "" if it is unknown."""
        update_count = self.trainer.get_num_updates()
        seconds = math.inf
        if self._total and self._origin and update_count > self._origin[0]:
            first_update, start_time = self._origin
            seconds_per_update = (time.monotonic() - start_time) / (update_count - first_update)
            seconds = (self._total - update_count) * seconds_per_update
        if (hours := self.trainer.cfg.optimization.stop_time_hours) > 0:
            seconds = min(seconds, 3600 * hours - float(self.trainer.cumulative_training_time()))
        return f"{tqdm.format_interval(max(seconds, 0))} left" if seconds < math.inf else ""

    def _draw_bar(self, activity: str = "", force: bool = False) -> None:
        if not self.console.supports_bar:
            return
        fields = [
            f"{self._format_count()} updates",
            self._format_time_remaining(),
            format_best_score(self.trainer.cfg),
            activity or self._training_value,
        ]
        self._bar.total = self._total
        self._bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}" if self._total else "{desc}"
        self._bar.set_description_str(", ".join(filter(None, fields)), refresh=False)
        self._bar.update(self.trainer.get_num_updates() - self._bar.n)  # at most every 0.1 s
        if force:
            self._bar.refresh()
