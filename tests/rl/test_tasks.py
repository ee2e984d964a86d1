"""The three tasks through fairseq-train, on a toy corpus."""

import os
import random
import signal
import socket
import sys
from unittest import mock

import pytest
import torch
from fairseq.trainer import Trainer
from fairseq_cli import train as train_command

from fairseq_ext import Translator
from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.errors import UserError
from fairseq_ext.patches import logs
from fairseq_ext.patches.patching import wrap
from fairseq_ext.report.runs import Run
from fairseq_ext.rl.monolingual import MonolingualSources
from fairseq_ext.rl.policy import Policy
from fairseq_ext.search.batching import pad_rows
from tests.harness import FLAGS, WORDS, CommandRunner, send_signal_after

COMMON_FLAGS = ["--optimizer=adam", "--lr=0.01", "--batch-size=8", "--no-epoch-checkpoints"]
BLEU_FLAGS = ["--eval-bleu", "--best-checkpoint-metric=bleu", "--maximize-best-checkpoint-metric"]
GAN_FLAGS = ["--discriminator=cnn", "--discriminator-dim=4", "--discriminator-pretraining=2"]
LAST = "checkpoint_last.pt"


def train(data, save_dir, *flags):
    with mock.patch.object(sys, "argv", ["train", str(data), *flags, f"--save-dir={save_dir}"]):
        train_command.cli_main()
    return save_dir / LAST


def prepare(root, name, *flags):
    splits = [f"--{split}={root / split}" for split in ("train", "valid")]
    arguments = ["prepare", "-s=en", "-t=de", "--unit=word", *splits, *flags]
    assert main([*arguments, f"--destdir={root / name}"]) == 0
    return root / name


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Prepared text, an en-de Transformer, a de-en GRU, and two language models."""
    root, rng = tmp_path_factory.mktemp("scarce"), random.Random(0)
    for split, count in ("train", 32), ("valid", 8), ("mono", 24):
        lines = [" ".join(rng.choices(WORDS, k=rng.randint(3, 5))) for _ in range(count)]
        (root / f"{split}.en").write_text("\n".join(lines))
        (root / f"{split}.de").write_text("\n".join(lines).replace("w", "v"))
    mono = f"--source-mono={root}/mono.en", f"--target-mono={root}/mono.de"
    data = prepare(root, "data", *mono, "--separate-vocab")
    train(data, root / "forward", *FLAGS, *COMMON_FLAGS, "--max-update=30")
    gru = "encoder-embed-dim", "decoder-embed-dim", "encoder-hidden-size", "decoder-hidden-size"
    sizes = [f"--{name}=8" for name in gru]
    train(
        data,
        root / "reverse",
        "--arch=gru_attention",
        *sizes,
        *COMMON_FLAGS,
        "-s=de",
        "-t=en",
        "--max-update=2",
    )
    lm = ["--task=language_modeling", "--arch=transformer_lm", "--sample-break-mode=eos"]
    lm += ["--decoder-layers=1", "--decoder-embed-dim=8", "--decoder-ffn-embed-dim=8"]
    for lang in "en", "de":
        train(
            data / f"mono.{lang}",
            root / lang,
            *lm,
            *COMMON_FLAGS,
            "--num-workers=0",
            "--max-update=1",
        )
    return root


def finetune_flags(root):
    greedy = '--eval-bleu-args={"beam": 1, "max_len_b": 8}'
    return [*COMMON_FLAGS, *BLEU_FLAGS, greedy, f"--finetune-from-model={root / 'forward' / LAST}"]


def dual_flags(root, **paths):
    paths = {"reverse_model": "reverse", "source_lm": "en", "target_lm": "de"} | paths
    named = [f"--{flag.replace('_', '-')}={root / run / LAST}" for flag, run in paths.items()]
    return ["--task=dual", *finetune_flags(root), *named]


def read_weights(path):
    state = read_checkpoint(path)
    return state["model"] | {f"criterion.{name}": w for name, w in state["criterion"].items()}


@pytest.fixture(scope="module")
def dual_gan(root):
    return train(root / "data", root / "dual-gan", *dual_flags(root), *GAN_FLAGS, "--max-update=7")


@pytest.fixture
def command(tmp_path):
    return CommandRunner(tmp_path)


@pytest.mark.parametrize("task", ["adversarial", "dual"])
def test_update_changes_only_scheduled_parameters(root, tmp_path, monkeypatch, task):
    updated, step = [], Trainer.train_step

    def record_step(trainer, *args):
        parts = {"G": trainer.model, "D": trainer.criterion.discriminators}
        if task == "dual":
            parts["R"] = trainer.criterion.reverse
        flatten = torch.nn.utils.parameters_to_vector
        before = {name: flatten(part.parameters()).clone() for name, part in parts.items()}
        result = step(trainer, *args)
        updated.append(
            "".join(n for n, p in parts.items() if not flatten(p.parameters()).equal(before[n]))
        )
        return result

    monkeypatch.setattr(Trainer, "train_step", record_step)
    flags = dual_flags(root) if task == "dual" else ["--task=adversarial", *finetune_flags(root)]
    train(root / "data", tmp_path, *flags, *GAN_FLAGS, "--weight-decay=0.1", "--max-update=6")
    translators = "GR" if task == "dual" else "G"
    assert updated == ["D", "D", translators, "D", translators, "D"]


def test_log_omits_unmeasured_metrics(root, command, tmp_path):
    flags = [
        root / "data",
        "--task=adversarial",
        *finetune_flags(root),
        *GAN_FLAGS,
        "--max-update=4",
    ]
    flags += ["--log-interval=1", "--log-format=simple"]
    log = command("train", *flags, "--save-dir", tmp_path / "run").assert_success().output
    assert "reward=" in log and "=None" not in log
    curves = Run.read(tmp_path / "run").train
    for name in "reward", "loss", "ppl", "wps":
        assert [point.update for point in curves[name]] == [3]
    assert [point.update for point in curves["discriminator_loss"]] == [1, 2, 4]
    assert "reward=None" in command("train", *flags, without=[logs.omit_unmeasured]).output


def test_initial_model_stays_best_without_improvement(root, tmp_path):
    flags = ["--task=policy_gradient", *finetune_flags(root), "--lr=0.3", "--max-update=3"]
    flags = [flag for flag in flags if flag not in BLEU_FLAGS]
    train(root / "data", tmp_path, *flags, "--chrf-reward=1")
    best, first = (
        read_checkpoint(p)["model"]
        for p in (tmp_path / "checkpoint_best.pt", root / "forward" / LAST)
    )
    torch.testing.assert_close(best, first)


def test_resume_is_bit_identical(root, dual_gan, command, tmp_path):
    flags = [
        root / "data",
        *dual_flags(root),
        *GAN_FLAGS,
        "--max-update=7",
        "--save-dir",
        tmp_path / "run",
    ]
    assert command("train", *flags, before=send_signal_after(3, signal.SIGTERM)).status == 143
    log = command("train", *flags).assert_success().output
    for name in "reward", "lm_reward", "reverse_reward", "discriminator_accuracy", "length_ratio":
        assert f"| {name} " in log
    torch.testing.assert_close(
        read_weights(tmp_path / "run" / LAST), read_weights(dual_gan), atol=0, rtol=0
    )


def monolingual_flags(root):
    return ["--task=adversarial", "--monolingual-sources", *finetune_flags(root), *GAN_FLAGS]


def test_monolingual_sources_are_sampled_and_resume_exactly(root, tmp_path, monkeypatch):
    translated, sample = [], Policy.sample

    def record_sources(policy, source, *args):
        translated.append(source)
        return sample(policy, source, *args)

    monkeypatch.setattr(Policy, "sample", record_sources)
    data, flags = root / "data", monolingual_flags(root)
    expected = read_weights(train(data, tmp_path / "whole", *flags, "--max-update=5"))
    vocabulary = DataFolder.open(data).source
    monolingual = set((data / "mono.en/sentences.en").read_text().splitlines())
    assert len(translated) == 5  # three discriminator updates and two generator updates
    for source in translated:
        assert {vocabulary.decode(row) for row in source.tolist()} <= monolingual
    assert not any(name.startswith("criterion.discriminators.0.source") for name in expected)

    train(data, tmp_path / "resumed", *flags, "--max-update=3")
    actual = read_weights(train(data, tmp_path / "resumed", *flags, "--max-update=5"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_monolingual_sources_match_parallel_lengths(root):
    sources = MonolingualSources(DataFolder.open(root / "data"), 100, True, "--source-mono")
    parallel = pad_rows([[5] * length for length in (2, 4, 5, 6, 9) * 20])
    sampled = sources.sample_matching_lengths(parallel)
    assert (sampled != PAD).sum(1).tolist() == [4, 4, 5, 6, 6] * 20  # 3 to 5 words, and EOS
    assert len(sampled.unique(dim=0)) > 10


def test_monolingual_sources_reject_reference_rewards(root, tmp_path):
    with pytest.raises(UserError, match="have no references"):
        train(root / "data", tmp_path, *monolingual_flags(root), "--chrf-reward=1")


def test_ranks_keep_identical_weights(root, dual_gan, command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])

    def join_group(rank):
        def save_states(original, trainer, *args):
            result = original(trainer, *args)
            states = trainer.get_model().state_dict(), trainer.get_criterion().state_dict()
            torch.save(states, tmp_path / f"rank{rank}.pt")
            return result

        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="2", RANK=str(rank))
        wrap(Trainer, "train_step", save_states)

    flags = [
        root / "data",
        *dual_flags(root),
        *GAN_FLAGS,
        "--max-update=5",
        "--save-dir",
        tmp_path / "run",
    ]
    for rank in [
        command.start("train", *flags, before=lambda r=r: join_group(r)) for r in range(2)
    ]:
        rank.assert_success()
    torch.testing.assert_close(*(torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)))


@pytest.mark.parametrize(("source", "target"), [("en", "de"), ("de", "en")])
def test_dual_checkpoint_loads_in_both_directions(
    root, dual_gan, command, tmp_path, source, target
):
    data, direction = root / "data", [f"-s={source}", f"-t={target}"]
    lines = (data / f"valid.{source}").read_text().splitlines()
    translator = Translator.load(data, dual_gan, source_lang=source, target_lang=target)
    assert ("GRU" in type(translator.models[0]).__name__) == (source == "de")
    expected = translator.translate(lines, max_len_b=8)

    assert (
        main(["export", str(data), f"--path={dual_gan}", *direction, f"--destdir={tmp_path}/m"])
        == 0
    )
    assert Translator.load(tmp_path / "m").translate(lines, max_len_b=8) == expected
    flags = f"--path={dual_gan}", "--gen-subset=valid", "--max-len-b=8"
    printed = command("generate", data, *flags, *direction).assert_success().output.splitlines()
    actual = sorted(line.split("\t") for line in printed if line.startswith("D-"))
    assert [text for _, _, text in actual] == expected


@pytest.mark.parametrize("arch", ["gru_attention", "lstm_attention", "lstm_reconstructor"])
def test_adversarial_supports_factors_and_rnns(root, tmp_path, arch):
    data = prepare(root, arch, "--factors=case")
    base = train(
        data,
        tmp_path / "base",
        f"--arch={arch}",
        *COMMON_FLAGS,
        "--max-update=1",
        "--encoder-hidden-size=8",
        "--decoder-hidden-size=8",
    )
    flags = [
        *COMMON_FLAGS,
        f"--finetune-from-model={base}",
        *GAN_FLAGS,
        "--discriminator=lstm",
        "--max-update=3",
    ]
    after = read_checkpoint(train(data, tmp_path / "gan", "--task=adversarial", *flags))["model"]
    before = read_checkpoint(base)["model"]
    assert all(not after[name].equal(before[name]) for name in before if "embed" in name)
    with pytest.raises(UserError, match="cannot read factors"):
        train(data, tmp_path / "dual", "--task=dual", *flags)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ({"reverse_model": "forward"}, "translates en to de, not de to en"),
        ({"target_lm": "en"}, "is a model of en, not of de"),
        ({"source_lm": "forward"}, "is not a language model"),
    ],
)
def test_mismatched_auxiliary_model_is_rejected(root, tmp_path, paths, message):
    with pytest.raises(UserError, match=message):
        train(root / "data", tmp_path, *dual_flags(root, **paths), "--max-update=1")
    assert not list(tmp_path.glob("*.pt"))


def test_mismatched_vocabulary_is_rejected(root, tmp_path):
    joint = prepare(root, "joint", f"--source-mono={root}/mono.en", f"--target-mono={root}/mono.de")
    base_flag = f"--finetune-from-model={train(joint, tmp_path / 'base', *FLAGS, '--max-update=1')}"
    for flags, message in (
        (["--task=adversarial", *finetune_flags(root)], "different source vocabulary"),
        ([*dual_flags(root), base_flag], "different source vocabulary"),
        (
            [
                "--task=policy_gradient",
                *finetune_flags(root),
                base_flag,
                f"--target-lm={root / 'de' / LAST}",
            ],
            "another vocabulary",
        ),
    ):
        with pytest.raises(UserError, match=message):
            train(joint, tmp_path / "run", *flags, "--max-update=1")
    assert not list((tmp_path / "run").glob("*.pt"))


def test_monolingual_overlap_is_dropped(root):
    seen = [(root / f"{split}.en").read_text().splitlines()[0] for split in ("train", "valid")]
    (root / "overlapping.en").write_text("\n".join([*seen, "w1 w2", "", "W1 w2!", "w3"]))
    data = prepare(root, "overlapping", f"--source-mono={root}/overlapping.en")
    assert (data / "mono.en/sentences.en").read_text() == "w1 w2\nw3\n"
