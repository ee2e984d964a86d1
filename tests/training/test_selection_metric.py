"""--best-checkpoint-metric: its direction, its computation, and its check before training."""

import json

import pytest
from fairseq.logging import metrics

from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.patches.patching import wrap
from fairseq_ext.tasks.translation import TranslationTask
from fairseq_ext.training.trainer import Trainer
from tests.harness import FLAGS

GREEDY = '--eval-bleu-args={"beam": 1, "max_len_b": 6}'


def read_validation_scores(run_directory, metric):
    events = map(json.loads, (run_directory / "train.jsonl").read_text().splitlines())
    return [event["values"][metric] for event in events if event.get("tag") == "valid"]


def test_flag_alone_selects_highest_chrf_plus_plus(command, data, tmp_path):
    flags = ["--best-checkpoint-metric=chrf++", "--lr-scheduler=reduce_lr_on_plateau", GREEDY]
    flags += ["--max-epoch=4", f"--save-dir={tmp_path}"]
    command("train", data, *FLAGS, *flags).assert_success()
    scores = read_validation_scores(tmp_path, "chrf++")
    best = read_checkpoint(tmp_path / "checkpoint_best.pt")
    assert best["extra_state"]["val_loss"] == max(scores) > min(scores)
    assert best["cfg"].lr_scheduler.maximize_best_checkpoint_metric


@pytest.mark.parametrize(
    ("config", "metric", "is_maximized"), [("quickstart", "chrf", True), ("base", "loss", False)]
)
def test_hydra_metric_overrides_inherited_direction(
    command, data, tmp_path, config, metric, is_maximized
):
    overrides = [f"task.data={data}", f"checkpoint.save_dir={tmp_path}", "model=transformer_mini"]
    overrides += [f"checkpoint.best_checkpoint_metric={metric}", "optimization.max_update=1"]
    command("hydra-train", f"--config-name={config}", *overrides).assert_success()
    cfg = read_checkpoint(tmp_path / "checkpoint_best.pt")["cfg"]
    assert cfg.checkpoint.maximize_best_checkpoint_metric is is_maximized


def test_unknown_metric_fails_before_training(command, data, tmp_path):
    flags = ["--best-checkpoint-metric=chrf+", "--max-epoch=1", f"--save-dir={tmp_path}"]
    process = command(
        "train", data, *FLAGS, *flags, before=lambda: setattr(Trainer, "train_step", None)
    )
    assert "chrf+; did you mean chrf++?" in process.get_error_line()
    assert not (tmp_path / "train.yaml").exists()


@pytest.mark.parametrize("metric", ["my_metric", "chrf"])
def test_metric_logged_by_plugin_selects_checkpoint(command, data, tmp_path, metric):
    def reduce_metrics(original, *args):
        original(*args)
        metrics.log_scalar(metric, 123)

    flags = [f"--best-checkpoint-metric={metric}", GREEDY, "--max-update=1"]
    command(
        *["train", data, *FLAGS, *flags, f"--save-dir={tmp_path}"],
        before=lambda: wrap(TranslationTask, "reduce_metrics", reduce_metrics),
    ).assert_success()
    assert read_checkpoint(tmp_path / "checkpoint_best.pt")["extra_state"]["val_loss"] == 123
