"""Numba CPU kernels for the steps that have no fast torch operator. `ops/` calls them."""
