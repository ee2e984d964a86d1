"""A multilingual stand-in for `Translator` whose output is predictable and includes its input."""

import re
import threading
from pathlib import Path
from types import SimpleNamespace

from fairseq_ext.corpus.folder import DataFolder

STORED = Path(__file__).parents[1] / "stored" / "v1"
# A word's confidence is 0.9 unless it is listed here.
CONFIDENCES = {"rare": 0.4, "rarest": 0.1}


def build_translation(text, truncated=False, unseen_symbols=()):
    """Return a detailed result in which each word is aligned to the same span of the source."""
    words = [
        SimpleNamespace(
            text=match[0],
            start=match.start(),
            end=match.end(),
            confidence=CONFIDENCES.get(match[0], 0.9),
            source_span=match.span() if match[0][0] != "#" else None,
        )
        for match in re.finditer(r"\S+", text)
    ]
    return SimpleNamespace(
        text=text, words=words, truncated=truncated, unseen_symbols=unseen_symbols
    )


class EchoTranslator:
    """Translates TEXT as "TEXT #TARGET_LANG-RANK", and fails if two threads call it at once."""

    def __init__(self):
        self.pairs = [("en", "de"), ("en", "ar"), ("zh", "en")]
        self.data_directory = DataFolder.open(STORED / "plain")
        self.before_translate = lambda lines: None
        self._lock = threading.Lock()

    def select_direction(self, source_lang, target_lang):
        return self

    def translate(self, lines, *, nbest, target_lang, **options):
        assert self._lock.acquire(blocking=False)
        try:
            self.before_translate(lines)
            return [
                [build_translation(line and f"{line} #{target_lang}-{k}") for k in range(nbest)]
                for line in lines
            ]
        finally:
            self._lock.release()

    def compute_attention(self, source, translation, **langs):
        """Return two heads, which attend to the first and to the last source word."""
        source, target = source.split(), translation.split()
        zeros = [0.0] * (len(source) - 1)
        weights = [[[1.0, *zeros]] * len(target), [[*zeros, 1.0]] * len(target)]
        return SimpleNamespace(source=source, target=target, weights=weights)
