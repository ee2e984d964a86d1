import random
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from fairseq import checkpoint_utils, models
from fairseq.dataclass import FairseqDataclass
from fairseq.models.transformer import TransformerConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

import fairseq_ext
from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.config.hydra_loader import format_job_name, quote_override
from fairseq_ext.config.schema import complete_config
from fairseq_ext.errors import UserError
from fairseq_ext.patches.hydra_configs import keep_extra_model_options
from fairseq_ext.patches.patching import unpatched
from fairseq_ext.training import entry_point
from tests import tiny
from tests.harness import MODEL, measure_weight_distance, read_update_count

CONFIGS = Path(fairseq_ext.__file__).with_name("configs")
TINY = [
    "--config-name=quickstart",
    *(f"model.{key}={value}" for key, value in MODEL.items()),
    *["optimization.max_update=2", "lr_scheduler.warmup_updates=1"],
]


def compose_config(command, *arguments, **options):
    run = command("hydra-train", "--cfg=job", *arguments, **options).assert_success()
    return OmegaConf.create(run.output)


# `auto` needs data, and has tests of its own.
@pytest.mark.parametrize("name", sorted({path.stem for path in CONFIGS.glob("*.yaml")} - {"auto"}))
def test_packaged_config_composes(command, name):
    cfg = compose_config(command, f"--config-name={name}")
    assert cfg.common.user_dir == "fairseq_ext"
    assert cfg.model._name in models.ARCH_MODEL_REGISTRY


def test_checkout_config_dir_matches_packaged(command):
    flags = ["--config-name=transformer_quick"]
    cfg = compose_config(command, *flags, "--config-dir=configs", cwd=CONFIGS.parent)
    assert cfg == compose_config(command, *flags)
    assert (cfg.model.decoder_embed_dim, cfg.checkpoint.keep_last_epochs) == (128, 5)


def test_user_configs_take_precedence(command, tmp_path):
    (tmp_path / "transformer.yaml").write_text(
        "defaults: [base, _self_]\nmodel: {encoder: {layers: 1, ffn_embed_dim: 9}}"
    )
    flags = ["--config-name=transformer", "--config-dir=.", "model.encoder_ffn_embed_dim=7"]
    model = compose_config(command, *flags, cwd=tmp_path).model
    assert (model.encoder_layers, model.encoder_ffn_embed_dim, model.decoder_layers) == (1, 7, 4)


def test_overrides_need_no_plus(command):
    cfg = compose_config(
        command,
        "--config-name=transformer",
        *["model=transformer_iwslt_de_en", "model.encoder.layers=1", "+model.dropout=0.3"],
        *["criterion=cross_entropy", "lr_scheduler=fixed", "+dataset.max_tokens=99"],
        *["optimization.lr=0.5", "task.max_source_positions=2000"],
    )
    model = TransformerConfig.from_namespace(cfg.model)
    assert (model.encoder.layers, model.encoder.attention_heads, model.dropout) == (1, 4, 0.3)
    assert (cfg.optimization.lr, cfg.dataset.max_tokens) == ([0.5], 99)
    assert (cfg.criterion._name, cfg.lr_scheduler._name) == ("cross_entropy", "fixed")
    assert model.max_source_positions == 2000


def test_fairseq_ignores_unknown_key_and_drops_preset():
    cfg = OmegaConf.create({"encoder": {"layers": 1}, "dropot": 0.3})
    models.ARCH_CONFIG_REGISTRY["transformer_iwslt_de_en"](cfg)
    model = TransformerConfig.from_namespace(cfg)
    assert (model.encoder.attention_heads, model.dropout) == (8, 0.1)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("model.dropot=0", "unknown key model.dropot; did you mean model.dropout?"),
        ("+model.encoder.layer=1", "did you mean model.encoder_layers?"),
        ("+dataset.max_token=9", "did you mean dataset.max_tokens?"),
        ("model=transformer_smal", "did you mean transformer_small?"),
        ("--config-name=transformr", "did you mean transformer?"),
        ("common.seed=2", "no data directory"),
    ],
)
def test_user_error_is_one_line(command, argument, message):
    assert message in command("hydra-train", "--config-name=quickstart", argument).get_error_line()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimisation": {"lr": [1]}}, "did you mean optimization?"),
        ({"optimization": {"max_tokens": 9}}, "did you mean dataset.max_tokens?"),
        ({"seed": 3}, "did you mean common.seed?"),
        ({"task": {"_name": "translation", "eval_blue": True}}, "did you mean task.eval_bleu?"),
        ({"optimizer": {"_name": "sgd", "momentun": 1}}, "did you mean optimizer.momentum?"),
        ({"criterion": {"_name": "cros_entropy"}}, "did you mean cross_entropy?"),
        ({"dataset": {"max_tokens": "many"}}, "dataset.max_tokens: Value 'many'"),
        ({"model": {"_name": "transformer", "encoder_layers": "two"}}, "must be an integer"),
        ({"model": {"_name": "transformer", "factor_combine": "add"}}, "choose from concat, sum"),
        ({"model": {"_name": "pretrained", "encoder_layers": 1}}, "taken from the checkpoint"),
    ],
)
def test_every_section_is_validated(config, message):
    with pytest.raises(UserError) as error:
        complete_config(config)
    assert message in str(error.value)


def test_values_are_converted():
    config = complete_config(
        {
            "model": {"_name": "transformer", "encoder_normalize_before": "no", "dropout": "0.5"},
            "criterion": {"_name": "decayed_cross_entropy", "decay_factor": ".inf"},
        }
    )
    assert (config["model"]["encoder_normalize_before"], config["model"]["dropout"]) == (False, 0.5)
    assert config["criterion"]["decay_factor"] == float("inf")
    model = complete_config({"model": {"_name": "transformer_lm_gpt"}})["model"]
    assert model["decoder_embed_dim"] == 768


@pytest.mark.parametrize("arch", ["gru_attention", "fconv"])
def test_model_positions_default_to_task(arch):
    task = {"_name": "translation", "max_source_positions": 7, "max_target_positions": 8}
    model = {"_name": arch, "max_target_positions": 9}
    model = complete_config({"task": task, "model": model})["model"]
    assert (model["max_source_positions"], model["max_target_positions"]) == (7, 9)


def build_model(arch, task, **keys):
    config = complete_config({"model": {"_name": arch, **keys}, "task": task})
    task = tiny.build_task()
    task.dictionary = task.output_dictionary = task.target_dictionary
    return models.build_model(OmegaConf.create(config).model, task)


def test_language_model_gets_foreign_keys():
    task = {"_name": "language_modeling", "tokens_per_sample": 7}
    model = build_model("lightconv_lm", task, decoder_embed_dim=8, decoder_ffn_embed_dim=8)
    assert model.max_positions() == 7
    model = complete_config({"model": "fconv_lm", "task": task})
    assert model["model"]["tokens_per_sample"] == 7


@pytest.mark.parametrize("arch", ["levenshtein_transformer", "nacrf_transformer"])
def test_nat_model_builds_from_config(arch):
    assert len(build_model(arch, "translation_lev", **MODEL).encoder.layers) == 1
    with unpatched(keep_extra_model_options), pytest.raises(AttributeError):
        build_model(arch, "translation_lev", **MODEL)


def test_fairseq_lstm_trains_and_loads(command, data, tmp_path):
    sizes = "encoder_embed_dim", "decoder_embed_dim", "decoder_out_embed_dim"
    flags = ["model=lstm", *(f"model.{size}=8" for size in sizes), "optimization.max_update=1"]
    flags += [f"task.data={data}", f"checkpoint.save_dir={tmp_path}"]
    command("hydra-train", "--config-name=transformer_quick", *flags).assert_success()
    (model,), cfg = checkpoint_utils.load_model_ensemble([str(tmp_path / "checkpoint_last.pt")])
    assert (model.decoder.hidden_size, cfg.model.criterion) == (8, "label_smoothed_cross_entropy")
    complete_config(yaml.safe_load((tmp_path / "train.yaml").read_text()))


def test_preset_precedence_with_dataclass(monkeypatch):
    @dataclass
    class Config(FairseqDataclass):
        width: int = 1
        depth: int = 1
        heads: int = 1

    def preset(args):
        args.width, args.depth = getattr(args, "width", 3), getattr(args, "depth", 3)

    monkeypatch.setitem(models.MODEL_DATACLASS_REGISTRY, "toy", Config)
    monkeypatch.setitem(models.ARCH_MODEL_REGISTRY, "toy_big", object)
    monkeypatch.setitem(models.ARCH_MODEL_NAME_REGISTRY, "toy_big", "toy")
    monkeypatch.setitem(models.ARCH_CONFIG_REGISTRY, "toy_big", preset)
    model = complete_config({"model": {"_name": "toy_big", "depth": 5}})["model"]
    assert model == {"_name": "toy_big", "width": 3, "depth": 5, "heads": 1}
    with pytest.raises(UserError, match=r"did you mean model\.width"):
        complete_config({"model": {"_name": "toy_big", "widht": 5}})


def test_run_writes_only_save_dir(command, data, tmp_path):
    (tmp_path / "toy").symlink_to(data)
    run = command("hydra-train", *TINY, "task.data=toy", cwd=tmp_path).assert_success()
    assert {path.name for path in tmp_path.iterdir()} == {"toy", "runs"}
    save_dir = tmp_path / "runs/quickstart"
    assert "| bleu " in (save_dir / "train.log").read_text()
    assert "Warning" not in run.output
    assert yaml.safe_load((save_dir / "train.yaml").read_text())["model"]["decoder_embed_dim"] == 16
    path = str(save_dir / "checkpoint_best.pt")
    (model,), _ = checkpoint_utils.load_model_ensemble([path], {"data": str(data)})
    assert len(model.encoder.layers) == 1


def test_train_yaml_repeats_run(command, trained, tmp_path):
    flags = [f"--config-dir={trained.parent}", "--config-name=train"]
    command("hydra-train", *flags, f"checkpoint.save_dir={tmp_path}").assert_success()
    assert measure_weight_distance(tmp_path / trained.name, trained) == 0


def test_unrelated_run_is_unchanged(tmp_path):
    # Its files have the names of ours, and it relies on fairseq's own groups.
    (tmp_path / "transformer.yaml").write_text("defaults: [_self_, base, {task: translation}]")
    (tmp_path / "base.yaml").write_text("# user_dir: fairseq_ext\ncommon: {seed: 7}")
    script = (
        "import sys; from fairseq_cli.hydra_train import cli_main; cli_main(); "
        "assert 'fairseq_ext' not in sys.modules; "
        "assert 'hydra_plugins.fairseq_ext_configs' in sys.modules"
    )
    flags = ["--config-dir=.", "--config-name=transformer", "--cfg=job"]
    run = subprocess.run(
        [sys.executable, "-c", script, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "tensorboardX" not in run.stderr and "version_base" not in run.stderr
    cfg = yaml.safe_load(run.stdout)
    assert (cfg["common"]["seed"], cfg["task"]["eval_bleu"]) == (7, False)


def run_sweep(command, data, directory, *flags, rates=("0.02", "1e-09"), **options):
    """Two jobs, of which the second learns nothing and so scores worse."""
    flags = [*flags, f"task.data={data}", "checkpoint.save_dir=sweep", "checkpoint.patience=3"]
    flags.append(f"optimization.lr=choice({','.join(rates)})")
    command("hydra-train", "--multirun", *TINY, *flags, cwd=directory, **options).assert_success()
    return [directory / "sweep" / f"optimization.lr={rate}" for rate in rates]


@pytest.fixture(scope="module")
def jobs(command, data, tmp_path_factory):
    return run_sweep(command, data, tmp_path_factory.mktemp("sweep"))


def test_sweep_isolates_jobs(jobs):
    states = [read_checkpoint(job / "checkpoint_best.pt")["extra_state"] for job in jobs]
    assert states[0]["best"] < states[1]["best"] == states[1]["val_loss"]
    assert [state["patience"]["num_runs"] for state in states] == [0, 0]
    assert [(job / "train.log").read_text().count("done training") for job in jobs] == [1, 1]


def test_fairseq_leaks_best_score_between_jobs(command, data, tmp_path):
    jobs = run_sweep(command, data, tmp_path, without=[entry_point.call_main])
    assert [(job / "checkpoint_best.pt").exists() for job in jobs] == [True, False]


def test_sweep_reuses_earlier_jobs(command, data, tmp_path):
    def run(*swept):
        flags = [*TINY, f"task.data={data}", "task.eval_bleu=false"]
        command("hydra-train", "--multirun", *flags, *swept, cwd=tmp_path).assert_success()
        save_dir = tmp_path / "runs/quickstart"
        paths = save_dir.rglob("checkpoint_last.pt")
        return {str(path.parent.relative_to(save_dir)): read_update_count(path) for path in paths}

    run("common.seed=1")
    assert run("common.seed=1,2", "optimization.max_update=3") == {".": 3, "common.seed=2": 3}
    assert run("common.seed=2", "optimization.max_update=3,4") == {
        ".": 3,
        "common.seed=2": 3,
        "optimization.max_update=4": 4,
    }


def test_job_names_are_safe_and_distinct():
    names = {
        format_job_name(["a=1", "task.data=x,y"], ["a=1", f"task.data={value}"])
        for value in ("x/y", "x:y", "x_y", "../" * 200)
    }
    assert len(names) == 4
    assert all(len(name) < 200 and not {"/", ":"} & set(name) for name in names)


def test_submitit_launcher_matches_basic(command, data, jobs, tmp_path):
    pytest.importorskip("submitit")
    (job,) = run_sweep(command, data, tmp_path, "hydra/launcher=slurm_local", rates=["0.02"])
    assert measure_weight_distance(job / "checkpoint_best.pt", jobs[0] / "checkpoint_best.pt") == 0
    assert (job / "train.log").read_text().count("done training") == 1


@pytest.mark.parametrize("launcher", ["parallel", "slurm"])
def test_other_launchers_compose(command, launcher):
    pytest.importorskip("submitit")
    flags = ["--config-name=transformer", f"hydra/launcher={launcher}", "--cfg=hydra"]
    assert "hydra_plugins.hydra_" in compose_config(command, *flags).hydra.launcher._target_


@pytest.mark.parametrize(
    ("override", "is_multirun", "expected"),
    [
        ("task.data=données", False, "task.data='données'"),
        ("task.data=données,autres", True, "task.data='données','autres'"),
        ("task.source_lang=kʼiche", False, "task.source_lang='kʼiche'"),
        ("dataset.valid_subset=valid,valid1", False, "dataset.valid_subset='valid,valid1'"),
        ("checkpoint.restore_file=a=1,b=2/c.pt", True, "checkpoint.restore_file='a=1,b=2/c.pt'"),
        ("checkpoint.save_dir=2027_01_09", False, "checkpoint.save_dir='2027_01_09'"),
        ("task.data=1.10,b", True, "task.data='1.10','b'"),
        ("task.data=a,b", True, None),
        ("task.data=choice(a,b)", True, None),
        ("task.data='a,b'", False, None),
        (r"task.data=a\,b", False, None),
        ("task.target_lm=null", False, None),
        ("checkpoint.save_dir=runs/${common.seed}", False, None),
        ("model.dropout=0.1,0.3", False, None),
        ("~task.data", False, None),
    ],
)
def test_only_paths_and_non_ascii_text_are_quoted(override, is_multirun, expected):
    assert quote_override(override, is_multirun) == (expected or override)


def test_random_paths_survive_the_override_parser():
    rng = random.Random(0)
    parser = OverridesParser.create()
    for _ in range(100):
        path = f"a{''.join(rng.choices('''é中,:='"()[] #&b/''', k=5))}z"
        override = quote_override(f"task.data={path}", is_multirun=False)
        assert parser.parse_override(override).value() == path


@pytest.mark.parametrize("mode", [[], ["--multirun"]], ids=["run", "multirun"])
def test_hydra_accepts_unquoted_paths(command, data, tmp_path, mode):
    shutil.copytree(data, tmp_path / "données,12:30")
    save_dir = "l'été 12:30, a=1 (données)"
    overrides = ["task.data=données,12:30", f"checkpoint.save_dir={save_dir}"]
    command("hydra-train", *mode, *TINY, *overrides, cwd=tmp_path).assert_success()
    assert read_update_count(tmp_path / save_dir / "checkpoint_last.pt") == 2
