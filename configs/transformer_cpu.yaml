# Our best Transformer for two hours on two cores, with some tens of thousands of pairs.
# Prepare with --vocab-size 5000. The rate falls to zero, so averaging checkpoints adds nothing.
defaults:
  - base
  - override criterion: rdrop_strong
  - override optimizer: muon
  - override lr_scheduler: polynomial_decay
  - _self_

model:
  encoder_embed_dim: 192
  encoder_ffn_embed_dim: 384
dataset:
  max_tokens: 3072
optimization:
  lr: [0.007]
  max_epoch: 0
  max_update: 4800
lr_scheduler:
  warmup_updates: 150
