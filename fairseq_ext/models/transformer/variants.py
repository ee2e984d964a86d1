"""The options that published Transformers need and that fairseq's `transformer` lacks."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from fairseq.data import Dictionary
from fairseq.dataclass import FairseqDataclass
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models.transformer import TransformerDecoderBase, TransformerModelBase
from torch import Tensor, nn

from fairseq_ext.errors import UserError
from fairseq_ext.flags import option


@dataclass
class VariantConfig(FairseqDataclass):
    # No name starts with `encoder_` or `decoder_`, which `TransformerConfig` would intercept.
    output_bias: bool = option(False, "add a bias to the output projection")
    fixed_positions: bool = option(
        False, "never train the tables of --encoder-learned-pos and --decoder-learned-pos"
    )
    start_symbol: str | None = option(
        None, "the symbol whose embedding is the decoder's first input, in place of </s>"
    )


class StartSymbolEmbedding(nn.Embedding):
    """A decoder's embedding table that looks up EOS, its first input, in the row `start_index`.

    Batches and searches can therefore start with EOS for every model.
    """

    def __init__(self, table: nn.Embedding, dictionary: Dictionary, start_symbol: str) -> None:
        if start_symbol not in dictionary:
            raise UserError(f"--start-symbol {start_symbol} is not in the target dictionary")
        row_count, embed_dim = table.weight.shape
        super().__init__(row_count, embed_dim, table.padding_idx, _weight=table.weight)
        self.weight = table.weight  # the same parameter, which other modules may share
        self.eos_index = dictionary.eos()
        self.start_index = dictionary.index(start_symbol)

    def get_row_indices(self, tokens: Tensor) -> Tensor:
        return tokens.masked_fill(tokens == self.eos_index, self.start_index)

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(self.get_row_indices(tokens))


def add_variant_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `VariantConfig` to `parser`, and "swish" to its --activation-fn."""
    gen_parser_from_dataclass(parser, VariantConfig(), delete_default=True)
    for action in parser._actions:
        if action.dest == "activation_fn" and action.choices:
            action.choices = [*action.choices, "swish"]


def apply_variant_options(model: TransformerModelBase, args: Namespace) -> None:
    """Modify `model`, as fairseq built it, according to the `VariantConfig` options in `args`."""
    for stack in model.encoder, model.decoder:
        for layer in stack.layers:
            if getattr(layer, "activation_fn", None) is nn.SiLU:  # fairseq's "swish" is the class.
                layer.activation_fn = F.silu
        if getattr(args, "fixed_positions", False) and stack.embed_positions is not None:
            stack.embed_positions.requires_grad_(False)
    decoder = model.decoder
    if getattr(args, "output_bias", False):
        _add_output_bias(decoder)
    if symbol := getattr(args, "start_symbol", None):
        decoder.embed_tokens = StartSymbolEmbedding(
            decoder.embed_tokens, decoder.dictionary, symbol
        )


def _add_output_bias(decoder: TransformerDecoderBase) -> None:
    projection = decoder.output_projection
    if projection is None:
        raise UserError("--output-bias cannot be combined with --adaptive-softmax-cutoff")
    projection.bias = nn.Parameter(torch.zeros(projection.out_features))
