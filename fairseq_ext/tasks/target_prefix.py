"""Forcing of a data directory's `target_prefix`, such as the language token of NLLB.

The prefix is decoder input and not part of the hypothesis. Every strategy therefore starts after
it, and no length limit, length penalty, score or attention map counts it.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import EOS
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.search.decoder import (
    AttentionEdit,
    DecoderState,
    IncrementalDecoder,
    Rescorer,
    StepOutput,
)
from fairseq_ext.search.options import SearchOptions


def apply_template(searcher: ModelSearcher, directory: DataFolder) -> ModelSearcher:
    """Return a view of `searcher` for the template of `directory`'s direction.

    It forces the target prefix, and its length limits count only the source's text.
    """
    view = force_target_prefix(searcher, directory.target_prefix)
    if directory.source_template_length:
        view = _copy_searcher(view)
        view.source_template_length = directory.source_template_length
    return view


def force_target_prefix(searcher: ModelSearcher, prefix: Sequence[int]) -> ModelSearcher:
    """Return a view of `searcher` that feeds `prefix` to its decoders before every search.

    The view is valid until the weights change. Its hypotheses omit `prefix`.
    """
    if not prefix:
        return searcher
    view = _copy_searcher(searcher)
    view.decoders = [_PrefixedDecoder(decoder, prefix) for decoder in searcher.decoders]
    view.max_target_positions -= len(prefix)
    return view


def _copy_searcher(searcher: ModelSearcher) -> ModelSearcher:
    searcher([], SearchOptions())  # This rebuilds its decoders if the weights have changed.
    return copy.copy(searcher)


class _PrefixedDecoder(IncrementalDecoder):
    def __init__(self, decoder: IncrementalDecoder, prefix: Sequence[int]) -> None:
        self.decoder = decoder
        self.prefix = prefix
        self.heads = decoder.heads
        if decoder.rescore:
            self.rescore = partial(self._rescore_with_prefix, decoder.rescore)

    def start(self, source: Tensor, *args: Any, **kwargs: Any) -> DecoderState:
        sentences = torch.arange(len(source), device=source.device)
        return _PrefixedState(self.decoder.start(source, *args, **kwargs), sentences, self.prefix)

    def _rescore_with_prefix(self, rescore: Rescorer, sources: Tensor, targets: Tensor) -> Tensor:
        prefixes = targets.new_tensor(self.prefix).expand(len(targets), -1)
        return rescore(sources, torch.cat([prefixes, targets], dim=1))


class _PrefixedState(DecoderState):
    """Feeds EOS and `prefix` to `state` at the first step, in place of EOS alone."""

    def __init__(self, state: DecoderState, sentences: Tensor, prefix: Sequence[int]) -> None:
        self.state = state
        self.sentences = sentences
        self.pending_prefix = prefix

    def restrict_vocabulary(self, shortlists: Tensor) -> bool:
        return self.state.restrict_vocabulary(shortlists)

    def step(
        self, parents: Tensor, tokens: Tensor, edit: AttentionEdit | None = None
    ) -> StepOutput:
        if self.pending_prefix:
            for token in EOS, *self.pending_prefix[:-1]:
                self.state.step(self.sentences, torch.full_like(self.sentences, token))
            tokens = torch.full_like(tokens, self.pending_prefix[-1])
            self.pending_prefix = ()
        return self.state.step(parents, tokens, edit)
