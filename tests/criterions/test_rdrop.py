import copy

import pytest
import torch
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.criterions import label_smoothed_cross_entropy_with_rdrop as stock

from fairseq_ext.ops import softmax
from tests import tiny

OPTIONS = {"sentence_avg": False, "label_smoothing": 0.1, "rdrop_alpha": 1.5}


def build_criterion():
    return CRITERION_REGISTRY["label_smoothed_cross_entropy_with_rdrop"](
        tiny.build_task(), **OPTIONS
    )


def build_stock_criterion():
    return stock.RdropLabelSmoothedCrossEntropyCriterion(tiny.build_task(), **OPTIONS)


@pytest.mark.parametrize("chunk_size", [1 << 22, 100])
def test_rdrop_loss_matches_reference(backend, monkeypatch, chunk_size):
    monkeypatch.setattr(softmax, "_CPU_CHUNK_SIZE", chunk_size)
    torch.manual_seed(0)
    states, weight = (torch.randn(rows, 3, requires_grad=True) for rows in (2 * 23, 37))
    targets = torch.randint(37, [23]).repeat(2)
    loss, _ = softmax.compute_rdrop_loss(softmax.Readout(states, weight), targets, 0.0, 1.5)

    logits = states @ weight.T
    p, q = (torch.distributions.Categorical(logits=half) for half in logits.chunk(2))
    mean_kl = (
        torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)
    ) / 2
    reference = (
        torch.nn.functional.cross_entropy(logits, targets, reduction="sum") + 1.5 * mean_kl.sum()
    )
    results, expected = (
        (value, torch.autograd.grad(value, [states, weight])) for value in (loss, reference)
    )
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"scale_fc": True}], ids=["fused", "fairseq's layers"])
def test_loss_matches_fairseq_with_single_pass_nll(options):
    model = tiny.build_transformer(**options)
    (loss, size, log), expected = (
        build_criterion()(model, tiny.build_batch()),
        build_stock_criterion()(model, tiny.build_batch()),
    )
    torch.testing.assert_close((loss, size), expected[:2])
    torch.testing.assert_close(log["nll_loss"], expected[2]["nll_loss"] / 2)


def test_dropout_adds_kl_term():
    model, plain = tiny.build_transformer(dropout=0.5).train(), build_criterion()
    plain.alpha = 1e-9
    results = []
    for criterion in build_criterion(), plain:
        torch.manual_seed(0)
        results.append(criterion(model, tiny.build_batch())[0])
    assert results[0] > results[1] + 1


def test_validation_batch_is_not_duplicated():
    model, sample = tiny.build_transformer(), tiny.build_batch()
    for criterion, factor in (build_criterion(), 1), (build_stock_criterion(), 2):
        sample_copy = copy.deepcopy(sample)
        criterion.eval()(model, sample_copy)
        assert len(sample_copy["net_input"]["src_tokens"]) == factor * len(sample["target"])
