"""Analysis of a trained Transformer's attention heads, for `fairseq-ext heads`."""
