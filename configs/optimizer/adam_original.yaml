# The betas of Adam's paper.
defaults:
  - adam
  - _self_

adam_betas: (0.9, 0.999)
