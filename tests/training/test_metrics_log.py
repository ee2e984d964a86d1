"""train.jsonl and the TensorBoard log."""

import json
import shutil
import signal
from importlib.metadata import version

import pytest
from fairseq.logging import progress_bar

from fairseq_ext.report.runs import Run
from tests.harness import FLAGS, send_signal_after

EVERY_UPDATE = [*FLAGS, "--log-interval=1", "--log-format=json", "--max-epoch=2", "--seed=7"]


def test_resumed_run_logs_each_update_once(command, data, trained, tmp_path):
    save_dir, copy = tmp_path / "run", shutil.copytree(data, tmp_path / "copy")
    flags = [copy, *EVERY_UPDATE, f"--save-dir={save_dir}"]
    command("train", *flags, before=send_signal_after(9, signal.SIGKILL))
    killed = Run.read(save_dir)
    assert (killed.finished, killed.history.updates) == (False, 8)
    with (save_dir / "train.jsonl").open("a") as record:
        record.write('{"event": "val')

    log = command("train", *flags).assert_success().output
    run = Run.read(save_dir)
    assert run.finished and run.history.start["update"] == 6
    assert [point.update for point in run.train["loss"]] == list(range(1, 13))
    seconds = [point.seconds for point in run.train["loss"]]
    assert seconds == sorted(seconds)
    (logged,) = (json.loads(x[x.index("{") :]) for x in log.splitlines() if "valid_loss" in x)
    assert [point.update for point in run.nll_curve] == [6, 12]
    assert run.nll_curve[-1].value == float(logged["valid_loss"])

    start = run.history.start
    assert (start["seed"], start["versions"]["torch"]) == (7, version("torch"))
    assert run.languages == ["xx", "yy"]
    assert run.data["fingerprint"] == Run.read(trained.parent).data["fingerprint"]

    part = copy / "train.xx-yy.yy.bin"
    part.write_bytes((copy / "train.xx-yy.xx.bin").read_bytes())
    flags += ["--max-update=13", "--max-epoch=3"]
    assert (
        f"data was {copy} ({run.data['fingerprint']})" in command("train", *flags).get_error_line()
    )
    command("train", *flags, f"--restore-file={save_dir}/checkpoint_last.pt").assert_success()
    assert Run.read(save_dir).data["fingerprint"] != run.data["fingerprint"]


def test_tensorboard_purges_lost_updates(command, data, tmp_path):
    accumulator = pytest.importorskip(
        "tensorboard.backend.event_processing.plugin_event_accumulator"
    )
    flags = [data, *EVERY_UPDATE, f"--save-dir={tmp_path}", f"--tensorboard-logdir={tmp_path}"]
    command("train", *flags, before=send_signal_after(9, signal.SIGKILL))
    command("train", *flags).assert_success()
    shown = accumulator.EventAccumulator(str(tmp_path / "train_inner"), {"tensors": 0}).Reload()
    assert [event.step for event in shown.Tensors("loss")] == list(range(1, 13))


def test_missing_tensorboard_is_reported(command, data, tmp_path):
    flags = [data, *FLAGS, f"--save-dir={tmp_path}", f"--tensorboard-logdir={tmp_path}"]
    process = command("train", *flags, before=lambda: setattr(progress_bar, "SummaryWriter", None))
    assert "pip install tensorboard" in process.get_error_line()
