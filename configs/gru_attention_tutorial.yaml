# The recipe of PaddlePaddle's tutorial. Prepare the data with --unit word --separate-vocab.
defaults:
  - base
  - override model: gru_attention_tutorial
  - override optimization: noam
  - _self_
