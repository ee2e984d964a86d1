import logging
import shutil
from argparse import Namespace
from types import SimpleNamespace

import pytest
from fairseq import utils
from fairseq.tasks import FairseqTask

from fairseq_ext.patches import paths
from fairseq_ext.patches.patching import unpatched
from tests.harness import FLAGS, measure_weight_distance

SPECIAL_NAME = "l'été 12:30, a=1 (données)"


def test_colon_separates_paths_unless_the_whole_path_exists(tmp_path):
    path = tmp_path / "12:30"
    assert utils.split_paths(str(path)) == [f"{tmp_path}/12", "30"]
    path.mkdir()
    assert utils.split_paths(str(path)) == [str(path)]
    with unpatched(paths.keep_existing_path):
        assert len(utils.split_paths(str(path))) == 2


def test_one_directory_with_a_colon_is_not_sharded(tmp_path):
    task = FairseqTask(SimpleNamespace(data=str(tmp_path / "12:30")))
    assert task.has_sharded_data("train")
    (tmp_path / "12:30").mkdir()
    assert not task.has_sharded_data("train")
    with unpatched(paths.has_several_shards):
        assert task.has_sharded_data("train")


def test_directory_names_do_not_change_the_weights(command, data, tmp_path):
    renamed_data = shutil.copytree(data, tmp_path / SPECIAL_NAME)
    runs = {"plain": data, f"run {SPECIAL_NAME}": renamed_data}
    for name, data_directory in runs.items():
        flags = [*FLAGS, "--max-epoch=2", f"--save-dir={tmp_path / name}"]
        command("train", data_directory, *flags).assert_success()
    assert measure_weight_distance(*(tmp_path / name / "checkpoint_last.pt" for name in runs)) == 0


def test_second_package_copy_only_warns(tmp_path, caplog):
    other = tmp_path / "fairseq_ext"
    other.mkdir()
    with (
        unpatched(paths.skip_imported_package),
        pytest.raises(ImportError, match="globally unique"),
    ):
        utils.import_user_module(Namespace(user_dir=str(other)))
    with caplog.at_level(logging.WARNING):
        utils.import_user_module(Namespace(user_dir=str(other)))
    assert f"not from {other}" in caplog.text
    shutil.rmtree(other)
    utils.import_user_module(Namespace(user_dir=str(other)))
