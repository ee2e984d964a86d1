"""The searcher for an ensemble of fairseq models."""

from collections.abc import Sequence
from typing import Any

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_ext.models.decoding import build_incremental_decoder, find_unsupported_feature
from fairseq_ext.models.module_snapshot import ModuleSnapshot
from fairseq_ext.search.beam_search import Hypothesis
from fairseq_ext.search.searcher import Precision, Searcher
from fairseq_ext.search.selection import Detokenizer

_FLOAT32 = Precision()


class ModelSearcher(Searcher):
    """Decodes with a copy of the weights of `models`, which it renews after an in-place edit.

    An edit through `.data`, as fairseq's optimizers make, is detected only by `refresh_weights`.
    """

    def __init__(
        self,
        models: Sequence[BaseFairseqModel],
        detokenize: Detokenizer,
        precision: Precision = _FLOAT32,
        left_pad: bool = True,
    ) -> None:
        device = next(models[0].parameters()).device
        max_positions = min(model.max_decoder_positions() for model in models)
        super().__init__([], detokenize, device, max_positions, precision, left_pad)
        self.max_source_length = get_max_source_length(models)
        self._requested_precision = precision
        self._models = models
        self._snapshot: ModuleSnapshot | None = None
        self._features: list[str | None] = []
        self._weights: list[Tensor] = []
        self._signature: object = None
        self._update_decoders()
        self._checksums = self._compute_checksums()

    def __call__(self, *args: Any, **kwargs: Any) -> list[list[Hypothesis]]:
        self._update_decoders()
        return super().__call__(*args, **kwargs)

    def refresh_weights(self) -> None:
        """Follow an optimizer's update or a move to another device. This reads every weight."""
        if (checksums := self._compute_checksums()) == self._checksums:
            return
        self._checksums = checksums
        if (device := next(self._models[0].parameters()).device) != self.device:
            self.device = device
            self.precision = self._requested_precision.restrict_to(device)
        self.release_decoders()
        self._update_decoders()

    def release_decoders(self) -> None:
        """Free the packed copy of the weights. The next search builds it again."""
        self.decoders = []
        self._signature = None

    def _compute_checksums(self) -> list[tuple[torch.device, float]]:
        """Return the device and the sum of the weights of each model that can be trained."""
        checksums = []
        for model in self._models:
            if not getattr(model, "_is_generation_fast", False):  # fairseq's mark of a frozen model
                sums = [weight.detach().sum(dtype=torch.float64) for weight in model.parameters()]
                checksums.append((sums[0].device, float(torch.stack(sums).sum())))
        return checksums

    def _update_decoders(self) -> None:
        """Build the decoders, and rebuild them after a weight, a hook or a layer has changed."""
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = ModuleSnapshot(self._models)
            self._features = list(map(find_unsupported_feature, self._models))
            weights = (weight for model in self._models for weight in model.parameters())
            self._weights = [weight for weight in weights if not weight.is_inference()]
        signature = self._features, [(id(weight), weight._version) for weight in self._weights]
        if signature != self._signature:
            self.release_decoders()  # or two copies would exist at once
            with self.precision.activate(self.device):
                self.decoders = [build_incremental_decoder(model) for model in self._models]
            self._signature = signature


def get_max_source_length(models: Sequence[BaseFairseqModel]) -> int:
    """Return the maximum source tokens to translate at once, allowing a target 3 times as long."""
    limits = (model.max_positions() for model in models)
    return max(2, min(min(source, target // 3) for source, target in limits))
