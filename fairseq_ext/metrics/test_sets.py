"""Reading and aligning the files of references and hypotheses."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from fairseq_ext.corpus.cleaning import clean
from fairseq_ext.errors import UserError
from fairseq_ext.utils.text_io import Encodings, format_path, read_raw_lines

# A hypothesis of fairseq-generate or fairseq-interactive, once its tabs have become spaces.
_GENERATED = re.compile(
    r"([DH])-(\d{1,9}) (?:-?\d+\.\d+(?:e[-+]\d+)?|-?\de[-+]\d+|-?inf|nan)(?: (.*))?"
)
_SUBWORD_MARK = re.compile(r"▁|@@ ")


@dataclass(frozen=True)
class _File:
    name: str
    lines: list[str]
    nbest: int = 1  # lines for each sentence

    @property
    def sentence_count(self) -> int:
        """The number of sentences before the trailing blank lines."""
        last = next((i for i in range(len(self.lines), 0, -1) if self.lines[i - 1]), 0)
        return math.ceil(last / self.nbest)

    def can_hold(self, sentences: int) -> bool:
        return self.sentence_count <= sentences <= len(self.lines) // self.nbest


def read_test_set(
    reference_paths: Sequence[str],
    output_paths: Sequence[str],
    nbest: int = 1,
    encoding: Encodings = "utf-8",
    source_path: str | None = None,
) -> tuple[list[list[str]], list[list[list[str]]]]:
    """Return the lines of each reference, and each system's `nbest` hypotheses of each sentence.

    An output file is plain text with `nbest` lines for each sentence, or fairseq-generate's output.
    Blank lines at the end count only as far as another file has text beside them.
    The lines of `source_path` (--input), if given, are aligned too and follow the references.
    """
    if [*reference_paths, *output_paths, source_path].count("-") > 1:
        raise UserError("only one file can be standard input (-)")
    references = [_read_sentences(path, encoding, "reference", "--ref") for path in reference_paths]
    if source_path:
        references.append(_read_sentences(source_path, encoding, "source", "--input"))
    first = references[0]
    systems = [_read_outputs(path, nbest, encoding, first) for path in output_paths]

    files = [*references, *systems]
    sentences = max(file.sentence_count for file in files if first.can_hold(file.sentence_count))
    for file in files:
        if not file.can_hold(sentences):
            raise _build_length_error(file, first, is_output=file in systems)
    return (
        [reference.lines[:sentences] for reference in references],
        [[file.lines[i * nbest : (i + 1) * nbest] for i in range(sentences)] for file in systems],
    )


def _reject_columns(raw_lines: Sequence[str], name: str, remedy: str) -> None:
    """Raise if most lines have a tab, since cleaning would join the columns into one sentence."""
    filled_lines = [line for line in raw_lines if line.strip()]
    tabbed_lines = [line for line in filled_lines if "\t" in line]
    has_columns = any("\t" in line.strip() for line in tabbed_lines)
    if has_columns and 2 * len(tabbed_lines) > len(filled_lines):
        raise UserError(
            f"{name} has tab-separated columns, on {len(tabbed_lines):,} of its "
            f"{len(raw_lines):,} lines: {remedy} (`cut -f2` extracts column 2)"
        )


def _read_sentences(path: str, encoding: Encodings, side: str, flag: str) -> _File:
    raw_lines = list(read_raw_lines(path, encoding))
    file = _File(format_path(path), list(map(clean, raw_lines)))
    _reject_columns(raw_lines, file.name, f"pass {flag} a file with one {side} column")
    if not file.sentence_count:
        raise UserError(f"{file.name} is empty or all blank: {flag} needs {side} sentences")
    return file


def _read_outputs(path: str, nbest: int, encoding: Encodings, reference: _File) -> _File:
    name = format_path(path)
    raw_lines = list(read_raw_lines(path, encoding))
    lines = list(map(clean, raw_lines))
    if generated := [match for line in lines if (match := _GENERATED.fullmatch(line))]:
        lines = _sort_by_source(generated, name, nbest, reference)
    else:
        _reject_columns(raw_lines, name, "keep only the column of translations")
    if _has_subwords(lines) and not any(map(_SUBWORD_MARK.search, reference.lines)):
        raise UserError(
            f"{name} is still split into subwords (▁ or @@) and {reference.name} is not: "
            "generate with --user-dir fairseq_ext, or with --post-process"
        )
    return _File(name, lines, nbest)


def _has_subwords(lines: Sequence[str]) -> bool:
    # A few lines may contain these characters as text.
    return sum(1 for line in lines if _SUBWORD_MARK.search(line)) > max(5, len(lines) // 20)


def _sort_by_source(
    generated: Sequence[re.Match[str]], name: str, nbest: int, reference: _File
) -> list[str]:
    """Return the first `nbest` D- lines of each sentence, or H- lines if there are no D- lines."""
    kind = min(match[1] for match in generated)
    hypotheses: dict[int, list[str]] = {}
    for match in generated:
        if match[1] == kind:
            hypotheses.setdefault(int(match[2]), []).append(match[3] or "")
    if max(hypotheses) >= len(reference.lines):
        raise UserError(
            f"{name} has a line {kind}-{max(hypotheses)}, but {reference.name} has only "
            f"{len(reference.lines):,} sentences: is it the same test set?"
        )
    lines = []
    for index in range(max(max(hypotheses) + 1, reference.sentence_count)):
        if index not in hypotheses:
            raise UserError(
                f"{name} has no line {kind}-{index}, for line {index + 1} of {reference.name}: "
                "generate the whole test set with --user-dir fairseq_ext, which drops no sentence"
            )
        if len(hypotheses[index]) < nbest:
            raise UserError(
                f"{name} has {len(hypotheses[index])} of the {nbest} {kind}-{index} lines that "
                f"--nbest {nbest} needs: pass the --nbest that it was generated with"
            )
        lines += hypotheses[index][:nbest]
    return lines


def _build_length_error(file: _File, reference: _File, is_output: bool) -> UserError:
    count, sentences = len(file.lines), reference.sentence_count
    if is_output and count and count % sentences == 0:
        advice = (
            f"if it has {count // sentences} for each sentence, pass --nbest {count // sentences}"
        )
    elif file.nbest > 1:
        advice = f"--nbest {file.nbest} needs {file.nbest * sentences:,}"
    else:
        advice = "they need one line for each sentence"
    return UserError(
        f"{file.name} has {count:,} lines and {reference.name} has {sentences:,}: {advice}"
    )
