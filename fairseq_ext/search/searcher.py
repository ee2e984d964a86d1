"""Decoding of sentences with an ensemble: precision, batching, search and rescoring."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_ext.corpus.shortlist import Shortlist
from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.errors import UserError
from fairseq_ext.kernels import dispatch
from fairseq_ext.ops import packed_linear
from fairseq_ext.ops.matmul import supports_bfloat16
from fairseq_ext.search.batching import pad_rows, run_batches
from fairseq_ext.search.beam_search import Hypothesis, SearchResults, run_beam_search, sort_by_score
from fairseq_ext.search.constraints import DecodingConstraints, compute_length_limits
from fairseq_ext.search.decoder import IncrementalDecoder
from fairseq_ext.search.next_token import Shortlists
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.search.selection import Detokenizer, select_nbest
from fairseq_ext.search.strategies import BeamSearch, build_strategy
from fairseq_ext.startup import pause_garbage_collector

logger = logging.getLogger(__name__)

TokenIds = Sequence[int]

_EXTRA_TOKEN_COUNT = 8  # beyond twice the source's length, before a shortlist is abandoned


class Precision(NamedTuple):
    """The reduced precisions that --bf16 and --int8 request."""

    bf16: bool = False
    int8: bool = False

    def restrict_to(self, device: torch.device) -> Precision:
        """Drop the precisions that `device` would emulate, which is slower than float32."""
        if self.int8 and packed_linear.is_supported(device):
            return Precision(int8=True)  # It replaces every matmul that --bf16 would affect.
        supported = Precision(bf16=self.bf16 and supports_bfloat16(device))
        for name in self._fields:
            if getattr(self, name) and not getattr(supported, name):
                logger.warning("--%s is left off: this processor has no instructions for it", name)
        return supported

    @contextmanager
    def activate(self, device: torch.device) -> Iterator[None]:
        token = packed_linear.int8_enabled.set(self.int8)
        try:
            with torch.autocast(device.type, torch.bfloat16, self.bf16):
                yield
        finally:
            packed_linear.int8_enabled.reset(token)


@dataclass(eq=False)
class Searcher:
    """Decodes with an ensemble of `decoders`. `ModelSearcher` builds them from fairseq models."""

    decoders: Sequence[IncrementalDecoder]
    detokenize: Detokenizer  # for --distinct and --diverse-mbr, which compare texts
    device: torch.device
    max_target_positions: int  # the longest target that every decoder supports
    precision: Precision
    left_pad: bool  # of the source
    source_template_length: int = 0  # tokens of each source that length limits do not count

    def __post_init__(self) -> None:
        if self.device.type == "cpu":
            dispatch.load_runtime()
        self.precision = self.precision.restrict_to(self.device)

    @property
    def head_count(self) -> int:
        """The number of attention heads that a strategy can edit, which may be 0."""
        return min(decoder.heads for decoder in self.decoders)

    def build_strategy(self, options: SearchOptions) -> BeamSearch:
        """Build the strategy of `options`, or raise a `UserError` if it is not supported."""
        return build_strategy(options, self.head_count)

    @pause_garbage_collector()
    def __call__(
        self,
        sentences: Sequence[TokenIds],
        options: SearchOptions,
        prefixes: Sequence[TokenIds] | None = None,
        with_attention: bool = False,
        shortlist: Shortlist | None = None,
    ) -> list[list[Hypothesis]]:
        """Return at least `options.nbest` hypotheses for each sentence, best first.

        Each starts with its sentence's entry of `prefixes`. If too few exist, the last is repeated.
        With `shortlist`, a sentence that it covers is translated with only its candidate tokens.
        """
        strategy = self.build_strategy(options)
        results: list[list[Hypothesis]] = [[] for _ in sentences]

        def translate_batch(
            group: list[int], shortlist: Shortlist | None, positions: list[int]
        ) -> None:
            batch = [group[position] for position in positions]

            def search(options: SearchOptions, rows: list[int] | None = None) -> SearchResults:
                indices = batch if rows is None else [batch[row] for row in rows]
                sources = [sentences[i] for i in indices]
                forced = [prefixes[i] for i in indices] if prefixes else []
                return self.search_batch(
                    self.pad_rows(sources, self.left_pad),
                    self.build_strategy(options),
                    options,
                    self.pad_rows(forced) if forced else None,
                    with_attention,
                    self._select_shortlists(shortlist, sources, forced) if shortlist else None,
                )

            nbest_lists = select_nbest(search, self.detokenize, options, strategy)
            for index, nbest in zip(batch, nbest_lists, strict=True):
                results[index] = nbest + nbest[-1:] * (options.nbest - len(nbest))

        row_count = max(options.hypothesis_count, strategy.beam_size * strategy.search_count)
        groups: dict[Shortlist | None, list[int]] = {}
        for index, sentence in enumerate(sentences):
            is_covered = shortlist is not None and shortlist.covers(sentence)
            groups.setdefault(shortlist if is_covered else None, []).append(index)
        for key, group in groups.items():
            lengths = [len(sentences[index]) for index in group]
            # Pruning leaves under half of the rows, and shortlists make their logits small.
            is_small = key is not None and options.beam_margin > 0 and options.nbest == 1
            group_row_count = max(row_count // 2, 1) if is_small else row_count
            run_batches(partial(translate_batch, group, key), lengths, group_row_count, self.device)
        return results

    def _select_shortlists(
        self, shortlist: Shortlist, sources: Sequence[TokenIds], prefixes: Sequence[TokenIds]
    ) -> Shortlists:
        tokens = torch.from_numpy(shortlist.select_tokens(sources, prefixes))
        return Shortlists(tokens.to(self.device), len(shortlist.target))

    def pad_rows(self, rows: Sequence[TokenIds], left: bool = False) -> Tensor:
        return pad_rows(rows, left).to(self.device)

    def search_batch(
        self,
        source: Tensor,
        strategy: BeamSearch,
        options: SearchOptions,
        prefix: Tensor | None = None,
        with_attention: bool = False,
        shortlists: Shortlists | None = None,
    ) -> SearchResults:
        """Return all finished hypotheses for `source` [B, S], forced to start with `prefix`.

        A model may loop where `shortlists` lack the token that it needs. A sentence whose output
        grows far longer than its source is therefore searched again, with the whole vocabulary.
        """
        if options.nbest > 1 and not strategy.keeps_best_per_search:
            options = replace(options, beam_margin=0.0)  # The n-best list needs the whole beam.
        source_lengths = (source != PAD).sum(1) - self.source_template_length
        min_lengths, max_lengths = compute_length_limits(
            options, source_lengths, self.max_target_positions
        )
        limits = max_lengths
        if shortlists:
            required_lengths = min_lengths + (0 if prefix is None else (prefix != PAD).sum(1))
            limits = limits.minimum(required_lengths + 2 * source_lengths + _EXTRA_TOKEN_COUNT)
        with torch.inference_mode(), self.precision.activate(self.device):
            constraints = DecodingConstraints(options, limits, prefix, min_lengths)
            results = run_beam_search(
                self.decoders,
                source,
                strategy,
                constraints,
                options.seed,
                with_attention,
                shortlists,
            )
            if not all(map(any, results)):
                raise UserError(
                    "the search found no translation: the model's weights are not finite, or "
                    "--no-repeat-ngram-size bans every token"
                )
            self._rescore(source, results, options.length_exponent)
        if shortlists and (rows := _find_truncated_rows(results, limits, max_lengths)):
            prefix = None if prefix is None else prefix[rows]
            strategy = self.build_strategy(options)
            retried = self.search_batch(source[rows], strategy, options, prefix, with_attention)
            for row, searches in zip(rows, retried, strict=True):
                results[row] = searches
        return results

    def _rescore(self, source: Tensor, results: SearchResults, lenpen: float) -> None:
        """Add the rescorers' mean score to each hypothesis of `results`, and sort them again."""
        rescorers = [decoder.rescore for decoder in self.decoders if decoder.rescore is not None]
        if not rescorers:
            return
        rows = [(i, h) for i, beams in enumerate(results) for h in chain(*beams)]
        sources = source[[i for i, _ in rows]]
        targets = self.pad_rows([hypothesis.tokens for _, hypothesis in rows])
        scores = torch.stack([rescore(sources, targets) for rescore in rescorers]).mean(0)
        # They score the source, so dividing by the target's length would favor long hypotheses.
        terms = iter((scores / (sources != PAD).sum(1) ** lenpen).tolist())
        for beam in chain(*results):
            beam[:] = sort_by_score(h._replace(score=h.score + next(terms)) for h in beam)


def _find_truncated_rows(results: SearchResults, limits: Tensor, max_lengths: Tensor) -> list[int]:
    """Return the sentences with a hypothesis that reached `limits` [B], below `max_lengths` [B]."""
    bounds = zip(results, limits.tolist(), max_lengths.tolist(), strict=True)
    return [
        row
        for row, (searches, limit, max_length) in enumerate(bounds)
        if limit < max_length and any(len(h.tokens) > limit for h in chain(*searches))
    ]
