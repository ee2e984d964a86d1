"""The next token's distribution over V tokens, for R hypotheses that share N rows of logits."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.kernels import dispatch
from fairseq_ext.kernels import next_token as kernels

_NO_FORCED = torch.empty(0, dtype=torch.long)
_NO_BANNED = torch.empty(0, 0, dtype=torch.long)


class Shortlists(NamedTuple):
    """The tokens that the K columns of a batch's logits stand for."""

    tokens: Tensor  # [B, K], from `Shortlist.select_tokens`. A special token's column is its id.
    vocabulary_size: int


@dataclass
class TokenDistribution:
    """Computes only the log-probabilities that a strategy asks for, as all [R, V] are costly."""

    logits: Tensor  # [N, V], or [N, K] with `shortlists`
    rows: Tensor  # [R], the row of each hypothesis
    penalty: Tensor  # [1, V], added to the log-probabilities; nonzero only for special tokens
    shortlists: Shortlists | None = None
    sentences: Tensor | None = None  # [R], each hypothesis's row of `shortlists`
    forced: Tensor | None = None  # [N], the only column that a row may select, or PAD for any
    banned: Tensor | None = None  # [N, M], the columns that a row may not select

    def compute_log_probs(self) -> Tensor:
        """Return the log-probabilities [R, V], without `penalty`."""
        log_probs = self.compute_column_log_probs()
        if self.shortlists is None:
            return log_probs
        expanded = log_probs.new_full((len(log_probs), self.penalty.shape[1]), -torch.inf)
        return expanded.scatter_(1, self.shortlists.tokens[self.sentences], log_probs)

    def compute_column_log_probs(self) -> Tensor:
        """Return each hypothesis's log-probabilities for the columns of `logits`."""
        return self._compute_row_log_probs(with_penalty=False)[self.rows]

    def topk(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities and ids [R, count] of each hypothesis's best tokens."""
        count = min(count, self.logits.shape[1])
        if dispatch.supports_cpu_kernels(self.logits) and count <= 128:  # It uses insertion sort.
            log_probs = torch.empty(self.logits.shape[0], count)
            columns = torch.empty_like(log_probs, dtype=torch.long)
            forced = _NO_FORCED if self.forced is None else self.forced
            banned = _NO_BANNED if self.banned is None else self.banned
            kernels.top_log_probs(self.logits, self.penalty, forced, banned, log_probs, columns)
        else:
            log_probs, columns = self._compute_row_log_probs(with_penalty=True).topk(count)
        tokens = self._convert_to_tokens(columns.index_select(0, self.rows))
        return log_probs.index_select(0, self.rows), tokens

    def sample(self, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities and ids [R, 1] of the tokens that `uniforms` [R] select."""
        is_constrained = self.forced is not None or self.banned is not None
        if dispatch.supports_cpu_kernels(self.logits) and not is_constrained:
            log_probs = torch.empty_like(uniforms)
            columns = torch.empty_like(self.rows)
            kernels.sample_tokens(
                self.logits, self.penalty, self.rows, uniforms, log_probs, columns
            )
            return log_probs[:, None], self._convert_to_tokens(columns[:, None])
        log_probs = self._compute_row_log_probs(with_penalty=True)[self.rows]
        columns = invert_cdf(log_probs, uniforms)
        return log_probs.gather(1, columns), self._convert_to_tokens(columns)

    @cached_property
    def first_hypotheses(self) -> Tensor:
        """[N]: the first hypothesis that uses each row of `logits`, or 0 for a padding row."""
        indices = torch.arange(len(self.rows), device=self.rows.device)
        first = indices.new_zeros(len(self.logits))
        return first.scatter_reduce_(0, self.rows, indices, "amin", include_self=False)

    def gather_shortlists(self) -> TokenDistribution:
        """Return the distribution over `shortlists`, given `logits` of the whole vocabulary."""
        tokens = self._select_row_shortlists()
        is_padding = tokens == PAD
        is_padding[:, PAD] = False
        logits = self.logits.gather(1, tokens).masked_fill_(is_padding, -torch.inf)
        return replace(self, logits=logits)

    def find_columns(self, tokens: Tensor) -> Tensor:
        """Return the columns of `tokens` [N, M], which must be in their rows' shortlists."""
        if self.shortlists is None:
            return tokens
        shortlists = self._select_row_shortlists()
        columns = [(shortlists == token[:, None]).byte().argmax(1) for token in tokens.T]
        return torch.stack(columns, dim=1)

    def _select_row_shortlists(self) -> Tensor:
        assert self.shortlists is not None and self.sentences is not None
        return self.shortlists.tokens[self.sentences[self.first_hypotheses]]

    def _convert_to_tokens(self, columns: Tensor) -> Tensor:
        if self.shortlists is None:
            return columns
        assert self.sentences is not None
        table = self.shortlists.tokens
        return table.take(torch.add(columns, self.sentences[:, None], alpha=table.shape[1]))

    def _compute_row_log_probs(self, with_penalty: bool) -> Tensor:
        """Return the constrained log-probabilities of the rows of `logits`."""
        log_probs = self.logits.log_softmax(1, dtype=torch.float32)
        if self.forced is not None:
            forced = self.forced[:, None]
            forced_log_probs = log_probs.gather(1, forced).masked_fill_(forced == PAD, -torch.inf)
        if with_penalty:
            log_probs += self.penalty[:, : log_probs.shape[1]]
        if self.banned is not None:
            log_probs.scatter_(1, self.banned, -torch.inf)
        if self.forced is not None:
            log_probs.masked_fill_(forced != PAD, -torch.inf).scatter_(1, forced, forced_log_probs)
        return log_probs


def invert_cdf(log_probs: Tensor, uniforms: Tensor) -> Tensor:
    """Return the columns [R, 1] where each row's cumulative probability passes `uniforms` [R]."""
    cumulative = log_probs.softmax(1, dtype=torch.float64).cumsum(1)
    columns = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:])
    return columns.clamp(max=log_probs.shape[1] - 1)
