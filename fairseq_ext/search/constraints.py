"""Constraints on the next token: length limits, a forced prefix and n-gram blocking."""

from dataclasses import replace

import torch
from torch import Tensor

from fairseq_ext.corpus.vocabulary import EOS, PAD, UNK
from fairseq_ext.search.next_token import TokenDistribution
from fairseq_ext.search.options import SearchOptions


def compute_length_limits(
    options: SearchOptions, source_lengths: Tensor, max_positions: int
) -> Tensor:
    """Return the rows [2, B] of minimum and maximum tokens before EOS, for `source_lengths` [B]."""
    lengths = source_lengths.tolist()
    return (
        source_lengths.new_tensor(
            [options.compute_length_limits(length, max_positions) for length in lengths]
        )
        .view(-1, 2)
        .T
    )


def compute_max_lengths(
    options: SearchOptions, source_lengths: Tensor, max_positions: int
) -> Tensor:
    """Return each sentence's maximum tokens before EOS. `source_lengths` count EOS."""
    return compute_length_limits(options, source_lengths, max_positions)[1]


class DecodingConstraints:
    """One batch's length limits [B], and a right-padded `prefix` [B, P] to force.

    `max_lengths` take precedence over `min_lengths`.
    """

    def __init__(
        self,
        options: SearchOptions,
        max_lengths: Tensor,
        prefix: Tensor | None,
        min_lengths: Tensor | None = None,
    ) -> None:
        self.options = options
        self.max_lengths = max_lengths
        self._max_min_length = 0 if min_lengths is None else int(min_lengths.max())
        min_lengths = torch.zeros_like(max_lengths) if min_lengths is None else min_lengths
        self.min_lengths = min_lengths.clamp(min=options.min_len)
        self.prefix = prefix
        self._prefix_length = 0 if prefix is None else prefix.shape[1]
        self._first_limit, self.last_step = map(int, max_lengths.aminmax())
        self._penalties: Tensor | None = None

    def get_penalty(self, step: int, vocabulary_size: int) -> Tensor:
        """Return the penalty [1, V] that applies to every hypothesis at `step`."""
        if self._penalties is None:
            self._penalties = torch.zeros(2, 1, vocabulary_size, device=self.max_lengths.device)
            self._penalties[..., PAD] = -torch.inf
            self._penalties[..., UNK] = -self.options.unkpen
            self._penalties[1, :, EOS] = -torch.inf
        # A forced EOS overrides --min-len, so `mask_tokens` applies it at such a step.
        return self._penalties[int(step < self.options.min_len and not self._forces_tokens(step))]

    def mask_tokens(
        self, next_token: TokenDistribution, sentence: Tensor, history: Tensor
    ) -> TokenDistribution:
        """Constrain each hypothesis, given its `sentence` [G] and tokens `history` [G, W, t]."""
        options = self.options
        _, beam_size, step = history.shape
        blocks_ngrams = 0 < options.no_repeat_ngram_size <= step
        forces_tokens = self._forces_tokens(step)
        if not (blocks_ngrams or forces_tokens or options.min_len <= step < self._max_min_length):
            return next_token

        hypotheses = next_token.first_hypotheses
        sentence = sentence[hypotheses // beam_size]
        banned = torch.where(step < self.min_lengths[sentence], EOS, PAD)[:, None]
        if blocks_ngrams:
            ngrams = history.flatten(0, 1)[hypotheses].unfold(1, options.no_repeat_ngram_size, 1)
            is_match = (ngrams[:, :, :-1] == ngrams[:, -1:, 1:]).all(2)
            repeats = next_token.find_columns(torch.where(is_match, ngrams[:, :, -1], PAD))
            banned = torch.cat([banned, repeats], dim=1)
        if not forces_tokens:
            return replace(next_token, banned=banned)
        prefix = self.prefix if step < self._prefix_length else None
        forced = PAD if prefix is None else prefix[sentence, step]
        forced = torch.where(step >= self.max_lengths[sentence], EOS, forced)[:, None]
        return replace(next_token, forced=next_token.find_columns(forced)[:, 0], banned=banned)

    def _forces_tokens(self, step: int) -> bool:
        return step >= self._first_limit or step < self._prefix_length
