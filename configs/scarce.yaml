# For some thousands of pairs. Every run gets the same updates and validations, whatever its corpus.
defaults:
  - base
  - override model: transformer_shallow
  - _self_

optimization:
  max_epoch: 0
  max_update: 3000
lr_scheduler:
  warmup_updates: 200
dataset:
  max_tokens: 1024
  validate_interval: 1000000  # epochs: a small corpus would get more tries at a best checkpoint
checkpoint:
  save_interval: 1000000
  save_interval_updates: 500
  keep_interval_updates: 1
  no_epoch_checkpoints: true
