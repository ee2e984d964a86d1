"""The example user directory, from `prepare` to `report`."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from fairseq.criterions import CRITERION_REGISTRY
from fairseq_cli import train

from fairseq_ext import Translator
from fairseq_ext.cli.main import main
from fairseq_ext.errors import UserError

ROOT = Path(__file__).parents[1]
PLUGIN = ROOT / "examples" / "my_plugin"
STORED = ROOT / "tests" / "stored" / "v1"


def run_in_child_process(function):
    """Call `function` in a fork, so that what the plugin registers does not reach other tests."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function).result()


def run_command(*arguments):
    assert main([*arguments, f"--user-dir={PLUGIN}"]) == 0


def train_export_and_report():
    flags = [f"--{split}={STORED}/plain/{split}" for split in ("train", "valid", "test")]
    run_command("prepare", "-s=en", "-t=de", *flags, "--factors=length", "--destdir=data")
    sys.argv = ["train", "data", f"--user-dir={PLUGIN}", "--arch=tied_transformer"]
    sys.argv += ["--criterion=confidence_penalty", "--optimizer=adam", "--batch-size=8"]
    sys.argv += ["--max-update=2", "--save-dir=run"]
    train.cli_main()
    run_command("export", "data", "--path=run/checkpoint_last.pt", "--destdir=model")
    run_command("report", "run", "--max-len-b=3")


def check_exported_model():
    translator = Translator.load("model", user_dir=PLUGIN)
    first_layer, second_layer = translator.models[0].encoder.layers
    assert first_layer is second_layer
    [factor] = translator.data_directory.factor_set.factors
    assert factor.name == "length" and {"long", "short"} <= set(factor.tags)
    assert len(translator.translate("One three.", nbest=2, max_len_b=3)) == 2


def test_plugin_works_in_every_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_in_child_process(train_export_and_report)
    assert Path("report/report.html").is_file()
    run_in_child_process(check_exported_model)
    with pytest.raises(UserError, match=r"not registered.*--user-dir"):
        Translator.load("model")


def check_criterion_and_strategy():
    translator = Translator.load(STORED / "plain", STORED / "transformer.pt", user_dir=PLUGIN)
    task, [model] = translator.task, translator.models
    logits = torch.randn(1, 3, len(task.tgt_dict), generator=torch.manual_seed(0))
    target = torch.tensor([[7, task.tgt_dict.eos(), task.tgt_dict.pad()]])
    criterion = CRITERION_REGISTRY["confidence_penalty"](task, False, 0.0, entropy_weight=0.5)
    loss, _ = criterion.compute_loss(model, (logits, None), {"target": target})
    distribution = torch.distributions.Categorical(logits=logits[0, :2])
    expected = -distribution.log_prob(target[0, :2]) - 0.5 * distribution.entropy()
    torch.testing.assert_close(loss, expected.sum())

    def translate(threshold):
        options = {"search_strategy": "beam_threshold", "nbest": 3}
        return translator.translate(
            "Six.", search_strategy_args={"threshold": threshold}, **options
        )

    assert translate(1000) == translator.translate("Six.", nbest=3)
    assert translate(0) == [translator.translate("Six.", beam=1)] * 3


def test_criterion_and_strategy_match_references():
    run_in_child_process(check_criterion_and_strategy)


@pytest.mark.parametrize("name", ["criterion", "model", "search", "tagger"])
def test_manual_shows_current_example(name):
    assert (PLUGIN / f"{name}.py").read_text() in (ROOT / "docs" / "plugins.md").read_text()
