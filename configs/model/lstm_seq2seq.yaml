# Two LSTM layers a side, of width 256, with the source reversed and no attention.
_name: lstm_seq2seq
