# @package _global_
# The tutorial's. Noam's schedule is inverse_sqrt with a peak of (width * warmup_updates) ** -0.5.
dataset:
  batch_size: 64
optimization:
  lr: [0.0013975]  # for width 512
  max_epoch: 20
  clip_norm: 5.0
optimizer:
  weight_decay: 0.0001
lr_scheduler:
  warmup_updates: 1000
