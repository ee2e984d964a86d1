"""Atomic writes of files and directories, the writer lock, and the output-directory check."""

import errno
import fcntl
import json
import logging
import os
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from fairseq_ext.errors import UserError

logger = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"

_thread_locks: dict[Path, threading.Lock] = {}  # POSIX locks exclude only other processes.


@contextmanager
def write_atomically(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` once it is complete and synced to disk."""
    path = Path(path)
    partial_path = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror or error}; the files saved before are intact"
        ) from error
    finally:
        partial_path.unlink(missing_ok=True)
    _sync_path(path.parent)  # The rename must be durable before an older checkpoint is deleted.


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` atomically, as indented UTF-8 JSON."""
    with write_atomically(path) as file:
        file.write(f"{json.dumps(content, ensure_ascii=False, indent=1)}\n".encode())


def remove_partial_files(directory: Path) -> None:
    """Delete the files that `write_atomically` left in `directory` when its process was killed."""
    for path in directory.glob(f".*{PARTIAL_SUFFIX}"):
        if not path.is_dir():
            path.unlink()


@contextmanager
def write_directory_atomically(
    directory: Path, list_earlier_files: Callable[[Path], Collection[Path]]
) -> Iterator[Path]:
    """Yield an empty staging directory, whose files appear in `directory` if the block succeeds.

    Files that the user added stay. Earlier output that is not replaced moves to the subdirectory
    `superseded-N`, where no command reads it with the new vocabulary.

    Args:
        directory: An absolute, resolved path that passes `check_output_directory`.
        list_earlier_files: Returns the files that an earlier run wrote there, as relative paths.
    """
    staging = directory.with_name(f".{directory.name}{PARTIAL_SUFFIX}")
    with hold_lock(Path(f"{staging}.lock"), directory):
        shutil.rmtree(staging, ignore_errors=True)  # left by a run that was killed
        staging.mkdir()
        try:
            if directory.exists():
                shutil.copymode(directory, staging)
            yield staging
            for path in (staging, *staging.rglob("*")):
                _sync_path(path)
            _install_directory(staging, directory, list_earlier_files(directory))
            _sync_path(directory.parent)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def hold_lock(
    lock_path: Path, directory: Path, flag: str = "--destdir", *, wait: bool = False
) -> Iterator[None]:
    """Exclude other processes and threads that write `directory`. The lock is not reentrant.

    The lock ends with its process, and forked data loaders do not inherit it. A file system
    without locks gives a warning.

    Args:
        lock_path: The lock file, which is created with its parents and removed on release.
        directory: The directory that the lock protects, for messages.
        flag: The flag that names `directory`, for messages.
        wait: Whether to wait for another holder, instead of raising `UserError`.
    """
    conflict = f"is writing to {directory}: stop it, or choose another {flag}"
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = lock_path.resolve()
    thread_lock = _thread_locks.setdefault(lock_path, threading.Lock())
    if not thread_lock.acquire(blocking=wait):
        raise UserError(f"another run (in this process) {conflict}")
    with ExitStack() as stack:
        stack.callback(thread_lock.release)
        while True:  # The previous holder may remove the file between `open` and `lockf`.
            file = stack.enter_context(lock_path.open("a+"))
            try:
                fcntl.lockf(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    file.seek(0)
                    raise UserError(f"another run ({file.read().strip()}) {conflict}") from None
                logger.warning("cannot lock %s (%s): start no second run in it", directory, error)
                break
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), lock_path.stat()):
                    break
            file.close()
        stack.callback(lock_path.unlink, missing_ok=True)
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
        yield


def check_output_directory(
    directory: Path,
    command: str,
    earlier_files: Collection[Path],
    *,
    output_files: Iterable[Path] = (),
    input_paths: Iterable[Path] = (),
    exclusive: bool = False,
    overwrite: bool = True,
) -> None:
    """Raise `UserError` unless `command` would replace only files that it wrote itself.

    Args:
        directory: The value of --destdir. It need not exist.
        command: The command's name, for messages.
        earlier_files: The files that an earlier run of `command` wrote, relative to `directory`.
        output_files: The files that this run writes, as far as known, relative to `directory`.
        input_paths: Inputs that must lie outside `directory`.
        exclusive: Whether the whole directory is replaced by `write_directory_atomically`. It
            must then be empty or hold an earlier output of `command`.
        overwrite: Whether `earlier_files` may be replaced.
    """
    if not directory.exists():
        return
    if not directory.is_dir():
        raise UserError(f"--destdir {directory} is a file; name a directory")
    if exclusive and (directory.is_mount() or directory.samefile(Path())):
        raise UserError(
            f"--destdir {directory} is a mount point or the working directory, and cannot be "
            "replaced atomically; name a new directory inside it"
        )
    for path in input_paths:
        if path.exists() and path.resolve().is_relative_to(directory.resolve()):
            raise UserError(f"--destdir {directory} holds the input {path}; name a new --destdir")
    if exclusive and not earlier_files and any(directory.iterdir()):
        raise UserError(
            f"{directory} holds files that {command} did not write; name a new --destdir"
        )
    if earlier_files and not overwrite:
        raise UserError(
            f"{directory} holds the output of an earlier {command}, which checkpoints or other "
            "files may depend on; name a new --destdir, or add --overwrite"
        )
    for file in output_files:
        if conflict := _find_conflict(directory, file, earlier_files):
            raise UserError(
                f"{command} would replace {conflict}, which it did not write; move that away, "
                "or name a new --destdir"
            )


def list_files(directory: Path) -> list[Path]:
    """Return every file under `directory`, as a relative path."""
    return [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]


def _find_conflict(directory: Path, file: Path, earlier_files: Collection[Path]) -> Path | None:
    """Return the existing path that writing `file` would destroy, unless it is earlier output."""
    for parent in (directory / parent for parent in file.parents[:-1]):
        if os.path.lexists(parent) and not parent.is_dir(follow_symlinks=False):
            return parent
    path = directory / file
    if path.is_dir(follow_symlinks=False) or (os.path.lexists(path) and file not in earlier_files):
        return path
    return None


def _install_directory(staging: Path, directory: Path, earlier_files: Collection[Path]) -> None:
    """Swap `staging` for `directory`, and carry over every file that is not replaced."""
    if not directory.exists() or not any(directory.iterdir()):
        staging.rename(directory)
        return
    archives = (directory / f"superseded-{number}" for number in count(1))
    archive = next(path for path in archives if not os.path.lexists(path))
    # If the process dies between these steps, the old files remain under this visible name.
    backup = Path(tempfile.mkdtemp(prefix=f"{directory.name}.replaced-", dir=directory.parent))
    directory.rename(backup)
    staging.rename(directory)
    output_directories = {parent for file in earlier_files for parent in file.parents}

    def move_entry(entry: Path) -> None:
        source = backup / entry
        is_shared = entry in output_directories or (directory / entry).is_dir()
        if is_shared and source.is_dir(follow_symlinks=False):
            for child in list(source.iterdir()):
                move_entry(entry / child.name)
            source.rmdir()
        elif entry in earlier_files and (directory / entry).exists():
            source.unlink()
        else:
            target = (archive if entry in earlier_files else directory) / entry
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)

    move_entry(Path())
    if archive.exists():
        print(f"moved earlier output that this run did not replace to {archive}", file=sys.stderr)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
