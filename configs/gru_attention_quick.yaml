# An attention GRU that learns some tens of thousands of pairs within an hour on a CPU.
defaults:
  - base
  - override model: gru_attention
  - override optimization: recurrent
  - _self_
