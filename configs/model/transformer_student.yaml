# A deep encoder and one decoder layer (Kasai et al. 2021). The decoder runs for every token of
# every hypothesis, and the encoder once for a sentence.
defaults:
  - transformer_small
  - _self_

decoder_layers: 1
dropout: 0.1  # A teacher's translations are more regular than references.
