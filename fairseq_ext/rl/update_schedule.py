"""The schedule of generator and discriminator updates."""

import logging

import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)

_ACCURACY_DECAY = 0.9  # The moving average spans about ten batches.
_GENERATOR_WARMUP_UPDATES = 30


class UpdateSchedule(nn.Module):
    """Pre-train the discriminators, then update them once after every `generator_updates`.

    Pre-training ends at `target_accuracy` or after `max_pretraining` updates. The progress is kept
    in buffers, so that checkpoints store it.
    """

    accuracy: Tensor
    pretrained: Tensor  # the number of pre-training updates; -1 until pre-training ends

    def __init__(self, max_pretraining: int, target_accuracy: float, generator_updates: int):
        super().__init__()
        self.max_pretraining = max_pretraining
        self.target_accuracy = target_accuracy
        self.period = generator_updates + 1
        self.register_buffer("accuracy", torch.tensor(0.5))
        self.register_buffer("pretrained", torch.tensor(-1 if max_pretraining else 0))

    def is_discriminator_update(self, update_num: int) -> bool:
        start = int(self.pretrained)
        return start < 0 or (update_num - start + 1) % self.period == 0

    def get_warmup_factor(self, update_num: int) -> float:
        """Return the generator's learning-rate factor. Pre-training used up fairseq's warm-up."""
        start = int(self.pretrained)
        if start <= 0:
            return 1.0
        elapsed = update_num - start
        return min((elapsed - elapsed // self.period + 1) / _GENERATOR_WARMUP_UPDATES, 1.0)

    def record_accuracy(self, accuracy: float, update_num: int) -> None:
        """Record a discriminator update's `accuracy`, which must be the same on every rank."""
        self.accuracy.mul_(_ACCURACY_DECAY).add_((1 - _ACCURACY_DECAY) * accuracy)
        count = update_num + 1
        is_done = self.accuracy >= self.target_accuracy or count >= self.max_pretraining
        if self.pretrained < 0 and is_done:
            self.pretrained.fill_(count)
            message = "pre-training ended after %d updates, at an accuracy of %.2f"
            logger.info(message, count, self.accuracy)
