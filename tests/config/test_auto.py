"""`--config-name auto`."""

import json
import random
import shlex

import pytest
import yaml

from fairseq_ext.config.auto.corpus_statistics import CorpusStatistics
from fairseq_ext.config.auto.hardware import HARDWARE_FILE, Hardware
from fairseq_ext.config.auto.planner import AUTO, Planner
from fairseq_ext.run_config import read_run_config
from tests.harness import MODEL, read_update_count

LAPTOP = Hardware("cpu", 2, 6e10, 0)
SERVER = Hardware("cpu", 16, 1.8e11, 3.6e11)
GPU = Hardware("cuda", 16, 1.8e11, 3.6e11)


def plan(pair_count, hardware=LAPTOP, minutes=None, values=(), **statistics):
    defaults = {
        "source_tokens": 17 * pair_count,
        "target_tokens": 18 * pair_count,
        "sentence_length": 20,
        "direction_count": 1,
        "vocabulary_size": 4000,
        "has_joint_vocabulary": True,
        "has_subwords": True,
        "valid_pair_count": 1000,
        "valid_tokens": 17_000,
        "valid_length_ratio": 1,
    }
    corpus = CorpusStatistics(pair_count, **defaults | statistics)
    return Planner(corpus, hardware, {"criterion.rdrop_alpha": AUTO, **dict(values)}, minutes)


@pytest.mark.parametrize("seed", range(30))
def test_plan_fits_budget_and_outlasts_warmup(seed):
    rng = random.Random(seed)
    minutes = 10 ** rng.uniform(0, 3)
    planner = plan(int(10 ** rng.uniform(1, 7)), rng.choice([LAPTOP, SERVER, GPU]), minutes)
    values = planner.plan()
    update_count = values["optimization.max_update"]
    assert update_count * planner.schedule.update_seconds < 60 * minutes
    assert 0 < 5 * values["lr_scheduler.warmup_updates"] < update_count
    assert values["checkpoint.save_interval_updates"] < update_count
    assert values["model.encoder_embed_dim"] % values["model.encoder_attention_heads"] == 0


def test_model_grows_with_corpus_and_hardware():
    plans = plan(5_000, SERVER), plan(1_000_000, LAPTOP), plan(1_000_000, SERVER)
    small, medium, large = (planner.schedule.shape.parameter_count for planner in plans)
    assert small < medium < large


def test_augmentation_follows_corpus():
    assert plan(5_000).plan()["task.max_concatenated_pairs"] == 1
    assert plan(5_000, valid_length_ratio=2).plan()["task.max_concatenated_pairs"] == 3
    assert plan(5_000, has_joint_vocabulary=False).plan()["task.bidirectional_fraction"] == 0
    assert plan(5_000_000).plan()["criterion.rdrop_alpha"] == 0


@pytest.mark.parametrize("limit", [{"optimization.max_update": 30}, {"optimization.max_epoch": 1}])
def test_warmup_follows_users_limit(limit):
    values = plan(5_000, values=limit).plan()
    assert values["lr_scheduler.warmup_updates"] < values["optimization.max_update"] < 100


def test_run_resumes_and_overrides_repeat_it(command, data, tmp_path):
    def train(name, *overrides):
        arguments = (
            "--config-name=auto",
            f"task.data={data}",
            f"checkpoint.save_dir={tmp_path / name}",
        )
        return command("hydra-train", *arguments, *overrides).assert_success().output

    # Other tests have compiled the kernels for this shape and precision.
    own = [f"model.{key}={value}" for key, value in MODEL.items()]
    own += ["common.bf16=false", "optimization.max_update=10"]
    overrides = shlex.split(train("run", *own).partition("overrides:\n")[2].splitlines()[0])
    assert read_update_count(tmp_path / "run" / "checkpoint_last.pt") == 10
    assert not any(override.startswith("model.encoder_embed_dim=") for override in overrides)
    assert json.loads((tmp_path / "run" / HARDWARE_FILE).read_text())["float32_rate"] > 0
    assert " ".join(overrides) in train("run", *own)
    assert read_update_count(tmp_path / "run" / "checkpoint_last.pt") == 10

    assert "task.subword_dropout=0.0" in overrides  # The directory holds whole words.

    recorded = read_run_config(tmp_path / "run")
    pasted = yaml.safe_load(train("unused", *own, *overrides, "--cfg=job"))
    assert not (tmp_path / "unused").exists()
    for override in overrides:
        section, key = override.partition("=")[0].split(".")
        assert pasted[section][key] == recorded[f"{section}.{key}"]


def test_job_of_a_sweep_reads_the_sweeps_hardware(tmp_path):
    measured = Hardware.load_or_measure(tmp_path, should_record=True)
    assert Hardware.load_or_measure(tmp_path / "common.seed=2", should_record=True) == measured


def test_run_says_that_the_budget_stopped_it(command, data, tmp_path):
    arguments = [f"model.{key}={value}" for key, value in MODEL.items()]
    arguments += ["common.bf16=false", "optimization.stop_time_hours=1e-9", f"task.data={data}"]
    process = command("hydra-train", "--config-name=auto", *arguments, cwd=tmp_path)
    assert "stopped at the time limit: 1 updates" in process.assert_success().output


def test_another_architecture_keeps_its_sizes(command, data):
    arguments = "--config-name=auto", f"task.data={data}", "model=gru_attention", "--cfg=job"
    output = command("hydra-train", *arguments).assert_success().output
    assert "optimization.max_update=" in output
    assert "model.encoder_embed_dim=" not in output


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("time_budget_minutes=20m", "time_budget_minutes must be a positive number"),
        ("task.data=null", "pass task.data=DIR"),
        ("dataset.train_subset=other", "no binarized split other"),
    ],
)
def test_bad_input_is_one_line(command, data, override, expected):
    process = command("hydra-train", "--config-name=auto", f"task.data={data}", override)
    assert expected in process.get_error_line()
