# A tiny Transformer that learns a synthetic corpus of a few thousand pairs on a CPU.
defaults:
  - base
  - override model: transformer_mini
  - override optimization: quick
  - _self_

# Many translations are right in that corpus, so BLEU against one of them soon stops telling.
checkpoint:
  best_checkpoint_metric: loss
  maximize_best_checkpoint_metric: false
