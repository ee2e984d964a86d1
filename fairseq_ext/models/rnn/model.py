"""The recurrent translation models and their presets."""

from argparse import ArgumentParser, BooleanOptionalAction
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from fairseq.models import FairseqEncoderDecoderModel, register_model
from fairseq.modules import FairseqDropout
from fairseq.tasks import FairseqTask
from torch import Tensor, nn

from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag, override_defaults
from fairseq_ext.models import embeddings
from fairseq_ext.models.fast_path import FastTranslator
from fairseq_ext.models.output_projection import OutputProjection
from fairseq_ext.models.rnn.config import (
    AttentionConfig,
    Seq2SeqConfig,
    require_equal,
    resolve_config,
)
from fairseq_ext.models.rnn.encoder_decoder import PrefixStates, RecurrentDecoder, RecurrentEncoder
from fairseq_ext.models.rnn.layers import AttentionCell, BoundLayers, Cell, Projection
from fairseq_ext.ops.rnn_cells import GRU, LSTM
from fairseq_ext.ops.softmax import Readout
from fairseq_ext.search.decoder import (
    NO_ATTENTION_MESSAGE,
    AttentionEdit,
    DecoderState,
    IncrementalDecoder,
    StepOutput,
)


class RecurrentModel(FairseqEncoderDecoderModel, FastTranslator):
    """An LSTM with attention, unless a subclass overrides `cell_type` or `has_attention`."""

    cell_type = LSTM
    has_attention = True
    layer_types = frozenset(
        {
            RecurrentEncoder,
            RecurrentDecoder,
            AttentionCell,
            Cell,
            Projection,
            FairseqDropout,
            embeddings.FactoredEmbedding,
            nn.Embedding,
            nn.Linear,
            nn.ModuleList,
        }
    )

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        # fairseq's flag for a boolean field that defaults to true would set it to false.
        for field in fields(getattr(cls, "__dataclass")):
            if field.type is bool:
                parser.add_argument(
                    format_flag(field.name), action=BooleanOptionalAction, **field.metadata
                )
        super().add_args(parser)

    @classmethod
    def build_model(cls, cfg: AttentionConfig, task: FairseqTask) -> RecurrentModel:
        resolve_config(cfg)
        source, target = task.source_dictionary, task.target_dictionary
        if cfg.share_all_embeddings and source != target:
            raise UserError("--share-all-embeddings needs one vocabulary for both languages")
        build_embedding = partial(embeddings.build_embedding, std=cfg.embed_init_std)
        src_embed = build_embedding(len(source), cfg.encoder_embed_dim, source.pad())
        tgt_embed = build_embedding(len(target), cfg.decoder_embed_dim, target.pad())
        if cfg.share_all_embeddings:
            tgt_embed = src_embed
        if cfg.encoder_freeze_embed:
            src_embed.requires_grad_(False)
        if cfg.decoder_freeze_embed:
            tgt_embed.requires_grad_(False)

        reverse_flags = cls.get_reverse_flags(cfg)
        encoder = RecurrentEncoder(
            cfg, cls.cell_type, source, src_embed, reverse_flags, residual=cls.has_attention
        )
        context_dim = encoder.output_dim if cls.has_attention else 0
        tied = cfg.share_decoder_input_output_embed
        decoder = RecurrentDecoder(cfg, cls.cell_type, target, tgt_embed, context_dim, tied)
        model = cls(encoder, decoder)
        embeddings.add_factor_embeddings(model, cfg, task)
        embeddings.load_pretrained_embeddings(model, embeddings.pop_embedding_paths(cfg))
        return model

    @staticmethod
    def get_reverse_flags(cfg: AttentionConfig) -> tuple[bool, ...]:
        """Return, for each encoder direction, whether it reads the source from its end."""
        return (False, True) if cfg.encoder_bidirectional else (cfg.reverse_source,)

    def find_unsupported_feature(self, entry_point: str = "readout") -> str | None:
        if custom_code := super().find_unsupported_feature(entry_point):
            return custom_code
        return None if self.decoder.output_projection.bias is None else "an output bias"

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor,
        prev_output_tokens: Tensor,
        readout: bool = False,
    ) -> Any:
        if readout:
            return self.readout(src_tokens, prev_output_tokens)
        return super().forward(src_tokens, src_lengths, prev_output_tokens)

    def readout(self, src_tokens: Tensor, prev_output_tokens: Tensor) -> Readout:
        encoder_out = self.encoder(src_tokens)
        output = self.decoder.decode(BoundLayers(self.decoder), encoder_out, prev_output_tokens)
        return self.decoder.get_readout(output)

    def build_incremental_decoder(self) -> IncrementalDecoder:
        return RecurrentIncrementalDecoder(self)


class RecurrentIncrementalDecoder(IncrementalDecoder):
    @torch.no_grad()
    def __init__(self, model: RecurrentModel) -> None:
        self.model = model
        self.bound = BoundLayers(model, with_dropout=False)
        self.output_projection = OutputProjection(model.decoder.output_projection)

    def start(self, source: Tensor, max_prefixes: int, with_attention: bool) -> DecoderState:
        if with_attention and not self.model.has_attention:
            raise UserError(NO_ATTENTION_MESSAGE)
        encoder_out = self.model.encoder.encode(self.bound, source)
        prefixes = PrefixStates(self.model.decoder, self.bound, encoder_out)
        return _RecurrentState(prefixes, self.output_projection, with_attention)


class _RecurrentState(DecoderState):
    def __init__(
        self, prefixes: PrefixStates, projection: OutputProjection, with_attention: bool
    ) -> None:
        self.prefixes = prefixes
        self.output_projection = projection
        self.with_attention = with_attention
        self.shortlists: Tensor | None = None

    def restrict_vocabulary(self, shortlists: Tensor) -> bool:
        if self.output_projection.accepts(shortlists):
            self.shortlists = shortlists
        return self.shortlists is not None

    def step(
        self, parents: Tensor, tokens: Tensor, edit: AttentionEdit | None = None
    ) -> StepOutput:
        self.prefixes.select(parents)
        output = self.prefixes.extend(tokens)
        attention = output.attention if self.with_attention else None
        logits = self.output_projection(output.features, self.shortlists, self.prefixes.sentences)
        return StepOutput(logits, attention)


@register_model("lstm_attention", dataclass=AttentionConfig)
class LSTMAttentionModel(RecurrentModel):
    """A bidirectional LSTM encoder and an LSTM decoder with additive attention."""


@register_model(
    "lstm_seq2seq",
    override_defaults(Seq2SeqConfig, encoder_layers=2, decoder_layers=2, dropout=0.2),
)
class LSTMSeq2SeqModel(RecurrentModel):
    """Sutskever et al. 2014: stacked LSTMs that read the source in reverse, with no attention."""

    has_attention = False

    @classmethod
    def build_model(cls, cfg: AttentionConfig, task: FairseqTask) -> RecurrentModel:
        cause = "lstm_seq2seq passes the encoder's states to the decoder, so it"
        require_equal(cfg, cause, "encoder_layers", "decoder_layers")
        require_equal(cfg, cause, "encoder_hidden_size", "decoder_hidden_size")
        return super().build_model(cfg, task)

    @staticmethod
    def get_reverse_flags(cfg: AttentionConfig) -> tuple[bool, ...]:
        return (cfg.reverse_source,)


@register_model("gru_attention", dataclass=override_defaults(AttentionConfig, conditional=True))
class GRUAttentionModel(RecurrentModel):
    """Bahdanau et al. 2015: a bidirectional GRU encoder, and a GRU decoder with attention."""

    cell_type = GRU


# Each preset is a model of its own, because fairseq ignores a named architecture of a dataclass
# model under Hydra.


@register_model(
    "gru_attention_tutorial",
    override_defaults(
        AttentionConfig,
        encoder_embed_dim=512,
        encoder_hidden_size=512,
        decoder_embed_dim=512,
        decoder_hidden_size=512,
        share_decoder_input_output_embed=False,
        dropout=0.0,
    ),
)
class GRUTutorialModel(GRUAttentionModel):
    """The size of PaddlePaddle's translation tutorial."""


@register_model(
    "gru_attention_small",
    override_defaults(
        AttentionConfig,
        encoder_embed_dim=128,
        decoder_embed_dim=128,
        conditional=True,
        layer_norm=True,
        layer_norm_encoder_only=True,
        embed_init_std=0.01,  # larger embeddings would stay random at its learning rate
        dropout=0.5,
        encoder_dropout_in=0.3,
        decoder_dropout_in=0.0,
    ),
)
class GRUSmallModel(GRUAttentionModel):
    """The nmtpy recipe for Multi30k at WMT17."""
