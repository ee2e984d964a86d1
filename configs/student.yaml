# A fast model for the output of `fairseq-ext distill`. See docs/distillation.md.
defaults:
  - base
  - override model: transformer_student
  - override optimizer: muon
  - override lr_scheduler: polynomial_decay
  - _self_

dataset:
  max_tokens: 3072
optimization:
  lr: [0.007]
  max_epoch: 0
  max_update: 4800
lr_scheduler:
  warmup_updates: 150
