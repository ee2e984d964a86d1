"""The encoder and the decoder of all recurrent models.

Shapes: B sentences, padded to S source and T target tokens; N rows, one per non-padding token or,
in search, one per prefix.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from fairseq.data import Dictionary
from fairseq.models import FairseqEncoder, FairseqIncrementalDecoder
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from fairseq_ext.models.rnn.config import AttentionConfig
from fairseq_ext.models.rnn.layers import (
    AttentionCell,
    BoundLayers,
    Cell,
    EncoderOutput,
    LayerOutput,
    Projection,
    Recurrence,
    SequenceUnroller,
)
from fairseq_ext.ops.packing import unpack_to_padded
from fairseq_ext.ops.rnn_cells import CellType, State
from fairseq_ext.ops.softmax import Readout


class RecurrentEncoder(FairseqEncoder):
    """Stacked cells. `reverse_flags` says, for each direction, whether it reads from the end."""

    def __init__(
        self,
        cfg: AttentionConfig,
        cell_type: CellType,
        dictionary: Dictionary,
        embed_tokens: nn.Embedding,
        reverse_flags: tuple[bool, ...],
        residual: bool,
    ) -> None:
        super().__init__(dictionary)
        self.embed_tokens = embed_tokens
        self.reverse_flags = reverse_flags
        self.residual = residual
        self.state_count = cell_type.state_count
        self.hidden_size = size = cfg.encoder_hidden_size
        self.output_dim = len(reverse_flags) * size
        self.max_source_positions = cfg.max_source_positions
        self.layers: Any = nn.ModuleList(
            nn.ModuleList(Cell(cell_type, in_dim, size, cfg.layer_norm) for _ in reverse_flags)
            for in_dim in [cfg.encoder_embed_dim] + [self.output_dim] * (cfg.encoder_layers - 1)
        )
        self.dropout_in = FairseqDropout(cfg.encoder_dropout_in, type(self).__name__)
        self.dropout_out = FairseqDropout(cfg.encoder_dropout_out, type(self).__name__)

    def encode(self, bound: BoundLayers, source: Tensor) -> EncoderOutput:
        mask = source != self.dictionary.pad()
        unrollers = [SequenceUnroller(mask.sum(1), reverse) for reverse in self.reverse_flags]
        x = bound[self.dropout_in](self.embed_tokens(source[mask]))
        initial_state = (x.new_zeros(len(source), self.hidden_size),) * self.state_count
        final_states = []
        for depth, cells in enumerate(self.layers):
            outputs, states = [], []
            for unroll, cell in zip(unrollers, cells, strict=True):
                (output,), state = unroll(cell.build_recurrence(bound), x, initial_state)
                outputs.append(output)
                states.append(state)
            y = torch.cat(outputs, dim=1)
            final_states.append(tuple(torch.cat(parts, 1) for parts in zip(*states, strict=True)))
            y = bound[self.dropout_out](y)
            x = x + y if depth and self.residual else y
        return EncoderOutput(x, mask, final_states)

    def forward(self, src_tokens: Tensor, src_lengths: Tensor | None = None) -> EncoderOutput:
        return self.encode(BoundLayers(self), src_tokens)

    def reorder_encoder_out(self, encoder_out: EncoderOutput, new_order: Tensor) -> EncoderOutput:
        return encoder_out.select(new_order)

    def max_positions(self) -> int:
        return self.max_source_positions


class DecoderOutput(NamedTuple):
    features: Tensor  # [N, D], the input of the output projection
    hidden: Tensor  # [N, H], the top layer's output
    attention: Tensor | None  # [N, S], from each sentence's first non-padding token
    states: list[State]  # each layer's, after the last token


class RecurrentDecoder(FairseqIncrementalDecoder):
    """Stacked cells. The first attends to states of `context_dim`, and the others are residual.

    With a `context_dim` of 0, there is no attention, and each layer starts from the final state of
    the encoder's layer at the same depth. With `tied`, the output projection is `embed_tokens`.
    """

    def __init__(
        self,
        cfg: AttentionConfig,
        cell_type: CellType,
        dictionary: Dictionary,
        embed_tokens: nn.Embedding,
        context_dim: int,
        tied: bool,
    ) -> None:
        super().__init__(dictionary)
        self.embed_tokens = embed_tokens
        self.has_attention = context_dim > 0
        self.max_target_positions = cfg.max_target_positions
        self.state_count = cell_type.state_count
        self.hidden_size = size = cfg.decoder_hidden_size
        embed_dim = embed_tokens.embedding_dim
        output_dim = cfg.decoder_out_embed_dim or cfg.decoder_embed_dim
        norm = cfg.layer_norm and not cfg.layer_norm_encoder_only
        if self.has_attention:
            self.bridge = Projection(context_dim, cfg.decoder_layers * self.state_count * size)
        cell = Cell(cell_type, embed_dim, size, norm)
        first = AttentionCell(cell, context_dim, cfg.conditional) if self.has_attention else cell
        upper = [Cell(cell_type, size, size, norm) for _ in range(cfg.decoder_layers - 1)]
        self.layers: Any = nn.ModuleList([first, *upper])
        mix_dim = size + context_dim + embed_dim if self.has_attention else size
        self.mix = Projection(mix_dim, output_dim)
        self.output_projection = nn.Linear(output_dim, len(dictionary), bias=False)
        if tied:
            self.output_projection.weight = embed_tokens.weight
        self.dropout_in = FairseqDropout(cfg.decoder_dropout_in, type(self).__name__)
        self.dropout_out = FairseqDropout(cfg.decoder_dropout_out, type(self).__name__)

    def initialize_layers(
        self, bound: BoundLayers, encoder_out: EncoderOutput
    ) -> tuple[list[Recurrence], list[State]]:
        """Return each layer's recurrence and initial state."""
        upper = [cell.build_recurrence(bound) for cell in self.layers[1:]]
        if not self.has_attention:
            return [self.layers[0].build_recurrence(bound), *upper], encoder_out.final_states
        summary = encoder_out.final_states[-1][0]
        bridged = bound[self.bridge](summary).to(summary.dtype).tanh()
        parts = (part.contiguous() for part in bridged.split(self.hidden_size, dim=1))
        states = list(itertools.batched(parts, self.state_count, strict=True))
        return [self.layers[0].build_recurrence(bound, encoder_out), *upper], states

    def run_layers(
        self,
        bound: BoundLayers,
        unroll: Callable[[Recurrence, Tensor, State], LayerOutput],
        tokens: Tensor,
        recurrences: list[Recurrence],
        states: list[State],
    ) -> DecoderOutput:
        """Read `tokens` [N], which `unroll` treats as whole sentences or as one step."""
        embedded = bound[self.dropout_in](self.embed_tokens(tokens))
        (x, *attention_outputs), state = unroll(recurrences[0], embedded, states[0])
        new_states = [state]
        for recurrence, previous in zip(recurrences[1:], states[1:], strict=True):
            (y,), state = unroll(recurrence, bound[self.dropout_out](x), previous)
            x = x + y if self.has_attention else y
            new_states.append(state)
        mix_input, weights = x, None
        if self.has_attention:
            context, weights = attention_outputs
            mix_input = torch.cat([x.to(context.dtype), context, embedded.to(context.dtype)], dim=1)
        features = bound[self.dropout_out](bound[self.mix](mix_input).tanh())
        return DecoderOutput(features, x, weights, new_states)

    def decode(
        self, bound: BoundLayers, encoder_out: EncoderOutput, tokens: Tensor
    ) -> DecoderOutput:
        """Run teacher forcing on the non-padding tokens of the decoder input `tokens` [B, T]."""
        mask = tokens != self.dictionary.pad()
        recurrences, states = self.initialize_layers(bound, encoder_out)
        unroll = SequenceUnroller(mask.sum(1))
        return self.run_layers(bound, unroll, tokens[mask], recurrences, states)

    def get_readout(self, output: DecoderOutput) -> Readout:
        return Readout(output.features, self.output_projection.weight)

    # fairseq's interface, on padded batches.

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: EncoderOutput,
        incremental_state: dict[str, Any] | None = None,
    ) -> tuple[Tensor, dict[str, Any]]:
        if incremental_state is None:
            mask = prev_output_tokens != self.dictionary.pad()
            output = self.decode(BoundLayers(self), encoder_out, prev_output_tokens)
        else:
            prefixes = self.get_incremental_state(incremental_state, "prefixes")
            prefixes = prefixes or PrefixStates(self, BoundLayers(self), encoder_out)
            self.set_incremental_state(incremental_state, "prefixes", prefixes)
            mask = torch.ones_like(prev_output_tokens[:, -1:], dtype=torch.bool)
            output = prefixes.extend(prev_output_tokens[:, -1])
        attention = output.attention
        if attention is not None:
            source_mask = encoder_out.non_padding_mask[:, None]
            columns = (source_mask.cumsum(2) - 1).clamp(min=0)
            attention = unpack_to_padded(attention, mask).take_along_dim(columns, 2) * source_mask
        return unpack_to_padded(output.features, mask), {"attn": [attention]}

    def max_positions(self) -> int:
        return self.max_target_positions

    def output_layer(self, features: Tensor) -> Tensor:
        return self.output_projection(features)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, dict[str, Any]]:
        features, extra = self.extract_features(*args, **kwargs)
        return self.output_layer(features), extra

    def reorder_incremental_state(self, incremental_state: Any, new_order: Tensor) -> None:
        if prefixes := self.get_incremental_state(incremental_state, "prefixes"):
            prefixes.select(new_order)


class PrefixStates:
    """The decoder states of N prefixes: initially one empty prefix per sentence."""

    def __init__(
        self, decoder: RecurrentDecoder, bound: BoundLayers, encoder_out: EncoderOutput
    ) -> None:
        self.run_layers = partial(decoder.run_layers, bound)
        self.recurrences, self.states = decoder.initialize_layers(bound, encoder_out)
        mask = encoder_out.non_padding_mask
        self.sentences = torch.arange(len(mask), device=mask.device)

    def select(self, parents: Tensor) -> None:
        self.sentences = self.sentences.index_select(0, parents)
        self.states = [tuple(h.index_select(0, parents) for h in state) for state in self.states]

    def extend(self, tokens: Tensor) -> DecoderOutput:
        output = self.run_layers(self._unroll_one_step, tokens, self.recurrences, self.states)
        self.states = output.states
        return output

    def _unroll_one_step(self, recurrence: Recurrence, x: Tensor, state: State) -> LayerOutput:
        return recurrence.step(recurrence.project_input(x), state, self.sentences)
