"""Each CPU kernel against plain torch, on sizes that are not whole vectors."""

import pytest
import torch
import torch.nn.functional as F

from fairseq_ext.kernels.dispatch import Operation
from fairseq_ext.ops import matmul, packed_linear
from fairseq_ext.ops.attention import VarlenPattern, attend_varlen
from fairseq_ext.ops.dropout_layer_norm import LayerNormWeights, add_layer_norm, dropout
from fairseq_ext.ops.packing import pack_tokens
from fairseq_ext.ops.softmax import Readout, compute_cross_entropy
from fairseq_ext.search.next_token import TokenDistribution

needs_avx2 = pytest.mark.skipif(
    not packed_linear.is_supported(torch.device("cpu")), reason="needs AVX2"
)


def randn(*shape):
    return torch.randn(*shape).requires_grad_()


def assert_same_gradients(actual, expected, inputs, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    direction = torch.randn_like(expected)
    grads = (torch.autograd.grad(tensor, inputs, direction) for tensor in (actual, expected))
    torch.testing.assert_close(*grads, atol=tolerance, rtol=tolerance)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def test_operation_selects_backend(backend):
    operation = Operation(lambda x: "torch")
    operation.register("cpu")(lambda x: "kernels")
    operation.register("cpu", available=False)(lambda x: "unavailable")
    operation.register("cuda")(lambda x: "cuda")
    assert operation(torch.zeros(1)) == backend
    assert operation(torch.zeros(1, dtype=torch.float64)) == "torch"


@pytest.mark.parametrize(("rows", "width", "out"), [(3, 21, 7), (150, 70, 130), (150, 130, 70)])
@pytest.mark.parametrize("relu", [False, True])
def test_linear_matches_torch(rows, width, out, relu):
    inputs = x, weight, bias = randn(rows, width), randn(out, width), randn(out)
    expected = F.linear(x, weight, bias).relu() if relu else F.linear(x, weight, bias)
    frozen = matmul.freeze_linear(weight, bias, relu)(x.detach())
    torch.testing.assert_close(frozen, expected, atol=1e-4, rtol=1e-4)
    assert_same_gradients(matmul.linear(x, weight, bias, relu), expected, inputs)


@needs_avx2
@pytest.mark.parametrize("int8", [False, True])
def test_packed_linear_is_exact_on_integers(int8):
    """Rows that span 0 to 255 and weights of -1, 0 and 1 are quantized without error."""
    weight, bias = torch.randint(-1, 2, [131, 70]).float(), torch.randn(131)
    x = torch.randint(256, [205, 70]).float()
    x[:, 0], x[:, 1] = 0, 255
    layer = packed_linear.pack_linear(weight, bias, False, int8)
    for row_count in (*range(8), 205):  # every tile height, then several blocks
        expected = F.linear(x[:row_count], weight, bias)
        torch.testing.assert_close(layer(x[:row_count]), expected, atol=1e-2, rtol=0)


@needs_avx2
@pytest.mark.parametrize("int8", [False, True])
def test_gathered_linear_matches_full_linear(int8):
    x, weight, bias = torch.randn(3, 70), torch.randn(37, 70), torch.randn(37)
    shortlists = torch.tensor([[0, 1, 2, 3, 36, 9], [0, 1, 2, 3, 20, 1]])
    sentences = torch.tensor([0, 1, 1])
    full = packed_linear.pack_linear(weight, bias, False, int8)(x)
    expected = full.gather(1, shortlists[sentences])
    expected[1:, -1] = -torch.inf
    actual = packed_linear.pack_gathered_linear(weight, bias, int8)(x, shortlists, sentences)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@needs_avx2
def test_int8_linear_propagates_nan():
    x = torch.ones(2, 70)
    x[0, 5] = torch.nan
    y = packed_linear.pack_linear(torch.ones(3, 70), None, False, True)(x)
    assert y.isnan().tolist() == [[True] * 3, [False] * 3]


@needs_avx2
@pytest.mark.parametrize("relu", [False, True])
def test_int8_linear_is_accurate_per_row(relu):
    sizes = torch.logspace(-2, 2, 5)[:, None]
    x = torch.randn(5, 70) * sizes
    weight, bias = torch.randn(37, 70), torch.randn(37) / 9
    expected = F.linear(x, weight, bias).clamp(min=0 if relu else -torch.inf)
    layer = packed_linear.pack_linear(weight, bias, relu, int8=True)
    assert ((layer(x) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.02
    assert torch.equal(layer(x[1:2]), layer(x)[1:2])


@needs_avx2
def test_int8_linear_does_not_overflow():
    layer = packed_linear.pack_linear(torch.ones(32, 64), None, False, int8=True)
    torch.testing.assert_close(layer(torch.ones(3, 64)), torch.full([3, 32], 64.0))


def test_row_counts_round_up_to_few_sizes():
    rounded = {count: matmul.round_up_row_count(count) for count in range(1, 2049)}
    assert all(count <= size <= count * 1.125 for count, size in rounded.items())
    assert len(set(rounded.values())) == 72


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_is_unbiased_and_independent(probability):
    mask = dropout(torch.ones(2000, 75), probability)
    assert mask.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    assert mask.mean().item() == pytest.approx(1, abs=0.01)
    others = (
        mask.roll(1, 0),
        mask.roll(1, 1),
        mask.roll(16, 1),
        dropout(torch.ones(2000, 75), probability),
    )
    correlations = torch.corrcoef(torch.stack([tensor.flatten() for tensor in (mask, *others)]))
    assert correlations[0, 1:].abs().max() < 0.01


def test_add_layer_norm_backward_reuses_mask():
    residual, update = randn(131, 21), randn(131, 21)
    weight, bias = randn(1, 21), randn(1, 21)
    inputs = residual, update, weight, bias
    summed, normed = add_layer_norm(
        residual, update, 0.3, LayerNormWeights(weight, bias, 1e-5), torch.float32
    )
    expected = residual + update * (summed != residual) / 0.7
    expected = torch.cat([expected, F.layer_norm(expected, [21], weight[0], bias[0])])
    assert_same_gradients(torch.cat([summed, normed]), expected, inputs)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_more_heads_than_lanes(causal):
    lengths, heads, size = [33, 1, 6], 18, 20
    tokens = torch.nn.utils.rnn.pad_sequence([torch.full([n], 5) for n in lengths], True, 1)
    packed, layout = pack_tokens(tokens, 1, like=torch.empty(0))
    qkv = randn(len(packed), 3 * heads * size)
    expected = [
        F.scaled_dot_product_attention(
            *rows.view(-1, 3, heads, size).permute(1, 2, 0, 3), is_causal=causal
        )
        for rows in qkv[:40].split(lengths)
    ]
    actual = attend_varlen(qkv, qkv, VarlenPattern(layout, layout, heads, causal))[:40]
    assert_same_gradients(actual, torch.cat(expected, 1).transpose(0, 1).flatten(1), [qkv])


def test_cross_entropy_in_several_chunks(backend, monkeypatch):
    monkeypatch.setattr("fairseq_ext.ops.softmax._CPU_CHUNK_SIZE", 1)
    inputs = states, weight, bias = randn(83, 7), randn(101, 7), randn(101)
    targets, weights = torch.randint(101, [83]), torch.randn(83)
    logits = F.linear(states, weight, bias)
    # torch spreads its smoothing over all 101 tokens, and fairseq over the 100 wrong ones.
    losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1 * 101 / 100)
    loss, nlls = compute_cross_entropy(Readout(*inputs), targets, 0.1, weights)
    torch.testing.assert_close(nlls, F.cross_entropy(logits, targets, reduction="none"))
    assert_same_gradients(loss, losses @ weights, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_topk_with_wide_logit_range(dtype):
    logits = (torch.randn(5, 1003) * torch.logspace(-1, 2, 5)[:, None]).to(dtype)
    penalty = torch.zeros(1, 1003)
    penalty[0, logits[0].argmax()] = -torch.inf
    expected = logits.float().log_softmax(1) + penalty
    log_probs, tokens = TokenDistribution(logits, torch.arange(5), penalty).topk(9)
    torch.testing.assert_close(log_probs, expected.topk(9).values, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(log_probs, expected.gather(1, tokens), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("shape", [(1, 5), (16, 16), (37, 150), (150, 67)])
def test_transpose_matches_torch(shape):
    x = torch.randn(shape)
    assert torch.equal(matmul._transpose(x), x.T)
