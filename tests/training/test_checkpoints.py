import os
import pickle
import shutil
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils, tasks

from fairseq_ext import checkpoints
from fairseq_ext.checkpoints import (
    FINGERPRINT_KEY,
    check_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.patches import expressions
from fairseq_ext.patches.checkpoints import load_checked_ensemble
from fairseq_ext.patches.patching import unpatched
from tests.harness import FLAGS, WORDS, read_update_count, write_data_directory


@pytest.fixture
def state(trained):
    """Return the checkpoint as it is stored."""
    with torch.serialization.safe_globals(checkpoints._list_safe_globals()):
        return torch.load(trained, weights_only=True)


def save_state(state, directory, **options):
    torch.save(state, directory / "model.pt", **options)
    return str(directory / "model.pt")


def test_checkpoint_loads_weights_only(trained):
    with unpatched(), pytest.raises(pickle.UnpicklingError):
        checkpoint_utils.load_checkpoint_to_cpu(str(trained))
    state = checkpoint_utils.load_checkpoint_to_cpu(str(trained), {"dropout": 0.5})
    assert state["cfg"].model.dropout == 0.5


@pytest.mark.parametrize("numpy_core", [b"numpy.core", b"numpy._core"])
def test_numpy_meters_load(state, tmp_path, numpy_core):
    state["extra_state"]["meters"] = [np.array([3, 5]), np.float64(0.25), np.int64(7)]
    path = tmp_path / "old.pt"
    with ZipFile(save_state(state, tmp_path)) as new, ZipFile(path, "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", numpy_core))
    counts, score, length = read_checkpoint(path)["extra_state"]["meters"]
    assert (counts.tolist(), score, length) == ([3, 5], 0.25, 7)


def test_legacy_torch_format_is_rejected(state, tmp_path):
    old = save_state(state, tmp_path, _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match=r"before 1\.6.*fairseq-ext import"):
        read_checkpoint(old)


def test_args_only_checkpoint_is_upgraded(state, tmp_path):
    state["args"] = state.pop("cfg")["model"]
    assert read_checkpoint(save_state(state, tmp_path), {"seed": 5})["cfg"].common.seed == 5


def test_read_write_round_trip(trained, tmp_path):
    state = read_checkpoint(trained)
    write_checkpoint(state, tmp_path / "copy.pt")
    copy = read_checkpoint(tmp_path / "copy.pt")
    assert copy["cfg"] == state["cfg"]
    torch.testing.assert_close(copy["model"], state["model"])
    assert [path.name for path in tmp_path.iterdir()] == ["copy.pt"]


def test_truncated_file_is_rejected(trained, tmp_path):
    content, path = trained.read_bytes(), tmp_path / "cut.pt"
    for size in 0, 1, 100, len(content) // 2, len(content) - 1:
        path.write_bytes(content[:size])
        with pytest.raises(UserError, match=r"cut\.pt is truncated"):
            read_checkpoint(path)


@pytest.mark.parametrize(
    "content", [torch.zeros(3), {"weight": torch.zeros(3)}, {"model": {}, "cfg": {"a": 1}}]
)
def test_foreign_file_is_rejected(content, tmp_path):
    with pytest.raises(UserError, match="not a fairseq checkpoint"):
        read_checkpoint(save_state(content, tmp_path))


def test_pickled_call_is_not_executed(state, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match=r"mkdir.*could run code"):
        read_checkpoint(save_state(state | {"extra": Call()}, tmp_path))
    assert not (tmp_path / "ran").exists()


def test_config_is_sanitized(state, tmp_path):
    state["cfg"]["common"]["user_dir"] = state["cfg"]["model"].user_dir = "elsewhere"
    cfg = read_checkpoint(save_state(state, tmp_path))["cfg"]
    assert cfg.common.user_dir is cfg.model.user_dir is None
    state["cfg"]["task"]["data"] = "${oc.env:HOME}"
    with pytest.raises(UserError, match=r"oc\.env"):
        read_checkpoint(save_state(state, tmp_path))


def test_config_is_not_evaluated(state, tmp_path):
    state["cfg"]["model"].adaptive_softmax_cutoff = f"open('{tmp_path}/ran', 'w').close() or [8]"
    path = save_state(state, tmp_path)
    with pytest.raises(UserError, match="not plain data"):
        checkpoint_utils.load_model_ensemble([path])
    assert not (tmp_path / "ran").exists()
    with (
        unpatched(expressions.evaluate_data),
        pytest.raises(Exception, match="no longer supp"),
    ):
        checkpoint_utils.load_model_ensemble([path])
    assert (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def reordered(tmp_path_factory):
    """Return a data directory with the same words under other ids."""
    return write_data_directory(tmp_path_factory.mktemp("data") / "reordered", WORDS[::-1])


def test_ensemble_rejects_reordered_vocabulary(trained, reordered):
    task = tasks.setup_task(read_checkpoint(trained, {"data": str(reordered)})["cfg"].task)
    with unpatched(load_checked_ensemble):
        assert checkpoint_utils.load_model_ensemble([str(trained)], task=task)[0]
    for options in {"task": task}, {"arg_overrides": {"data": str(reordered)}}:
        with pytest.raises(UserError, match="different source vocabulary"):
            checkpoint_utils.load_model_ensemble([str(trained)], **options)


def test_commands_reject_other_vocabulary(command, trained, reordered, tmp_path):
    shutil.copy(trained, tmp_path)
    for arguments in (
        ["train", reordered, *FLAGS, "--max-update=9", "--save-dir", tmp_path],
        [
            "train",
            reordered,
            *FLAGS,
            "--max-update=9",
            "--no-save",
            "--finetune-from-model",
            trained,
        ],
        ["generate", reordered, "--path", trained],
    ):
        assert "different target vocabulary" in command(*arguments).get_error_line()


def test_finetuning_starts_at_update_zero(command, data, trained, tmp_path):
    flags = ["--finetune-from-model", trained, "--max-update=2", "--save-dir", tmp_path]
    command("train", data, *FLAGS, *flags).assert_success()
    assert read_update_count(tmp_path / "checkpoint_last.pt") == 2


def test_finetuning_resets_training_time(command, data, state, tmp_path):
    state["extra_state"]["previous_training_time"] = 7200
    flags = ["--finetune-from-model", save_state(state, tmp_path), "--stop-time-hours=1"]
    command(
        "train", data, *FLAGS, *flags, "--max-update=3", "--save-dir", tmp_path
    ).assert_success()
    assert read_update_count(tmp_path / "checkpoint_last.pt") == 3


@pytest.mark.parametrize("part", ["source SentencePiece model", "factors"])
def test_error_names_differing_part(trained, data, part, monkeypatch):
    state, directory = read_checkpoint(trained), DataFolder.open(data)
    check_checkpoint(state, directory, trained)
    state[FINGERPRINT_KEY][part] = "one"
    monkeypatch.setattr(
        directory, "compute_fingerprint", lambda: state[FINGERPRINT_KEY] | {part: "another"}
    )
    with pytest.raises(UserError, match=rf"\(different {part}\)"):
        check_checkpoint(state, directory, trained)


def test_plain_checkpoint_is_checked_by_size(trained, reordered, tmp_path):
    state = read_checkpoint(trained)
    del state[FINGERPRINT_KEY]
    check_checkpoint(state, DataFolder.open(reordered), trained)
    larger = DataFolder.open(write_data_directory(tmp_path / "larger", [*WORDS, "more"]))
    with pytest.raises(UserError, match="source vocabulary has 16 entries, not 17"):
        check_checkpoint(state, larger, trained)


def test_reverse_direction_is_only_for_finetuning(trained, data):
    state, reverse = read_checkpoint(trained), DataFolder.open(data, "yy", "xx")
    check_checkpoint(state, reverse, trained, any_direction=True)
    with pytest.raises(UserError, match="translates xx to yy"):
        check_checkpoint(state, reverse, trained)
