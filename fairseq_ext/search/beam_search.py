"""The beam search loop, which serves every architecture, strategy and command.

Each of B sentences has `strategy.search_count` searches of W hypotheses; G searches are running.
The model sees only their unique prefixes, and a finished search leaves the batch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fairseq_ext.corpus.vocabulary import EOS, PAD
from fairseq_ext.errors import UserError
from fairseq_ext.search.batching import deduplicate_keys, is_on_host, raise_if_cancelled
from fairseq_ext.search.constraints import DecodingConstraints
from fairseq_ext.search.decoder import NO_ATTENTION_MESSAGE, DecoderState, IncrementalDecoder
from fairseq_ext.search.next_token import Shortlists, TokenDistribution
from fairseq_ext.search.stateless_rng import hash_sentences
from fairseq_ext.search.strategies import BeamSearch, Candidates, SearchStep

_SYNC_INTERVAL = 4  # On a GPU, finding the finished searches needs a host synchronization.
_TOKEN_BITS = 32


class Hypothesis(NamedTuple):
    tokens: list[int]  # ending in EOS
    cumulative_log_probs: list[float]  # the cumulative log-probability after each token
    score: float  # the ranking criterion, after the length penalty
    attention: Tensor | None  # [tokens, S], from the sentence's first non-padding source token


# For each sentence and each of its searches, the finished hypotheses, best first.
SearchResults = list[list[list[Hypothesis]]]


@dataclass
class _Beams:
    """The running searches, after t steps."""

    sentence: Tensor  # [G]
    search: Tensor  # [G]
    finished_count: Tensor  # [G]
    scores: Tensor  # [G, W]
    prefixes: Tensor  # [G, W], the decoder's row for the hypothesis without its last token
    last_tokens: Tensor  # [G, W]
    tokens: Tensor  # [G, W, t]
    cumulative_log_probs: Tensor  # [G, W, t]
    attention: Tensor | None  # [G, W, t, S]

    def select_rows(self, rows: Tensor) -> _Beams:
        values: Any = (x if x is None else x.index_select(0, rows) for x in vars(self).values())
        return _Beams(*values)


def run_beam_search(
    decoders: Sequence[IncrementalDecoder],
    source: Tensor,
    strategy: BeamSearch,
    constraints: DecodingConstraints,
    seed: int,
    with_attention: bool = False,
    shortlists: Shortlists | None = None,
) -> SearchResults:
    """Decode the padded `source` [B, S] with the mean distribution of the ensemble `decoders`."""
    options = constraints.options
    size = strategy.beam_size
    states = [d.start(source, strategy.search_count * size, with_attention) for d in decoders]
    is_restricted = [
        shortlists is not None and state.restrict_vocabulary(shortlists.tokens) for state in states
    ]
    keys = hash_sentences(source, PAD, seed)
    beams = _initialize_beams(source, strategy, with_attention)
    results: SearchResults = [[[] for _ in range(strategy.search_count)] for _ in source]
    pending: list[tuple[Tensor, Candidates, _Beams]] = []  # steps since the last synchronization

    while beams.scores.shape[0]:
        raise_if_cancelled()
        step = SearchStep(beams.tokens.shape[2], beams.scores, beams.sentence, beams.search, keys)
        next_token = _predict_next_token(
            states, is_restricted, beams, step, strategy, constraints, shortlists
        )
        next_token = constraints.mask_tokens(next_token, beams.sentence, beams.tokens)
        candidates = strategy.select_candidates(step, next_token)
        if options.beam_margin:
            min_score = candidates.scores[:, :1] - options.beam_margin
            candidates.scores.masked_fill_(candidates.scores < min_score, -torch.inf)

        is_eos = candidates.tokens == EOS
        is_finished = is_eos[:, :size] & (candidates.scores[:, :size] > -torch.inf)
        pending.append((is_finished, candidates, beams))
        beams = _advance_beams(beams, candidates, is_eos, beams.finished_count + is_finished.sum(1))

        is_due = len(pending) == _SYNC_INTERVAL or step.index == constraints.last_step
        if is_due or is_on_host(source):
            while pending:
                _collect_finished(*pending.pop(0), results, options.length_exponent)
            running = (beams.scores[:, 0] > -torch.inf).nonzero()[:, 0]
            if running.shape[0] < beams.scores.shape[0]:
                beams = beams.select_rows(running)
    return [[sort_by_score(beam[:size]) for beam in searches] for searches in results]


def sort_by_score(hypotheses: Iterable[Hypothesis]) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)


def _initialize_beams(source: Tensor, strategy: BeamSearch, with_attention: bool) -> _Beams:
    """Return beams with one active, empty hypothesis for each search."""
    index = torch.arange(len(source) * strategy.search_count, device=source.device)
    sentence = index // strategy.search_count
    shape = len(index), strategy.beam_size
    scores = torch.full(shape, -torch.inf, device=source.device)
    scores[:, 0] = 0
    return _Beams(
        sentence=sentence,
        search=index % strategy.search_count,
        finished_count=torch.zeros_like(index),
        scores=scores,
        prefixes=sentence[:, None].expand(shape),
        last_tokens=source.new_full(shape, EOS),
        tokens=source.new_empty(*shape, 0),
        cumulative_log_probs=scores.new_empty(*shape, 0),
        attention=scores.new_empty(*shape, 0, source.shape[1]) if with_attention else None,
    )


def _predict_next_token(
    states: Sequence[DecoderState],
    is_restricted: Sequence[bool],
    beams: _Beams,
    step: SearchStep,
    strategy: BeamSearch,
    constraints: DecodingConstraints,
    shortlists: Shortlists | None,
) -> TokenDistribution:
    """Run the decoders for one step, and update the prefixes and attention of `beams`.

    `is_restricted` says which of `states` compute the logits of only the `shortlists`.
    """
    keys = (beams.prefixes << _TOKEN_BITS) + beams.last_tokens
    # Inactive beam slots reuse the prefix of slot 0, so they add no decoder rows.
    keys = torch.where(beams.scores > -torch.inf, keys, keys[:, :1])
    keys, prefixes = deduplicate_keys(keys.flatten())
    parents = keys >> _TOKEN_BITS
    tokens = keys & ((1 << _TOKEN_BITS) - 1)
    beams.prefixes = prefixes.view_as(beams.scores)
    rows = prefixes

    def edit_attention(weights: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal rows
        variants = strategy.edit_attention(step, prefixes, weights)
        rows = variants.rows
        return variants.prefixes, variants.weights

    edit = edit_attention if strategy.edits_attention else None
    members = []
    attentions = []
    sentences = None
    if shortlists:
        sentences = beams.sentence[:, None].expand_as(beams.scores).flatten()
    for state, has_shortlists in zip(states, is_restricted, strict=True):
        logits, attention = state.step(parents, tokens, edit)
        if constraints.options.temperature != 1:
            logits /= constraints.options.temperature
        size = shortlists.vocabulary_size if shortlists else logits.shape[1]
        penalty = constraints.get_penalty(step.index, size)
        member = TokenDistribution(logits, rows, penalty, shortlists, sentences)
        members.append(member.gather_shortlists() if shortlists and not has_shortlists else member)
        if attention is not None:
            attentions.append(attention[rows].float())
    if beams.attention is not None:
        if not attentions:
            raise UserError(NO_ATTENTION_MESSAGE)
        latest = torch.stack(attentions).mean(0).view(*beams.scores.shape, 1, -1)
        beams.attention = torch.cat([beams.attention, latest], dim=2)
    if len(members) == 1:
        return members[0]
    total = torch.stack([member.compute_column_log_probs() for member in members]).logsumexp(0)
    rows = torch.arange(len(total), device=total.device)
    return replace(members[0], logits=total, rows=rows)  # Normalization makes the sum a mean.


def _advance_beams(
    beams: _Beams, candidates: Candidates, is_eos: Tensor, finished_count: Tensor
) -> _Beams:
    """Continue with the first W candidates that are not EOS, until W hypotheses have finished."""
    size = beams.scores.shape[1]
    order = is_eos.argsort(dim=1, stable=True)[:, :size]
    is_inactive = is_eos | (finished_count >= size)[:, None]
    scores = candidates.scores.masked_fill(is_inactive, -torch.inf).gather(1, order)
    parents = candidates.parents.gather(1, order)
    last_tokens = candidates.tokens.gather(1, order)

    def reorder(history: Tensor) -> Tensor:
        index = parents.view(parents.shape + (1,) * (history.ndim - 2))
        return history.gather(1, index.expand_as(history))

    return _Beams(
        sentence=beams.sentence,
        search=beams.search,
        finished_count=finished_count,
        scores=scores,
        prefixes=beams.prefixes.gather(1, parents),
        last_tokens=last_tokens,
        tokens=torch.cat([reorder(beams.tokens), last_tokens[:, :, None]], dim=2),
        cumulative_log_probs=torch.cat(
            [reorder(beams.cumulative_log_probs), scores[:, :, None]], dim=2
        ),
        attention=None if beams.attention is None else reorder(beams.attention),
    )


def _collect_finished(
    is_finished: Tensor,
    candidates: Candidates,
    beams: _Beams,
    results: SearchResults,
    lenpen: float,
) -> None:
    """Copy the `candidates` that `is_finished` [G, W] marks to the host, into `results`."""
    rows, ranks = is_finished.nonzero(as_tuple=True)
    if not rows.shape[0]:
        return
    parents = rows, candidates.parents[rows, ranks]
    divisor = (beams.tokens.shape[2] + 1) ** lenpen
    for sentence, search, tokens, history, score, attention in zip(
        beams.sentence[rows].tolist(),
        beams.search[rows].tolist(),
        beams.tokens[parents].tolist(),
        beams.cumulative_log_probs[parents].tolist(),
        candidates.scores[rows, ranks].tolist(),
        [None] * len(rows) if beams.attention is None else beams.attention[parents],
        strict=True,
    ):
        hypothesis = Hypothesis([*tokens, EOS], [*history, score], score / divisor, attention)
        results[sentence][search].append(hypothesis)
