"""The user's own tags for text that is being translated: `--factor NAME=FILE`."""

import argparse
import json
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from fairseq_ext.corpus.cleaning import clean, read_lines
from fairseq_ext.corpus.factors.factor_set import align_user_tags
from fairseq_ext.corpus.words import Span, find_whitespace_spans, is_unspaced
from fairseq_ext.errors import UserError
from fairseq_ext.utils.text_io import Encodings


class _AddFactor(argparse.Action):
    """Collects the flags as a JSON string, which fairseq's config conversion preserves."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        name, equals, path = value.partition("=")
        if not (name and equals and path):
            parser.error(f"--factor {value}: write NAME=FILE")
        namespace.factor = json.dumps(json.loads(namespace.factor or "{}") | {name: path})


def add_factor_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--factor",
        action=_AddFactor,
        metavar="NAME=FILE",
        help="your own tags for the input, if the model reads any: a line of tags for each line",
    )


def split_tags(
    name: str,
    tag_lines: Sequence[str],
    texts: Sequence[str],
    sentence_spans: Sequence[Sequence[Span]],
) -> list[str]:
    """Convert one line of tags for each text into one line of tags for each sentence.

    Args:
        name: The factor's name, for error messages.
        tag_lines: For each text, a tag for each word, or for each character of unspaced text.
        texts: The lines of text, normalized by `clean`.
        sentence_spans: For each text, the character offsets of its sentences.
    """
    if len(tag_lines) != len(texts):
        raise UserError(
            f"factor {name}: {len(tag_lines):,} lines of tags for {len(texts):,} lines of text"
        )
    sentence_tags = []
    for index, text in enumerate(texts):
        location = f"factor {name}, line {index + 1}"
        tag_spans, tags = align_user_tags(text, clean(tag_lines[index]), location)
        tag_starts = [start for start, _ in tag_spans]
        has_character_tags = len(tags) != len(find_whitespace_spans(text))
        for start, end in sentence_spans[index]:
            sentence = text[start:end]
            if has_character_tags and is_unspaced(sentence):
                offsets = [i for i, character in enumerate(sentence) if character != " "]
            else:
                offsets = [word_start for word_start, _ in find_whitespace_spans(sentence)]
            indices = (bisect_right(tag_starts, start + offset) - 1 for offset in offsets)
            sentence_tags.append(" ".join(tags[i] for i in indices))
    return sentence_tags


class TagFiles:
    """Reads the tag files of `flags`, the parsed value of --factor, in step with the text."""

    def __init__(self, flags: str | None, encoding: Encodings | None = None) -> None:
        self.paths: Mapping[str, str] = json.loads(flags or "{}")
        self._readers = {name: read_lines(path, encoding) for name, path in self.paths.items()}
        self._line_count = 0

    def read_tags(self, lines: Sequence[str]) -> dict[str, list[str]]:
        """Return the tags of `lines`, the next lines of text."""
        tags = {name: list(islice(reader, len(lines))) for name, reader in self._readers.items()}
        for name, tag_lines in tags.items():
            if len(tag_lines) < len(lines):
                count = self._line_count + len(tag_lines)
                raise UserError(f"{self.paths[name]} has {count:,} lines, but the text has more")
            # Tagging validates the alignment too, but knows neither the file nor the line number.
            for index, line in enumerate(lines):
                location = f"{self.paths[name]}, line {self._line_count + index + 1}"
                align_user_tags(clean(line), tag_lines[index], location)
        self._line_count += len(lines)
        return tags

    def require_exhausted(self) -> None:
        """Raise a `UserError` if a file has tags beyond the end of the text."""
        count = self._line_count
        for name, reader in self._readers.items():
            if unread := [number for number, line in enumerate(reader, count + 1) if line]:
                raise UserError(
                    f"{self.paths[name]} has {unread[-1]:,} lines, but the text has {count:,}"
                )
