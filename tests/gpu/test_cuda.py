"""CUDA results must match the CPU's. Run these with `pytest --gpu`."""

import copy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from fairseq import utils
from fairseq.criterions import CRITERION_REGISTRY

from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.search.options import SearchOptions
from tests import tiny
from tests.models import rnn_helpers
from tests.search import helpers

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and --gpu")

STORED = Path(__file__).parents[1] / "stored/v1"
CONFIGS = Path(__file__).parents[2] / "configs"
MODELS = {"transformer": "", "reconstructor": "lstm_reconstructor", **rnn_helpers.VARIANTS}
CRITERIA = {
    "label_smoothed_cross_entropy": {},
    "decayed_cross_entropy": {"decay_factor": 2},
    "label_smoothed_cross_entropy_with_rdrop": {"rdrop_alpha": 1},
}
SOURCES = [source.tolist() for source in helpers.SOURCES]
STRATEGIES = [
    {"beam": 1},
    {"nbest": 5, "no_repeat_ngram_size": 2},
    {"sampling": True, "nbest": 3},
    {"sampling": True, "sampling_topp": 0.8, "nbest": 3},
    {"sampling": True, "sampling_topk": 4, "nbest": 3, "distinct": True},
    {"sampling_heads": True, "nbest": 3},
    {"attention_noise": 0.5, "nbest": 3},
    {"diverse_beam_groups": 2, "beam": 4, "nbest": 4},
    {"diversity_rate": 0.5, "nbest": 3},
    {"diverse_mbr": True, "nbest": 3},
]


def build_model(name):
    return rnn_helpers.build_from_flags(MODELS[name]) if MODELS[name] else helpers.build_model()


def decode(model, **options):
    searcher = ModelSearcher([model], lambda tokens: " ".join(map(str, tokens)))
    actual = searcher(SOURCES, SearchOptions(**{"max_len_b": 12, **options}))
    return [[hypothesis.tokens for hypothesis in nbest] for nbest in actual]


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("name", MODELS)
def test_gradients_match_cpu(name, criterion):
    model = build_model(name)
    loss = CRITERION_REGISTRY[criterion](tiny.build_task(), False, 0.1, **CRITERIA[criterion])
    expected = rnn_helpers.compute_gradients(loss(model, tiny.build_batch())[0], model)
    model, sample = model.cuda(), utils.move_to_cuda(tiny.build_batch())
    for bf16, tolerance in (False, 1e-4), (True, 0.1):
        with torch.autocast("cuda", torch.bfloat16, bf16):
            total = loss(model, sample)[0]
        actual = rnn_helpers.compute_gradients(total, model).cpu()
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("options", STRATEGIES, ids=str)
def test_strategies_match_cpu(options):
    model = helpers.build_model()
    assert decode(copy.deepcopy(model).cuda(), **options) == decode(model, **options)


@pytest.mark.parametrize("name", MODELS)
def test_architectures_match_cpu(name):
    model = build_model(name)
    assert decode(copy.deepcopy(model).cuda()) == decode(model)


@pytest.mark.parametrize("options", [{}, {"sampling": True}, {"sampling_heads": True}], ids=str)
def test_step_does_not_synchronize(options, monkeypatch):
    monkeypatch.setattr("fairseq_ext.search.beam_search._SYNC_INTERVAL", 100)
    monkeypatch.setattr("fairseq_ext.search.beam_search._collect_finished", lambda *_: None)
    monkeypatch.setattr("fairseq_ext.search.searcher.any", lambda _: True, raising=False)
    searcher = ModelSearcher([helpers.build_model().cuda()], str)
    syncs = []
    source = searcher.pad_rows(SOURCES)
    for steps in 5, 5, 15:
        search = SearchOptions(min_len=steps, max_len_b=steps, **options)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            searcher.search_batch(source, searcher.build_strategy(search), search)
            torch.cuda.set_sync_debug_mode("default")
        syncs.append([(Path(warning.filename).name, warning.lineno) for warning in caught])
    assert syncs[2] == syncs[1]


def test_torchrun_trains_validates_and_resumes(tmp_path):
    data = STORED / "factored"
    command = [
        *[sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=gpu"],
        *["-m", "fairseq_cli.hydra_train", "--config-name=quickstart", "common.bf16=true"],
        *[f"task.data={data}", f"checkpoint.save_dir={tmp_path}"],
    ]
    for updates in 3, 6:
        subprocess.run([*command, f"optimization.max_update={updates}"], check=True)
    path = tmp_path / "checkpoint_last.pt"
    assert read_checkpoint(path)["optimizer_history"][-1]["num_updates"] == 6
    log = (tmp_path / "train.log").read_text()
    assert "bleu" in log and "@ 3 updates)" in log


@pytest.mark.parametrize("config", sorted(path.stem for path in CONFIGS.glob("*.yaml")))
def test_packaged_config_trains(config, tmp_path):
    runs = STORED / "runs"
    overrides = {
        "task.data": runs / ("data/mono.en" if config == "language_model" else "data"),
        "checkpoint.save_dir": tmp_path,
        "optimization.max_update": 6,
    }
    if config in ("adversarial", "dual", "dual_gan", "finetune", "minimum_risk"):
        overrides["checkpoint.finetune_from_model"] = runs / "forward/checkpoint_last.pt"
    if config.startswith("dual"):
        models = {"reverse_model": "reverse", "source_lm": "lm.en", "target_lm": "lm.de"}
        overrides |= {f"task.{k}": runs / run / "checkpoint_last.pt" for k, run in models.items()}
    command = [sys.executable, "-m", "fairseq_cli.hydra_train", f"--config-name={config}"]
    subprocess.run([*command, *(f"{key}={value}" for key, value in overrides.items())], check=True)
    checkpoint = read_checkpoint(tmp_path / "checkpoint_last.pt")
    assert checkpoint["optimizer_history"][-1]["num_updates"] == 6
    assert all(weight.isfinite().all() for weight in checkpoint["model"].values())
