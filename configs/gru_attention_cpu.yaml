# Our best GRU for an hour on one core, with some tens of thousands of pairs.
# Prepare with --vocab-size 5000.
defaults:
  - base
  - override model: gru_attention
  - override optimizer: muon
  - override lr_scheduler: polynomial_decay
  - _self_

model:
  share_all_embeddings: true
dataset:
  max_tokens: 3072
optimization:
  lr: [0.007]
  max_epoch: 0
  max_update: 1900
  clip_norm: 1.0
lr_scheduler:
  warmup_updates: 100
