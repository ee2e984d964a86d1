"""A counter-based random number generator.

A random number is a hash of the seed, the source sentence and its position in the search, so it
does not depend on the batch, the device or the order of calls.
"""

import torch
from torch import Tensor

# SplitMix64's constants (Steele et al. 2014), as signed 64-bit integers.
_GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
_MIX_ROUNDS = (30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64))


def _mix_bits(bits: Tensor) -> Tensor:
    for shift, multiplier in _MIX_ROUNDS:
        bits = (bits ^ _get_high_bits(bits, 64 - shift)) * multiplier
    return bits ^ _get_high_bits(bits, 33)


def _get_high_bits(bits: Tensor, count: int) -> Tensor:
    return (bits >> (64 - count)) & ((1 << count) - 1)


def derive_keys(keys: Tensor, index: Tensor | int) -> Tensor:
    """Return an independent key for each pair of `keys` and `index`, which broadcast."""
    return _mix_bits(keys + torch.as_tensor(index + 1, device=keys.device) * _GAMMA)


def hash_sentences(source: Tensor, pad: int, seed: int) -> Tensor:
    """Return a key [B] for each sentence of `source` [B, S], independent of its padding."""
    mask = source != pad
    token_keys = derive_keys(_mix_bits(source), mask.cumsum(1))
    return derive_keys((token_keys * mask).sum(1), seed % (1 << 62))


def sample_uniform(keys: Tensor) -> Tensor:
    """Return a number in the open interval (0, 1) for each key."""
    return (_get_high_bits(keys, 23) + 0.5) * 2.0**-23


def sample_normal(keys: Tensor) -> Tensor:
    return torch.special.ndtri(sample_uniform(keys))
