# @package _global_
# Small batches and a high rate suit a small model on a small corpus.
dataset:
  max_tokens: 2048
optimization:
  lr: [0.004]
  max_epoch: 24
lr_scheduler:
  warmup_updates: 400
