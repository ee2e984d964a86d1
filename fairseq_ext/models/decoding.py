"""Selection of a model's incremental decoder, with a fallback that runs fairseq's layers."""

import functools
import logging
from typing import Any

import torch
from fairseq.models import BaseFairseqModel
from fairseq.modules import BeamableMM, MultiheadAttention
from torch import Tensor

from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.models.fast_path import FastTranslator
from fairseq_ext.search.decoder import AttentionEdit, DecoderState, IncrementalDecoder, StepOutput

logger = logging.getLogger(__name__)


def build_incremental_decoder(model: BaseFairseqModel) -> IncrementalDecoder:
    """Return the fast decoder of `model` if it has a valid one, or else a `FallbackDecoder`."""
    if reason := find_unsupported_feature(model):
        _log_fallback(reason)
    decoder = FallbackDecoder(model) if reason else model.build_incremental_decoder()
    if isinstance(model, FastTranslator):
        decoder.rescore = model.build_rescorer()
    return decoder


def find_unsupported_feature(model: BaseFairseqModel) -> str | None:
    """Describe what makes `model` decode on fairseq's layers, or return None if nothing does."""
    if not isinstance(model, FastTranslator):
        return "this architecture"
    return model.find_unsupported_feature("build_incremental_decoder")


@functools.cache
def _log_fallback(reason: str) -> None:
    logger.info("decoding on fairseq's own layers: the fast path lacks %s", reason)


class FallbackDecoder(IncrementalDecoder):
    def __init__(self, model: BaseFairseqModel) -> None:
        self.model = model
        for module in model.modules():
            if isinstance(module, BeamableMM):  # it assumes --beam rows for every sentence
                module.set_beam_size(None)

    def start(self, source: Tensor, max_prefixes: int, with_attention: bool) -> DecoderState:
        return _FallbackState(self.model, source, with_attention)


class _FallbackState(DecoderState):
    def __init__(self, model: BaseFairseqModel, source: Tensor, with_attention: bool) -> None:
        self.model = model
        self.state: dict[str, Any] = {}
        inputs = {"src_tokens": source, "src_lengths": (source != PAD).sum(1)}
        self.encoder_out = model.encoder.forward_torchscript(inputs)
        self.tokens = source.new_empty(len(source), 0)
        # Indices that move each sentence's non-padding tokens to the front.
        self.columns = (source == PAD).argsort(dim=1, stable=True) if with_attention else None
        self.cross_attentions = [
            module
            for module in model.decoder.modules()
            if isinstance(module, MultiheadAttention) and module.encoder_decoder_attention
        ]

    def step(
        self, parents: Tensor, tokens: Tensor, edit: AttentionEdit | None = None
    ) -> StepOutput:
        model = self.model
        # These skip reordering when the batch size is unchanged, so clear their cached keys.
        for attention in self.cross_attentions:
            attention._set_input_buffer(self.state, {})
        model.decoder.reorder_incremental_state_scripting(self.state, parents)
        self.encoder_out = model.encoder.reorder_encoder_out(self.encoder_out, parents)
        self.tokens = torch.cat([self.tokens[parents], tokens[:, None]], dim=1)
        output = model.decoder(
            self.tokens, encoder_out=self.encoder_out, incremental_state=self.state
        )
        last_step = output[0][:, -1:], output[1]
        logits = model.get_normalized_probs(last_step, log_probs=True)[:, 0].contiguous()
        if self.columns is None:
            return StepOutput(logits, None)
        self.columns = self.columns[parents]
        weights = output[1]["attn"] if isinstance(output[1], dict) else output[1]
        weights = weights[0] if isinstance(weights, list) else weights
        return StepOutput(
            logits, weights if weights is None else weights[:, -1].gather(1, self.columns)
        )
