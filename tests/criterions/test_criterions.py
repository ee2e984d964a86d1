import math

import pytest
import torch
from fairseq.criterions import CRITERION_REGISTRY, cross_entropy, label_smoothed_cross_entropy

from fairseq_ext.criterions.decayed_cross_entropy import compute_decay_weights
from fairseq_ext.errors import UserError
from tests import tiny


def build_criterion(name, **options):
    return CRITERION_REGISTRY[name](tiny.build_task(), sentence_avg=False, **options)


def build_decayed(factor):
    return build_criterion("decayed_cross_entropy", label_smoothing=0.1, decay_factor=factor)


@pytest.mark.parametrize(
    ("name", "stock", "options"),
    [
        ("cross_entropy", cross_entropy.CrossEntropyCriterion, {}),
        (
            "label_smoothed_cross_entropy",
            label_smoothed_cross_entropy.LabelSmoothedCrossEntropyCriterion,
            {"label_smoothing": 0.2},
        ),
    ],
)
def test_fused_logs_match_fairseq(name, stock, options):
    criterion, model = build_criterion(name, **options), tiny.build_transformer()
    *_, expected = stock(tiny.build_task(), sentence_avg=False, **options)(
        model, tiny.build_batch()
    )
    *_, log = criterion(model, tiny.build_batch())
    assert type(criterion) is not stock and type(criterion).__name__ == stock.__name__
    torch.testing.assert_close({key: log[key] for key in expected}, expected)


def test_unsupported_option_falls_back():
    criterion = build_criterion(
        "label_smoothed_cross_entropy", label_smoothing=0.1, report_accuracy=True
    )
    assert criterion(tiny.build_transformer(), tiny.build_batch())[2]["total"] == 37


def test_decay_weights_worked_example():
    # With f = 1 / (3 ln 2), the weights of three tokens have the ratio 4 : 2 : 1.
    mask = torch.tensor([[True, True, True, False], [False, False, False, True]])
    weights = compute_decay_weights(mask, 1 / (3 * math.log(2)))
    assert weights.tolist() == pytest.approx([12 / 7, 6 / 7, 3 / 7, 1])


@pytest.mark.parametrize("options", [{}, {"scale_fc": True}], ids=["fused", "fairseq's layers"])
def test_decayed_loss_matches_reference(options):
    model, sample = tiny.build_transformer(**options), tiny.build_batch()
    log_probs = model(**sample["net_input"])[0].log_softmax(2)
    expected = nll = 0
    for rows, target in zip(log_probs, sample["target"], strict=True):
        target = target[target != tiny.PAD].tolist()
        weights = [math.exp(-i / (2 * len(target))) for i in range(len(target))]
        for row, token, weight in zip(rows, target, weights, strict=False):
            smoothed = -0.9 * row[token] - 0.1 * (row.sum() - row[token]) / 36
            expected += smoothed * weight * len(target) / sum(weights)
            nll -= row[token]
    loss, _, log = build_decayed(2)(model, sample)
    torch.testing.assert_close((loss, log["nll_loss"]), (expected, nll))
    table = model.decoder.embed_tokens.weight
    torch.testing.assert_close(
        *(torch.autograd.grad(value, table) for value in (loss, expected)), atol=1e-4, rtol=1e-4
    )


def test_infinite_decay_factor_is_label_smoothing():
    smoothed, model = (
        build_criterion("label_smoothed_cross_entropy", label_smoothing=0.1),
        tiny.build_transformer(),
    )
    torch.testing.assert_close(
        build_decayed(math.inf)(model, tiny.build_batch()), smoothed(model, tiny.build_batch())
    )


@pytest.mark.parametrize("factor", [0, -1, math.nan])
def test_decay_factor_must_be_positive(factor):
    with pytest.raises(UserError, match="--decay-factor"):
        build_decayed(factor)
