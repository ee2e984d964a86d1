from pathlib import Path

import pytest
from fairseq import models, options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.optim.adam import FairseqAdam
from fairseq.optim.lr_scheduler import build_lr_scheduler
from omegaconf import OmegaConf

from fairseq_ext.checkpoints import read_checkpoint, write_checkpoint
from fairseq_ext.errors import UserError
from tests import tiny
from tests.harness import CommandRunner
from tests.models.rnn_helpers import build_from_flags


def describe_model(model):
    decoder = model.decoder
    first = decoder.layers[0]
    cells = {"encoder": model.encoder.layers[0][0], "decoder": first.cell}
    return {
        "embedding": model.encoder.embed_tokens.embedding_dim,
        "state": decoder.hidden_size,
        "conditional": first.conditional,
        "normed": [side for side, cell in cells.items() if cell.hidden.gain is not None],
        "tied": decoder.output_projection.weight is decoder.embed_tokens.weight,
        "dropout": (model.encoder.dropout_in.p, decoder.dropout_in.p, decoder.dropout_out.p),
    }


def build_from_cli(command):
    flags = ["data", "--arch", *command.split()]
    cfg = convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_training_parser(), flags)
    )
    return models.build_model(cfg.model, tiny.build_task())


def compose_config(directory, command):
    name, *overrides = command.split()
    run = CommandRunner(directory)("hydra-train", "--cfg=job", f"--config-name={name}", *overrides)
    return OmegaConf.create(run.assert_success().output)


KEYS = "embedding", "state", "conditional", "normed", "tied", "dropout"
CASES = {
    "default": ("gru_attention", "gru_attention_quick", (256, 256, True, [], True, (0.3,) * 3)),
    "tutorial": (
        "gru_attention_tutorial",
        "gru_attention_tutorial",
        (512, 512, False, [], False, (0.0,) * 3),
    ),
    "small": (
        "gru_attention_small",
        "gru_attention_small",
        (128, 256, True, ["encoder"], True, (0.3, 0.0, 0.5)),
    ),
    "explicit overrides": (
        "gru_attention_small --encoder-embed-dim 256 --no-layer-norm --conditional --dropout 0",
        "gru_attention_small model.encoder_embed_dim=256 model.layer_norm=false model.dropout=0",
        (256, 256, True, [], True, (0.3, 0.0, 0.0)),
    ),
    "layer norm on both sides": (
        "gru_attention --layer-norm",
        "gru_attention_quick model.layer_norm=true",
        (256, 256, True, ["encoder", "decoder"], True, (0.3,) * 3),
    ),
}


@pytest.mark.parametrize(("flags", "keys", "expected"), CASES.values(), ids=CASES)
def test_presets_apply_from_flags_and_hydra(tmp_path, flags, keys, expected):
    expected = dict(zip(KEYS, expected, strict=True))
    assert describe_model(build_from_cli(flags)) == expected
    assert (
        describe_model(models.build_model(compose_config(tmp_path, keys).model, tiny.build_task()))
        == expected
    )


@pytest.mark.parametrize(
    ("flags", "std"),
    [("gru_attention", 0.1), ("gru_attention_small", 0.01), ("lstm_seq2seq --embed-init-std 2", 2)],
)
def test_embed_init_std_applies(flags, std):
    model = build_from_cli(flags)
    for side in model.encoder, model.decoder:
        assert side.embed_tokens.weight.std().item() == pytest.approx(std, rel=0.1)


def test_old_small_gru_normalizes_both_sides(tmp_path):
    state = read_checkpoint(Path(tiny.__file__).with_name("stored") / "v1" / "gru_attention.pt")
    state["cfg"].model.update(_name="gru_attention_small", layer_norm=True)
    write_checkpoint(state, tmp_path / "model.pt")
    model = models.build_model(
        read_checkpoint(tmp_path / "model.pt")["cfg"].model, tiny.build_task()
    )
    assert describe_model(model)["normed"] == ["encoder", "decoder"]


def test_tutorial_uses_noam_schedule(tmp_path):
    cfg = compose_config(tmp_path, "gru_attention_tutorial")
    optimizer = FairseqAdam(cfg.optimizer, list(build_from_flags("lstm_seq2seq").parameters()))
    schedule = build_lr_scheduler(cfg.lr_scheduler, optimizer)
    for step in 1, 300, 1000, 1001, 9000:
        noam = 512**-0.5 * min(step**-0.5, step * 1000**-1.5)
        assert schedule.step_update(step) == pytest.approx(noam, rel=1e-4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("lstm_seq2seq --decoder-layers 3", r"--encoder-layers \(2\) and --decoder-layers \(3\)"),
        ("lstm_seq2seq --decoder-hidden-size 3", "the same --encoder-hidden-size"),
        ("gru_attention --share-all-embeddings", r"--encoder-embed-dim \(20\)"),
        ("gru_attention --decoder-out-embed-dim 5", "--no-share-decoder-input-output-embed"),
        ("gru_attention --encoder-layers 0", "--encoder-layers must be at least 1, not 0"),
        ("gru_attention --dropout 1", "--dropout must be at least 0 and below 1"),
        ("gru_attention --embed-init-std 0", "--embed-init-std must be above 0"),
        ("gru_attention --embed-init-std nan", "--embed-init-std must be above 0"),
        ("gru_attention --reverse-source", "without --no-encoder-bidirectional"),
        ("lstm_reconstructor --reconstruction-weight -1", "--reconstruction-weight must be"),
    ],
)
def test_invalid_config_error_names_flag(command, message):
    with pytest.raises(UserError, match=message):
        build_from_flags(command)


def test_shared_embeddings_need_joint_vocabulary():
    command = "gru_attention --share-all-embeddings --decoder-embed-dim 20"
    model = build_from_flags(command)
    assert model.encoder.embed_tokens.weight is model.decoder.output_projection.weight
    with pytest.raises(UserError, match="one vocabulary"):
        build_from_flags(command, tiny.build_task(target_size=40))
