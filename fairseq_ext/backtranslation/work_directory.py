"""Resumable state: the selected sentences in numbered parts, and each part's translations.

Every file is written atomically, so a part is finished exactly if its translations exist. Shards
that share the directory need no other coordination.
"""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from itertools import batched
from pathlib import Path
from typing import Any

from fairseq_ext.errors import UserError
from fairseq_ext.utils import atomic_io

RunConfig = dict[str, Any]  # flag -> its value, or the digest of the files that it names

TRUNCATED = "\t"  # It replaces a truncated translation. Normalized text has no tabs.
# By command: the directory's suffix, and the file extensions of a part's inputs and outputs.
_NAMES = {
    "backtranslate": ("backtranslating", "targets", "sources"),
    "distill": ("distilling", "sources", "targets"),
}


@dataclass
class Plan:
    """The content of plan.json."""

    settings: RunConfig  # everything that determines the translations
    read: int  # input lines
    dropped: dict[str, int]  # input lines, by reason
    sizes: list[int]  # sentences in each part


class WorkDirectory:
    """The directory DESTDIR.backtranslating or DESTDIR.distilling of `command`."""

    def __init__(self, destdir: Path, command: str) -> None:
        suffix, self._input_side, self._output_side = _NAMES[command]
        self.destdir = destdir
        self.path = destdir.with_name(f"{destdir.name}.{suffix}")
        self._plan_path = self.path / "plan.json"

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Wait for the lock that every write holds. It is outside `path`, which may be removed."""
        lock_path = self.destdir.with_name(f".{self.destdir.name}.lock")
        return atomic_io.hold_lock(lock_path, self.destdir, wait=True)

    def read_plan(self) -> Plan | None:
        if not self._plan_path.exists():
            return None
        return Plan(**json.loads(self._plan_path.read_bytes()))

    def start_plan(self, plan: Plan, sentences: Iterable[str], part_size: int) -> None:
        """Replace any earlier state by parts of `sentences`, and record them in `plan.sizes`."""
        self.remove_files()
        self.path.mkdir(exist_ok=True)
        for index, part in enumerate(batched(sentences, part_size, strict=False)):
            self._write_part(index, self._input_side, part)
            plan.sizes.append(len(part))
        atomic_io.write_json(self._plan_path, asdict(plan))

    def is_finished(self, index: int) -> bool:
        return self._get_path(index, self._output_side).exists()

    def finish_part(self, plan: Plan, index: int, outputs: Iterable[str]) -> None:
        with self.acquire_lock():
            if self.read_plan() != plan:
                raise UserError(f"another run has finished or restarted {self.path}; run again")
            self._write_part(index, self._output_side, outputs)

    def read_inputs(self, index: int) -> list[str]:
        return self._read_part(index, self._input_side)

    def read_outputs(self, index: int) -> list[str]:
        return self._read_part(index, self._output_side)

    def remove_files(self) -> None:
        self._plan_path.unlink(missing_ok=True)
        atomic_io.remove_partial_files(self.path)
        for path in [*self.path.glob("part-*.targets"), *self.path.glob("part-*.sources")]:
            path.unlink()
        with suppress(OSError):  # The directory is absent, or holds a file of the user's.
            self.path.rmdir()

    def _get_path(self, index: int, side: str) -> Path:
        return self.path / f"part-{index:06}.{side}"

    def _read_part(self, index: int, side: str) -> list[str]:
        return self._get_path(index, side).read_bytes().decode().split("\n")[:-1]

    def _write_part(self, index: int, side: str, lines: Iterable[str]) -> None:
        with atomic_io.write_atomically(self._get_path(index, side)) as file:
            file.write("".join(f"{line}\n" for line in lines).encode())
