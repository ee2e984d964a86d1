# nmtpy's recipe for Multi30k. Prepare the data with --vocab-size 10000.
defaults:
  - base
  - override model: gru_attention_small
  - override criterion: cross_entropy
  - override optimizer: adam_original
  - override lr_scheduler: fixed
  - override optimization: nmtpy
  - _self_
