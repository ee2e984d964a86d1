"""Stop a run that has diverged with a one-line error, before it overwrites a checkpoint.

fairseq raises a traceback for non-finite gradients, and continues, saves and exits with status 0 as
long as they are finite. The loss is read after the first update and then only when fairseq logs,
validates or saves, so that no other update waits for the device.
"""

import math
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fairseq.criterions.nat_loss import LabelSmoothedDualImitationCriterion
from fairseq.logging import metrics
from fairseq.trainer import Trainer

from fairseq_ext.errors import UserError

# A uniform distribution over a million tokens has a loss of 20 bits per token.
MAX_BITS_PER_TOKEN = 100.0
# A badly scaled initialization can start above that limit and still converge.
MAX_LOSS_GROWTH = 2.0

# With several processes, non-finite gradients are reported as inconsistent gradient norms.
_NON_FINITE_GRADIENTS = re.compile(r"gradients are Nan/Inf|Minimum loss scale|= (nan|inf)\n")


class DivergenceDetector:
    """Raises UserError if the losses or the gradients of `trainer` show that it has diverged."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = weakref.proxy(trainer)  # A cycle would keep a finished job's model alive.
        self.initial_loss: float | None = None  # of the first update in this process

    def observe_update(self) -> None:
        """Record the loss of the first update, and check the loss at every --log-interval."""
        if self.initial_loss is None:
            self.initial_loss = _get_last_training_loss()
        if self.trainer.get_num_updates() % self.trainer.cfg.common.log_interval == 0:
            self.check_last_update()

    def check_last_update(self) -> None:
        has_perplexity = metrics.get_meter("train", "ppl") is not None
        self._check_loss("training", _get_last_training_loss(), has_perplexity)

    def check_validation(self, stats: Mapping[str, Any]) -> None:
        self._check_loss("validation", stats.get(_select_loss_name(stats)), "ppl" in stats)

    @contextmanager
    def report_non_finite_gradients(self) -> Iterator[None]:
        """Convert fairseq's FloatingPointError to a UserError.

        An ordinary overflow of the --fp16 loss scale is an OverflowError, which fairseq handles.
        """
        try:
            yield
        except FloatingPointError as error:
            if not _NON_FINITE_GRADIENTS.search(str(error)):
                raise
            raise self._build_error("the gradients are NaN or infinite") from error

    def _check_loss(self, split: str, loss: float | None, has_perplexity: bool) -> None:
        """Raise UserError if `loss` is NaN, or is in bits per token and above the limits.

        The loss of a criterion without a perplexity has an unknown scale, and may be infinite.
        `nat_loss` has no limit either: it sums several objectives, and fairseq's own test of the
        insertion Transformer expects a run with a loss far above the limits to finish.
        """
        if loss is None or self.initial_loss is None:
            return
        if math.isnan(loss):
            raise self._build_error(f"the {split} loss is NaN")
        is_nat_loss = isinstance(self.trainer.get_criterion(), LabelSmoothedDualImitationCriterion)
        limit = max(MAX_BITS_PER_TOKEN, MAX_LOSS_GROWTH * self.initial_loss)
        if has_perplexity and not is_nat_loss and loss > limit:
            raise self._build_error(
                f"the {split} loss is {loss:.4g} bits per token, up from {self.initial_loss:.4g}"
            )

    def _build_error(self, cause: str) -> UserError:
        learning_rate = self.trainer.cfg.optimization.lr[0]
        return UserError(
            f"training diverged after {self.trainer.get_num_updates()} updates: {cause}. Earlier "
            f"checkpoints are intact. Lower --lr (now {learning_rate:g}), lengthen the warm-up, "
            "or set --clip-norm"
        )


def _select_loss_name(stats: Mapping[str, Any]) -> str:
    """Return the key of the loss per token. With --sentence-avg, `loss` is per sentence."""
    return "nll_loss" if "nll_loss" in stats else "loss"


def _get_last_training_loss() -> float | None:
    meters = metrics.get_meters("train") or {}
    loss = getattr(meters.get(_select_loss_name(meters)), "val", None)
    return None if loss is None else float(loss)
