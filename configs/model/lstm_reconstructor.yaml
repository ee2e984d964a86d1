# lstm_attention, and a second decoder that rebuilds the source from the translation's states.
_name: lstm_reconstructor
