# A language model the size of transformer_shallow's decoder.
_name: transformer_lm
decoder_layers: 2
decoder_embed_dim: 128
decoder_input_dim: 128
decoder_output_dim: 128
decoder_ffn_embed_dim: 256
decoder_attention_heads: 8
share_decoder_input_output_embed: true
dropout: 0.1
