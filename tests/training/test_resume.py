import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from fairseq.data.iterators import EpochBatchIterator
from torch.utils.data import TensorDataset

from fairseq_ext.checkpoints import LAUNCH_CONFIG_KEY, read_checkpoint, write_checkpoint
from fairseq_ext.errors import UserError
from fairseq_ext.patches.checkpoints import copy_atomically
from fairseq_ext.patches.patching import unpatched, wrap
from fairseq_ext.patches.training import load_bad_epoch_count
from fairseq_ext.tasks.translation import TranslationTask
from fairseq_ext.training import entry_point, resume, run_directory, selection_metric, signals
from fairseq_ext.training.trainer import Trainer
from fairseq_ext.utils import atomic_io
from tests.harness import FLAGS, measure_weight_distance, read_update_count, send_signal_after

LAST, BEST = "checkpoint_last.pt", "checkpoint_best.pt"

# An epoch is 6 updates. The loss is maximized, so no later epoch beats the first: the rate falls
# after epochs 3 and 5, and --patience stops the run after epoch 6.
RECIPE = [
    *FLAGS,
    *["--lr-scheduler=reduce_lr_on_plateau", "--lr-patience=1", "--lr-shrink=0.5"],
    *["--maximize-best-checkpoint-metric", "--patience=5", "--max-epoch=9"],
]


@pytest.fixture(scope="module")
def train(command, data):
    def run(save_dir, *flags, **options):
        with mock.patch.object(
            selection_metric, "MINIMIZED_METRICS", ()
        ):  # RECIPE maximizes the loss.
            return command("train", data, *RECIPE, "--save-dir", save_dir, *flags, **options)

    return run


@pytest.fixture(scope="module")
def uninterrupted(train, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    train(directory).assert_success()
    assert (read_update_count(directory / BEST), read_update_count(directory / LAST)) == (6, 36)
    return directory


@pytest.fixture(scope="module")
def killed_once(train, tmp_path_factory):
    directory = tmp_path_factory.mktemp("killed")
    assert train(directory, before=send_signal_after(15, signal.SIGKILL)).status == -signal.SIGKILL
    return directory


@pytest.fixture
def killed(killed_once, tmp_path):
    """A run killed in its third epoch."""
    return shutil.copytree(killed_once, tmp_path / "run")


def assert_same_weights(directory, uninterrupted):
    for name in LAST, BEST:
        assert read_update_count(directory / name) == read_update_count(uninterrupted / name)
        assert measure_weight_distance(directory / name, uninterrupted / name) == 0
    assert not list(directory.glob(".*partial"))


def test_signals_save_and_resume_exactly(train, killed, uninterrupted):
    def use_gpu_data_loaders():
        del TranslationTask.get_batch_iterator
        multiprocessing.set_start_method("spawn", force=True)  # as in a rank that was spawned
        for threads in 2, 1:  # From now on, torch starts a thread in every forked process.
            torch.set_num_threads(threads)
        send_signal_after(update, number)()

    for update, number in (16, signal.SIGTERM), (21, signal.SIGINT), (30, signal.SIGTERM):
        stopped = train(killed, "--num-workers=1", before=use_gpu_data_loaders)
        assert stopped.status == 128 + number, stopped.output
        assert "Traceback" not in stopped.output
        assert read_update_count(killed / LAST) == update
    train(killed).assert_success()
    assert_same_weights(killed, uninterrupted)


@pytest.mark.parametrize("is_preempted", [False, True])
def test_timeout_signal_saves_before_requeue(train, killed, is_preempted):
    def requeue(number, frame):
        print("requeued at update", read_update_count(killed / LAST), flush=True)
        sys.exit(144)

    def handle_signals_like_submitit():
        signal.signal(signal.SIGUSR2, requeue)
        if is_preempted:
            send_signal_after(15, signal.SIGTERM)()
        send_signal_after(15, signal.SIGUSR2)()

    process = train(killed, before=handle_signals_like_submitit)
    assert process.status == 144
    assert "requeued at update 15" in process.output


def test_signal_keeps_score_of_due_save(train, killed):
    stopped = train(
        killed, "--save-interval-updates=14", before=send_signal_after(14, signal.SIGTERM)
    )
    assert "run the same command" in stopped.output
    assert read_update_count(killed / LAST) == 14
    assert read_checkpoint(killed / "checkpoint_3_14.pt")["extra_state"]["val_loss"] > 0


def test_restore_options_apply_once(train, uninterrupted, tmp_path):
    flags = ["--restore-file", uninterrupted / BEST, "--reset-optimizer", "--max-update=3"]
    train(tmp_path / "whole", *flags).assert_success()
    train(tmp_path, *flags, before=send_signal_after(2, signal.SIGTERM))
    assert "@ 2 updates)" in train(tmp_path, *flags).assert_success().output
    assert measure_weight_distance(tmp_path / LAST, tmp_path / "whole" / LAST) == 0
    train(tmp_path, *flags, "--lr=0.0001", "--max-update=1").assert_success()
    assert read_update_count(tmp_path / LAST) == 1


def test_new_flag_restores_again(train, uninterrupted, tmp_path):
    flags = ["--restore-file", uninterrupted / BEST, "--reset-optimizer"]
    train(tmp_path, *flags, "--max-update=2").assert_success()
    train(tmp_path, *flags, "--max-update=1", "--relu-dropout=0.2").assert_success()
    assert read_update_count(tmp_path / LAST) == 1


def test_key_added_by_upgrade_does_not_restart(train, uninterrupted, tmp_path):
    flags = ["--restore-file", uninterrupted / BEST, "--reset-optimizer"]
    train(tmp_path, *flags, "--max-update=2").assert_success()
    state = read_checkpoint(tmp_path / LAST)
    del state["extra_state"][LAUNCH_CONFIG_KEY]["optimizer.adam_eps"]
    write_checkpoint(state, tmp_path / LAST)
    assert "@ 2 updates)" in train(tmp_path, *flags, "--max-update=3").assert_success().output


def test_adjustable_key_does_not_restart(train, uninterrupted, tmp_path):
    flags = ["--restore-file", uninterrupted / BEST, "--reset-optimizer"]
    train(tmp_path, *flags, "--max-update=2").assert_success()
    process = train(tmp_path, *flags, "--max-update=3", "--eval-bleu-print-samples")
    assert "@ 2 updates)" in process.assert_success().output


def test_restored_run_of_released_format_resumes(train, uninterrupted, tmp_path):
    flags = ["--restore-file", uninterrupted / BEST, "--reset-optimizer"]
    train(tmp_path, *flags, "--max-update=2").assert_success()
    state = read_checkpoint(tmp_path / LAST)
    del state["extra_state"][LAUNCH_CONFIG_KEY]
    state["extra_state"]["beginning"] = "0123456789abcdef"
    write_checkpoint(state, tmp_path / LAST)
    assert "@ 2 updates)" in train(tmp_path, *flags, "--max-update=3").assert_success().output


@pytest.mark.parametrize("time_type", [float, torch.tensor], ids=["one process", "several"])
def test_wall_clock_continues(train, killed, time_type):
    state = read_checkpoint(killed / LAST)
    state["extra_state"]["previous_training_time"] = time_type(5000.0)
    write_checkpoint(state, killed / LAST)
    for stop in 14, 16:  # from the start of an epoch, and then from its middle
        output = (
            train(killed, f"--max-update={stop}", "--log-format=simple").assert_success().output
        )
        assert 5000 <= int(re.search(r"\| wall (\d+)", output)[1]) < 5300


def test_fairseq_saves_nothing_on_signal(train, killed):
    train(killed, before=send_signal_after(16, signal.SIGTERM), without=[entry_point.call_main])
    assert read_update_count(killed / LAST) == 12


def test_only_late_second_interrupt_stops_immediately():
    handler = signals.SignalHandler(is_training=True)
    for number in signal.SIGINT, signal.SIGINT, signal.SIGTERM:
        handler(number, None)
    handler.received_at -= 2
    with pytest.raises(SystemExit):
        handler(signal.SIGINT, None)


def test_fairseq_resets_early_stopping(train, killed, uninterrupted):
    train(killed, without=[resume.load_checkpoint]).assert_success()
    assert measure_weight_distance(killed / "checkpoint6.pt", uninterrupted / LAST) > 0
    assert read_update_count(killed / LAST) > 36


def test_fairseq_rebuilds_other_batches(train, killed, uninterrupted):
    train(killed, before=lambda: delattr(Trainer, "get_train_iterator")).assert_success()
    assert measure_weight_distance(killed / "checkpoint6.pt", uninterrupted / LAST) > 0


def test_fairseq_resets_plateau_counter(train, uninterrupted, tmp_path):
    shutil.copy(uninterrupted / "checkpoint3.pt", tmp_path / LAST)
    train(tmp_path, without=[load_bad_epoch_count]).assert_success()
    assert measure_weight_distance(tmp_path / LAST, uninterrupted / LAST) > 0


def test_numpy_and_python_rngs_resume(train, uninterrupted, tmp_path):
    def print_random_numbers(original, trainer, *args):
        result = original(trainer, *args)
        print("drew", trainer.get_num_updates(), np.random.random(), random.random())
        return result

    def get_last_draw(checkpoint, is_seeded=True):
        def install_hooks():
            if not is_seeded:
                del Trainer.train_step
            wrap(Trainer, "train_step", print_random_numbers)

        flags = ["--restore-file", uninterrupted / checkpoint, "--max-update=13", "--no-save"]
        lines = train(tmp_path, *flags, before=install_hooks).output.splitlines()
        return next(line for line in lines if line.startswith("drew 13"))

    assert get_last_draw("checkpoint1.pt") == get_last_draw("checkpoint2.pt")
    assert get_last_draw("checkpoint1.pt", False) != get_last_draw("checkpoint2.pt", False)


def test_shuffling_starts_after_curriculum():
    def iterate_second_epoch():
        dataset = TensorDataset(torch.arange(9))
        batches = EpochBatchIterator(dataset, list, [[i] for i in range(9)], reuse_dataloader=True)
        list(batches.next_epoch_itr(shuffle=False))
        return [int(batch[0][0]) for batch in batches.next_epoch_itr(shuffle=True)]

    with unpatched():
        assert iterate_second_epoch() == list(range(9))
    assert iterate_second_epoch() != list(range(9))


@pytest.mark.parametrize("limit", ["--patience=5", "--max-update=36"])
def test_finished_run_does_not_train(train, uninterrupted, tmp_path, limit):
    shutil.copy(uninterrupted / LAST, tmp_path)
    assert "raise it to continue" in train(tmp_path, "--patience=0", limit).assert_success().output
    assert (tmp_path / LAST).read_bytes() == (uninterrupted / LAST).read_bytes()
    train(tmp_path, "--patience=0", limit, without=[entry_point.call_main])
    assert read_update_count(tmp_path / LAST) > 36


def kill_during_copy():
    """Kill the process group in the middle of a file copy."""

    def half(reader, writer):
        writer.write(reader.read(1000))
        writer.flush()
        os.killpg(0, signal.SIGKILL)

    shutil.copyfileobj, shutil._USE_CP_SENDFILE = half, False


def test_kill_during_save_leaves_valid_files(train, killed, uninterrupted):
    assert train(killed, before=kill_during_copy).status == -signal.SIGKILL
    assert (read_update_count(killed / LAST), read_update_count(killed / "checkpoint3.pt")) == (
        12,
        18,
    )
    (killed / ".checkpoint_3_14.pt.partial").touch()
    train(killed).assert_success()
    assert_same_weights(killed, uninterrupted)


def test_fairseq_truncates_last_checkpoint_on_kill(train, killed):
    train(killed, before=kill_during_copy, without=[copy_atomically])
    with pytest.raises(UserError, match="truncated"):
        read_checkpoint(killed / LAST)


def test_newer_best_checkpoint_is_protected(train, killed):
    # As after a kill between the two files, on a device where the rerun does not score the same.
    state = read_checkpoint(killed / "checkpoint2.pt")
    state["extra_state"]["best"] = 99.0
    write_checkpoint(state, killed / BEST)
    state = read_checkpoint(killed / "checkpoint1.pt")
    state["extra_state"]["best"] = 0.0
    write_checkpoint(state, killed / LAST)
    train(killed, "--max-epoch=2").assert_success()
    for name in BEST, LAST:
        assert read_checkpoint(killed / name)["extra_state"]["best"] == 99.0


def test_full_disk_is_reported_and_loses_nothing(train, killed, uninterrupted):
    def fill_disk():
        half = (killed / LAST).stat().st_size // 2
        resource.setrlimit(resource.RLIMIT_FSIZE, (half, half))

    files = set(killed.iterdir()) - {killed / ".lock"}
    assert "cannot write" in train(killed, before=fill_disk).get_error_line()
    assert set(killed.iterdir()) == files
    train(killed).assert_success()
    assert_same_weights(killed, uninterrupted)


def test_file_is_synced_before_rename(tmp_path, monkeypatch):
    named = []
    monkeypatch.setattr(os, "fsync", lambda _: named.append(Path(tmp_path, LAST).exists()))
    write_checkpoint({}, tmp_path / LAST)
    assert named == [False, True]


def test_run_directory_is_locked(train, tmp_path):
    with run_directory.open_run_directory(tmp_path):
        process = train(tmp_path, before=atomic_io._thread_locks.clear)  # The fork copies them.
        assert f"another run (process {os.getpid()} " in process.get_error_line()
    assert not (tmp_path / LAST).exists()
