"""Reductions of a softmax over the vocabulary that never materialize the probabilities.

`logits` is [N, V].
"""

import math

import numpy as np
from numba import prange

from fairseq_ext.kernels import simd
from fairseq_ext.kernels.dispatch import kernel
from fairseq_ext.kernels.simd import WIDTH, Array, exp, inline, load, store


@inline
def log_sum_exp(logits: Array, n: int) -> float:
    size = logits.shape[1]
    max_value = simd.find_row_max(logits, n, size)
    sums = simd.broadcast(0.0)
    for c in range(0, size, WIDTH):
        sums += exp(load(logits, n, c, size, -math.inf) - max_value)
    return max_value + np.log(simd.reduce_sum(sums))


@kernel
def cross_entropy(
    logits: Array,
    targets: Array,
    weights: Array,
    target_mass: float,
    uniform_mass: float,
    with_gradient: bool,
    losses: Array,
    nlls: Array,
) -> None:
    """Fill `losses` against the distribution `target_mass * one_hot + uniform_mass`, and `nlls`.

    With `with_gradient`, the gradient of the weighted loss overwrites `logits`.
    """
    size = logits.shape[1]
    for row in prange(len(logits)):
        n = np.int64(row)
        target, weight = targets[n], weights[n]
        log_normalizer = log_sum_exp(logits, n)
        nll = log_normalizer - simd.extract_lane(load(logits, n, target, target + 1), 0)
        sums = simd.broadcast(0.0)
        for c in range(0, size, WIDTH):
            log_probs = load(logits, n, c, size, log_normalizer) - log_normalizer
            sums += log_probs
            if with_gradient:
                store(logits, n, c, size, (exp(log_probs) - uniform_mass) * weight)
        if with_gradient:
            gradient = (np.exp(-nll) - uniform_mass - target_mass) * weight
            store(logits, n, target, target + 1, simd.broadcast(gradient))
        losses[n] = target_mass * nll - uniform_mass * simd.reduce_sum(sums)
        nlls[n] = nll


@kernel
def symmetric_kl(logits: Array, weight: float, divergences: Array, gradient: Array) -> None:
    """Fill `divergences` with KL(p, q) and KL(q, p) for each pair of adjacent rows p and q.

    `gradient` is that of their sum times `weight`.
    """
    size = logits.shape[1]
    for pair in prange(len(logits) // 2):
        n = 2 * np.int64(pair)
        first, second = log_sum_exp(logits, n), log_sum_exp(logits, n + 1)
        sums_p, sums_q = simd.broadcast(0.0), simd.broadcast(0.0)
        for c in range(0, size, WIDTH):
            log_p = load(logits, n, c, size, first) - first
            log_q = load(logits, n + 1, c, size, second) - second
            sums_p += exp(log_p) * (log_p - log_q)
            sums_q += exp(log_q) * (log_q - log_p)
        kl_p, kl_q = simd.reduce_sum(sums_p), simd.reduce_sum(sums_q)
        divergences[n], divergences[n + 1] = kl_p, kl_q
        for c in range(0, size, WIDTH):
            log_p = load(logits, n, c, size) - first
            log_q = load(logits, n + 1, c, size) - second
            p, q, log_ratio = exp(log_p), exp(log_q), log_p - log_q
            store(gradient, n, c, size, (p * (log_ratio - kl_p) + p - q) * weight)
            store(gradient, n + 1, c, size, (q - p - q * (log_ratio + kl_q)) * weight)
