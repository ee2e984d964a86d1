"""The rules by which `auto` chooses its values. docs/auto.md explains them."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from fairseq_ext.config.auto.corpus_statistics import CorpusStatistics
from fairseq_ext.config.auto.hardware import Hardware, Shape
from fairseq_ext.errors import UserError

AUTO = "auto"
DEFAULT_BUDGET_MINUTES = 240

# Each shape, with the fewest target tokens of a corpus that it suits.
_SHAPES = (
    (Shape(64, 128, 2, 2), 0),
    (Shape(128, 256, 2, 2), 0),
    (Shape(128, 256, 3, 3), 50_000),
    (Shape(192, 384, 4, 3), 200_000),
    (Shape(256, 512, 4, 3), 400_000),
    (Shape(384, 1024, 6, 3), 2_000_000),
    (Shape(512, 2048, 6, 6), 10_000_000),
)
_SHAPE_KEYS = (
    "model.encoder_embed_dim",
    "model.encoder_ffn_embed_dim",
    "model.encoder_layers",
    "model.decoder_layers",
)
# A model is large enough if it is trained on this many target tokens for each layer parameter.
_MIN_TOKENS_PER_PARAMETER = 6
_MAX_EPOCH_COUNT = 300
_MIN_UPDATE_COUNT = 20
_BATCH_FILL = 0.7  # the target tokens of a batch over `max_tokens`
_TRAINING_SHARE = 0.75  # of the time budget; the rest is for compiling, validation and error
_RDROP_MIN_EPOCH_COUNT = 20
_CONCATENATION_MIN_LENGTH_RATIO = 1.25
_BLEU_MIN_PAIR_COUNT = 20_000  # of a direction; below it, BLEU is often too low to rank by


@dataclass
class _Schedule:
    """How long one shape trains."""

    shape: Shape
    uses_rdrop: bool
    max_tokens: int
    update_count: int
    update_seconds: float

    @property
    def token_count(self) -> float:
        return self.update_count * self.max_tokens * _BATCH_FILL


class Planner:
    """Chooses a value for each key of configs/auto.yaml.

    Args:
        corpus: The data.
        hardware: The machine.
        values: The composed config by dotted key. The choices adapt to the values set in it.
        budget_minutes: The time limit, if the user gave one.
    """

    def __init__(
        self,
        corpus: CorpusStatistics,
        hardware: Hardware,
        values: Mapping[str, Any],
        budget_minutes: float | None,
    ) -> None:
        self.corpus = corpus
        self.hardware = hardware
        self.values = values
        self.budget_minutes = budget_minutes
        uses_float16 = any(values.get(f"common.{key}") for key in ("fp16", "amp"))
        self.bf16 = bool(self._get("common.bf16", hardware.bfloat16_rate > 0 and not uses_float16))
        self.schedule = self._choose_schedule()
        self.epoch_count = self.schedule.token_count / corpus.target_tokens

    def plan(self) -> dict[str, Any]:
        """Return the choices by dotted key."""
        schedule, corpus = self.schedule, self.corpus
        shape = schedule.shape
        # The attention kernel is fastest on heads of 32 dimensions.
        head_count = shape.width // 32 if shape.width % 32 == 0 and shape.width >= 128 else 4
        has_few_pairs = corpus.pair_count / corpus.direction_count < _BLEU_MIN_PAIR_COUNT
        return {
            **dict(zip(_SHAPE_KEYS, astuple(shape), strict=True)),
            "model.encoder_attention_heads": head_count,
            "model.decoder_attention_heads": head_count,
            "model.share_all_embeddings": corpus.has_joint_vocabulary,
            **self._choose_regularization(),
            "common.bf16": self.bf16,
            "dataset.max_tokens": schedule.max_tokens,
            "optimization.lr": round(0.007 * math.sqrt(192 / max(shape.width, 192)), 4),
            "optimization.max_update": schedule.update_count,
            "optimization.stop_time_hours": round((self.budget_minutes or 0) / 60, 4),
            "lr_scheduler.warmup_updates": min(schedule.update_count // 10, 150),
            "checkpoint.save_interval_updates": self._choose_validation_interval(),
            "checkpoint.best_checkpoint_metric": "chrf++" if has_few_pairs else "bleu",
        }

    def describe(self) -> str:
        """Return the corpus, the device and the expected length of training in words."""
        hardware, schedule = self.hardware, self.schedule
        device = "a GPU" if hardware.device == "cuda" else f"{hardware.thread_count} CPU thread(s)"
        minutes = schedule.update_count * schedule.update_seconds / _TRAINING_SHARE / 60
        return (
            f"{self.corpus.pair_count:,} pairs on {device}: about {self.epoch_count:.3g} epochs in "
            f"{math.ceil(minutes)} min"
        )

    def _get(self, key: str, choice: Any) -> Any:
        """Return the user's value of `key`, or else `choice`."""
        value = self.values.get(key, AUTO)
        if value == AUTO:
            return choice
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise UserError(f"{key} must be {AUTO} or a value of its type, not {value!r}")
        return value

    def _choose_schedule(self) -> _Schedule:
        """Return the schedule of the largest shape that the corpus and the time suffice for."""
        schedules = []
        for shape, min_tokens in _SHAPES:
            if self.corpus.target_tokens >= min_tokens:
                shape = Shape(*map(self._get, _SHAPE_KEYS, astuple(shape), strict=True))
                schedule = self._build_schedule(shape, uses_rdrop=True)
                if schedule.token_count < _RDROP_MIN_EPOCH_COUNT * self.corpus.target_tokens:
                    schedule = self._build_schedule(shape, uses_rdrop=False)
                schedules.append(schedule)
        return next(filter(_has_enough_tokens, reversed(schedules)), schedules[0])

    def _build_schedule(self, shape: Shape, uses_rdrop: bool) -> _Schedule:
        corpus = self.corpus
        has_rdrop_criterion = "criterion.rdrop_alpha" in self.values
        uses_rdrop = has_rdrop_criterion and bool(self._get("criterion.rdrop_alpha", uses_rdrop))
        max_tokens = 2048 if corpus.target_tokens < 200_000 else 3072
        if self.hardware.device == "cuda" and corpus.target_tokens >= 400_000:
            max_tokens = 8192
        max_tokens = max(self._get("dataset.max_tokens", max_tokens), 1)
        batch_tokens = min(max_tokens * _BATCH_FILL, corpus.target_tokens)
        target_tokens = batch_tokens * (2 if uses_rdrop else 1)
        source_tokens = target_tokens * corpus.source_tokens / corpus.target_tokens
        update_seconds = self.hardware.estimate_update_seconds(
            shape,
            corpus.vocabulary_size,
            source_tokens,
            target_tokens,
            corpus.sentence_length,
            self.bf16,
        )
        seconds = 60 * (self.budget_minutes or DEFAULT_BUDGET_MINUTES) * _TRAINING_SHARE
        updates_per_epoch = corpus.target_tokens / batch_tokens
        update_count = min(seconds / update_seconds, _MAX_EPOCH_COUNT * updates_per_epoch)
        update_count = _round_down(max(update_count, _MIN_UPDATE_COUNT))
        update_count = self._get("optimization.max_update", 0) or update_count
        if max_epoch := self._get("optimization.max_epoch", 0):
            update_count = min(update_count, math.ceil(max_epoch * updates_per_epoch))
        return _Schedule(shape, uses_rdrop, max_tokens, update_count, update_seconds)

    def _choose_regularization(self) -> dict[str, Any]:
        """Return the dropout, loss and augmentation, which grow with the number of epochs."""
        epoch_count, corpus = self.epoch_count, self.corpus
        uses_rdrop = self.schedule.uses_rdrop
        has_longer_validation = corpus.valid_length_ratio >= _CONCATENATION_MIN_LENGTH_RATIO
        mean_valid_length = corpus.valid_tokens / max(corpus.valid_pair_count, 1)
        is_bidirectional = corpus.has_joint_vocabulary and epoch_count >= 40
        return {
            "model.dropout": 0.1 if epoch_count < 25 else 0.2 if epoch_count < 80 else 0.3,
            "criterion.rdrop_alpha": 3.0 if uses_rdrop else 0.0,
            "criterion.token_cutoff": 0.05 if uses_rdrop and epoch_count >= 40 else 0.0,
            "task.subword_dropout": 0.03 if corpus.has_subwords and epoch_count >= 10 else 0.0,
            "task.bidirectional_fraction": 0.5 if is_bidirectional else 0.0,
            "task.max_concatenated_pairs": 3 if has_longer_validation else 1,
            "task.max_concatenated_tokens": max(math.ceil(3 * mean_valid_length), 32),
        }

    def _choose_validation_interval(self) -> int:
        """Return an interval for 2 to 10 validations, which take at most about 5% of the time."""
        # Scoring and translating a token costs about as much as training on two.
        affordable_count = 0.05 * self.schedule.token_count / max(2 * self.corpus.valid_tokens, 1)
        return math.ceil(self.schedule.update_count / min(max(int(affordable_count), 2), 10))


def _round_down(number: float) -> int:
    """Return `number`, which is at least 10, with only its first two digits."""
    unit = 10 ** (len(str(int(number))) - 2)
    return int(number) // unit * unit


def _has_enough_tokens(schedule: _Schedule) -> bool:
    return schedule.token_count >= _MIN_TOKENS_PER_PARAMETER * schedule.shape.parameter_count
