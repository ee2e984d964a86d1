# A small Transformer that learns some tens of thousands of pairs within an hour on a CPU.
defaults:
  - base
  - override model: transformer_small
  - override optimization: standard
  - _self_
