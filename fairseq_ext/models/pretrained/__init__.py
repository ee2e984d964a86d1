"""Adapters between the Transformers of Hugging Face `transformers` and our Transformer."""
