"""The interface between `Translator`, which handles text, and an engine, which handles ids."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.pair_selection import Pair
from fairseq_ext.search.options import SearchOptions


class DecodedSequence(NamedTuple):
    """One hypothesis of T tokens, without the target prefix and EOS, for S source tokens."""

    text: str
    tokens: list[int]
    score: float  # the ranking criterion, after the length penalty
    truncated: bool  # The length limit ended it.
    log_probs: Sequence[float] | None = None  # [T]
    attention: np.ndarray | None = None  # [T, S], the mean of the last layer's heads


class Engine(ABC):
    """A loaded model."""

    data_directory: DataFolder  # in the first of `pairs`
    pairs: list[Pair]  # the directions that it translates

    @abstractmethod
    def check_options(self, options: SearchOptions) -> None:
        """Raise a `UserError` that names any of `options` that the model does not support."""

    @abstractmethod
    def get_max_source_length(self) -> int:
        """Return the maximum number of source tokens to translate at once."""

    @abstractmethod
    def get_max_source_positions(self) -> int:
        """Return the maximum number of tokens that the encoder takes."""

    @abstractmethod
    def compute_checksum(self) -> str:
        """Return a digest of the weights."""

    @abstractmethod
    def search(
        self,
        directory: DataFolder,
        sources: Sequence[Sequence[int]],
        options: SearchOptions,
        with_details: bool,
    ) -> list[list[DecodedSequence]]:
        """Return exactly `options.nbest` hypotheses for each source, best first.

        Args:
            directory: The view of `data_directory` in the direction to translate.
            sources: Packed ids, with the source template and EOS.
            options: How to search.
            with_details: Whether to fill in `log_probs` and, if the model has any, `attention`.
        """
