"""Fine-tuning without naming the architecture."""

from pathlib import Path

import pytest
import torch

from fairseq_ext import Translator
from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.training import finetuning, memory
from tests import tiny
from tests.harness import FLAGS, measure_weight_distance

STORED = Path(__file__).parent.parent / "stored" / "v1"
TRAINING = ["--optimizer=adam", "--lr=0.01", "--batch-size=8", "--max-update=1"]
LAST = "checkpoint_last.pt"


def load_model(data, save_dir):
    return Translator.load(data, save_dir / LAST).models[0]


def test_dropout_override_equals_named_architecture(command, data, trained, tmp_path):
    flags = [data, *TRAINING, f"--finetune-from-model={trained}"]
    changed = [*flags, "--dropout=0.3", "--attention-dropout=0.2"]
    runs = {"kept": flags, "changed": changed, "named": [*FLAGS, *changed]}
    for name, arguments in runs.items():
        command("train", *arguments, "--save-dir", tmp_path / name).assert_success()
    assert measure_weight_distance(tmp_path / "changed" / LAST, tmp_path / "named" / LAST) == 0
    assert measure_weight_distance(tmp_path / "changed" / LAST, tmp_path / "kept" / LAST) > 0
    for name, rates in ("kept", (0.1, 0)), ("changed", (0.3, 0.2)):
        layer = load_model(data, tmp_path / name).decoder.layers[0]
        assert (layer.dropout_module.p, layer.self_attn.dropout_module.p) == rates


def test_hydra_overrides_recurrent_dropout(command, tmp_path):
    data, start = STORED / "words", STORED / "gru_attention.pt"
    flags = [f"task.data={data}", f"checkpoint.finetune_from_model={start}", "model.dropout=0.4"]
    flags += ["optimization.max_update=2", "lr_scheduler.warmup_updates=1"]
    flags += ["dataset.disable_validation=true", f"checkpoint.save_dir={tmp_path}"]
    command("hydra-train", "--config-name=finetune", *flags).assert_success()
    model = load_model(data, tmp_path)
    assert (model.encoder.dropout_in.p, model.decoder.dropout_out.p) == (0.4, 0.4)


def test_derived_dropout_follows_override(command, data, tmp_path):
    sizes = "encoder-embed-dim", "decoder-embed-dim", "decoder-out-embed-dim"
    lstm = ["--arch=lstm", *(f"--{size}=8" for size in sizes), "--decoder-dropout-out=0.25"]
    command("train", data, *TRAINING, *lstm, "--save-dir", tmp_path / "base").assert_success()
    flags = ["--finetune-from-model", tmp_path / "base" / LAST, "--dropout=0"]
    command("train", data, *TRAINING, *flags, "--save-dir", tmp_path).assert_success()
    decoder = load_model(data, tmp_path).decoder
    assert (decoder.dropout_in_module.p, decoder.dropout_out_module.p) == (0, 0.25)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--attention-dropout=0.1", "architecture has no --attention-dropout"),
        ("--dropout=1", "--dropout must be at least 0 and below 1"),
    ],
)
def test_invalid_dropout_is_rejected(command, flag, message):
    flags = [*TRAINING, "--no-save", f"--finetune-from-model={STORED / 'gru_attention.pt'}"]
    assert message in command("train", STORED / "words", *flags, flag).get_error_line()


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_frozen_weights_have_no_update_or_state(command, data, trained, tmp_path, optimizer):
    flags = [*TRAINING, f"--optimizer={optimizer}", f"--finetune-from-model={trained}"]
    flags += ["--freeze-embeddings", "--freeze-encoder-layers=1", "--weight-decay=0.1"]
    for limit in "--max-update=1", "--max-update=2":  # The second command resumes.
        command("train", data, *flags, limit, "--save-dir", tmp_path).assert_success()
    parent, child = read_checkpoint(trained)["model"], read_checkpoint(tmp_path / LAST)
    changed = {key for key, weight in child["model"].items() if not weight.equal(parent[key])}
    assert changed == {key for key in parent if key.startswith("decoder.layers.")}
    assert len(child["last_optimizer_state"]["state"]) == len(changed)


def test_memory_estimate_counts_trained_weights():
    model = tiny.build_transformer(share_all_embeddings=True)
    total = 4 * sum(weight.numel() for weight in model.parameters())
    model.encoder.embed_tokens.requires_grad_(False)
    trained_bytes = total - 4 * 37 * 24
    assert memory.estimate_memory(model, "adam", 100).minimum == total + 3 * trained_bytes
    assert memory.estimate_memory(model, "sgd", 100).minimum == total + trained_bytes


def test_run_that_cannot_fit_is_rejected(command, data, trained, monkeypatch):
    flags = [data, *TRAINING, "--no-save", f"--finetune-from-model={trained}"]
    assert "fine-tuning needs about" in command("train", *flags).assert_success().output
    monkeypatch.setattr(memory, "get_memory_limit", lambda device: 10_000)
    assert "--freeze-embeddings" in command("train", *flags).get_error_line()


@pytest.mark.parametrize(("threshold", "expected"), [(10**9, 5e-4), (100, 5e-5)])
def test_default_learning_rate_follows_size(command, tmp_path, monkeypatch, threshold, expected):
    monkeypatch.setattr(finetuning, "_MIN_LARGE_MODEL_PARAMETERS", threshold)
    flags = [f"task.data={STORED / 'words'}", f"checkpoint.save_dir={tmp_path}"]
    flags += [f"checkpoint.finetune_from_model={STORED / 'gru_attention.pt'}"]
    flags += ["optimization.max_update=2", "lr_scheduler.warmup_updates=1"]
    flags += ["dataset.disable_validation=true"]
    for _ in range(2):  # The second command finds the same run.
        command("hydra-train", "--config-name=finetune", *flags).assert_success()
    cfg = read_checkpoint(tmp_path / LAST)["cfg"]
    assert cfg.optimization.lr == cfg.optimizer.lr == cfg.lr_scheduler.lr == [expected]


def prepare_child(destination, *flags, replace=("", "")):
    """Prepare the stored corpus, after a replacement in its text, with its own vocabulary."""
    prefix = destination.with_name("corpus")
    for lang in "en", "de":
        text = (STORED / "plain" / f"train.{lang}").read_text(encoding="utf-8")
        prefix.with_suffix(f".{lang}").write_text(text.replace(*replace), encoding="utf-8")
    flags = ["-s", "en", "-t", "de", "--train", prefix, "--vocab-from", STORED / "plain", *flags]
    assert not main(["prepare", *map(str, flags), "--workers=1", f"--destdir={destination}"])
    return destination


def test_new_factors_start_from_parent_model(command, tmp_path):
    data, parent = prepare_child(tmp_path / "data", "--factors=case"), STORED / "transformer.pt"
    flags = [*TRAINING, f"--finetune-from-model={parent}", "--validate-start", "--lr=1"]
    run = tmp_path / "run"
    command("train", data, *flags, f"--save-dir={run}").assert_success()
    sentences = (STORED / "plain" / "test.en").read_text(encoding="utf-8").splitlines()
    initial = Translator.load(data, run / "checkpoint_best.pt")  # The update made it worse.
    expected = Translator.load(STORED / "plain", parent).translate(sentences)
    assert initial.translate(sentences) == expected
    assert torch.count_nonzero(load_model(data, run).encoder.embed_tokens.tags[0].weight) > 0


def test_extended_dictionary_grows_parent_rows(command, tmp_path):
    flags = "--both-directions", "--extend-vocab=5"
    data = prepare_child(tmp_path / "data", *flags, replace=("e", "ж"))
    parent_path = STORED / "transformer.pt"
    flags = [*TRAINING, f"--finetune-from-model={parent_path}", "--freeze-embeddings"]
    command("train", data, *flags, f"--save-dir={tmp_path / 'run'}").assert_success()
    key = "decoder.output_projection.weight"
    parent = read_checkpoint(parent_path)["model"][key]
    child = read_checkpoint(tmp_path / "run" / LAST)["model"][key]
    vocabulary = DataFolder.open(data).target
    assert len(child) == len(vocabulary) > len(parent)
    assert torch.equal(child[: len(parent)], parent)
    byte_rows = [vocabulary.symbols.index(f"<0x{byte:02X}>") for byte in "ж".encode()]
    torch.testing.assert_close(child[vocabulary.symbols.index("ж")], parent[byte_rows].mean(0))
    assert (
        "NEW:OLD"
        in command("train", data, *flags, "--no-save", "--related-languages=de:xx").get_error_line()
    )
