"""fairseq's Transformer models, run on packed rows and decoded with a KV cache."""
