"""Readers of parallel text. The entry points are `find_corpora` and `read_pairs` in `corpora`."""
