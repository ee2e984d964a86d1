import copy

import pytest
import torch
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.modules.quantization.scalar.ops import emulate_int
from fairseq.optim.adam import Adam
from fairseq.trainer import Trainer as FairseqTrainer
from fairseq_cli import train

from fairseq_ext.checkpoints import FINGERPRINT_KEY, read_checkpoint
from fairseq_ext.ops.matmul import supports_bfloat16
from fairseq_ext.optim.adam import step_fused_adam
from fairseq_ext.patches.patching import unpatched
from fairseq_ext.patches.training import calibrate_on_cpu
from fairseq_ext.training.trainer import Trainer
from fairseq_ext.utils.process import tune_process
from tests.harness import FLAGS, measure_weight_distance


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fused_adam_matches_fairseq(is_transposed):
    def run():
        torch.manual_seed(0)
        matrix = torch.randn(5, 3).T if is_transposed else torch.randn(3, 5)
        weights = [matrix.requires_grad_(), torch.randn(7, requires_grad=True)]
        adam = Adam(weights, lr=0.1, betas=(0.9, 0.98), eps=1e-3, weight_decay=0.2)
        for step in range(6):
            weights[0].grad = torch.randn(3, 5) * 1e-2
            weights[1].grad = torch.randn(7) if step % 2 else None
            adam.step()
        return weights, copy.deepcopy(adam.state_dict()["state"])

    with unpatched(step_fused_adam):
        expected = run()
    torch.testing.assert_close(run(), expected)


def test_manual_seed_matches_torch():
    tune_process()
    expected = torch.rand(3, generator=torch.Generator().manual_seed(7))
    torch.manual_seed(7)
    assert torch.equal(torch.rand(3), expected)


@pytest.mark.skipif(not supports_bfloat16(torch.device("cpu")), reason="needs bfloat16 in hardware")
def test_bf16_keeps_float32_weights_and_loss(command, data, trained, tmp_path):
    flags = "--max-epoch=1", "--bf16", "--cpu", f"--save-dir={tmp_path}"
    command("train", data, *FLAGS, *flags).assert_success()
    low, exact = read_checkpoint(tmp_path / "checkpoint_last.pt"), read_checkpoint(trained)
    assert {weight.dtype for weight in low["model"].values()} == {torch.float32}
    assert measure_weight_distance(tmp_path / "checkpoint_last.pt", trained) > 0
    assert low["extra_state"]["val_loss"] == pytest.approx(
        exact["extra_state"]["val_loss"], abs=0.05
    )


def test_subclass_of_fairseq_trainer_inherits_from_ours():
    class CustomTrainer(FairseqTrainer):
        def __init__(self):
            pass

    assert type(CustomTrainer()).__mro__[1:4] == (CustomTrainer, Trainer, FairseqTrainer)


def test_direct_call_of_main_trains_like_the_command(data, trained, tmp_path):
    flags = [str(data), *FLAGS, "--max-epoch=1", f"--save-dir={tmp_path}"]
    args = options.parse_args_and_arch(options.get_training_parser(), flags)
    train.main(convert_namespace_to_omegaconf(args))
    assert measure_weight_distance(tmp_path / "checkpoint_last.pt", trained) == 0
    assert FINGERPRINT_KEY in read_checkpoint(tmp_path / "checkpoint_last.pt")


def test_validation_weights_are_released_before_each_update(data, tmp_path, monkeypatch):
    decoder_counts = []
    train_step = Trainer.train_step

    def record_decoder_count(trainer, *args, **kwargs):
        logged = train_step(trainer, *args, **kwargs)
        decoder_counts.append(len(trainer.task.sequence_generator._searcher.decoders))
        return logged

    monkeypatch.setattr(Trainer, "train_step", record_decoder_count)
    flags = [str(data), *FLAGS, "--max-update=2", "--validate-interval-updates=1", "--eval-bleu"]
    flags += ['--eval-bleu-args={"max_len_a": 0, "max_len_b": 2}', f"--save-dir={tmp_path}"]
    args = options.parse_args_and_arch(options.get_training_parser(), flags)
    train.main(convert_namespace_to_omegaconf(args))
    assert decoder_counts == [0, 0]


def test_scalar_quantization_calibrates_on_cpu():
    values = torch.linspace(-1, 1, 1000)
    with (
        unpatched(calibrate_on_cpu),
        pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"),
    ):
        emulate_int(values, bits=8, method="histogram")
    quantized, _, _ = emulate_int(values, bits=8, method="histogram")
    assert len(quantized.unique()) <= 256
    torch.testing.assert_close(quantized, values, atol=0.02, rtol=0)


def test_scalar_quantization_noise_trains_on_cpu(command, data, tmp_path):
    flags = ["--quant-noise-scalar=0.5", "--max-update=2", f"--save-dir={tmp_path}"]
    command("train", data, *FLAGS, *flags).assert_success()
    assert 0 < read_checkpoint(tmp_path / "checkpoint_last.pt")["extra_state"]["val_loss"] < 10
