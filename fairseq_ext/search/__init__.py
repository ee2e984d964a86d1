"""Decoding: one search loop for every strategy and model. This package does not import fairseq."""
