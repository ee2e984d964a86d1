# A bidirectional LSTM and an LSTM with attention, of width 256.
_name: lstm_attention
