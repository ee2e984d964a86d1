# The shape of Transformer-Tiny (Wu et al. 2021), with pre-norm and eight heads to sample from.
_name: transformer
encoder_layers: 4
decoder_layers: 4
encoder_embed_dim: 128  # the decoder's widths follow the encoder's unless they are set
encoder_ffn_embed_dim: 256
encoder_attention_heads: 8
decoder_attention_heads: 8
encoder_normalize_before: true
decoder_normalize_before: true
share_all_embeddings: true  # needs a joint vocabulary
share_decoder_input_output_embed: true
dropout: 0.2
