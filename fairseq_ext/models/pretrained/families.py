"""The published model families, and the mapping between their configs and our model options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fairseq_ext.errors import UserError

Options = dict[str, Any]

# From `activation_function` to --activation-fn. Export takes the first name of each function.
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_accurate",
    "gelu_fast": "gelu_accurate",
    "gelu_pytorch_tanh": "gelu_accurate",
    "swish": "swish",
    "silu": "swish",
}
_DROPOUT_KEYS = "dropout", "attention_dropout", "activation_dropout"
_STACKS = "encoder", "decoder"


@dataclass(frozen=True)
class Family:
    """How one architecture of `transformers` configures our Transformer.

    Attributes:
        name: The name in messages.
        model_type: The value of `model_type` in config.json.
        class_name: The translation model's class in `transformers`.
        is_pre_norm: Whether layer norm precedes each sublayer, with a final one after each stack.
        has_embedding_norm: Whether a layer norm follows the embeddings.
        positions: "learned" for a trained table, "fixed" for a frozen table whose first row is
            position 0, or "sinusoidal" for fairseq's own sinusoids.
        has_output_bias: Whether the model has `final_logits_bias`.
    """

    name: str
    model_type: str
    class_name: str
    is_pre_norm: bool
    has_embedding_norm: bool
    positions: Literal["learned", "fixed", "sinusoidal"]
    has_output_bias: bool

    @property
    def fixed_options(self) -> Options:
        """The model options that every member of the family has."""
        options = {
            "layernorm_embedding": self.has_embedding_norm,
            "fixed_positions": self.positions == "fixed",
        }
        for stack in _STACKS:
            options[f"{stack}_normalize_before"] = self.is_pre_norm
            options[f"{stack}_learned_pos"] = self.positions != "sinusoidal"
        return options

    def import_config(self, config: Mapping[str, Any]) -> Options:
        """Return the options of --arch transformer for the `transformers` `config`."""
        activation = config["activation_function"]
        if activation not in _ACTIVATIONS:
            raise UserError(
                f"activation_function {activation} is not supported, only {', '.join(_ACTIVATIONS)}"
            )
        if self.positions == "sinusoidal" and config["pad_token_id"] != 1:
            raise UserError(
                f"pad_token_id {config['pad_token_id']} shifts the positions of this {self.name} "
                "model, and only 1 is supported"
            )
        options = self.fixed_options | {key: float(config[key]) for key in _DROPOUT_KEYS}
        options["activation_fn"] = _ACTIVATIONS[activation]
        options["no_scale_embedding"] = not config["scale_embedding"]
        options["max_source_positions"] = config["max_position_embeddings"]
        options["max_target_positions"] = config["max_position_embeddings"]
        for stack in _STACKS:
            options[f"{stack}_embed_dim"] = config["d_model"]
            options[f"{stack}_ffn_embed_dim"] = config[f"{stack}_ffn_dim"]
            options[f"{stack}_layers"] = config[f"{stack}_layers"]
            options[f"{stack}_attention_heads"] = config[f"{stack}_attention_heads"]
        return options

    def export_config(self, options: Mapping[str, Any]) -> Options:
        """Return the `transformers` config for the model `options`, without the vocabulary."""
        activation = str(options["activation_fn"]).replace("gelu_fast", "gelu_accurate")
        names = [name for name, function in _ACTIVATIONS.items() if function == activation]
        if not names:
            raise UserError(f"a {self.name} model cannot have --activation-fn {activation}")
        config = {key: options[key] for key in _DROPOUT_KEYS}
        config["architectures"] = [self.class_name]
        config["activation_function"] = names[0]
        config["scale_embedding"] = not options["no_scale_embedding"]
        config["max_position_embeddings"] = options["max_target_positions"]
        config["d_model"] = options["encoder_embed_dim"]
        for stack in _STACKS:
            config[f"{stack}_ffn_dim"] = options[f"{stack}_ffn_embed_dim"]
            config[f"{stack}_layers"] = options[f"{stack}_layers"]
            config[f"{stack}_attention_heads"] = options[f"{stack}_attention_heads"]
            config[f"{stack}_layerdrop"] = 0.0
        return config


MARIAN = Family(
    "Marian",
    "marian",
    "MarianMTModel",
    is_pre_norm=False,
    has_embedding_norm=False,
    positions="fixed",
    has_output_bias=True,
)
M2M_100 = Family(
    "M2M-100/NLLB",
    "m2m_100",
    "M2M100ForConditionalGeneration",
    is_pre_norm=True,
    has_embedding_norm=False,
    positions="sinusoidal",
    has_output_bias=False,
)
MBART = Family(
    "mBART",
    "mbart",
    "MBartForConditionalGeneration",
    is_pre_norm=True,
    has_embedding_norm=True,
    positions="learned",
    has_output_bias=True,
)
BART = Family(
    "BART",
    "bart",
    "BartForConditionalGeneration",
    is_pre_norm=False,
    has_embedding_norm=True,
    positions="learned",
    has_output_bias=True,
)
FAMILIES = {family.model_type: family for family in (MARIAN, M2M_100, MBART, BART)}


def find_family(options: Mapping[str, Any]) -> Family | None:
    """Return the family whose layer norms and positions the model `options` describe, if any."""
    for family in FAMILIES.values():
        if all(bool(options.get(key)) == value for key, value in family.fixed_options.items()):
            return family
    return None
