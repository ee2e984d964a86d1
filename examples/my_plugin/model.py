from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture


@register_model("tied_transformer")
class TiedTransformerModel(TransformerModel):
    """A Transformer whose encoder layers share their weights."""

    @classmethod
    def build_encoder(cls, args, src_dict, embed_tokens):
        encoder = super().build_encoder(args, src_dict, embed_tokens)
        for index in range(1, len(encoder.layers)):
            encoder.layers[index] = encoder.layers[0]
        return encoder


@register_model_architecture("tied_transformer", "tied_transformer")
def set_defaults(args):
    args.encoder_embed_dim = getattr(args, "encoder_embed_dim", 64)
    args.encoder_ffn_embed_dim = getattr(args, "encoder_ffn_embed_dim", 128)
    args.encoder_layers = getattr(args, "encoder_layers", 2)
    args.decoder_layers = getattr(args, "decoder_layers", 2)
    base_architecture(args)
