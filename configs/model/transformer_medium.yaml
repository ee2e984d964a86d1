# Twice the width of transformer_small. It goes with R-Drop on a small corpus.
defaults:
  - transformer_small
  - _self_

encoder_embed_dim: 256
encoder_ffn_embed_dim: 512
dropout: 0.3
