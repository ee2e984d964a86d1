# @package _global_
# Large batches for many epochs, for a strongly regularised model. Average the last ten.
dataset:
  max_tokens: 8192
optimization:
  lr: [0.004]
  max_update: 4500
lr_scheduler:
  warmup_updates: 1000
checkpoint:
  keep_last_epochs: 10
