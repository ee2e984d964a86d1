"""From the user's corpora to training, validation and test splits that share no sentence."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from fairseq_ext.corpus.readers.options import Pair
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing import deduplication, split_files
from fairseq_ext.preprocessing.deduplication import SentenceSet, hash_sentences, link_equal_hashes
from fairseq_ext.preprocessing.dropped_pairs import DroppedPairWriter
from fairseq_ext.preprocessing.inputs import Inputs
from fairseq_ext.preprocessing.options import PrepareOptions
from fairseq_ext.preprocessing.split_files import (
    HELD_OUT_REASON,
    SIDES,
    SplitFiles,
    match_pairs,
)

OVERLAP_REASON = "sharing a sentence with valid or test"

_MAX_DEFAULT_VALID_SIZE = 1000
_DEFAULT_VALID_FRACTION = 0.05
# A longer sentence might exceed fairseq's limit of 1,024 tokens and stop validation.
_MAX_HELD_OUT_CHARACTERS = 1000


type Splits = dict[str, SplitFiles]  # of one direction, by name


def write_splits(
    directory: Path,
    inputs: Mapping[Pair, Inputs],
    options: PrepareOptions,
    dropped_writer: DroppedPairWriter | None = None,
) -> dict[Pair, Splits]:
    """Write the text of every split into `directory`. Only the training corpora are filtered.

    A sentence that one direction holds out is kept out of the training data of all directions.
    """
    splits = {}
    for pair, pair_inputs in inputs.items():
        text_directory = directory / "-".join(pair) if len(inputs) > 1 else directory
        text_directory.mkdir(exist_ok=True)
        splits[pair] = _read_splits(
            text_directory, pair_inputs, options.select_pair(pair), dropped_writer
        )
    user_held_out = collect_held_out(list_held_out(splits))
    sampled: list[SplitFiles] = []
    for pair_splits in splits.values():
        _filter_training_pairs(pair_splits["train"], user_held_out, options)
        new_splits = _hold_out_splits(pair_splits, user_held_out, sampled, options)
        pair_splits.update(new_splits)
        sampled += new_splits.values()
    if sampled:
        _drop_sampled_overlap(
            [pair_splits["train"] for pair_splits in splits.values()], sampled, options
        )
    return {pair: _sort_splits(pair_splits) for pair, pair_splits in splits.items()}


def list_held_out(splits: Mapping[Pair, Splits]) -> list[SplitFiles]:
    """Return the validation and test splits of all directions."""
    return [split for group in splits.values() for split in group.values() if split.name != "train"]


def _sort_splits(splits: Splits) -> Splits:
    names = sorted(
        splits, key=lambda name: (name != "train", name.startswith("test"), len(name), name)
    )
    return {name: splits[name] for name in names}


def _read_splits(
    directory: Path,
    inputs: Inputs,
    options: PrepareOptions,
    dropped_writer: DroppedPairWriter | None,
) -> Splits:
    splits = {}
    for name, split_inputs in inputs.items():
        split = split_files.write_split(directory, name, split_inputs, options, dropped_writer)
        _require_pairs(split)
        has_sources, has_targets = split.pairs["lengths"].any(axis=0)
        if not has_sources:
            raise UserError(f"{split.origin} has no {options.source_lang} text for {name}")
        if not has_targets:
            split.get_path(options.target_lang).unlink()
        splits[name] = split
    return splits


def _filter_training_pairs(
    train: SplitFiles, held_out: SentenceSet, options: PrepareOptions
) -> None:
    drop_masks = {}
    if options.drop_duplicates:
        drop_masks["repeating an earlier pair"] = deduplication.find_duplicates(train.pairs["pair"])
    if options.max_ratio:
        is_extreme = split_files.compute_length_ratios(train.pairs) > options.max_ratio
        drop_masks[f"with a length ratio over {options.max_ratio:g}"] = is_extreme
    if held_out and not options.keep_overlap:
        drop_masks[OVERLAP_REASON] = _find_leaks(train, held_out)
    train.drop_pairs(drop_masks)
    has_overlap = OVERLAP_REASON in train.drop_counts
    _require_pairs(train, "; add --keep-overlap to train on them" if has_overlap else "")


def _drop_sampled_overlap(
    trains: Sequence[SplitFiles], sampled: Sequence[SplitFiles], options: PrepareOptions
) -> None:
    """Drop the pairs of `trains` that share a sentence with the `sampled` splits."""
    # With --keep-overlap, whole lines are still dropped, or a divided component would leak.
    held_out = _collect_split_lines(sampled) if options.keep_overlap else collect_held_out(sampled)
    for train in trains:
        if options.keep_overlap:
            mask = match_pairs(train.pairs, held_out)
        else:
            mask = _find_leaks(train, held_out)
        train.drop_pairs({OVERLAP_REASON: mask})
        _require_pairs(train, "; lower --valid-size or --test-size")


def _collect_split_lines(splits: Iterable[SplitFiles]) -> SentenceSet:
    return SentenceSet(split.pairs[side] for split in splits for side in SIDES)


def collect_held_out(splits: Iterable[SplitFiles]) -> SentenceSet:
    """Return the lines of `splits` in both languages, and the sentences inside those lines."""
    return SentenceSet(
        hash_sentences(deduplication.add_inner_sentences(lines, lang))
        for split in splits
        for lang in split.langs
        if split.get_path(lang).exists()
        for lines in split_files.read_text_batches(split.get_path(lang))
    )


def _find_leaks(train: SplitFiles, held_out: SentenceSet) -> np.ndarray:
    """Return a mask of the training pairs with a line, or a sentence inside one, in `held_out`."""
    mask = match_pairs(train.pairs, held_out)
    for lang in train.langs:
        batches = split_files.read_text_batches(train.get_path(lang))
        mask |= np.concatenate([held_out.match_inner_sentences(lines, lang) for lines in batches])
    return mask


def _require_pairs(split: SplitFiles, remedy: str = "") -> None:
    if not len(split):
        cause = deduplication.format_drop_counts(split.drop_counts)
        raise UserError(f"no pairs for {split.name} in {split.origin}: {cause}{remedy}")


def _hold_out_splits(
    splits: Splits,
    user_held_out: SentenceSet,
    sampled: Sequence[SplitFiles],
    options: PrepareOptions,
) -> Splits:
    """Move --valid-size and --test-size pairs out of one direction's training split.

    Args:
        splits: The direction's splits so far.
        user_held_out: The sentences of --valid and --test.
        sampled: The splits that were held out of earlier directions.
        options: The command's options.

    Returns:
        The new splits. The caller must drop the training pairs that overlap them.
    """
    train = splits["train"]
    valid_size = options.valid_size
    if valid_size is None and "valid" not in splits:
        valid_size = min(_MAX_DEFAULT_VALID_SIZE, round(_DEFAULT_VALID_FRACTION * len(train)) or 1)
    requested_sizes = {"valid": valid_size, "test": options.test_size}
    sizes = {name: size for name, size in requested_sizes.items() if size}
    if not sizes:
        return {}
    if sum(sizes.values()) >= len(train):
        raise UserError(
            f"cannot hold out {sum(sizes.values()):,} of {len(train):,} training pairs; "
            "lower --valid-size or --test-size (0 holds none out)"
        )
    avoid = match_pairs(train.pairs, user_held_out)
    earlier_lines = [_collect_split_lines(s for s in sampled if s.name == name) for name in sizes]
    masks = _select_held_out(train.pairs, list(sizes.values()), avoid, earlier_lines, options.seed)
    splits = {}
    drop_masks = {}
    for (name, size), mask in zip(sizes.items(), masks, strict=True):
        if not mask.any():
            raise UserError(
                f"no pairs can be held out for {name} without a leak, as common sentences link "
                f"them all; give --{name}, or --{name}-size 0"
            )
        splits[name] = train.copy_pairs(mask, name)
        drop_masks[f"{HELD_OUT_REASON} {name}"] = mask
        if len(splits[name]) != size:
            options.reader.notes.append(
                f"{name} has {len(splits[name]):,} pairs rather than {size:,}, "
                "because pairs with a common sentence stay together"
            )
    train.drop_pairs(drop_masks)
    return splits


def _select_held_out(
    pairs: np.ndarray,
    sizes: Sequence[int],
    avoid: np.ndarray,
    earlier_lines: Sequence[SentenceSet],
    seed: int,
) -> list[np.ndarray]:
    """Return for each of `sizes` a mask of about that many `pairs`. The masks share no line.

    Pairs that common lines link, such as a conversation, are a connected component. Whole
    components are taken first, which costs no training pair. The remainder comes from larger
    components, so the caller must drop the pairs that overlap the masks. The pairs in the mask
    `avoid` are taken last.

    `earlier_lines` holds, for each of `sizes`, the lines that other directions have held out.
    Pairs with those lines come before all others, since they must leave the training data anyway.
    """
    rng = np.random.default_rng(seed)
    avoid = avoid | (pairs["lengths"].max(axis=1) > _MAX_HELD_OUT_CHARACTERS)
    max_group_size = max(max(sizes) // 10, 1)
    pooled_hashes = np.concatenate([pairs[side] for side in SIDES])
    labels = _label_components(link_equal_hashes(pooled_hashes) % len(pairs), len(pairs))
    components = _PairGroups(labels, rng.permutation(labels.max() + 1), avoid, max_group_size)
    available = np.ones(len(pairs), bool)
    masks = []
    earlier_masks = np.array([match_pairs(pairs, lines) for lines in earlier_lines])
    for index, size in enumerate(sizes):
        candidates = available & ~np.delete(earlier_masks, index, axis=0).any(axis=0)
        mask = _select_matches(pairs, earlier_lines[index], candidates, size)
        mask |= components.select_pairs(candidates & ~mask, size - int(mask.sum()))
        if missing_count := size - int(mask.sum()):
            # Consecutive turns share the fewest sentences with the pairs that remain. Pairs with
            # the same source or the same target still stay together.
            links = np.concatenate([link_equal_hashes(pairs[side]) for side in SIDES], axis=1)
            labels = _label_components(links, len(pairs))
            order = np.roll(np.arange(labels.max() + 1), rng.integers(len(pairs)))
            groups = _PairGroups(labels, order, avoid, max_group_size)
            is_empty = not mask.any()
            mask |= groups.select_pairs(candidates & ~mask, missing_count, allow_excess=is_empty)
        available &= ~match_pairs(pairs, split_files.collect_lines(pairs[mask]))
        masks.append(mask)
    return masks


def _select_matches(
    pairs: np.ndarray, lines: SentenceSet, candidates: np.ndarray, max_count: int
) -> np.ndarray:
    """Return a mask of up to `max_count` `candidates` with both sides, or else one, in `lines`."""
    side_counts = sum(lines.match_hashes(pairs[side]) * 1 for side in SIDES) * candidates
    indices = np.flatnonzero(side_counts)
    mask = np.zeros(len(pairs), bool)
    mask[indices[np.argsort(-side_counts[indices], kind="stable")[:max_count]]] = True
    return mask


class _PairGroups:
    """A partition of the pairs into groups, each of which is held out whole or not at all."""

    def __init__(
        self, labels: np.ndarray, order: np.ndarray, avoid: np.ndarray, max_size: int
    ) -> None:
        """Groups are tried in `order`, but last if over `max_size` or with a pair in `avoid`."""
        self.labels = labels
        self.sizes = np.bincount(labels)
        is_deferred = self.sizes > max_size
        is_deferred[labels[avoid]] = True
        self.order = order[np.argsort(is_deferred[order], kind="stable")]

    def select_pairs(
        self, available: np.ndarray, pair_count: int, allow_excess: bool = False
    ) -> np.ndarray:
        """Return a mask of up to `pair_count` pairs, from groups that are wholly `available`.

        With `allow_excess`, the smallest group is taken if none fits.
        """
        is_candidate = np.ones(len(self.sizes), bool)
        is_candidate[self.labels[~available]] = False
        is_candidate[self.sizes.argmax()] = False  # The largest group stays in training.
        candidates = self.order[is_candidate[self.order]]
        selected = []
        for group in candidates:
            if self.sizes[group] <= pair_count:
                selected.append(group)
                pair_count -= self.sizes[group]
            if not pair_count:
                break
        if allow_excess and not selected and len(candidates):
            selected.append(candidates[self.sizes[candidates].argmin()])
        return np.isin(self.labels, selected)


def _label_components(links: np.ndarray, pair_count: int) -> np.ndarray:
    """Return a label for each pair, from `links` [2, N] between pair indices.

    Labels follow the order of the pairs, whatever the hashes are.
    """
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(pair_count,) * 2)
    return connected_components(graph, directed=False)[1]
