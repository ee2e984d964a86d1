import errno
import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairseq_ext.errors import UserError
from fairseq_ext.utils.atomic_io import hold_lock, write_atomically, write_directory_atomically

INCREMENT = """
import sys
from pathlib import Path
from fairseq_ext.utils.atomic_io import hold_lock

directory = Path(sys.argv[1])
for _ in range(200):
    with hold_lock(directory / ".lock", directory, wait=sys.argv[2] == "wait"):
        (directory / "count").write_text(str(int((directory / "count").read_text()) + 1))
"""


def run_increment(directory, mode="wait"):
    command = [sys.executable, "-c", INCREMENT, directory, mode]
    return subprocess.run(command, capture_output=True, text=True)


def test_failed_write_keeps_previous_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(UserError, match="No space"), write_atomically(path) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_replaced_directory_keeps_permissions(tmp_path):
    directory = tmp_path / "private"
    directory.mkdir(mode=0o700)
    with write_directory_atomically(directory, lambda _: ()) as staging:
        (staging / "train.en").touch()
    assert directory.stat().st_mode & 0o777 == 0o700


def test_lock_serializes_processes(tmp_path):
    (tmp_path / "count").write_text("0")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_increment, [tmp_path] * 3))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"count": "600"}


def test_lock_conflict_names_holder(tmp_path):
    lock_path = tmp_path / ".lock"
    with hold_lock(lock_path, tmp_path):
        with pytest.raises(UserError, match="in this process"), hold_lock(lock_path, tmp_path):
            pass
        assert f"another run (process {os.getpid()} " in run_increment(tmp_path, "raise").stderr


def test_file_system_without_locks_warns(tmp_path, monkeypatch, caplog):
    def reject_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", reject_lock)
    with hold_lock(tmp_path / ".lock", tmp_path):
        assert "cannot lock" in caplog.text
