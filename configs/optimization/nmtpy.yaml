# @package _global_
# nmtpy's at WMT17: small batches at a low, constant rate, until the score stops rising.
# It goes with `lr_scheduler=fixed`.
dataset:
  batch_size: 32
optimization:
  lr: [0.0004]
  max_epoch: 100
  clip_norm: 5.0
checkpoint:
  patience: 10
