# An LSTM with no attention, for short sentences such as Tatoeba's.
defaults:
  - base
  - override model: lstm_seq2seq
  - override optimization: recurrent
  - _self_

task:
  clip_value: 1.0
optimization:
  clip_norm: 0.0
