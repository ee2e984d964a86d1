"""The reconstructor (Tu et al. 2017): a model that predicts the source from the decoder's states.

A translation that omits or repeats words gives the source a low probability.
"""

import logging
import math
from functools import partial
from typing import Any, NamedTuple

import torch
from fairseq.models import register_model
from fairseq.tasks import FairseqTask
from torch import Tensor, nn

from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.errors import UserError
from fairseq_ext.models.embeddings import get_token_embedding
from fairseq_ext.models.fast_path import has_custom_code
from fairseq_ext.models.rnn.config import AttentionConfig, ReconstructorConfig
from fairseq_ext.models.rnn.encoder_decoder import RecurrentDecoder
from fairseq_ext.models.rnn.layers import BoundLayers, EncoderOutput
from fairseq_ext.models.rnn.model import RecurrentModel
from fairseq_ext.ops.packing import move_eos_to_beginning
from fairseq_ext.ops.softmax import Readout, compute_cross_entropy
from fairseq_ext.search.decoder import Rescorer

logger = logging.getLogger(__name__)

# Tokens reranked at a time, which bounds the memory that a wide beam takes.
_MAX_RERANK_TOKENS = 16_384


class Reconstruction(NamedTuple):
    translation: Readout
    source: Readout
    source_tokens: Tensor  # [P], the targets of `source`


@register_model("lstm_reconstructor", dataclass=ReconstructorConfig)
class LSTMReconstructorModel(RecurrentModel):
    """`lstm_attention`, under the same parameter names, and the reconstructor."""

    reconstructor: RecurrentDecoder
    reconstruction_weight: float

    @classmethod
    def build_model(cls, cfg: AttentionConfig, task: FairseqTask) -> RecurrentModel:
        if not 0 <= (weight := cfg.reconstruction_weight) < math.inf:
            raise UserError(f"--reconstruction-weight must be 0 or more, not {weight}")
        model = super().build_model(cfg, task)
        embedding = get_token_embedding(model.encoder)
        model.reconstructor = RecurrentDecoder(
            cfg,
            cls.cell_type,
            task.source_dictionary,
            embedding,
            cfg.decoder_hidden_size,
            tied=False,
        )
        model.reconstruction_weight = weight
        return model

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        """Accept a translator's checkpoint, and keep the reconstructor's weights as they are."""
        # These are views, so the source embeddings among them follow the encoder's as it loads.
        initial_weights = self.reconstructor.state_dict(prefix="reconstructor.")
        if initial_weights.keys().isdisjoint(state_dict):
            logger.info("the checkpoint has no reconstructor, so it starts from random weights")
            state_dict.update(initial_weights)

    def forward(self, *args: Any, reconstruct: bool = False, **kwargs: Any) -> Any:
        if reconstruct:
            return self.reconstruct(
                BoundLayers(self), kwargs["src_tokens"], kwargs["prev_output_tokens"]
            )
        return super().forward(*args, **kwargs)

    def reconstruct(
        self, bound: BoundLayers, source: Tensor, prev_output_tokens: Tensor
    ) -> Reconstruction:
        """Run the decoder and then the reconstructor on `source` [B, S], by teacher forcing."""
        self._require_standard_reconstructor()
        output = self.decoder.decode(bound, self.encoder.encode(bound, source), prev_output_tokens)
        states = output.hidden
        mask = prev_output_tokens != PAD
        sums = states.new_zeros(len(mask), states.shape[1])
        sums = sums.index_add(0, mask.nonzero()[:, 0], states)
        encoder_out = EncoderOutput(states, mask, [(sums / mask.sum(1, keepdim=True),)])
        tokens = source % len(self.encoder.dictionary)  # without their tags
        reconstructed = self.reconstructor.decode(bound, encoder_out, move_eos_to_beginning(tokens))
        return Reconstruction(
            self.decoder.get_readout(output),
            self.reconstructor.get_readout(reconstructed),
            tokens[tokens != PAD],
        )

    def _require_standard_reconstructor(self) -> None:
        """Reject user code in the two modules that the fused loss reads without calling."""
        projection = self.reconstructor.output_projection
        has_types = type(self.reconstructor) is RecurrentDecoder and type(projection) is nn.Linear
        if (
            not has_types
            or projection.bias is not None
            or any(map(has_custom_code, (self.reconstructor, projection)))
        ):
            raise UserError(
                "the reconstructor and its output_projection cannot have a hook, a bias or a "
                "class of your own; add it to the reconstructor's other layers"
            )

    @torch.no_grad()
    def build_rescorer(self) -> Rescorer | None:
        if not self.reconstruction_weight:
            return None
        return partial(self._score_sources, BoundLayers(self, with_dropout=False))

    @torch.no_grad()
    def _score_sources(self, bound: BoundLayers, sources: Tensor, hypotheses: Tensor) -> Tensor:
        """Return the weighted log-probability of each source [N, S], given a hypothesis [N, T]."""
        batch_size = max(_MAX_RERANK_TOKENS // max(sources.shape[1], hypotheses.shape[1]), 1)
        scores = []
        for source, target in zip(
            sources.split(batch_size), hypotheses.split(batch_size), strict=True
        ):
            _, readout, tokens = self.reconstruct(bound, source, move_eos_to_beginning(target))
            nlls = compute_cross_entropy(readout, tokens)[1]
            scores.append(nlls.new_zeros(source.shape).masked_scatter_(source != PAD, nlls).sum(1))
        return torch.cat(scores) * -self.reconstruction_weight
