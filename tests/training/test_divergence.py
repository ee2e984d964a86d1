import math
from types import SimpleNamespace

import pytest
from fairseq.criterions.nat_loss import LabelSmoothedDualImitationCriterion
from fairseq.logging import metrics
from fairseq.optim.dynamic_loss_scaler import DynamicLossScaler
from fairseq.trainer import Trainer

from fairseq_ext.errors import UserError
from fairseq_ext.patches.patching import wrap
from fairseq_ext.patches.training import skip_nan_detector
from fairseq_ext.training import entry_point
from fairseq_ext.training.divergence import DivergenceDetector
from tests.harness import FLAGS, read_update_count


class FakeTrainer:
    cfg = SimpleNamespace(
        optimization=SimpleNamespace(lr=[0.5]), common=SimpleNamespace(log_interval=2)
    )
    update_count = 0

    def __init__(self, criterion=None):
        self.criterion = criterion

    def get_criterion(self):
        return self.criterion

    def get_num_updates(self):
        return self.update_count


def simulate_updates(losses, has_perplexity=True, criterion=None):
    """Log `losses` as consecutive updates, with a --log-interval of 2."""
    trainer = FakeTrainer(criterion)
    detector = DivergenceDetector(trainer)
    metrics.reset()
    for loss in losses:
        trainer.update_count += 1
        with metrics.aggregate("train"):
            metrics.log_scalar("loss", loss)
            if has_perplexity:
                metrics.log_derived("ppl", lambda meters: 1.0)
        detector.observe_update()
    return trainer.update_count


@pytest.mark.parametrize(
    ("losses", "has_perplexity"),
    [
        ([9.0, 60.0, 8.0, 7.0], True),
        ([900.0, 1100.0, 300.0, 7.0], True),  # a badly scaled initialization
        ([None, None, 9.0, 8.0], True),  # updates of a discriminator log no loss
        ([9.0, 5000.0, 9.0, math.inf], False),  # as CTC may give
    ],
)
def test_high_loss_alone_is_not_divergence(losses, has_perplexity):
    assert simulate_updates(losses, has_perplexity) == len(losses)


@pytest.mark.parametrize(
    ("losses", "has_perplexity", "message"),
    [
        ([9.0, 8.0, 50.0, 120.0], True, "after 4 updates: .* 120 bits per token, up from 9"),
        ([9.0, math.inf], True, "inf bits"),
        ([9.0, math.nan], False, "NaN"),
    ],
)
def test_divergence_is_detected_at_the_log_interval(losses, has_perplexity, message):
    with pytest.raises(UserError, match=message):
        simulate_updates(losses, has_perplexity)


def test_nat_loss_is_checked_only_for_nan():
    criterion = LabelSmoothedDualImitationCriterion(task=None, label_smoothing=0.0)
    assert simulate_updates([5.0, 40000.0], criterion=criterion) == 2
    with pytest.raises(UserError, match="NaN"):
        simulate_updates([5.0, math.nan], criterion=criterion)


def test_only_the_minimum_loss_scale_is_divergence():
    scaler = DynamicLossScaler(init_scale=4.0, min_loss_scale=1.0)
    trainer = FakeTrainer()
    report = DivergenceDetector(trainer).report_non_finite_gradients
    with pytest.raises(OverflowError), report():  # The trainer catches this and skips the update.
        scaler.check_overflow(math.inf)
    with pytest.raises(UserError, match="training diverged"), report():
        scaler.check_overflow(math.inf)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lr=1e12"], "gradients are NaN or infinite"),
        (["--lr=50"], "validation loss"),
        (["--lr=50", "--disable-validation"], "training loss"),
    ],
)
def test_divergence_is_a_one_line_error(command, data, tmp_path, flags, cause):
    process = command("train", data, *FLAGS, *flags, "--max-epoch=1", f"--save-dir={tmp_path}")
    assert "training diverged" in process.get_error_line()
    assert cause in process.get_error_line()
    assert "tensor(" not in process.output
    assert "training diverged" in (tmp_path / "train.log").read_text()
    assert not list(tmp_path.glob("checkpoint*.pt"))


def test_nan_detector_of_fairseq_ends_in_a_traceback(command, data, tmp_path):
    flags = [*FLAGS, "--lr=1e12", "--max-epoch=1", f"--save-dir={tmp_path}"]
    process = command("train", data, *flags, without=[skip_nan_detector])
    assert "Traceback" in process.output
    assert "training diverged" not in process.output


def test_divergence_preserves_earlier_checkpoints(command, data, tmp_path):
    def raise_rate_in_second_epoch(original, trainer, *args):
        if trainer.get_num_updates() >= 6:
            trainer.optimizer.set_lr(50)
        return original(trainer, *args)

    flags = [data, *FLAGS, "--max-epoch=2", "--keep-last-epochs=1", f"--save-dir={tmp_path}"]
    options = {"before": lambda: wrap(Trainer, "train_step", raise_rate_in_second_epoch)}
    assert "diverged after 12 updates" in command("train", *flags, **options).get_error_line()
    saved_updates = {path.name: read_update_count(path) for path in tmp_path.glob("*.pt")}
    assert saved_updates == {"checkpoint1.pt": 6, "checkpoint_best.pt": 6, "checkpoint_last.pt": 6}

    command("train", *flags, **options, without=[entry_point.call_main]).assert_success()
    assert read_update_count(tmp_path / "checkpoint_last.pt") == 12
    assert not (tmp_path / "checkpoint1.pt").exists()
