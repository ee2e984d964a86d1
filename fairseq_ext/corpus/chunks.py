"""Splitting of a line that is too long for a model into chunks."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from fairseq_ext.corpus.words import Span


def find_chunk_offsets(
    text: str, spans: Sequence[Span], max_tokens: int, sentence_starts: Sequence[int]
) -> list[int]:
    """Return token offsets from 0 to the end of `text`, at most `max_tokens` apart.

    Each sentence is a chunk. One that is still too long is split after a word, or else after a
    whole character. `spans` (one for each token) and `sentence_starts` are character offsets.
    """
    starts = [start + text.startswith(" ", start) for start, _ in spans]
    characters = [i for i in range(1, len(spans)) if starts[i] > starts[i - 1]]
    words = [i for i in characters if text[starts[i] - 1] in " ，、；："]
    sentences = {bisect_left(starts, start) for start in sentence_starts}
    offsets = [0]
    for end in sorted({*sentences, len(spans)} - {0}):
        while (limit := offsets[-1] + max_tokens) < end:
            start = offsets[-1]
            offsets.append(
                _find_last(words, start, limit) or _find_last(characters, start, limit) or limit
            )
        offsets.append(end)
    return offsets


def _find_last(candidates: list[int], start: int, limit: int) -> int | None:
    index = bisect_right(candidates, limit)
    return candidates[index - 1] if index and candidates[index - 1] > start else None
