"""What a training run prints, on a pseudo-terminal and in a file."""

import logging
import os
import re
import shlex
import signal
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.cli.main import build_parser
from fairseq_ext.config.command import LOG_FORMAT
from fairseq_ext.utils.progress import format_command
from tests.harness import FLAGS, MODEL, send_signal_after

HYDRA_FLAGS = [
    "--config-name=quickstart",
    *(f"model.{key}={value}" for key, value in MODEL.items()),
    *["model.decoder_embed_dim=16", "dataset.batch_size=8", "common.log_interval=3"],
]


def run_on_terminal(command, *flags, before=None):
    """Return the status, the lines that remain on the screen, and every drawn progress bar."""
    reader, writer = os.openpty()
    termios.tcsetwinsize(writer, (24, 100))

    def attach_terminal():
        for descriptor in 1, 2:
            os.dup2(writer, descriptor)
        sys.stdout = sys.stderr = os.fdopen(writer, "w", encoding="utf-8", buffering=1)
        logging.basicConfig(format=LOG_FORMAT, level=logging.INFO, force=True)
        if before:
            before()

    process = command.start("train", *flags, before=attach_terminal)
    os.close(writer)
    output = b""
    with suppress(OSError):  # Linux reports the end of the output as an error.
        while chunk := os.read(reader, 4096):
            output += chunk
    os.close(reader)
    text = output.decode().replace("\x1b[K", "")
    lines = [line.split("\r")[-1] for line in text.split("\r\n")[:-1]]
    return process.wait().status, lines, re.findall(r"\d+%\|[^\r]*", text)


def test_terminal_shows_one_bar_across_resume(command, data, tmp_path):
    run = tmp_path / "it's a run"
    flags = [data, *FLAGS, "--max-epoch=3", "--update-freq=2", "--save-dir", run]
    interrupt = send_signal_after(4, signal.SIGINT)
    status, lines, first_bars = run_on_terminal(command, *flags, before=interrupt)
    assert status == 130
    assert [line.split(":")[0] for line in lines[:3]] == ["data", "model", "log"]
    assert re.fullmatch(r"update 3/9 \| epoch 1 \| valid loss [\d.]+ \| new best", lines[3])
    assert lines[-1] == "stopped by SIGINT after 4 updates: run the same command to resume"

    status, lines, bars = run_on_terminal(command, *flags)
    assert status == 0
    assert lines[3].startswith("resuming after update 4, best loss ")
    assert " 4/9 updates, best loss" in bars[0]
    assert re.search(r"9/9 updates, 00:00 left, best loss", bars[-1])
    assert all("/9 updates" in bar for bar in first_bars + bars)
    best = read_checkpoint(run / "checkpoint_best.pt")["extra_state"]["best"]
    assert lines[-5].startswith("finished: 9 updates in ")
    assert lines[-4] == f"best loss {best:.2f}: {run}/checkpoint_best.pt"
    suggested = build_parser("translate").parse_args(shlex.split(lines[-2])[1:])
    assert Path(suggested.path) == run / "checkpoint_best.pt"
    assert "| train | epoch 003 | loss " in (run / "train.log").read_text()


@pytest.mark.parametrize("flag", ["--log-format=simple", "--no-progress-bar"])
def test_explicit_format_keeps_fairseq_log(command, data, flag):
    _, lines, bars = run_on_terminal(command, data, *FLAGS, "--max-epoch=1", "--no-save", flag)
    assert not bars
    assert any("| train | epoch 001 | loss " in line for line in lines)


def test_file_has_plain_lines_and_early_stop(command, data):
    flags = [*HYDRA_FLAGS, f"task.data={data}", "optimization.lr=1e-12", "checkpoint.patience=1"]
    flags += ["optimization.max_update=50", "dataset.validate_interval_updates=4"]
    output = command("hydra-train", *flags).assert_success().output
    assert "\r" not in output and "| INFO |" not in output
    assert re.search(r"^update 3/50 \| epoch 1 \| train loss .* tokens/s \| .* left$", output, re.M)
    assert re.search(r"stopped early: .*; loss did not improve in 1 validation", output)
    output = command("hydra-train", *flags).assert_success().output
    assert "checkpoint.patience=1: raise it" in output and "already finished" in output


def test_sweep_ends_with_table_despite_failed_job(command, data, tmp_path):
    flags = [*HYDRA_FLAGS, f"task.data={data}", "optimization.max_update=4", "optimizer=sgd"]
    flags += [f"checkpoint.save_dir={tmp_path}/sweep", "optimization.lr=1e12,0.01", "--multirun"]
    process = command("hydra-train", *flags)
    assert "diverged" in process.get_error_line()
    failed, finished = sorted(
        re.findall(r"^optimization\.lr=.*", process.output, re.M), key=lambda row: "0.01" in row
    )
    state = read_checkpoint(tmp_path / "sweep" / "optimization.lr=0.01/checkpoint_best.pt")
    assert finished.split()[1:5] == ["loss", f"{state['extra_state']['best']:.2f}", "4", "4"]
    assert finished.split()[-1] == "finished" and failed.split()[-1] == "unfinished"
    assert f"  fairseq-ext report {tmp_path}/sweep\n" in process.output


def test_suggested_command_survives_shell():
    command = format_command("a", "--flag", Path("-x"), Path("$(b) 'c'"))
    assert shlex.split(command) == ["a", "--flag", "./-x", "$(b) 'c'"]
