"""fairseq's `transformer` and `transformer_lm`, with the same parameters and a fast path."""

from argparse import ArgumentParser, Namespace
from typing import Any

from fairseq import models, modules
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models import transformer, transformer_lm
from fairseq.modules import layer_norm, transformer_layer
from fairseq.tasks import FairseqTask
from torch import Tensor, nn

from fairseq_ext.models import embeddings
from fairseq_ext.models.fast_path import FastTranslator, find_custom_model_code, list_modules
from fairseq_ext.models.transformer import variants
from fairseq_ext.models.transformer.decoding import TransformerIncrementalDecoder
from fairseq_ext.models.transformer.layers import EncoderOrDecoder, PackedTransformerLayers
from fairseq_ext.ops.embedding import DensifyGradient
from fairseq_ext.ops.packing import PackedLayout
from fairseq_ext.ops.softmax import Readout
from fairseq_ext.search.decoder import IncrementalDecoder

LAYER_TYPES = frozenset(
    {
        transformer.TransformerEncoder,
        transformer.TransformerEncoderBase,
        transformer.TransformerDecoder,
        transformer.TransformerDecoderBase,
        transformer_layer.TransformerEncoderLayerBase,
        transformer_layer.TransformerDecoderLayerBase,
        modules.MultiheadAttention,
        modules.FairseqDropout,
        modules.LearnedPositionalEmbedding,
        modules.SinusoidalPositionalEmbedding,
        getattr(layer_norm, "FusedLayerNorm", nn.LayerNorm),  # defined where Apex is installed
        nn.Embedding,
        nn.LayerNorm,
        nn.Linear,
        nn.ModuleList,
        embeddings.FactoredEmbedding,
        variants.StartSymbolEmbedding,
    }
)
_NORMFORMER_NAMES = frozenset({"attn_ln", "c_attn", "ffn_layernorm", "w_resid"})
# From this number of output weights, a tied embedding's gradient is accumulated as sparse rows.
_MIN_SPARSE_TABLE_SIZE = 1 << 22


def replace_stock_model[T: type](subclass: T) -> T:
    """Register `subclass` under its base class's names, which `register_model` would ignore."""
    for registry in (models.MODEL_REGISTRY, models.ARCH_MODEL_REGISTRY):
        for name, model in registry.items():
            if model is subclass.__bases__[0]:
                registry[name] = subclass
    return subclass


def _find_unsupported_feature(
    model: models.BaseFairseqModel, entry_point: str, *stacks: EncoderOrDecoder
) -> str | None:
    """Describe an option or user code that `PackedTransformerLayers` would ignore, or return None.

    Args:
        model: A translator or language model with the attribute `layer_types`.
        entry_point: The fast path's method, `readout` or `build_incremental_decoder`.
        stacks: The model's decoder, then its encoder if it has one.
    """
    if custom_code := find_custom_model_code(model, entry_point, model.layer_types):
        # Some options add layer types or hooks, and the option is the better description.
        has_fairseq_stacks = all(type(stack) in LAYER_TYPES for stack in stacks)
        return (has_fairseq_stacks and _find_unsupported_option(*stacks)) or custom_code
    if option := _find_unsupported_option(*stacks):
        return option
    if not all(_has_uniform_layers(stack) and _has_standard_modules(stack) for stack in stacks):
        return "layers with attributes of their own"
    return None


def _find_unsupported_option(decoder: EncoderOrDecoder, *others: EncoderOrDecoder) -> str | None:
    cfg = decoder.cfg
    layers = [layer for stack in (decoder, *others) for layer in stack.layers]
    features = {
        "an encoder or decoder without layers": not all(s.layers for s in (decoder, *others)),
        "--encoder-layerdrop": cfg.encoder.layerdrop,
        "--decoder-layerdrop": cfg.decoder.layerdrop,
        "--quant-noise-pq": cfg.quant_noise.pq,
        "--quant-noise-scalar": cfg.quant_noise.scalar,
        "--adaptive-softmax-cutoff": decoder.adaptive_softmax,
        "--decoder-output-dim": decoder.project_in_dim or decoder.project_out_dim,
        "--no-cross-attention": cfg.no_cross_attention,
        "--cross-self-attention": cfg.cross_self_attention,
        "--no-decoder-final-norm": cfg.decoder.normalize_before and cfg.no_decoder_final_norm,
        "--checkpoint-activations": cfg.checkpoint_activations,
        "--base-layers": cfg.base_layers,
        "xFormers attention": cfg.encoder.xformers_att_config or cfg.decoder.xformers_att_config,
        "--ddp-backend fully_sharded": getattr(cfg, "ddp_backend", None) == "fully_sharded",
        "NormFormer scaling": any(
            not _NORMFORMER_NAMES.isdisjoint([*layer._modules, *layer._parameters])
            for layer in layers
        ),
    }
    return next((name for name, used in features.items() if used), None)


def _has_uniform_layers(stack: EncoderOrDecoder) -> bool:
    """Return whether all layers agree in the attributes that are read only from the first."""
    layer_attributes, attention_attributes = set(), set()
    for layer in stack.layers:
        children = layer._modules
        dropouts = children["dropout_module"].p, children["activation_dropout_module"].p
        # `--activation-fn linear` gives each layer a new lambda with the same code.
        activation = getattr(layer.activation_fn, "__code__", layer.activation_fn)
        layer_attributes.add((layer.normalize_before, activation, dropouts))
        if "encoder_attn" in children and children["encoder_attn"] is None:
            return False
        for attention in filter(None, map(children.get, ("self_attn", "encoder_attn"))):
            if attention.bias_k is not None or attention.add_zero_attn:
                return False
            if attention.scaling != attention.head_dim**-0.5:
                return False
            attention_attributes.add((attention.num_heads, attention.dropout_module.p))
    first = stack.layers[0]
    return (
        len(layer_attributes) == len(attention_attributes) == 1
        and first.dropout_module.p == stack.dropout_module.p
        and first.normalize_before == (stack.layer_norm is not None)
    )


def _has_standard_modules(stack: EncoderOrDecoder) -> bool:
    """Return whether the modules of `stack` share its mode, and have all their usual weights."""
    output_projection = getattr(stack, "output_projection", None)
    for module in list_modules(stack):
        if module.training != stack.training or vars(module).get("apply_during_inference"):
            return False
        needs_bias = type(module) in (nn.LayerNorm, nn.Linear) and module is not output_projection
        if needs_bias and module._parameters["bias"] is None:
            return False
    return True


def _build_readout(decoder: EncoderOrDecoder, states: Tensor, layout: PackedLayout) -> Readout:
    projection = decoder.output_projection
    return Readout(states[: layout.offsets[-2]], projection.weight, projection.bias)


@replace_stock_model
class TransformerModel(transformer.TransformerModel, FastTranslator):
    layer_types = LAYER_TYPES

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        gen_parser_from_dataclass(parser, embeddings.FactorEmbeddingConfig(), delete_default=True)
        variants.add_variant_arguments(parser)

    @classmethod
    def build_model(cls, args: Namespace, task: FairseqTask) -> TransformerModel:
        paths = embeddings.pop_embedding_paths(args)  # first, so that fairseq does not read them
        model = super().build_model(args, task)
        embeddings.add_factor_embeddings(model, args, task)
        embeddings.load_pretrained_embeddings(model, paths)
        variants.apply_variant_options(model, args)
        return model

    def find_unsupported_feature(self, entry_point: str = "readout") -> str | None:
        return _find_unsupported_feature(self, entry_point, self.decoder, self.encoder)

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor,
        prev_output_tokens: Tensor,
        *args: Any,
        readout: bool = False,
        **kwargs: Any,
    ) -> Any:
        if readout:
            return self.readout(src_tokens, prev_output_tokens)
        return super().forward(src_tokens, src_lengths, prev_output_tokens, *args, **kwargs)

    def readout(self, src_tokens: Tensor, prev_output_tokens: Tensor) -> Readout:
        weight, table = self.decoder.output_projection.weight, None
        if weight.is_cpu and weight.numel() >= _MIN_SPARSE_TABLE_SIZE:
            weight = table = DensifyGradient.apply(weight)
        encoder = PackedTransformerLayers(self.encoder, sparse_table=table)
        decoder = PackedTransformerLayers(self.decoder, sparse_table=table)
        states, layout = decoder.decode(prev_output_tokens, *encoder.encode(src_tokens))
        return _build_readout(self.decoder, states, layout)._replace(weight=weight)

    def build_incremental_decoder(self) -> IncrementalDecoder:
        return TransformerIncrementalDecoder(self)


@replace_stock_model
class TransformerLanguageModel(transformer_lm.TransformerLanguageModel):
    layer_types = LAYER_TYPES

    def find_unsupported_feature(self) -> str | None:
        return _find_unsupported_feature(self, "readout", self.decoder)

    def forward(self, src_tokens: Tensor, *args: Any, readout: bool = False, **kwargs: Any) -> Any:
        if readout:
            return self.readout(src_tokens)
        return super().forward(src_tokens, *args, **kwargs)

    def readout(self, src_tokens: Tensor) -> Readout:
        states, layout = PackedTransformerLayers(self.decoder).encode(src_tokens, causal=True)
        return _build_readout(self.decoder, states, layout)
