# R-Drop at twice the weight, which suits a Transformer.
defaults:
  - rdrop
  - _self_

rdrop_alpha: 5.0
