"""The configs of the recurrent models. Each field is a flag and a Hydra key."""

from dataclasses import dataclass, fields

from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag, option
from fairseq_ext.models.embeddings import FactorEmbeddingConfig

_SIZE_SUFFIXES = "_dim", "_size", "_layers", "_positions"


@dataclass
class RecurrentConfig(FactorEmbeddingConfig):
    encoder_embed_dim: int = option(256, "dimension of the source embeddings, tags included")
    encoder_hidden_size: int = option(256, "dimension of the encoder's state, in each direction")
    encoder_layers: int = option(1, "number of encoder layers")
    decoder_embed_dim: int = option(256, "dimension of the target embeddings")
    decoder_hidden_size: int = option(256, "dimension of the decoder's state and of its attention")
    decoder_layers: int = option(1, "number of decoder layers")
    decoder_out_embed_dim: int | None = option(
        None, "dimension of the layer before the softmax; by default --decoder-embed-dim"
    )
    layer_norm: bool = option(False, "apply layer norm to every gate projection")
    layer_norm_encoder_only: bool = option(False, "leave the decoder out of --layer-norm")
    embed_init_std: float = option(0.1, "standard deviation of the embeddings before training")
    # These flags are also the task's. Decoding splits longer lines, as it does for a Transformer.
    max_source_positions: int = option(1024, "maximum tokens in a source sentence")
    max_target_positions: int = option(1024, "maximum tokens in a target sentence")

    dropout: float = option(0.3, "the default of the four probabilities below")
    encoder_dropout_in: float | None = option(None, "dropout on the source embeddings")
    encoder_dropout_out: float | None = option(None, "dropout after each encoder layer")
    decoder_dropout_in: float | None = option(None, "dropout on the target embeddings")
    decoder_dropout_out: float | None = option(
        None, "dropout between decoder layers and before the softmax"
    )

    share_decoder_input_output_embed: bool = option(True, "tie the output and target embeddings")
    share_all_embeddings: bool = option(False, "one table for both sides, with a joint vocabulary")
    encoder_embed_path: str | None = option(
        None, "initialize the source embeddings from word vectors or a language model's checkpoint"
    )
    decoder_embed_path: str | None = option(None, "initial target embeddings, likewise")
    encoder_freeze_embed: bool = option(False, "do not train the source tokens' embeddings")
    decoder_freeze_embed: bool = option(False, "do not train the target embeddings")


@dataclass
class AttentionConfig(RecurrentConfig):
    encoder_bidirectional: bool = option(True, "read the source in both directions")
    reverse_source: bool = option(False, "if not in both directions, read it from its end")
    conditional: bool = option(False, "decode with a cell, then attention, then a second cell")


@dataclass
class Seq2SeqConfig(RecurrentConfig):
    reverse_source: bool = option(True, "read the source from its end")


@dataclass
class ReconstructorConfig(AttentionConfig):
    reconstruction_weight: float = option(
        1.0, "weight of the source's reconstruction, in the loss and in reranking"
    )


def resolve_config(cfg: AttentionConfig) -> None:
    """Fill in the fields of `cfg` that default to other fields, and reject invalid values."""
    if cfg.decoder_out_embed_dim is None:
        cfg.decoder_out_embed_dim = cfg.decoder_embed_dim
    for name in (field.name for field in fields(RecurrentConfig)):
        if "dropout" in name and getattr(cfg, name) is None:
            setattr(cfg, name, cfg.dropout)
        value = getattr(cfg, name)
        if "dropout" in name and not 0 <= value < 1:
            raise UserError(f"{format_flag(name)} must be at least 0 and below 1, not {value}")
        if name.endswith(_SIZE_SUFFIXES) and value is not None and value < 1:
            raise UserError(f"{format_flag(name)} must be at least 1, not {value}")
    if not 0 < cfg.embed_init_std <= 10:
        raise UserError(f"--embed-init-std must be above 0, up to 10, not {cfg.embed_init_std}")

    if getattr(cfg, "encoder_bidirectional", False) and cfg.reverse_source:
        raise UserError("--reverse-source has no effect without --no-encoder-bidirectional; add it")
    if cfg.share_all_embeddings:
        cfg.share_decoder_input_output_embed = True
        require_equal(cfg, "--share-all-embeddings", "encoder_embed_dim", "decoder_embed_dim")
    if cfg.share_decoder_input_output_embed:
        cause = "sharing the output embeddings (see --no-share-decoder-input-output-embed)"
        require_equal(cfg, cause, "decoder_embed_dim", "decoder_out_embed_dim")


def require_equal(cfg: AttentionConfig, cause: str, *names: str) -> None:
    if len({getattr(cfg, name) for name in names}) > 1:
        values = (f"{format_flag(name)} ({getattr(cfg, name)})" for name in names)
        raise UserError(f"{cause} needs the same {' and '.join(values)}")
