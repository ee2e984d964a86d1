# The loss of `--config-name auto`. With a weight of 0, R-Drop makes a single pass.
defaults:
  - rdrop
  - _self_

rdrop_alpha: auto
token_cutoff: auto
