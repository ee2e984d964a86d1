from fairseq_ext.patches.mbart_task import store_arguments
from tests.harness import FLAGS, read_update_count

TASK = ["--task=translation_from_pretrained_bart", "--langs=xx,yy,zz"]


def test_mbart_task_finetunes_and_generates(command, data, tmp_path):
    flags = [data, *FLAGS, *TASK, "--arch=mbart_large", "--max-update=2"]
    failed = command("train", *flags, "--no-save", without=[store_arguments])
    assert "has no attribute 'args'" in failed.output

    command("train", *flags, f"--save-dir={tmp_path / 'parent'}").assert_success()
    parent = f"--finetune-from-model={tmp_path / 'parent' / 'checkpoint_last.pt'}"
    command("train", *flags, parent, f"--save-dir={tmp_path}").assert_success()
    path = tmp_path / "checkpoint_last.pt"
    assert read_update_count(path) == 2
    generated = command("generate", data, *TASK, f"--path={path}", "--max-len-b=4")
    assert generated.assert_success().output.count("\nH-") == 19


def test_missing_languages_are_reported(command, data):
    assert "--langs" in command("train", data, *FLAGS, TASK[0], "--no-save").get_error_line()
