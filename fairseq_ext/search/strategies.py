"""Search strategies, which select the candidates at each step, and their registry.

Shapes: B sentences; G running searches of W hypotheses, R = G * W; C candidates of a search;
N unique prefixes; H attention heads; S source tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from fairseq_ext.corpus.vocabulary import EOS, PAD
from fairseq_ext.errors import UserError
from fairseq_ext.flags import format_flag
from fairseq_ext.search.batching import deduplicate_keys, is_on_host
from fairseq_ext.search.next_token import TokenDistribution, invert_cdf
from fairseq_ext.search.options import UNSET, SearchOptions
from fairseq_ext.search.stateless_rng import derive_keys, sample_normal, sample_uniform

STRATEGY_REGISTRY: dict[str, type[BeamSearch]] = {}


def register_search_strategy[T: type[BeamSearch]](name: str) -> Callable[[T], T]:
    """Return a decorator that makes a `BeamSearch` subclass available as --search-strategy."""

    def register_class(cls: T) -> T:
        if name in STRATEGY_REGISTRY:
            raise ValueError(f"the search strategy {name!r} is already registered")
        STRATEGY_REGISTRY[name] = cls
        return cls

    return register_class


def build_strategy(options: SearchOptions, head_count: int) -> BeamSearch:
    """Build the strategy that `options` select, for a decoder with `head_count` editable heads."""
    name = options.strategy
    label = f"--search-strategy {name}" if options.search_strategy else format_flag(name)
    if name not in STRATEGY_REGISTRY:
        raise UserError(
            f"{label} is not registered; choose from {', '.join(sorted(STRATEGY_REGISTRY))}, or "
            "pass the --user-dir that registers it"
        )
    kwargs = options.parse_strategy_args()
    try:
        strategy = STRATEGY_REGISTRY[name].from_options(options, head_count, **kwargs)
    except TypeError as error:
        raise UserError(
            f"{label} does not accept --search-strategy-args {kwargs}: {error}"
        ) from error
    if strategy.edits_attention and not head_count:
        raise UserError(
            f"{label} needs a Transformer with ordinary multi-head attention, which this model "
            "lacks; try --sampling or --diverse-mbr"
        )
    return strategy


@dataclass
class SearchStep:
    """The state of the running searches, as a strategy sees it."""

    index: int  # the number of tokens generated so far
    scores: Tensor  # [G, W] cumulative log-probabilities, -inf in an inactive beam slot
    sentence: Tensor  # [G], the index in the batch
    search: Tensor  # [G], the index among the sentence's searches
    sentence_keys: Tensor  # [B]

    def compute_rng_keys(self) -> Tensor:
        """Return a key [R] of `stateless_rng` for each hypothesis at this step."""
        beam_size = self.scores.shape[1]
        slots = self.search[:, None] * beam_size + torch.arange(
            beam_size, device=self.search.device
        )
        keys = self.sentence_keys[self.sentence, None]
        return derive_keys(keys, (slots << 20) + self.index).flatten()

    def score_continuations(
        self, next_token: TokenDistribution, count: int
    ) -> tuple[Tensor, Tensor]:
        """Return the scores and tokens [G, W, count] of each hypothesis's best continuations."""
        log_probs, tokens = next_token.topk(count)
        shape = *self.scores.shape, -1
        return self.scores[:, :, None] + log_probs.view(shape), tokens.view(shape)


class Candidates(NamedTuple):
    """[G, C], best first. An EOS among the first W finishes; the first W others continue."""

    scores: Tensor
    parents: Tensor  # beam slots
    tokens: Tensor


class AttentionVariants(NamedTuple):
    """The N' unique combinations of a prefix and its edited source attention."""

    prefixes: Tensor  # [N']
    weights: Tensor  # [N', H, S]
    rows: Tensor  # [R], the variant of each hypothesis


@register_search_strategy("beam")
@register_search_strategy("diverse_mbr")  # It selects among the results of ordinary searches.
@dataclass
class BeamSearch:
    """Beam search as in fairseq, and the base class of every strategy. Each batch gets its own."""

    beam_size: int
    search_count: int = 1  # for each sentence

    keeps_best_per_search: ClassVar[bool] = False  # Each search gives only its best hypothesis.
    is_random: ClassVar[bool] = False  # Another seed gives other results, which --distinct uses.

    @classmethod
    def from_options(cls, options: SearchOptions, head_count: int, **kwargs: Any) -> Self:
        """Build the strategy. `kwargs` holds --search-strategy-args, and goes to `__init__`."""
        return cls(options.beam_size, **kwargs)

    @property
    def edits_attention(self) -> bool:
        return type(self).edit_attention is not BeamSearch.edit_attention

    def select_candidates(self, step: SearchStep, next_token: TokenDistribution) -> Candidates:
        return self.select_best(*step.score_continuations(next_token, self.beam_size + 1))

    def select_best(self, scores: Tensor, tokens: Tensor) -> Candidates:
        """Return each search's best 2W continuations among `scores` and `tokens` [G, W, K]."""
        flat = scores.flatten(1)
        best, index = flat.topk(min(2 * self.beam_size, flat.shape[1]))
        return Candidates(best, index // scores.shape[2], tokens.flatten(1).gather(1, index))

    def edit_attention(
        self, step: SearchStep, prefixes: Tensor, weights: Tensor
    ) -> AttentionVariants:
        """Edit the last layer's source attention `weights` [N, H, S], indexed by `prefixes` [R]."""
        raise NotImplementedError


@register_search_strategy("sampling")
@dataclass
class Sampling(BeamSearch):
    """Sample each token, from the `top_k` best or the nucleus `top_p` (Holtzman et al. 2020)."""

    top_k: int = UNSET
    top_p: float = UNSET
    is_random = True

    @classmethod
    def from_options(cls, options: SearchOptions, head_count: int, **kwargs: Any) -> Self:
        return cls(1, options.nbest, options.sampling_topk, options.sampling_topp, **kwargs)

    def select_candidates(self, step: SearchStep, next_token: TokenDistribution) -> Candidates:
        uniforms = sample_uniform(step.compute_rng_keys())
        if self.top_k > 0 or self.top_p > 0:
            log_probs, tokens = self._truncate_distribution(next_token)
            columns = invert_cdf(log_probs, uniforms)
            log_probs = log_probs.gather(1, columns)
            tokens = tokens.gather(1, columns)
        else:
            log_probs, tokens = next_token.sample(uniforms)
        return Candidates(step.scores + log_probs, torch.zeros_like(tokens), tokens)

    def _truncate_distribution(self, next_token: TokenDistribution) -> tuple[Tensor, Tensor]:
        if self.top_p <= 0:
            return next_token.topk(self.top_k)
        max_count = self.top_k if self.top_k > 0 else next_token.logits.shape[1]
        # A nucleus is nearly always small, but checking that would synchronize a GPU.
        for count in (64, 1024, max_count) if is_on_host(next_token.rows) else (max_count,):
            log_probs, tokens = next_token.topk(min(count, max_count))
            cumulative = log_probs.exp().cumsum(1)
            if count >= max_count or bool((cumulative[:, -1] >= self.top_p).all()):
                break
        log_probs[:, 1:].masked_fill_(cumulative[:, :-1] >= self.top_p, -torch.inf)
        return log_probs, tokens


@register_search_strategy("sampling_heads")
@dataclass
class HeadSampling(BeamSearch):
    """Where at most `threshold` heads agree, copy a random head to all (Sun et al. 2020)."""

    threshold: int = 0
    keeps_best_per_search = is_random = True

    @classmethod
    def from_options(cls, options: SearchOptions, head_count: int, **kwargs: Any) -> Self:
        k = head_count // 2 if options.sampling_heads_k == UNSET else options.sampling_heads_k
        if head_count and not 0 <= k <= head_count:
            raise UserError(
                f"--sampling-heads-k {k} is not from 0 to the model's {head_count} heads"
            )
        return cls(options.beam, options.nbest, k, **kwargs)

    def edit_attention(
        self, step: SearchStep, prefixes: Tensor, weights: Tensor
    ) -> AttentionVariants:
        head_count = weights.shape[1]
        is_uncertain = count_agreeing_heads(weights.max(2).indices)[prefixes] <= self.threshold
        head = (sample_uniform(step.compute_rng_keys()) * head_count).long()
        return broadcast_head(torch.where(is_uncertain, head, head_count), prefixes, weights)


def count_agreeing_heads(positions: Tensor) -> Tensor:
    """Return the largest number of heads [N] with equal attended source `positions` [N, H]."""
    return (positions[:, :, None] == positions[:, None, :]).sum(2).amax(1)


def broadcast_head(head: Tensor, prefixes: Tensor, weights: Tensor) -> AttentionVariants:
    """Copy each hypothesis's `head` [R] of `weights` [N, H, S] to all heads; H copies none."""
    head_count = weights.shape[1]
    keys, rows = deduplicate_keys(prefixes * (head_count + 1) + head)
    prefixes = keys // (head_count + 1)
    head = keys[:, None] % (head_count + 1)
    head = torch.where(head == head_count, torch.arange(head_count, device=head.device), head)
    selected = weights.mT.index_select(0, prefixes)
    return AttentionVariants(
        prefixes, selected.gather(2, head[:, None].expand_as(selected)).mT, rows
    )


@dataclass
class HeadSteering(BeamSearch):
    """Search h copies head h to all heads for the token at `position`, and nowhere else."""

    position: int = 0

    def edit_attention(
        self, step: SearchStep, prefixes: Tensor, weights: Tensor
    ) -> AttentionVariants:
        head = step.search.repeat_interleave(self.beam_size)
        if step.index != self.position:
            head = torch.full_like(head, weights.shape[1])
        return broadcast_head(head, prefixes, weights)


@register_search_strategy("attention_noise")
@dataclass
class AttentionNoise(BeamSearch):
    """The control for head sampling: Gaussian noise on the same layer's attention scores."""

    std: float = 0.0
    keeps_best_per_search = is_random = True

    @classmethod
    def from_options(cls, options: SearchOptions, head_count: int, **kwargs: Any) -> Self:
        return cls(options.beam, options.nbest, options.attention_noise, **kwargs)

    def edit_attention(
        self, step: SearchStep, prefixes: Tensor, weights: Tensor
    ) -> AttentionVariants:
        _, head_count, length = weights.shape
        index = torch.arange(length * head_count, device=weights.device).view(length, head_count).T
        noise = sample_normal(derive_keys(step.compute_rng_keys()[:, None, None], index))
        noisy = (weights[prefixes].log() + self.std * noise).softmax(2)
        return AttentionVariants(prefixes, noisy, torch.arange(len(noisy), device=noisy.device))


@register_search_strategy("diversity_rate")
@dataclass
class DiverseSiblingsSearch(BeamSearch):
    """Subtract k times `rate` from a hypothesis's k-th best continuation (Li et al. 2016)."""

    rate: float = 0.0

    @classmethod
    def from_options(cls, options: SearchOptions, head_count: int, **kwargs: Any) -> Self:
        return cls(options.beam_size, rate=options.diversity_rate, **kwargs)

    def select_candidates(self, step: SearchStep, next_token: TokenDistribution) -> Candidates:
        scores, tokens = step.score_continuations(next_token, self.beam_size + 1)
        if step.index:  # The first tokens are all siblings.
            scores -= self.rate * torch.arange(1, scores.shape[2] + 1, device=scores.device)
        return self.select_best(scores, tokens)


@register_search_strategy("diverse_beam_groups")
@dataclass
class DiverseBeamSearch(BeamSearch):
    """Penalize the tokens that a sentence's earlier searches select (Vijayakumar et al. 2018).

    As in fairseq, the penalty grows with the number of tokens that two searches have shared.
    """

    strength: float = 0.5

    @classmethod
    def from_options(cls, options: SearchOptions, head_count: int, **kwargs: Any) -> Self:
        groups = options.diverse_beam_groups
        return cls(options.beam_size // groups, groups, options.diverse_beam_strength, **kwargs)

    def select_candidates(self, step: SearchStep, next_token: TokenDistribution) -> Candidates:
        size = self.beam_size
        groups = self.search_count
        scores, tokens = step.score_continuations(next_token, size * groups + 1)
        if step.index == 0:
            self._overlap = scores.new_zeros(len(step.sentence_keys), groups, groups)
        chosen = tokens.new_full((len(step.sentence_keys), groups, size), PAD)
        penalty = self.strength * (1 + self._overlap[step.sentence, step.search])  # [G, groups]
        penalty *= torch.arange(groups, device=penalty.device) < step.search[:, None]
        for _ in range(groups):  # Each pass finalizes one more search of every sentence.
            matches = (tokens[..., None, None] == chosen[step.sentence, None, None]).sum(4)
            best = self.select_best(scores - (matches * penalty[:, None, None]).sum(3), tokens)
            is_active = best.scores[:, :size] > -torch.inf
            chosen[step.sentence, step.search] = torch.where(is_active, best.tokens[:, :size], PAD)
        is_shared = chosen[:, :, None] == chosen[:, None]
        self._overlap += (is_shared & (chosen[:, None] != PAD) & (chosen[:, None] != EOS)).sum(3)
        return best
