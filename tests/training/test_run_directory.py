"""A run directory resumes its own run, and a changed one only on request."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from fairseq_ext.run_config import is_fixed_key
from fairseq_ext.training import entry_point
from tests.harness import FLAGS, read_update_count

STORED = Path(__file__).parent.parent / "stored" / "v1"
LAST = "checkpoint_last.pt"


@pytest.fixture
def run_directory(trained, tmp_path):
    """Return a run directory with 6 updates."""
    return shutil.copytree(trained.parent, tmp_path / "run")


@pytest.fixture
def resume(command, data, run_directory):
    def run(*flags, data=data, **options):
        return command(
            "train", data, *FLAGS, "--max-update=7", "--save-dir", run_directory, *flags, **options
        )

    return run


def read_files(directory):
    kept = set(directory.iterdir()) - {directory / "train.log", directory / ".lock"}
    return {path: path.read_bytes() for path in kept}


def test_changed_keys_are_reported_and_nothing_is_overwritten(resume, run_directory):
    before = read_files(run_directory)
    message = resume(
        "--dropout=0.5", "--seed=2", "--lr=0.02", "--no-decoder-final-norm"
    ).get_error_line()
    assert (
        "another run: optimization.lr was [0.01] and is [0.02], common.seed was 1 and is 2, "
        "model.dropout was 0.1 and is 0.5, model.no_decoder_final_norm was not set and is True. "
    ) in message
    assert "--save-dir" in message and f"--restore-file {run_directory / LAST}" in message
    assert read_files(run_directory) == before
    resume("--dropout=0.5", without=[entry_point.call_main]).assert_success()


def test_reversed_direction_is_rejected(resume):
    assert "xx" in resume("-s=yy", "-t=xx").get_error_line()


def test_added_flag_without_default_is_a_change(resume):
    assert (
        "model.factor_combine was not set and is sum"
        in resume("--factor-combine=sum").get_error_line()
    )


def test_finished_run_rejects_other_data(resume, data, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    shutil.copy(other / "train.xx-yy.xx.bin", other / "train.xx-yy.yy.bin")
    assert f"and is {other} (" in resume("--max-epoch=1", data=other).get_error_line()


def test_adjustable_keys_may_change(resume, data, run_directory, tmp_path):
    recorded = yaml.safe_load((run_directory / "train.yaml").read_text())
    del recorded["task"]["clip_value"], recorded["model"]["activation_fn"]  # an earlier version's
    (run_directory / "train.yaml").write_text(yaml.safe_dump(recorded))
    flags = ["--patience=3", "--log-interval=1", "--validate-interval=2", "--save-interval=2"]
    flags += ["--bf16", "--cpu", "--batch-size-valid=3", "-s=xx", "-t=yy"]
    resume(*flags, data=shutil.copytree(data, tmp_path / "moved")).assert_success()
    assert read_update_count(run_directory / LAST) == 7


def test_update_freq_may_replace_processes(resume, run_directory):
    assert "update_freq was [1] and is [2]" in resume("--update-freq=2").get_error_line()
    record = run_directory / "train.jsonl"
    record.write_text(record.read_text().replace('"processes": 1', '"processes": 2'))
    resume("--update-freq=2").assert_success()


@pytest.mark.parametrize("record", [None, "{"])
def test_directory_without_config_resumes(resume, run_directory, record):
    (run_directory / "train.yaml").write_text(record) if record else (
        run_directory / "train.yaml"
    ).unlink()
    resume("--dropout=0.5").assert_success()
    assert read_update_count(run_directory / LAST) == 7


def test_reset_allows_changes_once(resume, run_directory):
    resume("--dropout=0.5", "--reset-meters").assert_success()
    assert (
        "clip_norm was"
        in resume("--dropout=0.5", "--reset-meters", "--clip-norm=1").get_error_line()
    )
    resume("--dropout=0.5", "--max-update=8").assert_success()
    assert read_update_count(run_directory / LAST) == 8


def test_recorded_config_resumes_fairseq_train_run(command, run_directory):
    flags = [
        f"--config-dir={run_directory}",
        "--config-name=train",
        f"checkpoint.save_dir={run_directory}",
    ]
    command("hydra-train", *flags, "optimization.max_epoch=2").assert_success()
    assert read_update_count(run_directory / LAST) == 12


@pytest.mark.parametrize(("start", "text"), [("transformer", "plain"), ("gru_attention", "words")])
def test_finetuning_resumes_as_the_error_advises(command, tmp_path, start, text):
    def run(end, *more):
        flags = [f"task.data={STORED / text}", f"checkpoint.save_dir='{tmp_path}/a=1'"]
        flags += [f"checkpoint.finetune_from_model={STORED / start}.pt", "task.eval_bleu=false"]
        flags += ["dataset.disable_validation=true", "lr_scheduler.warmup_updates=1"]
        flags += [f"optimization.max_update={end}", *more]
        return command("hydra-train", "--config-name=finetune", *flags)

    run(2).assert_success()
    run(3).assert_success()
    advice = re.search(r"or add (\S+)", run(4, "model.dropout=0.4").get_error_line())[1]
    assert (
        "resuming after update 3"
        in run(4, "model.dropout=0.4", *shlex.split(advice)).assert_success().output
    )


@pytest.mark.parametrize(
    ("key", "fixed"),
    [
        ("checkpoint.finetune_from_model", True),
        ("checkpoint.best_checkpoint_metric", True),
        ("dataset.max_tokens", True),
        ("dataset.valid_subset", True),
        ("task.samples", True),
        ("lr_scheduler.max_update", False),
        ("dataset.max_tokens_valid", False),
        ("distributed_training.ddp_backend", False),
        ("optimizer.tpu", False),
    ],
)
def test_is_fixed_key(key, fixed):
    assert is_fixed_key(key) == fixed
