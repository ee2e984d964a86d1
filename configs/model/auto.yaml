# The Transformer of `--config-name auto`.
defaults:
  - transformer_small
  - _self_

encoder_layers: auto
decoder_layers: auto
encoder_embed_dim: auto
encoder_ffn_embed_dim: auto
encoder_attention_heads: auto
decoder_attention_heads: auto
share_all_embeddings: auto
dropout: auto
