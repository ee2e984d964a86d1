"""Sentence splitting with `sentencex`, and detection of corpora with several sentences a line."""

import argparse
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from pathlib import Path

import regex
lazy import sentencex
lazy from fairseq.data import data_utils, indexed_dataset

from fairseq_ext.corpus import languages
from fairseq_ext.corpus.cleaning import clean
from fairseq_ext.corpus.vocabulary import Vocabulary
from fairseq_ext.corpus.words import Span

SAMPLE_LINE_COUNT = 2000

# Sentence-aligned corpora reach 0.08 (Multi30k, Tatoeba, NTREX); Topical-Chat has 0.67.
_MIN_MULTI_SENTENCE_FRACTION = 0.2

# sentencex keeps a quotation or parenthesis in one piece, however many sentences it holds, so these
# delimiters are replaced by spaces before the call. An apostrophe inside a word is no delimiter.
_DELIMITER = regex.compile(r"[\p{Ps}\p{Pe}\p{Pi}\p{Pf}\"'](?<!\w['’](?=\w))")
# Letters that would hide a sentence end from it, and are replaced by X: those of "no." where no
# number follows, and a lowercase letter directly after Chinese or Japanese punctuation.
_MISLEADING_LETTER = regex.compile(r"(?<=\b[Nn])o(?=\. \D)|(?<=[。！？])\p{Ll}")
# Sentence ends that it lacks, which are replaced by "!": Khmer's, Tibetan's and an ellipsis.
_UNKNOWN_TERMINATOR = regex.compile(r"[។៕།]|…(?= \p{Lu})")
_OPENING_PUNCTUATION = regex.compile(r"(?r)(?<= )(?:« )?[^\w ]*|[\p{Ps}\p{Pi}]*")
_LETTER = regex.compile(r"\p{L}")

# Patterns that match at a sentence start that sentencex reports in error.
_AFTER_TITLE = r"(?<=\b(?:Dra?|Mr?s|Mr|Prof|Sra?)\. ?)"
_INSIDE_ACRONYM = r"(?<=\b\p{Lu}\.)"
_INSIDE_CLAUSE = r"(?<=[\p{Pe}\p{Pf}\p{Pi}\"'] )(?<=\p{Lu}.{0,200})\p{Ll}|[,;:，、；：]"
_AFTER_INITIAL = r"(?<=(?:^| )\p{Lu}\. )"
_AFTER_ORDINAL = r"(?<=(?:^| )\d{1,2}\. )"
_DOTTED_ORDINAL_LANGUAGES = frozenset(
    ("cs", "da", "de", "et", "fi", "hr", "hu", "is", "lv", "nb", "no", "pl", "sk", "sl", "sr", "tr")
)


def find_sentence_starts(text: str, lang: str) -> list[int]:
    """Return the character offset of every sentence after the first.

    Args:
        text: One line, normalized by `clean`.
        lang: The language code. A code that names no language, such as `post`, gets English rules.
    """
    base_lang, false_start = _load_language_rules(lang)
    masked_text = _MISLEADING_LETTER.sub("X", _DELIMITER.sub(" ", text))  # Offsets are unchanged.
    masked_text = _UNKNOWN_TERMINATOR.sub("!", masked_text)
    boundaries = sentencex.get_sentence_boundaries(base_lang, masked_text)
    starts = [0]
    for boundary in boundaries[1:]:
        indent = len(boundary["text"]) - len(boundary["text"].lstrip())
        content_start = boundary["start_index"] + indent
        opening = _OPENING_PUNCTUATION.match(text, starts[-1], content_start)
        start = opening.start() if opening else content_start
        # A part without letters, such as a list number, stays with the sentence beside it.
        has_letters = _LETTER.search(text, starts[-1], start) and _LETTER.search(text, start)
        if has_letters and not false_start.match(text, start):
            starts.append(start)
    return starts[1:]


def find_sentence_spans(text: str, lang: str) -> list[Span]:
    """Return the character offsets of each sentence of the normalized line `text` in `lang`."""
    offsets = [0, *find_sentence_starts(text, lang), len(text)]
    return [(start, end - (text[end - 1] == " ")) for start, end in pairwise(offsets) if text]


def split_sentences(line: str, lang: str) -> list[str]:
    """Return the normalized sentences of the raw `line` in language `lang`; none if it is blank."""
    text = clean(line)
    return [text[start:end] for start, end in find_sentence_spans(text, lang)]


def has_multi_sentence_lines(lines: Iterable[str], lang: str) -> bool:
    """Return whether a corpus has several sentences a line, as dialogue or paragraphs do.

    Args:
        lines: A sample of the corpus's raw source lines, such as `sample_lines` returns.
        lang: Their language code.
    """
    sentence_counts = [len(split_sentences(line, lang)) for line in lines]
    line_count = sum(count > 0 for count in sentence_counts)
    multi_sentence_count = sum(count > 1 for count in sentence_counts)
    return multi_sentence_count > _MIN_MULTI_SENTENCE_FRACTION * line_count


def sample_lines(path: Path) -> list[str]:
    """Return up to `SAMPLE_LINE_COUNT` evenly spaced lines of the plain UTF-8 file `path`."""
    stride = path.stat().st_size // SAMPLE_LINE_COUNT
    lines: list[str] = []
    with path.open("rb") as file:
        while len(lines) < SAMPLE_LINE_COUNT and (line := file.readline()):
            lines.append(line.decode(errors="replace"))
            if (offset := len(lines) * stride) > file.tell():
                file.seek(offset)
                file.readline()  # Discard the remainder of the line that contains `offset`.
    return lines


def sample_dataset(prefix: Path, vocabulary: Vocabulary) -> list[str]:
    """Return up to `SAMPLE_LINE_COUNT` evenly spaced lines of a fairseq dataset, subwords joined.

    Args:
        prefix: The dataset's path without `.bin` or `.idx`. A missing dataset gives no lines.
        vocabulary: The vocabulary that it was encoded with.
    """
    if Path(f"{prefix}.idx").is_file() and Path(f"{prefix}.bin").is_file():
        dataset_impl = indexed_dataset.infer_dataset_impl(str(prefix))
        dataset = indexed_dataset.make_dataset(
            str(prefix), "mmap" if dataset_impl == "mmap" else "lazy", fix_lua_indexing=True
        )
        indices = range(0, len(dataset), len(dataset) // SAMPLE_LINE_COUNT + 1)
        lines = [vocabulary.decode(dataset[index].tolist()) for index in indices]
    elif prefix.is_file():  # --dataset-impl raw
        lines = [vocabulary.join(clean(line)) for line in sample_lines(prefix)]
    else:
        return []
    if vocabulary.takes_raw_text:
        return lines
    return [data_utils.post_process(line, vocabulary.subword_style) for line in lines]


def add_split_sentences_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--split-sentences` and `--no-split-sentences`; the value is None without either."""
    parser.add_argument(
        "--split-sentences",
        action=argparse.BooleanOptionalAction,
        help="translate each sentence of a line separately (default: yes, unless the training "
        "data had several sentences a line or the input is already tokenized)",
    )


@cache
def _load_language_rules(lang: str) -> tuple[str, regex.Pattern[str]]:
    """Return sentencex's code for `lang`, and the pattern of its false sentence starts."""
    base_lang = languages.parse_code(lang).base if languages.get_default_script(lang) else "en"
    patterns = [_AFTER_TITLE, _INSIDE_ACRONYM, _INSIDE_CLAUSE]
    if base_lang != "en":  # Only its English rules tell "J. Smith" from "So do I. Then".
        patterns.append(_AFTER_INITIAL)
    if base_lang in _DOTTED_ORDINAL_LANGUAGES:
        patterns.append(_AFTER_ORDINAL)
    return base_lang, regex.compile("|".join(patterns))
