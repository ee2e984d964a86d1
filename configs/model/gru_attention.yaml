# A bidirectional GRU and a conditional GRU with attention, of width 256. See docs/models.md.
_name: gru_attention
