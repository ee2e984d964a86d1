# Adds a reconstructor to a trained lstm_attention: pass checkpoint.finetune_from_model=FILE.
defaults:
  - base
  - override model: lstm_reconstructor
  - override optimization: recurrent
  - _self_

optimization:
  lr: [0.002]
  max_epoch: 4
