"""Fixes for sentences and splits that fairseq leaves out of its batches."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from fairseq import utils
from fairseq.data import LanguagePairDataset, data_utils
from fairseq.trainer import Trainer
from omegaconf import DictConfig

from fairseq_ext.ops.packing import move_eos_to_beginning
from fairseq_ext.patches.patching import wrap


def keep_last_batch(original: Callable, indices: Any, *args: Any, **kwargs: Any) -> list:
    """Batch all `indices`. fairseq drops the last batch unless its size is a multiple of 8."""
    if len(indices) == 0:
        return []
    batches = list(original(indices, *args, **kwargs))
    # Batches are consecutive runs of `indices`, so the missing indices are its tail.
    remainder = indices[sum(map(len, batches)) :]
    return [*batches, remainder] if len(remainder) else batches


def batch_long_sentences_alone(
    original: Callable,
    indices: Any,
    num_tokens_fn: Callable[[int], int],
    num_tokens_vec: Any = None,
    max_tokens: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> list:
    """Put each sentence longer than `max_tokens` in a batch of its own. fairseq aborts."""
    indices = np.fromiter(indices, np.int64)
    if max_tokens is None:
        return original(indices, num_tokens_fn, num_tokens_vec, None, *args, **kwargs)
    lengths = np.fromiter(
        map(num_tokens_fn, indices) if num_tokens_vec is None else num_tokens_vec, np.int64
    )
    fits = lengths <= max_tokens
    batches = original(indices[fits], num_tokens_fn, lengths[fits], max_tokens, *args, **kwargs)
    return [*batches, *indices[~fits, None]]


def shift_within_buckets(
    original: Callable, dataset: LanguagePairDataset, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Shift only the tokens into `prev_output_tokens`. fairseq shifts a bucket's padding too."""
    batch = original(dataset, *args, **kwargs)
    if dataset.buckets and "prev_output_tokens" in batch.get("net_input", {}):
        batch["net_input"]["prev_output_tokens"] = move_eos_to_beginning(batch["target"])
    return batch


def train_on_long_pairs(original: Callable, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    """Filter training pairs by the model's positions. fairseq filters by --max-tokens too."""
    task = trainer.task
    get_batch_iterator = task.get_batch_iterator

    def get_iterator_within_positions(**options: Any) -> Any:
        limit = utils.resolve_max_positions(task.max_positions(), trainer.model.max_positions())
        return get_batch_iterator(**options | {"max_positions": limit})

    with mock.patch.object(task, "get_batch_iterator", get_iterator_within_positions):
        return original(trainer, *args, **kwargs)


def validate_on_every_set(original: Callable, cfg: DictConfig) -> None:
    """Validate on valid1, valid2 and so on. fairseq aborts, even if --valid-subset names them."""
    dataset = cfg.dataset
    data_directory = Path(utils.split_paths(getattr(cfg.task, "data", None) or ".")[0])
    names = {path.name.split(".")[0] for path in data_directory.glob("valid*.idx")}
    extra_splits = sorted(name for name in names if re.fullmatch(r"valid\d+", name))
    if not extra_splits or dataset.combine_valid_subsets or dataset.ignore_unused_valid_subsets:
        original(cfg)
    elif dataset.valid_subset == "valid":
        dataset.valid_subset = ",".join(["valid", *extra_splits])


def install_hooks() -> None:
    wrap(data_utils, "raise_if_valid_subsets_unintentionally_ignored", validate_on_every_set)
    wrap(data_utils, "batch_by_size", keep_last_batch)
    wrap(data_utils, "batch_by_size", batch_long_sentences_alone)
    wrap(LanguagePairDataset, "collater", shift_within_buckets)
    wrap(Trainer, "get_train_iterator", train_on_long_pairs)
