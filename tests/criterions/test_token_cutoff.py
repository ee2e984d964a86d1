import pytest
import torch
from fairseq.criterions import CRITERION_REGISTRY

from fairseq_ext.criterions.token_cutoff import mark_tokens
from fairseq_ext.errors import UserError
from tests import tiny
from tests.harness import FLAGS, measure_weight_distance
from tests.models.rnn_helpers import compute_gradients
from tests.models.test_embeddings import add_random_tags, build_factored_model

NAME = "label_smoothed_cross_entropy_with_rdrop"


def build_criterion(**options):
    options = {"rdrop_alpha": 1.5, "token_cutoff": 0.4, **options}
    return CRITERION_REGISTRY[NAME](tiny.build_task(), False, 0.1, **options)


def test_marks_expected_share_of_ordinary_tokens():
    torch.manual_seed(0)
    tokens = torch.randint(37 * 3, (200, 200))
    marked = mark_tokens(tokens, 0.25, 37, reserved_ids={9})
    is_protected = (tokens <= tiny.EOS) | (tokens == 9)
    assert torch.equal(marked[is_protected], tokens[is_protected])
    assert torch.equal(marked % 37, tokens % 37)
    assert (marked[~is_protected] < 0).float().mean() == pytest.approx(0.25, abs=0.01)


def test_loss_matches_model_with_zeroed_rows():
    """With a probability near 1, the second pass equals a model whose ordinary rows are zero."""
    model, zeroed, sample = tiny.build_transformer(), tiny.build_transformer(), tiny.build_batch()
    for side in zeroed.encoder, zeroed.decoder:
        side.embed_tokens.weight.data[tiny.EOS + 1 :] = 0
    mask = sample["target"] != tiny.PAD
    p, q = (m(**sample["net_input"])[0][mask].log_softmax(1) for m in (model, zeroed))
    criterion = build_criterion(token_cutoff=1 - 1e-9)
    criterion.eps = 0
    nll = -(p + q).gather(1, sample["target"][mask, None]).sum()
    expected = nll + 1.5 * ((p.exp() - q.exp()) * (p - q)).sum() / 2
    torch.testing.assert_close(criterion(model, sample)[0], expected)


@pytest.mark.parametrize(
    "flags",
    [
        "transformer --dropout 0 --share-all-embeddings --factor-combine sum",
        "transformer --dropout 0",
        "gru_attention",
        "lstm_reconstructor",
    ],
)
def test_fast_path_matches_fairseq_layers_with_factors(flags):
    model, sample = build_factored_model(flags).train(), tiny.build_batch()
    sample["net_input"]["src_tokens"] = add_random_tags(sample["net_input"]["src_tokens"])[0]
    results = []
    for options in {}, {"report_accuracy": True}, {"token_cutoff": 0}:
        torch.manual_seed(0)
        loss = build_criterion(**options)(model, sample)[0]
        results.append((loss, compute_gradients(loss, model)))
    torch.testing.assert_close(results[0], results[1], atol=1e-3, rtol=1e-4)
    assert abs(results[0][0] - results[2][0]) > 0.01
    assert model.find_unsupported_feature() is None  # The hooks are removed.


def test_validation_has_no_cutoff():
    model, sample = tiny.build_transformer(), tiny.build_batch()
    losses = [build_criterion(token_cutoff=p).eval()(model, sample)[0] for p in (0, 0.5)]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("options", [{"token_cutoff": 1}, {"token_cutoff": -1}, {"rdrop_alpha": 0}])
def test_invalid_options_are_rejected(options):
    with pytest.raises(UserError, match="--token-cutoff"):
        build_criterion(**options)


def test_resume_is_bit_identical(command, data, tmp_path):
    def train(name, updates, cutoff=0.3):
        flags = f"--criterion={NAME}", "--rdrop-alpha=3", f"--token-cutoff={cutoff}"
        limits = f"--max-update={updates}", f"--save-dir={tmp_path / name}"
        command("train", data, *FLAGS, *flags, *limits).assert_success()
        return tmp_path / name / "checkpoint_last.pt"

    uninterrupted = train("uninterrupted", 4)
    train("resumed", 2)
    assert measure_weight_distance(train("resumed", 4), uninterrupted) == 0
    assert measure_weight_distance(train("plain", 4, cutoff=0), uninterrupted) > 0
