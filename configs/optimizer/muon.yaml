# See docs/training.md.
defaults:
  - adam
  - _self_

_name: muon
weight_decay: 0.1
