"""Checkpoints in the formats of earlier fairseq versions, rebuilt from a current one."""

import os
from argparse import Namespace
from collections import OrderedDict

import pytest
import torch
from fairseq.logging import meters
from omegaconf import OmegaConf

from fairseq_ext import Translator
from fairseq_ext.checkpoints import read_checkpoint, write_checkpoint
from fairseq_ext.errors import UserError
from fairseq_ext.legacy_checkpoints import convert_checkpoint
from tests.harness import MODEL

SENTENCES = ["w1 w2 w3", "w7 w4"]


def build_state_of_2018(state):
    """Return flat arguments, meter objects, fused attention weights and numbered layer norms."""
    args = Namespace(**MODEL, arch="transformer", data=["data-bin"], lr=[0.01], min_lr=1e-9)
    vars(args).update(source_lang="xx", target_lang="yy", left_pad_source="True", raw_text=False)
    vars(args).update(optimizer="adam", criterion="cross_entropy", lr_scheduler="fixed")
    weights = OrderedDict(state["model"])
    weights["decoder.embed_out"] = weights.pop("decoder.output_projection.weight")
    for key in [key for key in weights if ".q_proj." in key]:
        parts = [weights.pop(key.replace("q_proj", f"{name}_proj")) for name in "qkv"]
        weights[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    for index, name in enumerate(["self_attn_layer_norm", "final_layer_norm"]):
        for key in [key for key in weights if key.startswith("encoder") and name in key]:
            weights[key.replace(name, f"layer_norms.{index}")] = weights.pop(key)
    train_meters = OrderedDict(loss=meters.AverageMeter(), wall=meters.StopwatchMeter())
    return {
        "args": args,
        "model": weights,
        "optimizer_history": [{"lr_scheduler_state": {"best": torch.tensor(2.0)}}],
        "last_optimizer_state": state["last_optimizer_state"],
        "extra_state": {"epoch": 3, "train_meters": train_meters},
    }


def build_state_of_2020(state):
    """Return a pickled `DictConfig`, whose model section is a `Namespace`."""
    cfg = OmegaConf.to_container(state["cfg"], enum_to_str=True)
    return state | {"cfg": OmegaConf.create(cfg, flags={"allow_objects": True})}


@pytest.mark.parametrize(
    ("build_state", "is_zip"),
    [(build_state_of_2018, False), (build_state_of_2018, True), (build_state_of_2020, True)],
)
def test_converted_checkpoint_translates_as_original(data, trained, tmp_path, build_state, is_zip):
    old_path, new_path = tmp_path / "old.pt", tmp_path / "new.pt"
    state = build_state(read_checkpoint(trained))
    torch.save(state, old_path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UserError, match=r"fairseq-ext import \S*old\.pt"):
        read_checkpoint(old_path)
    write_checkpoint(convert_checkpoint(old_path), new_path)
    actual, expected = Translator.load(data, new_path), Translator.load(data, trained)
    torch.testing.assert_close(
        actual.models[0].state_dict(), expected.models[0].state_dict(), atol=0, rtol=0
    )
    assert actual.translate(SENTENCES) == expected.translate(SENTENCES)


def test_converted_checkpoint_is_finetuned(command, data, trained, tmp_path):
    old_path, new_path = tmp_path / "old.pt", tmp_path / "new.pt"
    state = build_state_of_2018(read_checkpoint(trained))
    torch.save(state, old_path, _use_new_zipfile_serialization=False)
    write_checkpoint(convert_checkpoint(old_path), new_path)
    flags = ["--optimizer=adam", "--lr=0.01", "--batch-size=8", "--max-update=1"]
    flags += [f"--finetune-from-model={new_path}", f"--save-dir={tmp_path / 'run'}"]
    command("train", data, *flags).assert_success()


@pytest.mark.parametrize("is_zip", [False, True])
def test_half_precision_views_stay_tied(trained, tmp_path, is_zip):
    table = torch.arange(24).half().view(4, 6)
    weights = {"a": table, "b": table.detach(), "view": table[1:].T, "count": torch.tensor(7)}
    state = build_state_of_2020(read_checkpoint(trained)) | {"model": weights}
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=is_zip)
    actual = convert_checkpoint(tmp_path / "old.pt")["model"]
    torch.testing.assert_close(actual, weights, check_dtype=False)
    assert actual["a"].dtype == torch.float32
    assert actual["a"].data_ptr() == actual["b"].data_ptr()


@pytest.mark.parametrize("is_zip", [False, True])
def test_pickled_call_is_not_executed(trained, tmp_path, is_zip):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = build_state_of_2018(read_checkpoint(trained))
    state["args"].extra = state["extra_state"]["extra"] = Call()
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=is_zip)
    assert convert_checkpoint(tmp_path / "old.pt")["cfg"].model.extra is None
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zip", [False, True])
def test_truncated_file_is_rejected(trained, tmp_path, is_zip):
    path = tmp_path / "old.pt"
    state = build_state_of_2018(read_checkpoint(trained))
    torch.save(state, path, _use_new_zipfile_serialization=is_zip)
    content = path.read_bytes()
    for size in 0, 20, 500, len(content) // 2, len(content) - 1:
        path.write_bytes(content[:size])
        with pytest.raises(UserError, match=r"old\.pt is truncated"):
            convert_checkpoint(path)
