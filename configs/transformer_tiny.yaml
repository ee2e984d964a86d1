# Transformer-Tiny's recipe for Multi30k (Wu et al. 2021). Prepare with --vocab-size 10000.
defaults:
  - base
  - _self_

model:
  encoder_attention_heads: 4
  decoder_attention_heads: 4
  encoder_normalize_before: false
  decoder_normalize_before: false
  dropout: 0.3
dataset:
  max_tokens: 8192
optimization:
  lr: [0.005]
  max_epoch: 0
  max_update: 8000
lr_scheduler:
  warmup_updates: 2000
checkpoint:
  keep_last_epochs: 10
