# Just enough for a toy corpus.
defaults:
  - transformer_small
  - _self_

encoder_layers: 2
decoder_layers: 2
encoder_embed_dim: 64
encoder_ffn_embed_dim: 128
encoder_attention_heads: 4
decoder_attention_heads: 4
dropout: 0.1
