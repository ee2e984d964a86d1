"""Excluding embeddings or layers from training, which saves their gradients and optimizer state."""

from dataclasses import dataclass

from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel
from torch import nn

from fairseq_ext.errors import UserError
from fairseq_ext.flags import option
from fairseq_ext.models.embeddings import get_token_embedding


@dataclass
class FinetuningOptions(FairseqDataclass):
    """The translation task's options for training that starts from a trained model."""

    freeze_embeddings: bool = option(
        False, "do not train the token and position embeddings and the output projection"
    )
    freeze_encoder_layers: int = option(0, "do not train the first N encoder layers")
    freeze_decoder_layers: int = option(0, "do not train the first N decoder layers")
    related_languages: str | None = option(
        None,
        "NEW:OLD[,NEW:OLD...]: initialize a new language's token from that of a language of "
        "--finetune-from-model, in place of the mean of all",
    )


def freeze_parameters(model: BaseFairseqModel, options: FinetuningOptions) -> None:
    """Clear `requires_grad` on the parameters of `model` that `options` select."""
    modules = _list_embeddings(model) if options.freeze_embeddings else []
    modules += _list_layers(model, "encoder", options.freeze_encoder_layers)
    modules += _list_layers(model, "decoder", options.freeze_decoder_layers)
    for module in modules:
        module.requires_grad_(False)
    if modules and not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("the --freeze-* flags leave no parameter to train; freeze fewer layers")


def _list_embeddings(model: BaseFairseqModel) -> list[nn.Module]:
    """Return the token and position tables and the output projection, but no factor's table."""
    modules: list[nn.Module | None] = []
    for side in model.encoder, model.decoder:
        if not hasattr(side, "embed_tokens"):
            raise UserError("this architecture has no `embed_tokens` for --freeze-embeddings")
        modules.append(get_token_embedding(side))
        modules += [getattr(side, name, None) for name in ("embed_positions", "output_projection")]
    return [module for module in modules if module is not None]


def _list_layers(model: BaseFairseqModel, side: str, layer_count: int) -> list[nn.Module]:
    if not layer_count:
        return []
    # `children` also lists the layers that LayerDrop would skip in an iteration.
    layers = list(getattr(getattr(model, side), "layers", nn.Module()).children())
    if not 0 < layer_count <= len(layers):
        raise UserError(
            f"--freeze-{side}-layers must be from 0 to {len(layers)}, the length of this model's "
            f"`{side}.layers`, not {layer_count}"
        )
    return layers[:layer_count]
