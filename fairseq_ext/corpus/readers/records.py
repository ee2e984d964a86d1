"""Pairs from JSON or Parquet records, flat or nested under `translation` as in Hugging Face."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from fairseq_ext.corpus.readers.columns import match_direction_columns, match_header
from fairseq_ext.corpus.readers.directions import UNDECLARED, orient_pairs
from fairseq_ext.corpus.readers.files import MAX_DOCUMENT_CHARACTERS, InputFile, join_document
from fairseq_ext.corpus.readers.options import (
    MissingLanguagesError,
    Pair,
    ReaderOptions,
    TableSample,
)
from fairseq_ext.corpus.readers.validation import MAX_SAMPLE_PAIRS
from fairseq_ext.errors import UserError
from fairseq_ext.utils.text_io import MAX_LINE_CHARACTERS

type Values = Iterable[tuple[str, object]]  # each with its location, for messages

_COMMENT_PREFIXES = ("#", "//", "```")
# Numbers stay as they were written: "1.50" may be a whole sentence.
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)


def read_json(file: InputFile, options: ReaderOptions) -> Iterator[Pair]:
    """Return a pair for each object of a JSON Lines file, or of one JSON array."""
    # Programs write a whole array on one line.
    max_length = MAX_DOCUMENT_CHARACTERS if file.opening.startswith("[") else None
    lines = file.read_raw_lines(options.encoding, max_length)
    return read_records(_parse_lines(lines, file.name), file.name, options)


def read_records(values: Values, name: str, options: ReaderOptions) -> Iterator[Pair]:
    """Return a pair for each of `values`: a location in the file `name`, and the record there."""
    return orient_pairs(_select_fields(values, name, options), name, options)


def _select_fields(
    values: Values, name: str, options: ReaderOptions
) -> Iterator[tuple[Pair, Pair]]:
    """Yield the pair and the declared languages of each record."""
    records = ((location, _unwrap_record(value, location)) for location, value in values)
    head = list(islice(records, MAX_SAMPLE_PAIRS))

    @lru_cache(maxsize=256)
    def match_keys(keys: tuple[str, ...]) -> list[str]:
        """Return the keys of the source and target, then those of their languages, if any."""
        columns = match_header(keys, options, name)
        if columns is None:
            return []
        source, target = (
            f"{keys[i]!r} is {lang}" for i, lang in zip(columns, options.langs, strict=True)
        )
        note = f"{name}: the key {source} and {target}"
        if note not in options.notes:
            options.notes.append(note)
        if options.table_sample is None:
            rows = [[str(record.get(key) or "") for key in keys] for _, record in head]
            options.table_sample = TableSample(rows, columns, keys)
        return [keys[i] for i in (*columns, *match_direction_columns(keys, columns, options))]

    record: dict[str, object] = {}
    has_match = False
    for location, record in chain(head, records):
        keys = match_keys(tuple(record))
        if not keys:
            yield ("", ""), UNDECLARED
            continue
        has_match = True
        tags = (str(record[keys[2]] or ""), str(record[keys[3]] or "")) if keys[2:] else UNDECLARED
        yield (_get_text(record, keys[0], location), _get_text(record, keys[1], location)), tags
    if record and not has_match:
        raise MissingLanguagesError(
            f"{name}: no record has the keys {' and '.join(options.columns or options.langs)}; "
            f"the last has {', '.join(record)[:200]}; name two with --columns"
        )


def _parse_lines(lines: Iterable[str], name: str) -> Values:
    """Yield the value on each line, or each item if the file is one array."""
    stripped = (line.strip().lstrip("\ufeff") for line in lines)
    texts = ("" if text.startswith(_COMMENT_PREFIXES) else text for text in stripped)
    is_first = True
    for number, text in enumerate(texts, 1):
        if is_first and text.startswith("["):
            remedy = "put one object on each line, as `jq -c '.[]'` does"
            items = _parse_json(join_document(chain([text], texts), name, remedy), name, number)
            yield from ((f"{name}, item {i}", item) for i, item in enumerate(items, 1))
        elif text:
            is_first = False
            yield f"{name}, line {number}", _parse_json(text, name, number)


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "nested too deeply")
        raise UserError(
            f"{name}, line {line}: not JSON ({cause}); put one object on each line"
        ) from None


def _unwrap_record(record: object, location: str) -> dict[str, object]:
    if not isinstance(record, dict):
        raise UserError(f"{location}: not a JSON object; give each pair as one, keyed by language")
    nested = (value for key, value in record.items() if key.lower() == "translation")
    return next((value for value in nested if isinstance(value, dict)), record)


def _get_text(record: dict[str, object], key: str, location: str) -> str:
    value = record[key]
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(f"{location}: {key} is not a string; give one sentence for each language")
    if len(value) > MAX_LINE_CHARACTERS:
        raise UserError(
            f"{location}: {key} is over the limit of {MAX_LINE_CHARACTERS:,} characters"
        )
    try:
        if b"\0" not in value.encode():
            return value
    except UnicodeEncodeError:
        pass
    raise UserError(f"{location}: {key} holds \\u0000 or half a surrogate pair; remove it")
