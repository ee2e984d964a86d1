"""The values of --output-format. Each writes one line for each hypothesis."""

import csv
import io
import json
from collections.abc import Iterator, Sequence

from fairseq_ext.inference.results import Translation

OUTPUT_FORMATS = "text", "tsv", "jsonl"

_DECIMALS = 4
_TSV_COLUMNS = (
    *("line", "rank", "score", "min_confidence", "truncated", "unseen_symbols"),
    *("source", "translation", "word_confidences", "alignment"),
)
# A spreadsheet reads a cell as a formula if it starts with one of these, or their full-width forms.
_FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def format_header(output_format: str) -> str:
    """Return the text that precedes the first line."""
    return "\t".join(_TSV_COLUMNS) + "\n" if output_format == "tsv" else ""


def format_translations(
    output_format: str, nbest_lists: Sequence[list[Translation]], first_line_number: int
) -> str:
    """Return the output for consecutive input lines, the first of which is `first_line_number`."""
    if output_format == "text":
        return "".join(f"{translation.text}\n" for nbest in nbest_lists for translation in nbest)
    rows = (
        (line_number, rank, translation)
        for line_number, nbest in enumerate(nbest_lists, first_line_number)
        for rank, translation in enumerate(nbest, 1)
    )
    if output_format == "jsonl":
        return "".join(f"{_format_json(*row)}\n" for row in rows)
    buffer = io.StringIO()
    writer = csv.writer(buffer, csv.excel_tab, lineterminator="\n")
    writer.writerows(_list_cells(*row) for row in rows)
    return buffer.getvalue()


def _format_json(line_number: int, rank: int, translation: Translation) -> str:
    words = [
        vars(word) | {"confidence": round(word.confidence, _DECIMALS)} for word in translation.words
    ]
    record = {"line": line_number, "rank": rank, **vars(translation)}
    record |= {"score": round(translation.score, _DECIMALS), "words": words}
    return json.dumps(record, ensure_ascii=False)


def _list_cells(line_number: int, rank: int, translation: Translation) -> Iterator[object]:
    words = translation.words
    yield line_number
    yield rank
    yield f"{translation.score:.{_DECIMALS}f}"
    yield f"{min(word.confidence for word in words):.{_DECIMALS}f}" if words else ""
    yield int(translation.truncated)
    texts = (
        " ".join(translation.unseen_symbols),
        translation.source,
        translation.text,
        " ".join(f"{word.text}({word.confidence:.2f})" for word in words),
        " ".join(
            f"{word.text}({translation.source[slice(*word.source_span)]})"
            for word in words
            if word.source_span
        ),
    )
    for text in texts:
        yield f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text
