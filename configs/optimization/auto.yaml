# @package _global_
# The schedule of `--config-name auto`.
dataset:
  max_tokens: auto
optimization:
  lr: auto
  max_update: auto
  stop_time_hours: auto
lr_scheduler:
  warmup_updates: auto
