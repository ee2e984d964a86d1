# @package _global_
# A fixed number of updates, so that the time does not grow with the corpus.
dataset:
  max_tokens: 1024
optimization:
  lr: [0.005]
  max_update: 1500
lr_scheduler:
  warmup_updates: 100
