import os
import signal
import sys
from contextlib import suppress
from unittest import mock

import pytest
from fairseq_cli import train

from tests.harness import FLAGS, CommandRunner, write_data_directory


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """Return a checkpoint. Training it in this process loads the kernels once, for every fork."""
    save_dir = tmp_path_factory.mktemp("trained")
    flags = [*FLAGS, "--max-epoch=1", "--eval-bleu", f"--save-dir={save_dir}"]
    with mock.patch.object(sys, "argv", ["train", str(data), *flags]):
        train.cli_main()
    return save_dir / "checkpoint_last.pt"


@pytest.fixture(scope="session")
def command(trained, tmp_path_factory):
    commands = CommandRunner(tmp_path_factory.mktemp("commands"))
    yield commands
    for process in commands.started:
        if process.status is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_data_directory(tmp_path_factory.mktemp("data") / "toy")
