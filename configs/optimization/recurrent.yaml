# @package _global_
# A recurrent model needs half a Transformer's epochs, and a bound on its gradients.
dataset:
  max_tokens: 2048
optimization:
  lr: [0.004]
  max_epoch: 12
  clip_norm: 1.0
lr_scheduler:
  warmup_updates: 200
