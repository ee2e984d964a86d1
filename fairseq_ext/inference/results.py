"""A translation with its score, word confidences and alignment, and the lines to check."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fairseq_ext.corpus.words import Span

_MAX_LISTED_LINES = 10


@dataclass(frozen=True)
class Word:
    """A word or a punctuation mark of a translation. In a script without spaces, it is a token."""

    text: str
    start: int  # `text` equals `Translation.text[start:end]`.
    end: int
    confidence: float  # the product of its tokens' probabilities, from 0 to 1
    source_span: Span | None  # the word of `Translation.source` that attention aligns it to


@dataclass(frozen=True)
class Translation:
    """One hypothesis for a line."""

    text: str
    source: str  # the line after normalization by `clean`
    score: float  # the length-normalized natural log-probability, averaged over the sentences
    truncated: bool  # The length limit ended the translation of a sentence.
    words: list[Word] = field(default_factory=list)
    unseen_symbols: list[str] = field(default_factory=list)  # of `source`, each listed once


class TruncationCounter:
    """Counts the lines whose best translation is truncated, over any number of batches."""

    def __init__(self) -> None:
        self.line_count = 0
        self.truncated_count = 0
        self._line_numbers: list[int] = []

    def add_lines(self, nbest_lists: Iterable[list[Translation]]) -> None:
        for nbest in nbest_lists:
            self.line_count += 1
            if nbest[0].truncated:
                self.truncated_count += 1
                if len(self._line_numbers) < _MAX_LISTED_LINES:
                    self._line_numbers.append(self.line_count)

    def format_warning(self) -> str:
        numbers = ", ".join(map(str, self._line_numbers))
        if unlisted_count := self.truncated_count - len(self._line_numbers):
            numbers += f" and {unlisted_count:,} more"
        noun = "line" if self.truncated_count == 1 else "lines"
        return (
            f"{self.truncated_count:,} of {self.line_count:,} translations stopped at the length "
            f"limit ({noun} {numbers}); if they repeat themselves, pass --no-repeat-ngram-size 4, "
            "and otherwise raise --max-len-b"
        )
