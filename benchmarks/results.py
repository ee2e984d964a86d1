"""Result rows, their JSON store and Markdown table, and checks that two sides' outputs agree."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tabulate import tabulate

from benchmarks.workers import Measurement

HEADERS = "Work", "Size", "Peer", "Ours, s", "Peer, s", "Ratio", "Target", "Peak MB", "Agreement"
Lines = Sequence[str]


class Agreement(NamedTuple):
    passed: bool
    text: str

    def __and__(self, other: Agreement) -> Agreement:
        return Agreement(self.passed and other.passed, f"{self.text}; {other.text}")


def compare_lines(
    ours: Lines, baseline: Lines, min_equal: float = 0.98, prefix: float = 1.0
) -> Agreement:
    """Require that `min_equal` of the lines match in the first `prefix` of their length."""
    if not ours or len(ours) != len(baseline):
        return Agreement(False, f"{len(ours):,} and {len(baseline):,} lines")
    ends = [round(prefix * max(len(a), len(b))) for a, b in zip(ours, baseline, strict=True)]
    equal = sum(a[:end] == b[:end] for a, b, end in zip(ours, baseline, ends, strict=True))
    fraction = equal / len(ours)
    compared = "" if prefix == 1 else f" in their first {prefix:.0%}"
    return Agreement(fraction >= min_equal, f"{fraction:.1%} of lines equal{compared}")


def compare_values(name: str, ours: float, baseline: float, tolerance: float) -> Agreement:
    """Require that `ours` is within the relative `tolerance` of `baseline`."""
    passed = abs(ours - baseline) <= tolerance * abs(baseline)
    digits = 0 if isinstance(ours, int) else 2
    return Agreement(passed, f"{name} {ours:,.{digits}f} / {baseline:,.{digits}f}")


def compare_bleu(ours: Lines, exact: Lines, references: Lines, margin: float = 0.2) -> Agreement:
    """Require that `ours` scores at most `margin` BLEU below the exact search's output."""
    from sacrebleu import corpus_bleu

    fast, full = (corpus_bleu(lines, [references]).score for lines in (ours, exact))
    return Agreement(fast >= full - margin, f"BLEU {fast:.2f}, exact search {full:.2f}")


def check_line_count(lines: Lines, expected: int) -> Agreement:
    """Require `expected` non-empty lines, where two outputs need not be equal."""
    written = sum(map(bool, lines))
    return Agreement(written == len(lines) == expected, f"{written:,} of {expected:,} lines")


@dataclass
class Row:
    """One comparison. The field names are the keys of results.json."""

    work: str
    size: str
    peer: str
    our_seconds: list[float]
    peer_seconds: list[float]  # paired with `our_seconds`; empty if there is no peer
    our_bytes: int
    peer_bytes: int
    target: float | None
    agrees: bool
    agreement: str

    @property
    def ratios(self) -> list[float]:
        """The speedup over the peer in each pair of consecutive trials."""
        return [
            baseline / ours
            for ours, baseline in zip(self.our_seconds, self.peer_seconds, strict=False)
        ]

    def format_cells(self) -> list[str]:
        peer_time = ratio = target = ""
        memory = f"{self.our_bytes / 1e6:,.0f}"
        if ratios := self.ratios:
            peer_time = f"{median(self.peer_seconds):.2f}"
            ratio_range = f" ({min(ratios):.2f}–{max(ratios):.2f})" if len(ratios) > 1 else ""
            ratio = f"{median(ratios):.2f}x{ratio_range}"
            memory += f" / {self.peer_bytes / 1e6:,.0f}"
        if self.target:
            # A speedup with different output does not count.
            met = self.agrees and median(ratios) >= self.target
            target = f"{self.target:g}x, {'met' if met else '**missed**'}"
        agreement = self.agreement if self.agrees else f"**differs**: {self.agreement}"
        times = f"{median(self.our_seconds):.2f}", peer_time
        return [self.work, self.size, self.peer, *times, ratio, target, memory, agreement]


def build_row(
    work: str,
    size: str,
    ours: Sequence[Measurement],
    agreement: Agreement,
    peer: str = "",
    baseline: Sequence[Measurement] = (),
    target: float | None = None,
) -> Row:
    """Compare `ours` with the `peer`'s trials `baseline`. `target` is the speedup to reach."""
    seconds = [[trial.seconds for trial in side] for side in (ours, baseline)]
    peaks = [max((trial.peak_bytes for trial in side), default=0) for side in (ours, baseline)]
    return Row(work, size, peer, seconds[0], seconds[1], peaks[0], peaks[1], target, *agreement)


def format_table(rows: Iterable[Row]) -> str:
    return tabulate([row.format_cells() for row in rows], HEADERS, "github", disable_numparse=True)


class JsonStore(dict[str, Any]):
    """A dictionary that is saved at each change, so that an interrupted run loses nothing."""

    def __init__(self, path: Path) -> None:
        super().__init__(json.loads(path.read_bytes()) if path.exists() else {})
        self.path = path

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        temporary_path = self.path.with_name(f".{self.path.name}.partial")
        temporary_path.write_text(json.dumps(self, indent=1) + "\n")
        temporary_path.replace(self.path)
