"""Additive attention over unpadded sentences: score j is vector · tanh(query + key j).

Shapes: queries [N, A], keys [P, A], values [P, C], vector [1, A], weights [N, S], context [N, C].
Query n attends to the keys and values from row `offsets[sentences[n]]` up to the next offset.
"""

import math

import numpy as np
from numba import prange

from fairseq_ext.kernels import simd
from fairseq_ext.kernels.dispatch import kernel
from fairseq_ext.kernels.rnn_cells import tanh
from fairseq_ext.kernels.simd import WIDTH, Array, exp, inline, load, store


@inline
def _softmax(weights: Array, row: int, count: int) -> None:
    """Normalize the first `count` scores of a row, and zero the rest."""
    sums, width = simd.broadcast(0.0), weights.shape[1]
    max_value = simd.find_row_max(weights, row, count)
    for c in range(0, width, WIDTH):
        exponentials = exp(load(weights, row, c, count, -math.inf) - max_value)
        store(weights, row, c, width, exponentials)
        sums += exponentials
    for c in range(0, count, WIDTH):
        store(weights, row, c, width, load(weights, row, c, width) / simd.reduce_sum(sums))


@inline
def _get_key_range(offsets: Array, sentence: int) -> tuple[int, int]:
    return offsets[sentence], offsets[sentence + 1] - offsets[sentence]


@kernel
def attend(
    queries: Array,
    sentences: Array,
    offsets: Array,
    keys: Array,
    values: Array,
    vector: Array,
    weights: Array,
    context: Array,
) -> None:
    """Fill `weights` and `context`."""
    size, width = keys.shape[1], values.shape[1]
    for row in prange(len(queries)):
        n = np.int64(row)
        first, count = _get_key_range(offsets, sentences[n])
        for j in range(count):
            sums = simd.broadcast(0.0)
            for c in range(0, size, WIDTH):
                hidden = tanh(load(queries, n, c, size) + load(keys, first + j, c, size))
                sums += hidden * load(vector, 0, c, size)
            weights[n, j] = simd.reduce_sum(sums)
        _softmax(weights, n, count)
        for c in range(0, width, WIDTH):
            sums = simd.broadcast(0.0)
            for j in range(count):
                sums += load(values, first + j, c, width) * weights[n, j]
            store(context, n, c, width, sums)


@kernel
def attend_backward(
    queries: Array,
    sentences: Array,
    offsets: Array,
    keys: Array,
    values: Array,
    vector: Array,
    weights: Array,
    grad_context: Array,
    grad_scores: Array,
    grad_queries: Array,
    grad_keys: Array,
    grad_values: Array,
    grad_vectors: Array,
) -> None:
    """Fill `grad_scores` [N, S] and `grad_queries`, and add to the other gradients.

    No two queries may share a sentence. `grad_vectors` [B, A] has a row for each sentence.
    """
    size, width = keys.shape[1], values.shape[1]
    for row in prange(len(queries)):
        n = np.int64(row)
        first, count = _get_key_range(offsets, sentences[n])
        mean = 0.0
        for j in range(count):
            grad_scores[n, j] = simd.dot_rows(grad_context, n, values, first + j)
            mean += grad_scores[n, j] * weights[n, j]
            for c in range(0, width, WIDTH):
                simd.accumulate(
                    grad_values, first + j, c, load(grad_context, n, c, width) * weights[n, j]
                )
        for j in range(count):
            grad_scores[n, j] = (grad_scores[n, j] - mean) * weights[n, j]
        for c in range(0, size, WIDTH):
            query, scale = load(queries, n, c, size), load(vector, 0, c, size)
            grad_query, grad_vector = simd.broadcast(0.0), simd.broadcast(0.0)
            for j in range(count):
                hidden = tanh(query + load(keys, first + j, c, size))
                grad_key = (1.0 - hidden * hidden) * scale * grad_scores[n, j]
                simd.accumulate(grad_keys, first + j, c, grad_key)
                grad_query += grad_key
                grad_vector += hidden * grad_scores[n, j]
            store(grad_queries, n, c, size, grad_query)
            simd.accumulate(grad_vectors, sentences[n], c, grad_vector)
