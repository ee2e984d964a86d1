"""TER's edit count: sacreBLEU's search for phrase shifts, with faster edit distances.

sacreBLEU spends its time on the edit distance of each candidate shift, in Python. RapidFuzz
computes that distance here wherever the two are provably equal.
"""

from typing import Any

from rapidfuzz.distance import Levenshtein
from sacrebleu.metrics import lib_ter

# Integers, which RapidFuzz compares exactly. sacreBLEU declares strings, and only tests equality.
WordIds = list[Any]


class _EditDistance:
    """A stand-in for sacreBLEU's `BeamEditDistance` to `reference`."""

    def __init__(self, reference: WordIds) -> None:
        self.reference = reference
        self.aligned_words: WordIds | None = None  # the only hypothesis whose trace is needed
        self._beam_distance = lib_ter.BeamEditDistance(reference)

    def __call__(self, words: WordIds) -> tuple[int, str]:
        """Return the distance of `words`, and their trace of edits if they are `aligned_words`."""
        if words is not self.aligned_words:
            distance = Levenshtein.distance(words, self.reference)
            # sacreBLEU searches a beam around the diagonal. A path with `distance` edits stays
            # within this offset of the diagonal, so that the beam contains it.
            max_offset = (distance + abs(len(words) - len(self.reference))) / 2 + 1
            if max_offset < lib_ter._BEAM_WIDTH:
                return distance, ""
        return self._beam_distance(words)


def count_edits(hypothesis: list[str], reference: list[str]) -> int:
    """Return the number of word edits and phrase shifts that turn `hypothesis` into `reference`."""
    if not reference:
        return len(hypothesis)
    word_ids = {word: index for index, word in enumerate([*hypothesis, *reference])}
    words: WordIds = [word_ids[word] for word in hypothesis]
    edit_distance = _EditDistance([word_ids[word] for word in reference])
    shift_count = 0
    candidate_count = 0
    while True:
        edit_distance.aligned_words = words
        gain, shifted_words, candidate_count = lib_ter._shift(
            words, edit_distance.reference, edit_distance, candidate_count
        )
        if gain <= 0 or candidate_count >= lib_ter._MAX_SHIFT_CANDIDATES:
            return shift_count + edit_distance(words)[0]
        shift_count += 1
        words = shifted_words
