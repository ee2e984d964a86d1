"""Embedding and output rows for an extended dictionary, initialized from related rows."""

import re
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from fairseq_ext.corpus.tokenizers import WORD_START
from fairseq_ext.corpus.vocabulary import SPECIALS

# For each row of the new table, the old rows to average. An empty list stands for all of them.
type RowMap = list[list[int]]

# The keys of a state dict that have one row for each symbol.
_TABLE_KEY = re.compile(
    r"(encoder|decoder|reconstructor)\."
    r"((embed_tokens(\.tokens)?|output_projection|fc_out)\.(weight|bias)|embed_out)"
)


def map_rows(
    old_symbols: Sequence[str],
    new_symbols: Sequence[str],
    related: Mapping[str, Sequence[str]] | None = None,
    language_tokens: Collection[str] = (),
) -> RowMap:
    """Return the old rows that initialize each of `new_symbols`.

    An old symbol keeps its row. A new subword takes the fewest old subwords or byte tokens that
    spell it, and the mean of all rows if there are none.

    Args:
        old_symbols: The parent's dictionary, with `SPECIALS`.
        new_symbols: The extended dictionary, with `SPECIALS`.
        related: The old symbols that initialize a new symbol, in place of the default.
        language_tokens: The old and the new ones. A new one takes all the old ones by default.
    """
    old_ids = {symbol: index for index, symbol in enumerate(old_symbols)}
    language_rows = sorted(old_ids[token] for token in language_tokens if token in old_ids)
    excluded = {*SPECIALS, *language_tokens}
    text_ids = {symbol: index for symbol, index in old_ids.items() if symbol not in excluded}
    rows = []
    for index, symbol in enumerate(new_symbols):
        if index < len(old_symbols) and old_symbols[index] == symbol:
            rows.append([index])  # A dictionary may repeat a symbol.
        elif symbol in old_ids:
            rows.append([old_ids[symbol]])
        elif related and symbol in related:
            rows.append([old_ids[old_symbol] for old_symbol in related[symbol]])
        elif symbol in language_tokens:
            rows.append(language_rows)
        else:
            rows.append(_spell_symbol(symbol, text_ids))
    return rows


def _spell_symbol(symbol: str, ids: Mapping[str, int]) -> list[int]:
    """Return the shortest sequence of `ids` that spells `symbol`, or [] if none does.

    Ties go to the lowest ids, which are the most frequent subwords.
    """
    spellings: dict[int, list[int]] = {0: []}  # by the length of the prefix
    for end in range(1, len(symbol) + 1):
        candidates = [
            [*prefix, ids[symbol[start:end]]]
            for start, prefix in spellings.items()
            if symbol[start:end] in ids
        ]
        character = symbol[end - 1].replace(WORD_START, " ")
        byte_tokens = [f"<0x{byte:02X}>" for byte in character.encode()]
        if end - 1 in spellings and not candidates and all(token in ids for token in byte_tokens):
            candidates.append(spellings[end - 1] + [ids[token] for token in byte_tokens])
        if candidates:
            spellings[end] = min(candidates, key=lambda rows: (len(rows), sum(rows)))
    return spellings.get(len(symbol), [])


def extend_weights(weights: Mapping[str, Tensor], source: RowMap, target: RowMap) -> dict:
    """Return the state dict `weights` with the rows that `source` and `target` describe.

    Tables that shared their storage still do, if `source` equals `target`.
    """
    extended = dict(weights)
    tables: dict[tuple[int, bool], Tensor] = {}
    for key, table in weights.items():
        if match := _TABLE_KEY.fullmatch(key):
            rows = target if match[1] == "decoder" else source
            identity = table.data_ptr(), rows == target
            if identity not in tables:
                tables[identity] = _average_rows(table, rows)
            extended[key] = tables[identity]
    return extended


def _average_rows(table: Tensor, row_map: RowMap) -> Tensor:
    result = table[torch.tensor([rows[0] if rows else 0 for rows in row_map])]
    mean = table.mean(0)
    for index, rows in enumerate(row_map):
        if len(rows) != 1:
            result[index] = table[rows].mean(0) if rows else mean
    return result
