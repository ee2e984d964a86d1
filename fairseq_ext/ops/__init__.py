"""Tensor operations without parameters. Each selects its backend through `kernels.dispatch`."""
