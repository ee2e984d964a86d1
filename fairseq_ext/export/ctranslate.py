"""Convert a Transformer to the format of the CTranslate2 inference engine."""

import sys
from pathlib import Path

import torch
from fairseq.models import BaseFairseqModel

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import EOS
from fairseq_ext.errors import UserError
from fairseq_ext.export.generation import write_settings
from fairseq_ext.flags import format_flag
from fairseq_ext.inference.ctranslate2_engine import SUPPORTED_OPTIONS
from fairseq_ext.inference.defaults import GENERATION_FILE, read_default_options
from fairseq_ext.models.transformer.model import TransformerModel

# From fairseq's names to CTranslate2's.
_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "gelu_fast": "GELUTanh",
    "gelu_accurate": "GELUTanh",
    "swish": "SWISH",
}


def write_ctranslate2(
    model: BaseFairseqModel, directory: DataFolder, destination: Path, quantization: str | None
) -> None:
    """Write a built `model`, since CTranslate2's own converter would unpickle the checkpoint."""
    if feature := _find_inexpressible_feature(model, directory):
        raise UserError(
            f"--format ctranslate2 cannot express {feature}; export in the default format"
        )
    try:
        from ctranslate2 import specs
        from ctranslate2.converters import fairseq as converter
    except ImportError:
        raise UserError(
            "--format ctranslate2 needs CTranslate2: pip install 'fairseq-ext[export]'"
        ) from None

    cfg = model.cfg
    spec = specs.TransformerSpec.from_config(
        (len(model.encoder.layers), len(model.decoder.layers)),
        cfg.encoder.attention_heads,
        pre_norm=cfg.encoder.normalize_before,
        activation=getattr(specs.Activation, _ACTIVATIONS[str(cfg.activation_fn)]),
        alignment_heads=0,  # the mean of all heads, as in fairseq
        layernorm_embedding=cfg.layernorm_embedding,
    )
    with torch.no_grad():
        converter.set_transformer_encoder(spec.encoder, model.encoder)
        converter.set_transformer_decoder(spec.decoder, model.decoder)
    spec.register_source_vocabulary(directory.source.symbols)
    spec.register_target_vocabulary(directory.target.symbols)
    spec.config.decoder_start_token = getattr(cfg, "start_symbol", None) or spec.config.eos_token
    spec.config.add_source_eos = EOS not in directory.source_suffix
    spec.config.add_attribute("max_positions", list(model.max_positions()))
    spec.validate()
    spec.optimize(quantization=quantization)
    spec.save(str(destination))
    _remove_unsupported_defaults(destination)


def _remove_unsupported_defaults(directory: Path) -> None:
    """Remove the options that CTranslate2 lacks from the generation.yaml of `directory`."""
    settings = read_default_options(directory)
    if names := [name for name in settings if name not in SUPPORTED_OPTIONS]:
        print(f"CTranslate2 has no equivalent of {', '.join(names)}", file=sys.stderr)
        (directory / GENERATION_FILE).unlink()
        write_settings(directory, {name: settings[name] for name in settings if name not in names})


def find_nonstandard_feature(model: BaseFairseqModel, directory: DataFolder) -> str | None:
    """Describe a feature of `model` that no external format has, or return None."""
    if type(model) is not TransformerModel:
        return f"this model ({type(model).__name__}), only --arch transformer and its presets"
    if directory.factors:
        return f"source factors ({', '.join(directory.factors)})"
    if model.cfg.no_token_positional_embeddings:
        return "--no-token-positional-embeddings"
    return model.find_unsupported_feature()


def _find_inexpressible_feature(model: BaseFairseqModel, directory: DataFolder) -> str | None:
    if feature := find_nonstandard_feature(model, directory):
        return feature
    cfg = model.cfg
    if str(cfg.activation_fn) not in _ACTIVATIONS:
        return f"--activation-fn {cfg.activation_fn}"
    for name in "attention_heads", "normalize_before":
        if getattr(cfg.encoder, name) != getattr(cfg.decoder, name):
            return (
                f"different {format_flag(f'encoder_{name}')} and {format_flag(f'decoder_{name}')}"
            )
    return None
