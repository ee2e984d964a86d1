# An attention LSTM. Like every model, it reads whichever factors its data directory has.
defaults:
  - base
  - override model: lstm_attention
  - override optimization: recurrent
  - _self_
