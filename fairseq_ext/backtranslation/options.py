"""The options of `backtranslate` and `distill`. Each field is also its command-line flag."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fairseq_ext.errors import UserError
from fairseq_ext.flags import REQUIRED, check_minimums, option
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.utils.text_io import Encodings

_FILES: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "FILE"}


@dataclass(frozen=True, kw_only=True)
class ShardOptions:
    """The options that both commands have."""

    input: Sequence[str] = option((), "monolingual text; - is standard input", **_FILES)
    data: Path = option(
        None, "the directory of the parallel data (default: the model's)", metavar="DATA"
    )
    destdir: Path = option(REQUIRED, "the data directory to write", metavar="OUT")
    exclude: Sequence[str] = option((), "sentences to drop, besides DATA's held-out sets", **_FILES)
    num_shards: int = option(1, "processes that share the work", minimum=1)
    shard_id: int = option(0, "this process's index among them", metavar="I")
    part_size: int = option(5000, "sentences to translate between saves", minimum=1)
    overwrite: bool = option(False, "replace an earlier result made with other options")
    # Other commands have these flags too, so their own modules declare them.
    search: SearchOptions = field(default_factory=SearchOptions)
    encoding: Encodings = ()
    split_sentences: bool | None = None

    def __post_init__(self) -> None:
        check_minimums(self)
        if not 0 <= self.shard_id < self.num_shards:
            raise UserError(
                f"--shard-id must be from 0 to {self.num_shards - 1} with --num-shards "
                f"{self.num_shards}, not {self.shard_id}"
            )
        if [*self.input, *self.exclude].count("-") > 1:
            raise UserError("only one file can be standard input (-)")


@dataclass(frozen=True, kw_only=True)
class BacktranslationOptions(ShardOptions):
    input: Sequence[str] = option(("-",), "monolingual text (default: standard input)", **_FILES)
    tag: bool = option(False, "mark the synthetic sources, so that a model can distinguish them")
    upsample_primary: int = option(1, "train on the parallel data N times an epoch", minimum=1)
