"""A user's criterion, architecture and task under Hydra."""

import pytest
import yaml
from fairseq.models.transformer import TransformerConfig
from omegaconf import OmegaConf

from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.patches.hydra_configs import keep_extra_model_options
from fairseq_ext.patches.patching import unpatched
from tests.harness import FLAGS, measure_weight_distance

# It does not import fairseq_ext. Its criterion has a dataclass, which a launcher would pickle.
PLUGIN = """
from dataclasses import dataclass
from fairseq.criterions import cross_entropy, register_criterion
from fairseq.models import register_model_architecture, transformer
from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY, register_task

@dataclass
class ScaledConfig(cross_entropy.CrossEntropyCriterionConfig):
    loss_scale_factor: float = 1.0

@register_criterion("scaled", dataclass=ScaledConfig)
class ScaledCriterion(cross_entropy.CrossEntropyCriterion):
    def __init__(self, task, sentence_avg, loss_scale_factor):
        super().__init__(task, sentence_avg)
        self.factor = loss_scale_factor

    def compute_loss(self, *args, **kwargs):
        loss, _ = super().compute_loss(*args, **kwargs)
        return loss * self.factor, loss

@register_task("my_task", dataclass=TASK_DATACLASS_REGISTRY["translation"])
class MyTask(TASK_REGISTRY["translation"]):
    pass

@register_model_architecture("transformer", "my_arch")
def my_arch(args):
    args.encoder_layers = args.decoder_layers = 1
    args.encoder_embed_dim = args.encoder_ffn_embed_dim = 16
    transformer.base_architecture(args)
"""
OVERRIDES = [
    *["--config-name=base", "task=my_task", "model=my_arch", "criterion=scaled"],
    *["optimization.max_update=1", "dataset.disable_validation=true"],
]


@pytest.fixture
def user_dir(tmp_path):
    (tmp_path / "src/my_plugin").mkdir(parents=True)
    (tmp_path / "src/my_plugin/__init__.py").write_text(PLUGIN)
    return tmp_path / "src/my_plugin"


def test_plugin_trains_and_repeats_from_train_yaml(command, data, user_dir, tmp_path):
    flags = [*OVERRIDES, f"task.data={data}", "common.user_dir=src/my_plugin"]
    command("hydra-train", *flags, "checkpoint.save_dir=first", cwd=tmp_path).assert_success()
    first = tmp_path / "first/checkpoint_last.pt"
    assert read_checkpoint(first)["optimizer_history"][-1]["criterion_name"] == "ScaledCriterion"

    flags = [f"--config-dir={first.parent}", "--config-name=train"]
    command("hydra-train", *flags, f"checkpoint.save_dir={tmp_path}/second").assert_success()
    assert measure_weight_distance(tmp_path / "second/checkpoint_last.pt", first) == 0


def test_fairseq_train_records_user_dir(command, data, user_dir, tmp_path):
    flags = [*FLAGS, f"--user-dir={user_dir}", "--criterion=scaled", "--max-update=1"]
    command("train", data, *flags, f"--save-dir={tmp_path}/first").assert_success()
    flags = [f"--config-dir={tmp_path}/first", "--config-name=train"]
    command("hydra-train", *flags, f"checkpoint.save_dir={tmp_path}/second").assert_success()
    assert (
        measure_weight_distance(
            *(tmp_path / name / "checkpoint_last.pt" for name in ("first", "second"))
        )
        == 0
    )


@pytest.mark.parametrize("launcher", ["parallel", "slurm_local"])
def test_plugin_runs_in_launcher_workers(command, data, user_dir, tmp_path, launcher):
    pytest.importorskip("submitit")
    flags = [*OVERRIDES, f"task.data={data}", f"common.user_dir={user_dir}"]
    flags += [f"hydra/launcher={launcher}", "criterion.loss_scale_factor=choice(2)"]
    command("hydra-train", "-m", *flags, "checkpoint.save_dir=sweep", cwd=tmp_path).assert_success()
    state = read_checkpoint(tmp_path / "sweep/criterion.loss_scale_factor=2/checkpoint_last.pt")
    assert state["optimizer_history"][-1]["criterion_name"] == "ScaledCriterion"


@pytest.mark.parametrize(
    ("defaults", "value", "header"),
    [
        ("[base, _self_, {override criterion: scaled}]", "${hydra:runtime.cwd}/src/my_plugin", ""),
        ("[{criterion: scaled}, _self_]", "src/my_plugin", "import fairseq_ext"),
    ],
)
def test_config_file_sets_user_dir(command, user_dir, tmp_path, defaults, value, header):
    (user_dir / "__init__.py").write_text(header + PLUGIN)
    (tmp_path / "mine.yaml").write_text(f"defaults: {defaults}\ncommon:\n  user_dir: {value}")
    run = command("hydra-train", "--config-dir=.", "--config-name=mine", "--cfg=job", cwd=tmp_path)
    assert yaml.safe_load(run.assert_success().output)["criterion"]["loss_scale_factor"] == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("criterion=mine", "unknown criterion mine (for a plugin, set common.user_dir=DIR)"),
        ("common.user_dir=missing", "missing must be a directory"),
    ],
)
def test_missing_plugin_is_one_line(command, override, message):
    assert message in command("hydra-train", "--config-name=base", override).get_error_line()


def test_transformer_subclass_keeps_its_options_under_hydra():
    cfg = OmegaConf.create({"encoder_layers": 3, "encoder_gain": 2.0, "my_flag": True})
    config = TransformerConfig.from_namespace(cfg)
    assert (config.encoder.layers, config.encoder_gain, config.my_flag) == (3, 2.0, True)
    with unpatched(keep_extra_model_options):
        assert not hasattr(TransformerConfig.from_namespace(cfg), "my_flag")
