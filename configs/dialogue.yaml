# A small model that answers one turn of a conversation.
defaults:
  - base
  - override model: transformer_shallow
  - _self_

model:
  dropout: 0.1
criterion:
  label_smoothing: 0.0  # smoothing would put a tenth of every sample's tokens at random
optimization:
  max_epoch: 6

# Countless responses are right, so BLEU against one of them cannot rank checkpoints.
task:
  eval_bleu: false
checkpoint:
  best_checkpoint_metric: loss
  maximize_best_checkpoint_metric: false
  no_epoch_checkpoints: true
