"""Selection of next tokens from `logits` [N, K], without materializing the probabilities.

`penalty` [1, >=K] is added after normalization, to ban or penalize tokens.
"""

import math

import numpy as np
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros

from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.kernels import simd
from fairseq_ext.kernels.dispatch import kernel
from fairseq_ext.kernels.simd import WIDTH, Array, Vector, exp, inline, load
from fairseq_ext.kernels.softmax import log_sum_exp


@inline
def _load_penalized(logits: Array, penalty: Array, n: int, c: int) -> Vector:
    size = logits.shape[1]
    return load(logits, n, c, size, -math.inf) + load(penalty, 0, c, size)


@kernel
def top_log_probs(
    logits: Array, penalty: Array, forced: Array, banned: Array, log_probs: Array, columns: Array
) -> None:
    """Fill `log_probs` and `columns` [N, k], in descending order.

    Row n selects none of `banned[n]`, or only `forced[n]` unless that is PAD. `forced` [N] and
    `banned` [N, M] may be empty.
    """
    size, last = logits.shape[1], log_probs.shape[1] - 1
    for row in prange(len(logits)):
        n = np.int64(row)
        log_normalizer = log_sum_exp(logits, n)
        for rank in range(last + 1):
            log_probs[n, rank], columns[n, rank] = -math.inf, 0
        if len(forced) and forced[n] != PAD:
            logit = simd.extract_lane(load(logits, n, forced[n], forced[n] + 1), 0)
            _insert_sorted(log_probs, columns, n, logit, forced[n])
        else:
            bound = _find_lower_bound(logits, penalty, n, last + 1 + banned.shape[1])
            for c in range(0, size, WIDTH):
                scores = _load_penalized(logits, penalty, n, c)
                lanes = simd.find_lanes_above(scores, max(bound, log_probs[n, last]))
                while lanes:
                    i = trailing_zeros(lanes)
                    lanes &= lanes - 1
                    if not _contains(banned, n, c + i):
                        _insert_sorted(log_probs, columns, n, simd.extract_lane(scores, i), c + i)
        for rank in range(last + 1):
            log_probs[n, rank] -= log_normalizer


@inline
def _find_lower_bound(logits: Array, penalty: Array, n: int, count: int) -> np.float32:
    """Return a value below the `count` best scores of row `n`, from the maxima of the lanes."""
    if count > WIDTH:
        return np.float32(-math.inf)
    maxima = simd.broadcast(-math.inf)
    for c in range(0, logits.shape[1], WIDTH):
        maxima = simd.maximum(_load_penalized(logits, penalty, n, c), maxima)
    ranks = simd.broadcast(0.0)  # the number of lanes with a greater maximum
    for i in range(WIDTH):
        ranks += simd.where_above(simd.extract_lane(maxima, i), maxima, 1.0, 0.0)
    bound = -simd.reduce_max(simd.where_above(count - 0.5, ranks, 0.0 - maxima, -math.inf))
    return np.float32(bound - abs(bound) * 1e-6 - 1e-6)


@inline
def _contains(matrix: Array, n: int, value: int) -> bool:
    is_found = False
    for column in range(matrix.shape[1]):
        is_found |= matrix[n, column] == value
    return is_found


@inline
def _insert_sorted(log_probs: Array, tokens: Array, n: int, score: float, token: int) -> None:
    rank = log_probs.shape[1] - 1
    if score > log_probs[n, rank]:
        while rank > 0 and score > log_probs[n, rank - 1]:
            log_probs[n, rank], tokens[n, rank] = log_probs[n, rank - 1], tokens[n, rank - 1]
            rank -= 1
        log_probs[n, rank], tokens[n, rank] = score, token


@kernel
def sample_tokens(
    logits: Array,
    penalty: Array,
    rows: Array,
    uniform_samples: Array,
    log_probs: Array,
    tokens: Array,
) -> None:
    """Sample a token for each of `rows` by inverting the cumulative distribution function."""
    size = logits.shape[1]
    for i in prange(len(rows)):
        n = rows[i]
        log_normalizer = log_sum_exp(logits, n)
        sums = simd.broadcast(0.0)
        for c in range(0, size, WIDTH):
            sums += exp(_load_penalized(logits, penalty, n, c) - log_normalizer)
        remaining_mass = np.float64(uniform_samples[i]) * simd.reduce_sum(sums)
        block_start = 0
        for c in range(0, size, WIDTH):
            mass = simd.reduce_sum(exp(_load_penalized(logits, penalty, n, c) - log_normalizer))
            if mass > 0:  # so that rounding never selects a banned token
                block_start = c
                if remaining_mass < mass:
                    break
                remaining_mass -= mass
        scores = _load_penalized(logits, penalty, n, block_start) - log_normalizer
        log_probs[i], tokens[i] = -math.inf, 0
        for j in range(WIDTH):
            if remaining_mass >= 0 and simd.extract_lane(scores, j) > -math.inf:
                log_probs[i], tokens[i] = simd.extract_lane(scores, j), block_start + j
                remaining_mass -= np.exp(simd.extract_lane(scores, j))
