"""The layers of fairseq's Transformer encoder or decoder, run on packed rows [N, D]."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules.transformer_layer import TransformerDecoderLayerBase
from torch import Tensor, nn

from fairseq_ext.models.transformer.variants import StartSymbolEmbedding
from fairseq_ext.ops.attention import VarlenPattern, attend_varlen
from fairseq_ext.ops.dropout_layer_norm import LayerNormWeights, add_layer_norm, dropout
from fairseq_ext.ops.matmul import Linear, freeze_linear, get_matmul_dtype, linear
from fairseq_ext.ops.packing import PackedLayout, pack_tokens

type EncoderOrDecoder = TransformerEncoderBase | TransformerDecoderBase
# What a sublayer applies between its two projections: attention, or the activation function.
SublayerFunction = Callable[[Tensor], Tensor]

# From this input width, training on a CPU concatenates the outputs of projections. Concatenated
# weights would be kept for the backward pass: 0.4 GB at NLLB-600M's shape.
_MIN_UNFUSED_WIDTH = 1024


class Sublayer(NamedTuple):
    input_projection: Linear
    output_projection: Linear
    norm: LayerNormWeights  # applied after the residual sum; with pre-norm, the next sublayer's


class ResidualState(NamedTuple):
    residual: Tensor
    normed: Tensor  # the next sublayer's input


class PackedTransformerLayers:
    """Runs the weights of `module` and owns none, so checkpoints keep fairseq's format.

    Training and search differ only in the attention functions that they pass to `run_sublayers`.
    With `frozen`, the weights are copied to a faster layout that supports no gradients.
    `sparse_table` is a `DensifyGradient` alias of a weight, for use if that embeds the tokens.
    """

    def __init__(
        self, module: EncoderOrDecoder, frozen: bool = False, sparse_table: Tensor | None = None
    ) -> None:
        self.module = module
        self.frozen = frozen
        self._sparse_table = sparse_table
        first = module.layers[0]
        self.depth = len(module.layers)
        self.head_count = first.self_attn.num_heads
        self._weight = first.fc1.weight
        self._dtype = get_matmul_dtype(self._weight)
        self._pre_norm = first.normalize_before
        self._activation = first.activation_fn

        training = module.training and not frozen
        self._dropout = first.dropout_module.p if training else 0.0
        self._attention_dropout = first.self_attn.dropout_module.p if training else 0.0
        self._activation_dropout = first.activation_dropout_module.p if training else 0.0

        self.sublayers = [part for layer in module.layers for part in self._build_sublayers(layer)]
        self._first_norm = self.sublayers[0].norm
        if self._pre_norm:
            norms = [sublayer.norm for sublayer in self.sublayers[1:]]
            for index, norm in enumerate([*norms, self._get_norm_weights(module.layer_norm)]):
                self.sublayers[index] = self.sublayers[index]._replace(norm=norm)

    def fuse_projections(self, *layers: nn.Linear, relu: bool = False) -> Linear:
        """Return one matmul for the concatenated outputs of `layers` on the same input."""
        weight: Tensor = layers[0].weight
        bias: Tensor = layers[0].bias
        if len(layers) > 1:
            if not self.frozen and weight.is_cpu and weight.shape[1] >= _MIN_UNFUSED_WIDTH:
                projections = [self.fuse_projections(layer, relu=relu) for layer in layers]
                return lambda x: torch.cat([project(x) for project in projections], dim=1)
            weight = torch.cat([layer.weight for layer in layers])
            bias = torch.cat([layer.bias for layer in layers])
        if self.frozen:
            return freeze_linear(weight, bias, relu)
        return partial(linear, weight=weight, bias=bias, relu=relu)

    def _get_norm_weights(self, norm: nn.LayerNorm) -> LayerNormWeights:
        weight, bias = norm.weight[None], norm.bias[None]
        if self.frozen:
            weight, bias = weight.detach(), bias.detach()
        return LayerNormWeights(weight, bias, norm.eps)

    def _build_sublayers(self, layer: TransformerDecoderLayerBase) -> list[Sublayer]:
        fuse = self.fuse_projections
        attention = layer.self_attn
        qkv_projection = fuse(attention.q_proj, attention.k_proj, attention.v_proj)
        parts = [(qkv_projection, fuse(attention.out_proj), layer.self_attn_layer_norm)]
        if (attention := getattr(layer, "encoder_attn", None)) is not None:
            norm = layer.encoder_attn_layer_norm
            parts.append((fuse(attention.q_proj), fuse(attention.out_proj), norm))
        fc1 = fuse(layer.fc1, relu=self._activation is F.relu)
        parts.append((fc1, fuse(layer.fc2), layer.final_layer_norm))
        return [Sublayer(a, b, self._get_norm_weights(norm)) for a, b, norm in parts]

    def build_source_projections(self) -> list[Linear]:
        """Return each decoder layer's projection of encoder states to keys and values."""
        attentions = [layer.encoder_attn for layer in self.module.layers]
        return [self.fuse_projections(module.k_proj, module.v_proj) for module in attentions]

    def activate(self, x: Tensor) -> Tensor:
        if self._activation is not F.relu:  # ReLU is fused with the matmul
            x = self._activation(x)
        return dropout(x, self._activation_dropout)

    def get_position_embeddings(self, length: int) -> Tensor | None:
        """Return the embeddings of positions 0 to `length` - 1, if the model has any."""
        table = self.module.embed_positions
        if table is None:
            return None
        start = self.module.padding_idx + 1
        stop = start + length
        if isinstance(table, nn.Embedding):
            return table.weight[start:stop]
        if stop > len(table.weights):
            extended = table.get_embedding(2 * stop, table.embedding_dim, self.module.padding_idx)
            table.weights = extended.to(table.weights)
        return table.weights[start:stop]

    def _look_up_tokens(self, tokens: Tensor) -> Tensor:
        embedding, table = self.module.embed_tokens, self._sparse_table
        if table is None or not isinstance(embedding, nn.Embedding):
            return embedding(tokens)
        is_tied = table._base is embedding.weight
        if not is_tied or embedding.max_norm is not None or embedding.scale_grad_by_freq:
            return embedding(tokens)
        if isinstance(embedding, StartSymbolEmbedding):
            tokens = embedding.get_row_indices(tokens)
        return F.embedding(tokens, table, embedding.padding_idx, sparse=True)

    def embed(self, tokens: Tensor, position_embeddings: Tensor | None) -> ResidualState:
        x = self._look_up_tokens(tokens)
        scale = self.module.embed_scale
        x = x * scale if position_embeddings is None else position_embeddings.add(x, alpha=scale)
        if self.module.layernorm_embedding is not None:
            x = self.module.layernorm_embedding(x)
        x = dropout(x, self._dropout)
        return ResidualState(x, self._first_norm.normalize(x) if self._pre_norm else x)

    def finish_sublayer(self, residual: Tensor, sublayer: Sublayer, x: Tensor) -> ResidualState:
        """Project `x`, the result of a `SublayerFunction`, add it to `residual` and normalize."""
        dtype = self._dtype if self._pre_norm else residual.dtype  # the residual keeps its dtype
        update = sublayer.output_projection(x)
        summed, normed = add_layer_norm(residual, update, self._dropout, sublayer.norm, dtype)
        return ResidualState(summed if self._pre_norm else normed, normed)

    def run_sublayers(
        self, state: ResidualState, functions: Sequence[SublayerFunction], start: int = 0
    ) -> ResidualState:
        """Apply one sublayer for each of `functions`, from the index `start`."""
        for sublayer, function in zip(self.sublayers[start:], functions, strict=False):
            x = function(sublayer.input_projection(state.normed))
            state = self.finish_sublayer(state.residual, sublayer, x)
        return state

    def encode(self, tokens: Tensor, causal: bool = False) -> tuple[Tensor, PackedLayout]:
        """Return the packed states of an encoder or language model for padded `tokens` [B, S]."""
        state, layout = self._embed_batch(tokens)
        functions = [self._bind_self_attention(layout, causal), self.activate]
        return self.run_sublayers(state, functions * self.depth).normed, layout

    def decode(
        self, tokens: Tensor, encoder_states: Tensor, source_layout: PackedLayout
    ) -> tuple[Tensor, PackedLayout]:
        """Return the packed states of a decoder under teacher forcing with `tokens` [B, T]."""
        state, layout = self._embed_batch(tokens)
        self_attention = self._bind_self_attention(layout, causal=True)
        pattern = VarlenPattern(layout, source_layout, self.head_count)
        attend = partial(
            attend_varlen, pattern=pattern, dropout_probability=self._attention_dropout
        )
        functions: list[SublayerFunction] = []
        for project in self.build_source_projections():
            cross_attention = partial(attend, key_values=project(encoder_states))
            functions += [self_attention, cross_attention, self.activate]
        return self.run_sublayers(state, functions).normed, layout

    def _embed_batch(self, tokens: Tensor) -> tuple[ResidualState, PackedLayout]:
        packed, layout = pack_tokens(tokens, self.module.padding_idx, like=self._weight)
        table = self.get_position_embeddings(layout.max_length)
        position_embeddings = None if table is None else F.embedding(layout.positions, table)
        return self.embed(packed, position_embeddings), layout

    def _bind_self_attention(self, layout: PackedLayout, causal: bool) -> SublayerFunction:
        pattern = VarlenPattern(layout, layout, self.head_count, causal)
        return lambda qkv: attend_varlen(qkv, qkv, pattern, self._attention_dropout)
