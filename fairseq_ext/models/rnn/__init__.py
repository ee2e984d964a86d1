"""GRU and LSTM translation models."""
