"""Convert state dicts between `transformers` and our Transformer.

The layers have the same parameter names in both, apart from a prefix. Neither function reorders
the vocabulary.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.models.pretrained.families import Family, Options

Weights = dict[str, Tensor]

SOURCE_EMBEDDING = "encoder.embed_tokens.weight"
TARGET_EMBEDDING = "decoder.embed_tokens.weight"
OUTPUT_WEIGHT = "decoder.output_projection.weight"
OUTPUT_BIAS = "decoder.output_projection.bias"

_PREFIX = "model."
_SHARED_EMBEDDING = "shared.weight"
_POSITION_TABLES = "encoder.embed_positions.weight", "decoder.embed_positions.weight"
_POSITION_OFFSET = 2  # fairseq's first position follows the padding index.
_VERSION_KEYS = "encoder.version", "decoder.version"
_VERSION = 3.0  # fairseq removes the final layer norm from a state dict of an earlier version.


def import_weights(family: Family, external: Mapping[str, Tensor]) -> Weights:
    """Return our state dict for the `external` one. Equal embedding tables become one tensor."""
    weights = {
        name.removeprefix(_PREFIX): weight
        for name, weight in external.items()
        if name.startswith(_PREFIX)
    }
    weights.pop(_SHARED_EMBEDDING, None)
    weights[OUTPUT_WEIGHT] = external["lm_head.weight"]
    if torch.equal(weights[OUTPUT_WEIGHT], weights[TARGET_EMBEDDING]):
        weights[OUTPUT_WEIGHT] = weights[TARGET_EMBEDDING]
        if torch.equal(weights[SOURCE_EMBEDDING], weights[TARGET_EMBEDDING]):
            weights[SOURCE_EMBEDDING] = weights[TARGET_EMBEDDING]
    if family.has_output_bias and external["final_logits_bias"].any():
        weights[OUTPUT_BIAS] = external["final_logits_bias"][0]
    if family.positions == "fixed":
        for name in _POSITION_TABLES:
            weights[name] = F.pad(weights[name], (0, 0, _POSITION_OFFSET, 0))
    return weights | {name: torch.tensor([_VERSION]) for name in _VERSION_KEYS}


def infer_embedding_options(weights: Mapping[str, Tensor]) -> Options:
    """Return the model options that describe the tied tables and the output bias of `weights`."""
    source, target, output = (
        weights[name].data_ptr() for name in (SOURCE_EMBEDDING, TARGET_EMBEDDING, OUTPUT_WEIGHT)
    )
    return {
        "share_all_embeddings": source == target == output,
        "share_decoder_input_output_embed": target == output,
        "output_bias": OUTPUT_BIAS in weights,
    }


def export_weights(family: Family, weights: Mapping[str, Tensor]) -> Weights:
    """Return the state dict of `transformers` for our `weights`, with no tensor under two names."""
    body = {name: weight for name, weight in weights.items() if name not in _VERSION_KEYS}
    output_weight = body.pop(OUTPUT_WEIGHT)
    output_bias = body.pop(OUTPUT_BIAS, torch.zeros(len(output_weight)))
    external = {}
    if infer_embedding_options(weights)["share_all_embeddings"]:
        body[_SHARED_EMBEDDING] = body.pop(SOURCE_EMBEDDING)
        del body[TARGET_EMBEDDING]
    else:
        external["lm_head.weight"] = output_weight.clone()
        if family.positions != "fixed":  # Only Marian can be configured without this table.
            body[_SHARED_EMBEDDING] = body[SOURCE_EMBEDDING].clone()
    if family.has_output_bias:
        external["final_logits_bias"] = output_bias[None]
    if family.positions == "fixed":
        for name in _POSITION_TABLES:
            body[name] = body[name][_POSITION_OFFSET:].clone()
    return external | {_PREFIX + name: weight for name, weight in body.items()}
