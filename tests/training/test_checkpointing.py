import random
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from fairseq import checkpoint_utils
from fairseq.dataclass.configs import CheckpointConfig
from omegaconf import OmegaConf

from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.patches.patching import unpatched
from fairseq_ext.training import checkpointing, entry_point
from tests.harness import FLAGS, read_update_count


class FakeTrainer:
    """A trainer and epoch iterator with one update per epoch. A checkpoint holds its epoch."""

    data_parallel_rank = 0
    should_save_checkpoint_on_current_rank = True
    task = SimpleNamespace()
    epoch = 0

    def __init__(self, checkpoint_suffix):
        self.checkpoint_suffix = checkpoint_suffix

    def consolidate_optimizer(self):
        pass

    def get_num_updates(self):
        return self.epoch

    def end_of_epoch(self):
        return True

    def state_dict(self):
        return {}

    def save_checkpoint(self, filename, extra_state):
        Path(filename).write_text(str(self.epoch))
        return filename


def save_epochs(directory, scores, **options):
    cfg = OmegaConf.create(vars(CheckpointConfig(save_dir=str(directory), **options)))
    cfg.model_parallel_size = 1
    trainer = FakeTrainer(cfg.checkpoint_suffix)
    vars(checkpoint_utils.save_checkpoint).pop("best", None)
    for score in scores:
        trainer.epoch += 1
        checkpoint_utils.save_checkpoint(cfg, trainer, trainer, score)
    del checkpoint_utils.save_checkpoint.best


def get_saved_epochs(directory, pattern):
    return sorted(int(path.read_text()) for path in directory.glob(pattern))


@pytest.mark.parametrize(("is_patched", "expected"), [(True, [1, 3, 4]), (False, [1])])
def test_best_three_are_kept_when_the_first_epoch_is_best(tmp_path, is_patched, expected):
    with nullcontext() if is_patched else unpatched(checkpointing.save_checkpoint):
        save_epochs(tmp_path, [1.0, 4.0, 2.0, 3.0, 5.0], keep_best_checkpoints=3)
    assert get_saved_epochs(tmp_path, "checkpoint.best_loss_*") == expected


@pytest.mark.parametrize("seed", range(12))
def test_kept_checkpoints_match_a_sort_of_the_scores(tmp_path, seed):
    rng = random.Random(seed)
    scores = [rng.choice([-1.5, 0.0, 2.25, 9.5, 10.0]) for _ in range(8)]
    keep_count = rng.randint(1, 5)
    is_maximized = rng.choice([True, False])
    save_epochs(
        tmp_path,
        scores,
        keep_best_checkpoints=keep_count,
        best_checkpoint_metric="chrf++",
        maximize_best_checkpoint_metric=is_maximized,
        checkpoint_suffix=rng.choice(["", "_a"]),
        no_epoch_checkpoints=True,
        no_last_checkpoints=rng.choice([True, False]),
    )
    newest_first = range(len(scores), 0, -1)
    ranking = sorted(newest_first, key=lambda epoch: scores[epoch - 1], reverse=is_maximized)
    assert get_saved_epochs(tmp_path, "checkpoint.best_*") == sorted(ranking[:keep_count])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"no_epoch_checkpoints": True}, [2, 4, 6]),
        ({"no_epoch_checkpoints": True, "keep_interval_updates": 2}, [4, 6]),
        ({"save_interval": 3}, [2, 4]),  # Update 6 is in checkpoint6.pt.
        ({}, []),
    ],
)
def test_update_checkpoint_is_written_unless_an_epoch_checkpoint_is(tmp_path, options, expected):
    save_epochs(tmp_path, [1.0] * 6, save_interval_updates=2, **options)
    assert get_saved_epochs(tmp_path, "checkpoint_*_*.pt") == expected


def test_update_checkpoint_at_the_end_of_an_epoch_is_validated(command, data, tmp_path):
    flags = [data, *FLAGS, "--max-update=7", "--save-interval-updates=6"]  # An epoch is 6 updates.
    flags += ["--no-epoch-checkpoints", "--validate-interval=9", "--keep-best-checkpoints=2"]
    command("train", *flags, f"--save-dir={tmp_path}/patched").assert_success()
    extra_state = read_checkpoint(tmp_path / "patched/checkpoint_1_6.pt")["extra_state"]
    assert extra_state["val_loss"] > 0
    assert extra_state["train_iterator"]["epoch"] == 2
    assert len(list(tmp_path.glob("patched/checkpoint.best_loss_*"))) == 2

    hooks = [checkpointing.save_checkpoint, entry_point.call_main]
    output = command("train", *flags, f"--save-dir={tmp_path}/plain", without=hooks).output
    assert "@ 6 updates, score None" in output
    assert not (tmp_path / "plain/checkpoint_1_6.pt").exists()


def test_resume_completes_an_interrupted_save_once(command, data, tmp_path):
    flags = [data, *FLAGS, "--max-epoch=2", "--keep-best-checkpoints=3", f"--save-dir={tmp_path}"]
    command("train", *flags).assert_success()
    expected = sorted(tmp_path.glob("checkpoint.best_*"))
    assert len(expected) == 2
    max(expected, key=read_update_count).unlink()  # as after a kill that follows checkpoint_last.pt
    for _ in range(2):
        command("train", *flags).assert_success()
        assert sorted(tmp_path.glob("checkpoint.best_*")) == expected
