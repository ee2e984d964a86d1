# @package _global_
# A low rate that falls to zero, and frequent validation, for a model that is trained already.
# It goes with `lr_scheduler=polynomial_decay`.
dataset:
  max_tokens: 1024
  validate_interval: 1000000  # epochs: go by updates, whatever the corpus's size
optimization:
  lr: []  # by the checkpoint's size: 0.0005, or 0.00005 from 30 million parameters
  max_update: 600
  clip_norm: 1.0
lr_scheduler:
  warmup_updates: 30
checkpoint:
  save_interval: 1000000
  save_interval_updates: 100
  keep_interval_updates: 1
  no_epoch_checkpoints: true
