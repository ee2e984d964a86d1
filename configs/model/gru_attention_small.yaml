# nmtpy's model at WMT17: embeddings of 128, states of 256, a normalised encoder and heavy dropout.
_name: gru_attention_small
