"""Incremental Transformer decoding. Cross-attention keys and values exist once per sentence."""

from functools import partial

import torch
from fairseq.models.transformer import TransformerModelBase
from torch import Tensor

from fairseq_ext.models.output_projection import OutputProjection
from fairseq_ext.models.transformer.kv_cache import KVCache
from fairseq_ext.models.transformer.layers import (
    PackedTransformerLayers,
    ResidualState,
    SublayerFunction,
)
from fairseq_ext.ops import attention
from fairseq_ext.ops.packing import PackedLayout
from fairseq_ext.search.decoder import AttentionEdit, DecoderState, IncrementalDecoder, StepOutput


class TransformerIncrementalDecoder(IncrementalDecoder):
    @torch.no_grad()
    def __init__(self, model: TransformerModelBase) -> None:
        self.encoder = PackedTransformerLayers(model.encoder, frozen=True)
        self.decoder = PackedTransformerLayers(model.decoder, frozen=True)
        self.source_projections = self.decoder.build_source_projections()
        self.output_projection = OutputProjection(model.decoder.output_projection)
        self.heads = self.decoder.head_count

    def start(self, source: Tensor, max_prefixes: int, with_attention: bool) -> DecoderState:
        return _TransformerState(self, source, max_prefixes, with_attention)


class _TransformerState(DecoderState):
    def __init__(
        self,
        model: TransformerIncrementalDecoder,
        source: Tensor,
        max_prefixes: int,
        with_attention: bool,
    ) -> None:
        self.layers = model.decoder
        self.output_projection = model.output_projection
        self.shortlists: Tensor | None = None
        self.max_prefixes = max_prefixes
        self.with_attention = with_attention
        states, self.source_layout = model.encoder.encode(source)
        self.source_key_values = [project(states) for project in model.source_projections]
        self.sentence_indices = torch.arange(len(source), device=source.device)
        capacity = max_prefixes * len(source) * (source.shape[1] + 4)
        self.cache = KVCache(self.source_key_values[0], self.layers.depth, model.heads, capacity)

    def restrict_vocabulary(self, shortlists: Tensor) -> bool:
        if self.output_projection.accepts(shortlists):
            self.shortlists = shortlists
        return self.shortlists is not None

    def step(
        self, parents: Tensor, tokens: Tensor, edit: AttentionEdit | None = None
    ) -> StepOutput:
        self.cache.extend(parents)
        self.sentence_indices = self.sentence_indices.index_select(0, parents)
        pattern = self._build_pattern(self.sentence_indices)
        functions: list[SublayerFunction] = []
        for layer, key_values in enumerate(self.source_key_values):
            cross_attention = partial(
                attention.attend_varlen, key_values=key_values, pattern=pattern
            )
            functions += [partial(self.cache.attend, layer), cross_attention, self.layers.activate]

        positions = self.layers.get_position_embeddings(self.cache.indices.shape[1])
        state = self.layers.embed(tokens, None if positions is None else positions[-1])
        if edit is None and not self.with_attention:
            state = self.layers.run_sublayers(state, functions)
            return StepOutput(self._compute_logits(state, pattern), None)
        return self._finish_step(self.layers.run_sublayers(state, functions[:-2]), pattern, edit)

    def _finish_step(
        self, state: ResidualState, pattern: attention.VarlenPattern, edit: AttentionEdit | None
    ) -> StepOutput:
        """Run the last two sublayers, with the cross-attention weights materialized."""
        key_values = self.source_key_values[-1]
        sublayer = self.layers.sublayers[-2]
        queries = sublayer.input_projection(state.normed)
        weights = attention.compute_weights(queries, key_values, pattern)
        residual = state.residual
        if edit is not None:
            prefix_indices, weights = edit(weights)
            residual = residual[prefix_indices]
            pattern = self._build_pattern(self.sentence_indices[prefix_indices])
        context = attention.apply_weights(key_values, weights, pattern)
        state = self.layers.finish_sublayer(residual, sublayer, context)
        state = self.layers.run_sublayers(state, [self.layers.activate], start=-1)
        mean_weights = weights.mean(1) if self.with_attention else None
        return StepOutput(self._compute_logits(state, pattern), mean_weights)

    def _compute_logits(self, state: ResidualState, pattern: attention.VarlenPattern) -> Tensor:
        return self.output_projection(
            state.normed, self.shortlists, pattern.queries.sentence_indices
        )

    def _build_pattern(self, sentence_indices: Tensor) -> attention.VarlenPattern:
        layout = PackedLayout(sentence_indices, self.source_layout.batch_size, self.max_prefixes)
        return attention.VarlenPattern(layout, self.source_layout, self.layers.head_count)
