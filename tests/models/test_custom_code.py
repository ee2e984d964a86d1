"""User code in a criterion, a model or a layer runs in training and in search."""

import logging
from pathlib import Path
from unittest import mock

import pytest
import torch
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.criterions import label_smoothed_cross_entropy as smoothed
from fairseq.modules import MultiheadAttention
from torch import nn

from fairseq_ext import Translator
from fairseq_ext.criterions import cross_entropy
from fairseq_ext.errors import UserError
from fairseq_ext.models.rnn.layers import Projection
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.rl.policy import compute_log_probability
from fairseq_ext.search.options import SearchOptions
from tests import tiny
from tests.models import rnn_helpers
from tests.search import helpers

CRITERIA = {
    "cross_entropy": {},
    "label_smoothed_cross_entropy": {"label_smoothing": 0.1},
    "decayed_cross_entropy": {"label_smoothing": 0.1, "decay_factor": 2},
    "label_smoothed_cross_entropy_with_rdrop": {"label_smoothing": 0.1, "rdrop_alpha": 1},
}
STORED = Path(__file__).parents[1] / "stored/v1"
SOURCES = [source.tolist() for source in helpers.SOURCES]


def compute_loss(model, criterion_type=CRITERION_REGISTRY["cross_entropy"], **options):
    return criterion_type(tiny.build_task(), False, **options)(model, tiny.build_batch())[0]


@pytest.mark.parametrize("architecture", ["transformer", "lstm_reconstructor"])
@pytest.mark.parametrize("name", CRITERIA)
def test_overridden_compute_loss_changes_the_loss(name, architecture):
    class Shifted(CRITERION_REGISTRY[name]):
        def compute_loss(self, *args, **kwargs):
            loss, *others = super().compute_loss(*args, **kwargs)
            return loss + 1000, *others

    is_transformer = architecture == "transformer"
    model = (
        tiny.build_transformer() if is_transformer else rnn_helpers.build_from_flags(architecture)
    )
    expected = compute_loss(model, CRITERION_REGISTRY[name], **CRITERIA[name]) + 1000
    torch.testing.assert_close(compute_loss(model, Shifted, **CRITERIA[name]), expected)


def test_assigned_criterion_method_runs_and_logs_once(caplog):
    cross_entropy._log_fallback.cache_clear()
    criterion = CRITERION_REGISTRY["cross_entropy"](tiny.build_task(), False)
    criterion.compute_loss = lambda *args, **kwargs: (torch.tensor(7.0), None)
    with caplog.at_level(logging.INFO):
        losses = [criterion(tiny.build_transformer(), tiny.build_batch())[0] for _ in range(2)]
    assert losses == [7, 7]
    assert len(caplog.messages) == 1 and "CrossEntropyCriterion.compute_loss" in caplog.text


def negate_output(module, inputs, output):
    return -output


def subclass_model(model, monkeypatch):
    class Sharpened(type(model)):
        def get_normalized_probs(self, net_output, log_probs, sample=None):
            return (net_output[0] * 3).log_softmax(-1)

    model.__class__ = Sharpened


def wrap_output_projection(model, monkeypatch):
    model.decoder.output_projection = nn.Sequential(model.decoder.output_projection, nn.Tanh())


def add_output_bias(model, monkeypatch):
    model.decoder.output_projection.bias = nn.Parameter(torch.linspace(-3, 3, 37))


def hook_output_projection(model, monkeypatch):
    model.decoder.output_projection.register_forward_hook(negate_output)


def replace_instance_method(model, monkeypatch):
    model.decoder.output_layer = lambda x: -model.decoder.output_projection(x)


def replace_class_method(model, monkeypatch):
    def output_layer(decoder, features):
        return -decoder.output_projection(features)

    monkeypatch.setattr(type(model.decoder), "output_layer", output_layer)


def subclass_attention(model, monkeypatch):
    class Negated(MultiheadAttention):
        def forward(self, *args, **kwargs):
            output, weights = super().forward(*args, **kwargs)
            return -output, weights

    model.decoder.layers[1].encoder_attn.__class__ = Negated


def change_one_activation(model, monkeypatch):
    model.decoder.layers[1].activation_fn = torch.tanh


def hook_feed_forward(model, monkeypatch):
    model.encoder.layers[0].fc2.register_forward_hook(negate_output)


def add_final_norm(model, monkeypatch):
    model.decoder.layer_norm = nn.LayerNorm(24).eval()


def add_feed_forward_norm(model, monkeypatch):
    model.decoder.layers[1].ffn_layernorm = nn.LayerNorm(40).eval()


def remove_norm_weights(model, monkeypatch):
    model.decoder.layers[0].final_layer_norm = nn.LayerNorm(24, elementwise_affine=False).eval()


def remove_cross_attention(model, monkeypatch):
    model.decoder.layers[1].encoder_attn = None


def replace_with_decorated_method(model, monkeypatch):
    @torch.no_grad()
    def output_layer(decoder, features):
        return -decoder.output_projection(features)

    monkeypatch.setattr(type(model.decoder), "output_layer", output_layer)


def edit_weight_in_place(model, monkeypatch):
    model.decoder.layers[0].encoder_attn.v_proj.weight.zero_()


def hook_projection(model, monkeypatch):
    model.decoder.mix.register_forward_hook(negate_output)


def subclass_projection(model, monkeypatch):
    class Negated(Projection):
        def forward(self, x):
            return -super().forward(x)

    model.decoder.mix.__class__ = Negated


def hook_cell(model, monkeypatch):
    model.encoder.layers[0][0].register_forward_hook(lambda _, __, state: (-state[0],))


def hook_dropout(model, monkeypatch):
    model.decoder.dropout_out.register_forward_hook(negate_output)


SHARED_EDITS = [
    subclass_model,
    wrap_output_projection,
    add_output_bias,
    hook_output_projection,
    replace_instance_method,
    replace_class_method,
]
EDITS = {
    "transformer": [
        *SHARED_EDITS,
        subclass_attention,
        change_one_activation,
        hook_feed_forward,
        add_final_norm,
        add_feed_forward_norm,
        remove_norm_weights,
        remove_cross_attention,
        replace_with_decorated_method,
        edit_weight_in_place,
    ],
    "gru_attention": [*SHARED_EDITS, hook_projection, subclass_projection, hook_cell, hook_dropout],
}


@pytest.mark.parametrize(
    ("architecture", "edit_model"), [(name, edit) for name in EDITS for edit in EDITS[name]]
)
@torch.no_grad()
def test_model_edit_changes_training_and_search(architecture, edit_model, monkeypatch):
    is_transformer = architecture == "transformer"
    model = helpers.build_model() if is_transformer else rnn_helpers.build_from_flags(architecture)
    searcher, options = ModelSearcher([model], str), SearchOptions(beam=2, max_len_b=4)
    sample, unedited_loss = tiny.build_batch(), compute_loss(model)
    assert model.find_unsupported_feature() is None
    edit_model(model, monkeypatch)

    log_probs = model.get_normalized_probs(model(**sample["net_input"]), log_probs=True)
    expected = nn.functional.nll_loss(
        log_probs.mT, sample["target"], ignore_index=tiny.PAD, reduction="sum"
    )
    assert abs(expected - unedited_loss) > 0.01
    torch.testing.assert_close(compute_loss(model), expected)
    torch.testing.assert_close(-compute_log_probability(model, sample).sum(), expected)

    scores = [hypotheses[0].score for hypotheses in searcher(SOURCES, options)]
    reference = helpers.generate_with_fairseq([model], beam_size=2, max_len_b=4)
    assert scores == pytest.approx([float(each[0]["score"]) for each in reference], abs=1e-4)


def test_backward_and_global_hooks_run():
    model, calls = tiny.build_transformer(), []
    with model.decoder.layers[0].fc1.register_full_backward_hook(lambda *_: calls.append("fc1")):
        compute_loss(model).backward()
    assert calls == ["fc1"] and model.find_unsupported_feature() is None
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        compute_loss(model)
    assert model.encoder.layers[1] in calls


def test_subclass_with_readout_keeps_fast_training():
    model = tiny.build_transformer()

    class Uniform(type(model)):
        def readout(self, *args):
            readout = super().readout(*args)
            return readout._replace(states=readout.states * 0)

    model.__class__ = Uniform
    assert compute_loss(model).item() == pytest.approx(37 * torch.tensor(37.0).log().item())
    assert model.find_unsupported_feature("build_incremental_decoder") == "the subclass Uniform"


@pytest.mark.parametrize(
    "edit_model",
    [
        lambda model: model.encoder.layers[0].eval(),
        lambda model: setattr(model.decoder.dropout_module, "p", 0.5),
        lambda model: setattr(model.eval().encoder.dropout_module, "apply_during_inference", True),
    ],
)
def test_edited_dropout_leaves_fast_path(edit_model):
    model = tiny.build_transformer(dropout=0.1).train()
    assert model.find_unsupported_feature() is None
    edit_model(model)
    assert model.find_unsupported_feature() == "layers with attributes of their own"


@pytest.mark.parametrize("name", CRITERIA)
@pytest.mark.parametrize("is_target_masked", [True, False])
def test_masked_token_gives_fairseq_loss(name, is_target_masked):
    class Reference(CRITERION_REGISTRY[name]):
        """A subclass runs on fairseq's code."""

    model, sample = tiny.build_transformer(), tiny.build_batch()
    tokens = sample["target"] if is_target_masked else sample["net_input"]["prev_output_tokens"]
    tokens[1, 3] = tiny.PAD
    actual, expected = (
        criterion_type(tiny.build_task(), False, **CRITERIA[name])(model, sample)[0]
        for criterion_type in (CRITERION_REGISTRY[name], Reference)
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("owner", "name", "result"),
    [
        (smoothed.LabelSmoothedCrossEntropyCriterion, "forward", (7, 1, {})),
        (smoothed, "label_smoothed_nll_loss", (torch.tensor(7), torch.tensor(0))),
    ],
)
def test_replaced_fairseq_function_runs(monkeypatch, owner, name, result):
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: result)
    criterion_type = CRITERION_REGISTRY["label_smoothed_cross_entropy"]
    assert compute_loss(tiny.build_transformer(), criterion_type, label_smoothing=0.1) == 7


def test_hook_on_reconstructor_projection_is_rejected():
    model = rnn_helpers.build_from_flags("lstm_reconstructor")
    model.reconstructor.output_projection.register_forward_hook(negate_output)
    with pytest.raises(UserError, match="cannot have a hook"):
        compute_loss(model)


def test_translator_calls_replaced_task_method():
    translator = Translator.load(STORED / "plain", STORED / "transformer.pt")
    translator.task.inference_step = mock.Mock(wraps=translator.task.inference_step)
    assert translator.translate("One two.") == "Eins zwei."
    translator.task.inference_step.assert_called_once()
