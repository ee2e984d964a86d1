"""Measure whether heads attend to words that could be translated next (Sun et al. 2020).

At each step of the model's own translation, a head's *candidate* is the source word that it attends
to most, translated in isolation into one token.
Shapes: N sentences of S source tokens at one step, H heads, V target tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.analysis.attention import AttentionStep, enable_head_edits, trace_attention
from fairseq_ext.analysis.tokens import map_tokens_to_words
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import EOS, PAD, UNK
from fairseq_ext.errors import UserError
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.search.batching import split_batches
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.search.searcher import TokenIds
from fairseq_ext.search.strategies import count_agreeing_heads

RANK_BINS = (1, 2, 3, 4, 5, 6, 11, 101, 1001)  # the first rank of each histogram bin
_MAX_WORD_TRANSLATION_TOKENS = 3
_MIN_REPORTED_RANKS = 10


@dataclass(frozen=True)
class CandidateStats:
    """The ranks and NLL of candidates in the next-token distribution."""

    count: int
    ranks: list[int]  # the count in each of `RANK_BINS`
    median_rank: int | None  # None without candidates
    nll: float | None  # mean, in nats


@dataclass(frozen=True)
class HeadStats:
    candidates: CandidateStats
    on_word: float  # the fraction of steps at which it attends to a word, not punctuation or EOS
    first: float | None  # the fraction of its candidates that are the most probable next token
    first_if_forced: float | None  # `first`, with this head's attention copied to all heads
    changes_if_forced: float  # the fraction of steps at which forcing changes the top token


@dataclass(frozen=True)
class StudyResult:
    sentences: int
    steps: int
    heads: list[HeadStats]
    all_heads: CandidateStats
    any_word: CandidateStats  # the control: every source word's candidate at every step
    nll_by_rank: list[float]
    agreement: list[float]  # [k - 1]: the fraction of steps at which at most k heads agree
    rank_bins: tuple[int, ...] = RANK_BINS


class HeadStudy:
    """Accumulates head statistics over batches, in the direction of `directory`."""

    def __init__(self, searcher: ModelSearcher, directory: DataFolder, beam: int) -> None:
        self._searcher = searcher = enable_head_edits(searcher, directory)
        self._directory = directory
        target_size = len(directory.target)
        self._options = SearchOptions(beam=beam)
        self._candidates: dict[tuple[int, ...] | None, int] = {None: PAD}
        self._sentence_count = self._step_count = 0
        head_count = searcher.head_count
        zeros = partial(torch.zeros, dtype=torch.float64, device=searcher.device)
        self._rank_counts = zeros(head_count + 1, target_size)  # The last row is the control.
        self._nll = zeros(head_count + 1)
        self._first_if_forced = zeros(head_count)
        self._changes_if_forced = zeros(head_count)
        self._agreement_counts = zeros(head_count)
        self._nll_by_rank = zeros(min(max(head_count, _MIN_REPORTED_RANKS), target_size))

    def add_sentences(self, sources: Sequence[TokenIds]) -> None:
        searcher = self._searcher
        candidates = self._candidates
        targets = [nbest[0].tokens for nbest in searcher(sources, self._options)]
        words = [map_tokens_to_words(self._directory.source, source) for source in sources]
        new_words = [w for w in dict.fromkeys(chain(*words)) if w and w not in candidates]
        new_candidates = _translate_words(searcher, self._directory, new_words)
        candidates.update(zip(new_words, new_candidates, strict=True))
        for batch in split_batches(
            list(map(len, sources)), 2 * searcher.head_count, searcher.device
        ):
            by_token = searcher.pad_rows([[candidates[w] for w in words[i]] for i in batch])
            distinct_words = (dict.fromkeys(words[i]) for i in batch)
            by_word = searcher.pad_rows([[candidates[w] for w in row] for row in distinct_words])
            batch_sources = [sources[i] for i in batch]
            for step in trace_attention(searcher, batch_sources, [targets[i] for i in batch]):
                self._add_step(step, by_token[step.sentences], by_word[step.sentences])
        self._sentence_count += len(sources)

    def _add_step(self, step: AttentionStep, by_token: Tensor, by_word: Tensor) -> None:
        """Add a step, given the candidate of each source token and distinct word, or else PAD."""
        head_count = self._searcher.head_count
        positions = step.attention.argmax(2)
        by_head = by_token.gather(1, positions)
        log_probs = step.logits.log_softmax(1)

        tokens = torch.cat([by_head, by_word], dim=1)
        mask = tokens != PAD
        rows = torch.arange(tokens.shape[1], device=tokens.device).clamp(max=head_count)
        values = log_probs.gather(1, tokens)
        ranks = torch.stack([(log_probs > value[:, None]).sum(1) for value in values.T], dim=1)
        self._rank_counts.index_put_((rows.expand_as(ranks), ranks), mask.double(), accumulate=True)
        self._nll.index_add_(0, rows, -(values * mask).sum(0).double())

        forced_tokens = step.forced_logits.argmax(2)
        self._first_if_forced += ((forced_tokens == by_head) & (by_head != PAD)).sum(0)
        self._changes_if_forced += (forced_tokens != step.logits.argmax(1, keepdim=True)).sum(0)
        agreeing_heads = count_agreeing_heads(positions)
        self._agreement_counts += (agreeing_heads - 1).bincount(minlength=head_count)
        self._nll_by_rank -= log_probs.topk(len(self._nll_by_rank)).values.sum(0)
        self._step_count += len(positions)

    def get_result(self) -> StudyResult:
        if not self._step_count:
            raise UserError("there are no sentences to study: give one on each line")
        heads = []
        for head in range(self._searcher.head_count):
            candidates = _summarize_ranks(self._rank_counts[head], self._nll[head])
            count = candidates.count
            heads.append(
                HeadStats(
                    candidates,
                    on_word=count / self._step_count,
                    first=candidates.ranks[0] / count if count else None,
                    first_if_forced=float(self._first_if_forced[head]) / count if count else None,
                    changes_if_forced=float(self._changes_if_forced[head]) / self._step_count,
                )
            )
        return StudyResult(
            self._sentence_count,
            self._step_count,
            heads,
            all_heads=_summarize_ranks(self._rank_counts[:-1].sum(0), self._nll[:-1].sum()),
            any_word=_summarize_ranks(self._rank_counts[-1], self._nll[-1]),
            nll_by_rank=(self._nll_by_rank / self._step_count).tolist(),
            agreement=(self._agreement_counts.cumsum(0) / self._step_count).tolist(),
        )


def _translate_words(
    searcher: ModelSearcher, directory: DataFolder, words: Sequence[TokenIds]
) -> list[int]:
    """Return one target token for each source word.

    The model translates a single word as a sentence, such as "Ein Hemd." for "shirt". Of its first
    tokens, this selects the one whose log-probability gains most over an unknown source word.
    """
    options = SearchOptions(beam=1, max_len_b=_MAX_WORD_TRANSLATION_TOKENS)
    sources = [directory.add_source_template([*word, EOS]) for word in words]
    hypotheses = [nbest[0] for nbest in searcher(sources, options)]
    unknown_word = directory.add_source_template([UNK, EOS])
    controls = searcher([unknown_word] * len(words), options, [h.tokens for h in hypotheses])
    tokens = []
    for hypothesis, (h,) in zip(hypotheses, controls, strict=True):
        gains = np.diff(
            np.subtract(hypothesis.cumulative_log_probs, h.cumulative_log_probs), prepend=0
        )
        tokens.append(hypothesis.tokens[gains[:-1].argmax()])
    return tokens


def _summarize_ranks(rank_counts: Tensor, total_nll: Tensor) -> CandidateStats:
    """Summarize `rank_counts` [V], the number of candidates at each rank."""
    count = int(rank_counts.sum())
    bins = rank_counts.tensor_split([rank - 1 for rank in RANK_BINS[1:]])
    histogram = [int(counts.sum()) for counts in bins]
    if not count:
        return CandidateStats(0, histogram, None, None)
    median = int(torch.searchsorted(rank_counts.cumsum(0), count / 2)) + 1
    return CandidateStats(count, histogram, median, float(total_nll) / count)
