"""Packed ids: one int64 holds a source token and its factor tags in mixed radix.

    packed_id = token + V * (tag_1 + n_1 * (tag_2 + n_2 * ...))

Tag 0 means "no tag", so padding and EOS keep their ids, and the tags pass through fairseq inside
`src_tokens`. Columns may be ints, or int64 arrays or tensors of one shape.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fairseq_ext.errors import UserError


def pack(columns: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Pack `columns` [tokens, tags_1, ...], whose tables have the `sizes` [V, n_1, ...]."""
    packed_ids = columns[-1]
    for column, size in zip(columns[-2::-1], sizes[-2::-1], strict=True):
        packed_ids = packed_ids * size + column
    return packed_ids


def unpack(codes: Any, sizes: Sequence[int]) -> list[Any]:
    """Return [tokens, tags_1, ...] from the packed ids `codes`, given `sizes` as for `pack`."""
    columns = []
    for size in sizes[:-1]:
        columns.append(codes % size)
        codes = codes // size
    return [*columns, codes]


def check_capacity(vocabulary_size: int, table_sizes: Mapping[str, int]) -> None:
    """Raise `UserError` if packed ids would overflow, given each factor's table size."""
    if vocabulary_size * math.prod(table_sizes.values()) > 2**63:
        tables = ", ".join(f"{name} {size:,}" for name, size in table_sizes.items())
        raise UserError(
            f"a token and its tags must fit in 63 bits, and these tables do not: vocabulary "
            f"{vocabulary_size:,}, {tables}; use fewer --factors, or fewer different tags"
        )
