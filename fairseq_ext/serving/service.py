"""The page's access to one `Translator`: validation, feature detection and serialized calls."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, islice
from typing import Any, NamedTuple

from fairseq_ext.corpus.words import join_sentences
from fairseq_ext.errors import UserError
from fairseq_ext.inference.results import Translation
from fairseq_ext.serving.uploads import MAX_TEXT_CHARACTERS
from fairseq_ext.translator import Translator
lazy from fairseq_ext.analysis.attention import AttentionMap

MAX_NBEST = 10
MAX_TEXT_SENTENCES = 200
# One call to the model is this large at most, so that no request delays the others for long.
_BATCH_CHARACTERS = 4000
_BATCH_SENTENCES = 16
_PROBE_TEXT = "a"
_PROBE_OPTIONS = {"nbest": 2, "min_len": 1, "min_len_a": 0, "max_len_b": 2}


class Direction(NamedTuple):
    source_lang: str
    target_lang: str


@dataclass(frozen=True)
class Strategy:
    label: str
    options: dict[str, Any]  # of `Translator.translate`


STRATEGIES = {
    "beam": Strategy("Most likely (beam search)", {}),
    "diverse_mbr": Strategy("Good and varied (diverse MBR)", {"diverse_mbr": True}),
    "sampling_heads": Strategy(
        "Close variants (head sampling)", {"sampling_heads": True, "distinct": True}
    ),
    "sampling": Strategy("Random (sampling)", {"sampling": True, "temperature": 0.7}),
}


@dataclass(frozen=True)
class SentenceResult:
    source: str
    translations: list[Translation]  # distinct, in the strategy's order


@dataclass(frozen=True)
class TextResult:
    direction: Direction
    nbest: int
    lines: list[str]  # for each input line, the first translations of its sentences
    sentences: list[SentenceResult]


class TranslationService:
    """Translates for any number of threads. It stores nothing between calls.

    Attributes:
        directions: The directions that the model translates in.
        default_direction: The direction that the page starts with.
        strategies: The items of `STRATEGIES` that the model supports.
        has_attention: Whether the model has attention heads to show.
    """

    def __init__(self, translator: Translator) -> None:
        """Detect the features of `translator`. A model that cannot translate raises `UserError`."""
        self._translator = translator
        # A model is not thread-safe. Unlike a lock, an executor serves its callers in order.
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
        self.directions = [Direction(*pair) for pair in translator.pairs]
        directory = translator.data_directory
        loaded = Direction(directory.source_lang, directory.target_lang)
        self.default_direction = loaded if loaded in self.directions else self.directions[0]
        self._probe_strategy("beam")
        self.strategies = {
            name: strategy
            for name, strategy in STRATEGIES.items()
            if _is_supported(self._probe_strategy, name)
        }
        self.has_attention = _is_supported(
            self.compute_attention, _PROBE_TEXT, _PROBE_TEXT, self.default_direction
        )

    def list_sources(self) -> list[str]:
        return list(dict.fromkeys(source_lang for source_lang, _ in self.directions))

    def list_targets(self, source_lang: str) -> list[str]:
        return [pair.target_lang for pair in self.directions if pair.source_lang == source_lang]

    def translate_text(
        self, text: str, direction: Direction, strategy: str, nbest: int
    ) -> TextResult:
        """Return up to `nbest` translations of each sentence of `text`, by the named `strategy`."""
        self._validate_direction(direction)
        self._validate_strategy(strategy)
        _validate_length(text)
        if nbest not in range(1, MAX_NBEST + 1):
            raise UserError(f"The number of translations must be from 1 to {MAX_NBEST}.")
        nbest = int(nbest)
        sources, sentence_counts = self._split_text(text, direction)
        if not sources:
            raise UserError("Type some text to translate.")
        if len(sources) > MAX_TEXT_SENTENCES:
            raise UserError(
                f"The text has {len(sources):,} sentences, and the limit is {MAX_TEXT_SENTENCES}. "
                "Shorten it, or use the File tab."
            )
        sentences = []
        for batch in batched(sources, _BATCH_SENTENCES, strict=False):
            rows = self._translate(batch, direction, strategy, nbest=nbest, split_sentences=False)
            for source, row in zip(batch, rows, strict=True):
                sentences.append(SentenceResult(source, _remove_duplicates(row)))
        first_texts = (sentence.translations[0].text for sentence in sentences)
        lines = [join_sentences(islice(first_texts, count)) for count in sentence_counts]
        return TextResult(direction, nbest, lines, sentences)

    def translate_lines(
        self, lines: Sequence[str], direction: Direction, strategy: str
    ) -> Iterator[list[Translation]]:
        """Yield batches of translations, with one translation for each of `lines`, in order."""
        self._validate_direction(direction)
        self._validate_strategy(strategy)
        for batch in _batch_by_length(lines):
            yield [row[0] for row in self._translate(batch, direction, strategy, nbest=1)]

    def compute_attention(
        self, source: str, translation: str, direction: Direction
    ) -> AttentionMap:
        """Return each head's attention to `source` while the model outputs `translation`."""
        self._validate_direction(direction)
        _validate_length(source)
        _validate_length(translation)
        function = self._translator.compute_attention
        return self._executor.submit(function, source, translation, **direction._asdict()).result()

    def _split_text(self, text: str, direction: Direction) -> tuple[list[str], list[int]]:
        """Return the sentences that the model takes, and the number of them in each line."""

        def split_lines() -> tuple[list[str], Any, list[int]]:
            directory = self._translator.select_direction(*direction).data_directory
            return directory.split_lines(text.strip().split("\n"), None, None)

        sentences, _, sentence_counts = self._executor.submit(split_lines).result()
        return sentences, sentence_counts

    def _translate(
        self, lines: Sequence[str], direction: Direction, strategy: str, **options: Any
    ) -> list[list[Translation]]:
        options |= STRATEGIES[strategy].options | direction._asdict()
        function = self._translator.translate
        return self._executor.submit(function, list(lines), details=True, **options).result()

    def _probe_strategy(self, name: str) -> None:
        self._translate([_PROBE_TEXT], self.default_direction, name, **_PROBE_OPTIONS)

    def _validate_direction(self, direction: Direction) -> None:
        if direction not in self.directions:
            raise UserError("This model does not translate between these languages. Choose others.")

    def _validate_strategy(self, name: str) -> None:
        if name not in self.strategies:
            raise UserError("Choose a strategy from the list.")


def _is_supported(function: Callable[..., Any], *args: Any) -> bool:
    """Return whether `function(*args)` completes without a `UserError`."""
    try:
        function(*args)
    except UserError:
        return False
    return True


def _validate_length(text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise UserError(
            f"The text is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters. "
            "Shorten it, or use the File tab."
        )


def _remove_duplicates(translations: Sequence[Translation]) -> list[Translation]:
    by_text: dict[str, Translation] = {}
    for translation in translations:
        by_text.setdefault(translation.text, translation)
    return list(by_text.values())


def _batch_by_length(lines: Sequence[str]) -> Iterator[list[str]]:
    """Yield consecutive `lines`, ending a batch once it has `_BATCH_CHARACTERS` characters."""
    batch: list[str] = []
    character_count = 0
    for line in lines:
        batch.append(line)
        character_count += len(line)
        if character_count >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch
