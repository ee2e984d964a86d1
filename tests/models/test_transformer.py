import pytest
import torch
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss

from fairseq_ext.models.transformer import layers
from fairseq_ext.models.transformer import model as model_module
from fairseq_ext.ops.softmax import compute_cross_entropy
from tests import tiny
from tests.models.rnn_helpers import compute_gradients

VARIANTS = {
    "post-norm": {},
    "pre-norm, tied": {
        "encoder_normalize_before": True,
        "decoder_normalize_before": True,
        "share_all_embeddings": True,
    },
    "learned positions, gelu": {
        "encoder_learned_pos": True,
        "decoder_learned_pos": True,
        "activation_fn": "gelu",
        "layernorm_embedding": True,
        "no_scale_embedding": True,
    },
    "marian": {
        "encoder_learned_pos": True,
        "decoder_learned_pos": True,
        "share_all_embeddings": True,
        "activation_fn": "swish",
        "output_bias": True,
        "start_symbol": "<pad>",
    },
    "no positions, wide encoder": {
        "no_token_positional_embeddings": True,
        "encoder_embed_dim": 80,
        "encoder_normalize_before": True,
    },
}
each_variant = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


def compute_fairseq_loss(model, sample):
    log_probs = model(**sample["net_input"])[0].log_softmax(-1)
    return label_smoothed_nll_loss(log_probs, sample["target"], 0.1, ignore_index=tiny.PAD)[0]


def compute_fused_loss(model, sample):
    targets = sample["target"][sample["target"] != tiny.PAD]
    return compute_cross_entropy(model(**sample["net_input"], readout=True), targets, 0.1)[0]


@each_variant
@pytest.mark.parametrize("left_pad", [True, False])
def test_loss_and_gradients_match_fairseq(backend, options, left_pad):
    model, sample = tiny.build_transformer(**options).train(), tiny.build_batch(left_pad=left_pad)
    actual, expected = compute_fused_loss(model, sample), compute_fairseq_loss(model, sample)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        compute_gradients(actual, model), compute_gradients(expected, model), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("variant", ["post-norm", "pre-norm, tied", "marian"])
def test_large_model_paths_give_the_same_dense_gradients(variant, monkeypatch):
    model, sample = tiny.build_transformer(**VARIANTS[variant]).train(), tiny.build_batch()
    expected = compute_gradients(compute_fairseq_loss(model, sample), model)
    monkeypatch.setattr(model_module, "_MIN_SPARSE_TABLE_SIZE", 0)
    monkeypatch.setattr(layers, "_MIN_UNFUSED_WIDTH", 0)
    loss = compute_fused_loss(model, sample)
    for _ in range(3):  # No pass may modify the gradients that the fused loss has saved.
        loss.backward(retain_graph=True)
    actual = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    torch.testing.assert_close(actual / 3, expected, atol=1e-4, rtol=1e-4)

    model.zero_grad()
    model(**sample["net_input"], readout=True).states.sum().backward()
    assert not model.decoder.embed_tokens.weight.grad.is_sparse


def test_bfloat16_gradients_match_float32(backend):
    model, sample = tiny.build_transformer(**VARIANTS["pre-norm, tied"]).train(), tiny.build_batch()
    with torch.autocast("cpu", torch.bfloat16):
        bfloat16_loss = compute_fused_loss(model, sample)
    float32_loss = compute_fairseq_loss(model, sample)
    assert bfloat16_loss.item() == pytest.approx(float32_loss.item(), rel=5e-3)
    assert (
        torch.cosine_similarity(
            compute_gradients(bfloat16_loss, model), compute_gradients(float32_loss, model), dim=0
        )
        > 0.995
    )


def test_dropout_gradient_matches_finite_differences():
    rates = {"dropout": 0.2, "attention_dropout": 0.3, "activation_dropout": 0.1}
    model, sample = (
        tiny.build_transformer(activation_fn="gelu", **rates).train(),
        tiny.build_batch(),
    )
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    def compute_loss_at(vector):
        torch.nn.utils.vector_to_parameters(vector, model.parameters())
        torch.manual_seed(3)
        return compute_fused_loss(model, sample)

    gradient = compute_gradients(compute_loss_at(weights), model)
    perturbation = gradient / gradient.norm() * 2e-3
    slope = (
        compute_loss_at(weights + perturbation) - compute_loss_at(weights - perturbation)
    ) / 4e-3
    assert slope.item() == pytest.approx(gradient.norm().item(), rel=5e-3)
    assert compute_loss_at(weights) != compute_fused_loss(model.eval(), sample)


@each_variant
@torch.no_grad()
def test_incremental_steps_match_forward(backend, options):
    model, inputs = (
        tiny.build_transformer(**options),
        tiny.build_batch(target_lengths=[30] * 5)["net_input"],
    )
    logits, extra = model(**inputs)
    state = model.build_incremental_decoder().start(inputs["src_tokens"], 1, with_attention=True)
    for step, tokens in enumerate(inputs["prev_output_tokens"].T):
        output = state.step(torch.arange(5), tokens)
        torch.testing.assert_close(output.logits, logits[:, step], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(output.attention[1, :7], extra["attn"][0][1, step, -7:])


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, None),
        (VARIANTS["marian"], None),
        ({"decoder_layerdrop": 0.1}, "--decoder-layerdrop"),
        ({"scale_fc": True}, "NormFormer scaling"),
    ],
)
def test_unsupported_options_are_reported(options, name):
    assert tiny.build_transformer(**options).find_unsupported_feature() == name


def test_start_symbol_replaces_first_decoder_input():
    plain, model = tiny.build_transformer(), tiny.build_transformer(start_symbol="w5")
    model.load_state_dict(plain.state_dict())
    inputs = tiny.build_batch()["net_input"]
    actual = model(**inputs)[0]
    inputs["prev_output_tokens"][:, 0] = model.decoder.dictionary.index("w5")
    torch.testing.assert_close(actual, plain(**inputs)[0])


def test_fixed_positions_get_no_gradient():
    model = tiny.build_transformer(fixed_positions=True, **VARIANTS["marian"]).train()
    compute_fused_loss(model, tiny.build_batch()).backward()
    assert {name for name, weight in model.named_parameters() if weight.grad is None} == {
        "encoder.embed_positions.weight",
        "decoder.embed_positions.weight",
    }
