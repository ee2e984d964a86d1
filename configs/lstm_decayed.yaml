# The attention LSTM with the decayed-weight loss.
defaults:
  - base
  - override model: lstm_attention
  - override criterion: decayed_cross_entropy
  - override optimization: recurrent
  - _self_
