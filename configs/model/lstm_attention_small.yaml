# Half the width of lstm_attention, at a third of the time: for comparisons of many runs.
defaults:
  - lstm_attention
  - _self_

encoder_embed_dim: 128
encoder_hidden_size: 128
decoder_embed_dim: 128
decoder_hidden_size: 128
dropout: 0.2
