"""The statistics of `prepare`: as entries of the manifest, and as the printed summary."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.manifest import Manifest
from fairseq_ext.preprocessing import split_files
from fairseq_ext.preprocessing.binarizer import MAX_POSITIONS, TokenStatistics
from fairseq_ext.preprocessing.deduplication import SentenceSet, find_duplicates
from fairseq_ext.preprocessing.split_files import SIDES, SplitFiles
from fairseq_ext.preprocessing.splits import OVERLAP_REASON

_EXTREME_RATIO = 3


def describe_split(
    split: SplitFiles, training_lines: SentenceSet, statistics: Mapping[str, TokenStatistics]
) -> dict[str, Any]:
    """Return the entry of `split` in `Manifest.splits`, given its `statistics` by language."""
    complete_pairs = split.pairs[split.pairs["lengths"].all(axis=1)]
    length_ratios = split_files.compute_length_ratios(complete_pairs)
    overlap_counts = {}
    if split.name != "train":
        for lang, side in zip(statistics, SIDES, strict=False):
            overlap_counts[lang] = int(training_lines.match_hashes(split.pairs[side]).sum())
    return {
        "origin": split.origin,
        "read": split.read_count,
        "pairs": len(split),
        "dropped": dict(split.drop_counts),
        "first_blank": split.first_blank,
        "blank": len(split) - len(complete_pairs),
        "duplicates": int(find_duplicates(complete_pairs["pair"]).sum()),
        "extreme_ratios": int((length_ratios > _EXTREME_RATIO).sum()),
        "in_train": overlap_counts,
        "tokens": {lang: side.token_count for lang, side in statistics.items()},
        "unknown": {lang: side.unknown_count for lang, side in statistics.items()},
        "too_long": {lang: side.too_long_count for lang, side in statistics.items()},
    }


def sum_splits(pair_splits: Iterable[Mapping[str, Mapping[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Return `Manifest.splits` of several directions: the totals of their entries, by split."""
    totals: dict[str, dict[str, Any]] = {}
    for splits in pair_splits:
        for name, split in splits.items():
            total = totals.setdefault(name, {"read": 0, "pairs": 0, "tokens": {}})
            total["read"] += split["read"]
            total["pairs"] += split["pairs"]
            for lang, token_count in split["tokens"].items():
                total["tokens"][lang] = total["tokens"].get(lang, 0) + token_count
    return totals


def format_summary(directory: DataFolder, manifest: Manifest, notes: Sequence[str]) -> str:
    """Return the text that `prepare` prints, which ends with `notes`."""
    vocabularies = {
        directory.source_lang: directory.source,
        directory.target_lang: directory.target,
    }
    if manifest.pair_splits:
        body = _format_pairs(manifest)
    else:
        body = _format_splits(manifest, list(vocabularies))
    lines = [f"Prepared {directory.path}", "", *body]
    for lang, text in manifest.monolingual.items():
        lines.append(f"monolingual {lang}: {text['origin']}")
        lines.append(f"  {text['kept']:,} of {text['read']:,} kept, with {text['tokens']:,} tokens")
        lines += [f"  {count:,} dropped as {reason}" for reason, count in text["dropped"].items()]
    sizes = {
        lang: f"{len(vocabularies[lang]):,} symbols ({manifest.units[lang]})"
        for lang in vocabularies
    }
    if directory.source.symbols == directory.target.symbols:
        sizes = {"joint,": sizes[directory.source_lang]}
    lines.append("vocabulary: " + ", ".join(f"{label} {size}" for label, size in sizes.items()))
    if manifest.multi_sentence_lines:
        lines.append(
            "lines: several sentences each, so models will translate whole lines "
            "(--no-multi-sentence-lines translates sentence by sentence)"
        )
    if factors := directory.factor_set.factors:
        tables = [f"{factor.name} ({len(factor.tags):,} tags)" for factor in factors]
        lines.append(f"factors: {', '.join(tables)}")
    lines += [f"note: {note}" for note in dict.fromkeys(notes)]
    return "\n".join(lines)


def _format_splits(manifest: Manifest, langs: Sequence[str]) -> Iterator[str]:
    rows = [
        [name, split["read"], split["pairs"], *map(split["tokens"].get, langs)]
        for name, split in manifest.splits.items()
    ]
    headers = ["split", "read", "kept", *(f"{lang} tokens" for lang in langs)]
    yield tabulate(rows, headers, intfmt=",") + "\n"
    for name, split in manifest.splits.items():
        yield f"{name}: {split['origin']}"
        yield from (f"  {finding}" for finding in _list_findings(split, name == "train"))


def _format_pairs(manifest: Manifest) -> Iterator[str]:
    """Yield a table with a row for each direction, then the splits that have findings."""
    names = list(manifest.splits)
    rows = []
    for pair_name, splits in manifest.pair_splits.items():
        pair_counts = [splits[name]["pairs"] if name in splits else 0 for name in names]
        rows.append([pair_name, *pair_counts, *splits["train"]["tokens"].values()])
    rows.append(["total", *map(sum, list(zip(*rows, strict=True))[1:])])
    yield tabulate(rows, ["pair", *names, "source tokens", "target tokens"], intfmt=",") + "\n"
    for pair_name, splits in manifest.pair_splits.items():
        for name, split in splits.items():
            findings = list(_list_findings(split, name == "train"))
            if findings or name == "train":
                yield f"{pair_name} {name}: {split['origin']}"
                yield from (f"  {finding}" for finding in findings)


def _list_findings(split: Mapping[str, Any], is_filtered: bool) -> Iterator[str]:
    """Yield the summary lines of a manifest entry. They advise flags only if `is_filtered`."""
    for reason, count in split["dropped"].items():
        finding = f"{count:,} {reason}" if "held out" in reason else f"{count:,} dropped {reason}"
        if "blank" in reason:
            finding += f" (first at pair {split['first_blank']:,})"
        elif reason == OVERLAP_REASON:
            finding += " (--keep-overlap keeps them, except whole lines of a sampled split)"
        yield finding
    if len(split["tokens"]) == 1:
        yield "no references, so it can be translated but not scored"
    elif count := split["blank"]:
        yield f"{count:,} kept with a blank side (first at pair {split['first_blank']:,})"
    if count := split["duplicates"]:
        advice = " (--drop-duplicates)" if is_filtered else ""
        yield f"{count:,} kept that repeat an earlier pair{advice}"
    if count := split["extreme_ratios"]:
        advice = f" (--max-ratio {_EXTREME_RATIO})" if is_filtered else ""
        yield f"{count:,} kept with a length ratio over {_EXTREME_RATIO}{advice}"
    for key, finding in (
        ("in_train", "sentences also in train, because of --keep-overlap"),
        ("unknown", "tokens not in the vocabulary"),
        ("too_long", f"sentences over fairseq's default limit of {MAX_POSITIONS:,} tokens"),
    ):
        yield from (f"{count:,} {lang} {finding}" for lang, count in split[key].items() if count)
