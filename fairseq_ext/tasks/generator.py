"""An adapter from fairseq's sequence-generator interface to `Searcher`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from fairseq import utils
from fairseq.models import BaseFairseqModel
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.shortlist import load_shortlist
from fairseq_ext.corpus.vocabulary import EOS, PAD
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.search.batching import pad_rows
from fairseq_ext.search.beam_search import Hypothesis
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.startup import pause_garbage_collector
from fairseq_ext.tasks.target_prefix import apply_template

_ALIGNERS = {"hard": utils.extract_hard_alignment, "soft": utils.extract_soft_alignment}
_SUPPORTED_INPUTS = {"src_tokens", "src_lengths", "prev_output_tokens"}


class SearchGenerator:
    """A replacement for fairseq's `SequenceGenerator`, to which it delegates what it lacks.

    Reading or setting an attribute of `SequenceGenerator`, such as `search`, or passing `generate`
    an unsupported input switches permanently to fairseq's generator, so that it takes effect.
    """

    eos = EOS
    symbols_to_strip_from_output = frozenset({EOS})

    models: Sequence[BaseFairseqModel]
    options: SearchOptions
    alignment: str | None
    directories: Sequence[DataFolder]
    _build_fallback: Callable[[str], Any]
    _fallback: Any
    _searcher: ModelSearcher

    def __init__(
        self,
        models: Sequence[BaseFairseqModel],
        options: SearchOptions,
        alignment: str | None,
        build_searcher: Callable[[], ModelSearcher],
        build_fallback: Callable[[str], Any],
        directories: Sequence[DataFolder] = (),
    ) -> None:
        """Raise a `UserError` if `models` do not support `options`.

        Args:
            models: The ensemble.
            options: How to search.
            alignment: The value of --print-alignment. Attention is recorded only with it.
            build_searcher: Returns a `Searcher` of the current weights of `models`.
            build_fallback: Returns fairseq's generator, given the unsupported feature's name.
            directories: The task's directions, which a batch's `pair_indices` refer to. Without
                them, there is no target prefix and no shortlist.
        """
        self.models = models
        self.options = options
        self.alignment = alignment
        self.directories = directories
        self._build_fallback = build_fallback
        self._fallback = None
        self._searcher = build_searcher()
        self._searcher.build_strategy(options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in SearchGenerator.__annotations__:
            raise AttributeError(name)
        return getattr(self._switch_to_fallback(f"generator.{name}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SearchGenerator.__annotations__ or name == "generate":
            super().__setattr__(name, value)
            return
        setattr(self._switch_to_fallback(f"generator.{name}"), name, value)
        if hasattr(SearchGenerator, name):
            super().__setattr__(name, value)

    def generate(
        self,
        models: Sequence[BaseFairseqModel],
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        **kwargs: Any,
    ) -> list[list[dict[str, Any]]]:
        """Return each row's hypotheses, best first, in the format of `SequenceGenerator`."""
        unsupported = [name for name in sample["net_input"] if name not in _SUPPORTED_INPUTS]
        unsupported += [name for name, value in kwargs.items() if value is not None]
        if unsupported:
            self._switch_to_fallback(f"the input {unsupported[0]}")
        if self._fallback is not None:
            return self._fallback.generate(models, sample, prefix_tokens=prefix_tokens, **kwargs)
        self._searcher.refresh_weights()
        return self._search(sample, prefix_tokens)

    def release_weights(self) -> None:
        """Free the searcher's copy of the weights until the next call of `generate`."""
        self._searcher.release_decoders()

    def _switch_to_fallback(self, feature: str) -> Any:
        """Return fairseq's generator, and use it from now on because `feature` requires it."""
        if self._fallback is None:
            self._fallback = self._build_fallback(feature)
        return self._fallback

    @pause_garbage_collector()
    def _search(
        self, sample: dict[str, Any], prefix_tokens: Tensor | None
    ) -> list[list[dict[str, Any]]]:
        source = sample["net_input"]["src_tokens"]
        prefixes = None if prefix_tokens is None else unpad_rows(prefix_tokens)
        nbest_lists = self._search_directions(
            unpad_rows(source), prefixes, get_pair_indices(sample)
        )
        records = _format_hypotheses(list(chain(*nbest_lists)))
        results = [[next(records) for _ in hypotheses] for hypotheses in nbest_lists]
        if self.alignment is not None:
            for row, hypotheses, entries in zip(source.cpu(), nbest_lists, results, strict=True):
                for hypothesis, entry in zip(hypotheses, entries, strict=True):
                    entry.update(self._compute_alignment(row, hypothesis, entry["tokens"]))
        return results

    def _search_directions(
        self, sources: list[list[int]], prefixes: list[list[int]] | None, pair_indices: list[int]
    ) -> list[list[Hypothesis]]:
        """Search each direction's rows with that direction's target prefix and shortlist."""
        with_attention = self.alignment is not None
        if not self.directories:
            return self._searcher(sources, self.options, prefixes, with_attention)
        results: list[list[Hypothesis]] = [[] for _ in sources]
        for pair_index in dict.fromkeys(pair_indices):
            directory = self.directories[pair_index]
            rows = [row for row, index in enumerate(pair_indices) if index == pair_index]
            nbest_lists = apply_template(self._searcher, directory)(
                [sources[row] for row in rows],
                self.options,
                prefixes and [remove_target_prefix(prefixes[row], directory) for row in rows],
                with_attention,
                shortlist=load_shortlist(directory) if self.options.shortlist else None,
            )
            for row, nbest in zip(rows, nbest_lists, strict=True):
                results[row] = nbest
        return results

    def _compute_alignment(
        self, source: Tensor, hypothesis: Hypothesis, tokens: Tensor
    ) -> dict[str, Any]:
        assert hypothesis.attention is not None and self.alignment is not None
        mask = source != PAD
        attention = torch.zeros(len(tokens), len(source))
        attention[:, mask] = hypothesis.attention[:, : int(mask.sum())].cpu()
        alignment = _ALIGNERS[self.alignment](attention, source, tokens, PAD, EOS)
        return {"attention": attention.T, "alignment": alignment}


def add_target_prefixes(generator: SequenceGenerator, directories: Sequence[DataFolder]) -> None:
    """Make fairseq's `generator` start each row with the target prefix of its direction.

    As is usual in fairseq, its hypotheses and scores then include that prefix.
    """
    generate = generator.generate
    generator.min_len += len(directories[0].target_prefix)

    def generate_with_prefixes(
        models: Any, sample: dict[str, Any], prefix_tokens: Tensor | None = None, **kwargs: Any
    ) -> Any:
        views = [directories[index] for index in get_pair_indices(sample)]
        prefixes = [[] for _ in views] if prefix_tokens is None else unpad_rows(prefix_tokens)
        rows = [
            [*view.target_prefix, *remove_target_prefix(prefix, view)]
            for view, prefix in zip(views, prefixes, strict=True)
        ]
        prefix_tokens = pad_rows(rows).to(sample["net_input"]["src_tokens"].device)
        return generate(models, sample, prefix_tokens=prefix_tokens, **kwargs)

    generator.generate = generate_with_prefixes


def remove_target_prefix(tokens: list[int], directory: DataFolder) -> list[int]:
    """Return `tokens` without any leading target prefix, which --prefix-size takes from targets."""
    length = len(directory.target_prefix)
    return tokens[length:] if tokens[:length] == directory.target_prefix[: len(tokens)] else tokens


def get_pair_indices(sample: dict[str, Any]) -> list[int]:
    """Return each row's index into the task's `directories`."""
    indices = sample.get("pair_indices")
    return [0] * len(sample["net_input"]["src_tokens"]) if indices is None else list(indices)


def unpad_rows(batch: Tensor) -> list[list[int]]:
    """Return the rows of `batch` [B, T] without their padding."""
    return [[token for token in row if token != PAD] for row in batch.tolist()]


def _format_hypotheses(hypotheses: Sequence[Hypothesis]) -> Iterator[dict[str, Any]]:
    """Yield fairseq's dictionaries. Views of three tensors cost far less than separate tensors."""
    lengths = [len(h.tokens) for h in hypotheses]
    tokens = np.fromiter(chain.from_iterable(h.tokens for h in hypotheses), np.int64)
    cumulative = np.fromiter(
        chain.from_iterable(h.cumulative_log_probs for h in hypotheses), np.float32
    )
    log_probs = np.diff(cumulative, prepend=np.float32(0))
    starts = np.cumsum([0, *lengths[:-1]])
    log_probs[starts] = cumulative[starts]
    no_alignment = dict.fromkeys(("attention", "alignment"), torch.empty(0))
    for ids, score, positional_scores in zip(
        torch.from_numpy(tokens).split(lengths),
        torch.tensor([h.score for h in hypotheses]).unbind(),
        torch.from_numpy(log_probs).split(lengths),
        strict=True,
    ):
        yield {
            "tokens": ids,
            "score": score,
            "positional_scores": positional_scores,
            **no_alignment,
        }
