"""A user's architectures, criterion and task in `report`, `export` and `heads`."""

import json
import sys
from pathlib import Path

import pytest
import torch
from fairseq import criterions, models, tasks

from fairseq_ext import Translator
from fairseq_ext.cli.main import main
from tests.report.conftest import STORED
from tests.test_export import train_run

PLUGIN = """
from dataclasses import dataclass

import torch
from fairseq.criterions import register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.models import MODEL_REGISTRY, register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask


@register_model_architecture("transformer", "report_preset")
def set_defaults(args):
    args.encoder_layers = args.decoder_layers = 1
    args.encoder_embed_dim = args.encoder_ffn_embed_dim = 16
    args.encoder_attention_heads = args.decoder_attention_heads = 2
    args.max_target_positions = 40
    base_architecture(args)


@register_model("report_subclass_model")
class Subclass(MODEL_REGISTRY["transformer"]):
    pass


@register_model("report_own_model")
class OwnModel(TransformerModel):
    @classmethod
    def add_args(cls, parser):
        super().add_args(parser)
        parser.add_argument("--gate-profile", default="sigmoid")
        parser.add_argument("--gated-activations", type=int, default=1)

    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        model.gate = args.gate_profile, args.gated_activations
        model.register_buffer("mask", torch.full((2, 2), -torch.inf))
        return model


register_model_architecture("report_subclass_model", "report_subclass")(set_defaults)
register_model_architecture("report_own_model", "report_own")(set_defaults)


@register_criterion("report_criterion")
class Criterion(CrossEntropyCriterion):
    pass


@dataclass
class TaskConfig(TranslationConfig):
    noise_model: str = "uniform"


@register_task("report_task", dataclass=TaskConfig)
class Task(TranslationTask):
    pass
"""
FLAGS = {
    "preset": "--arch report_preset",
    "subclass": "--arch report_subclass --criterion report_criterion",
    "own": "--arch report_own --task report_task",
}
DATA = STORED / "words"


@pytest.fixture(scope="module")
def user_dir(tmp_path_factory):
    """Train a run for each of FLAGS beside the plugin, and unregister it afterwards."""
    path = tmp_path_factory.mktemp("plugins") / "report_plugin"
    path.mkdir()
    (path / "__init__.py").write_text(PLUGIN)
    for name, flags in FLAGS.items():
        arguments = f"--user-dir {path} {flags} --train-subset test --num-workers 0"
        train_run(DATA, path.parent / "runs" / name, arguments, epochs=2)
    yield path
    sys.modules.pop(path.name)
    registries = [value for name, value in vars(models).items() if name.endswith("_REGISTRY")]
    for registry in *registries, tasks.TASK_REGISTRY, criterions.CRITERION_REGISTRY:
        for name in [name for name in registry if name.startswith("report_")]:
            del registry[name]


def test_report_scores_plugin_runs_and_tracks_their_code(report, user_dir, monkeypatch):
    monkeypatch.setattr("fairseq_ext.report.figures.MAX_PANELS", 1)
    arguments = user_dir.parent / "runs", f"--user-dir={user_dir}", "--beam=1"
    assert report(*arguments)["Scores"].keys() == FLAGS.keys()
    assert "No map" not in Path("report/report.html").read_text()

    monkeypatch.setattr("fairseq_ext.report.examples.plot_attention_maps", lambda comparison: [])
    (user_dir / "layers.py").write_text("SCALE = 2\n")
    report(*arguments)
    assert len(list(Path("report/translations").iterdir())) == 2 * len(FLAGS)


@pytest.mark.parametrize("name", FLAGS)
def test_plugin_model_exports_and_has_heads(user_dir, tmp_path, capsys, name):
    run = user_dir.parent / "runs" / name
    model = tmp_path / "model"
    assert (
        main(["export", str(DATA), f"--path={run}", "--average-last=2", f"--destdir={model}"]) == 0
    )
    assert user_dir.name.encode() not in (model / "model.pt").read_bytes()
    translator = Translator.load(model)
    exported = translator.models[0]
    if name == "own":
        assert (exported.gate, translator.task.cfg.noise_model) == (("sigmoid", 1), "uniform")
    first, second = (Translator.load(DATA, run / f"checkpoint{n}.pt").models[0] for n in (1, 2))
    for key, weight in exported.named_parameters():
        expected = (first.get_parameter(key) + second.get_parameter(key)) / 2
        torch.testing.assert_close(weight, expected)

    capsys.readouterr()
    assert main(["heads", str(model), f"--input={DATA / 'test.en'}", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["study"]["heads"]) == 2

    status = main(["export", str(model), "--format=ctranslate2", f"--destdir={tmp_path / 'ct2'}"])
    (line,) = capsys.readouterr().err.splitlines()
    assert status == (name != "preset")
    assert name == "preset" or "cannot express this model" in line
