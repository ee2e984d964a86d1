# A small language model, for dual learning's reward: pass task.data=DIR/mono.LANG.
defaults:
  - base
  - override task: language_modeling
  - override model: transformer_lm_small
  - override criterion: cross_entropy
  - override optimization: quick
  - _self_

checkpoint:
  best_checkpoint_metric: loss
  maximize_best_checkpoint_metric: false
  no_epoch_checkpoints: true
