"""Translating the parts of a line separately, behind fairseq's interface of one row a line."""

import logging
from collections.abc import Callable, Sequence
from itertools import batched, islice
from typing import Any, NamedTuple

import torch
from fairseq.token_generation_constraints import pack_constraints, unpack_constraints
from torch import Tensor

from fairseq_ext.corpus.folder import Parts
from fairseq_ext.corpus.vocabulary import EOS, PAD
from fairseq_ext.search.batching import pad_rows
from fairseq_ext.tasks.generator import get_pair_indices, unpad_rows

logger = logging.getLogger(__name__)

_MIN_BATCH_SIZE = 128

Hypotheses = list[dict[str, Any]]  # of one row, best first, as fairseq's generators return them


class Source(NamedTuple):
    """One part of a line."""

    ids: list[int]
    phrases: list[Tensor]  # the constraints on its translation
    pair_index: int  # into the task's `directories`


Search = Callable[[Sequence[Source]], list[Hypotheses]]


class LineParts:
    """The parts of the lines that are being translated, indexed by each whole line's ids."""

    def __init__(self) -> None:
        self._parts_by_row: dict[tuple[int, ...], Parts] = {}
        self._unused_rows: set[tuple[int, ...]] = set()
        self._has_warned = False

    def add(self, rows: Sequence[list[int]], lines: Sequence[Parts]) -> None:
        """Record that each of `rows` is to be translated as the corresponding parts of `lines`."""
        for row, parts in zip(rows, lines, strict=True):
            if len(parts) > 1:
                self._parts_by_row[tuple(row)] = parts

    def replace(self, lines: Sequence[Parts]) -> list[list[int]]:
        """Record only `lines`, and return each one's concatenated ids with a single EOS."""
        self.warn_unused()
        rows = [[*(i for part in parts for i in part[:-1]), parts[-1][-1]] for parts in lines]
        self._parts_by_row.clear()
        self.add(rows, lines)
        self._unused_rows = set(self._parts_by_row)
        return rows

    def warn_unused(self) -> None:
        """Warn if a line of the last `replace` was not translated in parts."""
        if self._unused_rows:
            self.warn_whole_lines("the task overrides how they are batched or decoded")

    def warn_whole_lines(self, cause: str) -> None:
        """Log once that `cause` prevents sentence splitting."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "lines of several sentences are translated whole, because %s; put one sentence "
                "on each line",
                cause,
            )

    def matches(self, sample: dict[str, Any]) -> bool:
        """Return whether the batch `sample` has a recorded line."""
        rows = unpad_rows(sample["net_input"]["src_tokens"]) if self._parts_by_row else []
        return any(tuple(row) in self._parts_by_row for row in rows)

    def generate(
        self,
        generate_batch: Callable[..., list[Hypotheses]],
        sample: dict[str, Any],
        constraints: Tensor | None,
        left_pad: bool,
    ) -> list[Hypotheses]:
        """Return the hypotheses of each row of `sample`, joined from those of its parts.

        Args:
            generate_batch: Takes a sample and `constraints`, and returns each row's hypotheses.
            sample: A batch for which `matches` is true.
            constraints: fairseq's packed constraints for each row, or None.
            left_pad: Whether the model takes sources that are padded on the left.
        """
        src_tokens = sample["net_input"]["src_tokens"]
        rows = unpad_rows(src_tokens)
        self._unused_rows -= set(map(tuple, rows))
        lines = [self._parts_by_row.get(tuple(row), [row]) for row in rows]

        def search(sources: Sequence[Source]) -> list[Hypotheses]:
            results = []
            for batch in batched(sources, max(len(rows), _MIN_BATCH_SIZE), strict=False):
                tokens = pad_rows([part.ids for part in batch], left_pad).to(src_tokens.device)
                net_input = {"src_tokens": tokens, "src_lengths": (tokens != PAD).sum(1)}
                packed = None
                if constraints is not None:
                    packed = pack_constraints([part.phrases for part in batch]).to(tokens.device)
                pair_indices = [part.pair_index for part in batch]
                part_sample = {"net_input": net_input, "pair_indices": pair_indices}
                results += generate_batch(part_sample, constraints=packed)
            return results

        sources: list[Source] = []
        for index, pair_index in enumerate(get_pair_indices(sample)):
            phrases = [] if constraints is None else unpack_constraints(constraints[index].cpu())
            sources += _assign_constraints(lines[index], phrases, pair_index, search)
        part_hypotheses = iter(search(sources))
        return [_join_parts(list(islice(part_hypotheses, len(parts))), parts) for parts in lines]


def _assign_constraints(
    parts: Parts, phrases: list[Tensor], pair_index: int, search: Search
) -> list[Source]:
    """Assign each constraint to the part whose log-probability it lowers least."""
    if len(parts) == 1 or not phrases:
        return [Source(ids, phrases, pair_index) for ids in parts]

    def compute_log_probs(forced_phrases: list[Tensor]) -> Tensor:
        results = search([Source(ids, forced_phrases, pair_index) for ids in parts])
        return torch.stack([hypotheses[0]["positional_scores"].sum() for hypotheses in results])

    sources = [Source(ids, [], pair_index) for ids in parts]
    unconstrained = compute_log_probs([])
    for phrase in phrases:
        index = int((unconstrained - compute_log_probs([phrase])).argmin())
        sources[index].phrases.append(phrase)
    return sources


def _join_parts(part_hypotheses: list[Hypotheses], parts: Parts) -> Hypotheses:
    """Join the k-th hypotheses of a line's parts. A part with fewer repeats its last."""
    if len(parts) == 1:
        return part_hypotheses[0]
    joined = []
    for rank in range(max(map(len, part_hypotheses))):
        row = [hypotheses[min(rank, len(hypotheses) - 1)] for hypotheses in part_hypotheses]
        joined.append(_join_hypotheses(row, parts))
    return joined


def _join_hypotheses(row: Hypotheses, parts: Parts) -> dict[str, Any]:
    """Concatenate one hypothesis of each part, with the mean of their scores.

    `tokens` keeps the EOS of each part, from which `TextDictionary` learns where the sentences end.
    It is not printed, so only the last EOS has a positional score.
    """
    alignment = []
    source_offset = target_offset = 0
    for hypothesis, ids in zip(row, parts, strict=True):
        pairs = [] if hypothesis["alignment"] is None else hypothesis["alignment"]
        alignment += [(source + source_offset, target + target_offset) for source, target in pairs]
        source_offset += len(ids) - 1
        target_offset += int((hypothesis["tokens"] != EOS).sum())
    inner_scores = (hypothesis["positional_scores"][:-1] for hypothesis in row[:-1])
    return {
        "tokens": torch.cat([hypothesis["tokens"] for hypothesis in row]),
        "score": sum(hypothesis["score"] for hypothesis in row) / len(row),
        "positional_scores": torch.cat([*inner_scores, row[-1]["positional_scores"]]),
        "attention": torch.empty(0),
        "alignment": alignment,
    }
