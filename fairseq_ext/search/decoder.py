"""The protocol between the search loop and a model.

Shapes: B sentences of at most S source tokens, N prefixes, H attention heads, V target tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

NO_ATTENTION_MESSAGE = "--print-alignment and --replace-unk need attention; this model has none"

# Maps padded sources [N, S] and finished hypotheses [N, T] to a term [N] for their scores.
Rescorer = Callable[[Tensor, Tensor], Tensor]

# Takes the last layer's cross-attention weights [N, H, S]. Returns, for each variant that needs
# logits, the index of its prefix [N'] and its attention weights [N', H, S].
AttentionEdit = Callable[[Tensor], tuple[Tensor, Tensor]]


class StepOutput(NamedTuple):
    logits: Tensor  # [N, V]; [N, K] with shortlists; the caller may overwrite it
    attention: Tensor | None  # [N, S], from the first non-padding token; None unless requested


class DecoderState(ABC):
    """The state of one batch: a tree of prefixes that grows by one level at each step."""

    @abstractmethod
    def step(
        self, parents: Tensor, tokens: Tensor, edit: AttentionEdit | None = None
    ) -> StepOutput:
        """Extend the previous step's prefixes `parents` [N] by `tokens` [N] and return the logits.

        A prefix may have any number of children, or none. At the first step, `parents` are sentence
        indices and `tokens` are EOS. Prefixes are sorted by sentence. `edit` replaces the last
        layer's cross-attention weights.
        """

    def restrict_vocabulary(self, shortlists: Tensor) -> bool:
        """Request logits for only each sentence's row of `shortlists` [B, K], and -inf for padding.

        Return whether `step` will do so. If not, the search selects them from the full logits.
        """
        return False


class IncrementalDecoder(ABC):
    """A snapshot of a model's weights, laid out for search. A training update invalidates it."""

    heads: int = 0  # the H of an `AttentionEdit`, or 0 if edits are unsupported
    rescore: Rescorer | None = None

    @abstractmethod
    def start(self, source: Tensor, max_prefixes: int, with_attention: bool) -> DecoderState:
        """Encode `source` [B, S], padded on either side, for `max_prefixes` per sentence."""
