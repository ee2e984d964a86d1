import math

import pytest
import torch
import torch.nn.functional as F
from fairseq.logging import metrics

from fairseq_ext.corpus.codes import pack
from fairseq_ext.criterions import cross_entropy
from fairseq_ext.criterions.decayed_cross_entropy import DecayedCrossEntropyCriterion
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.search.options import SearchOptions
from tests import tiny
from tests.models.rnn_helpers import (
    build_from_flags,
    compute_gradients,
    decode_reference,
    iterate_pairs,
    translate_reference,
)

COMMAND = "lstm_reconstructor --reconstruction-weight 0.7"


def compute_reference_losses(model, source, target):
    """Return each target token's NLL, and the source's summed NLL given the decoder states."""
    nlls, states = translate_reference(model, COMMAND, source, target)
    words = source % 37
    log_probs, _ = decode_reference(model.reconstructor, states, [(states.mean(0),)], words.roll(1))
    return nlls, F.nll_loss(log_probs, words, reduction="sum")


@pytest.mark.parametrize("decay", [math.inf, 0.5])
def test_joint_loss_matches_reference(decay):
    task, sample = tiny.build_task(), tiny.build_batch()
    task.data_directory.factors = {"pos": 5}
    source = sample["net_input"]["src_tokens"]
    source.copy_(pack([source, source % 5 * (source > 3)], [37, 5]))
    model, reference = build_from_flags(COMMAND, task).train(), 0
    for pair in iterate_pairs(sample):
        nlls, reconstruction = compute_reference_losses(model, *pair)
        weights = (-torch.arange(len(nlls)) / (decay * len(nlls))).exp()
        reference = reference + nlls @ weights / weights.mean() + 0.7 * reconstruction

    criterion = cross_entropy.CrossEntropyCriterion(task, False)
    if decay < math.inf:
        criterion = DecayedCrossEntropyCriterion(task, False, 0.0, decay)
    actual = criterion(model, sample)[0]
    torch.testing.assert_close(actual, reference)
    torch.testing.assert_close(
        compute_gradients(actual, model), compute_gradients(reference, model), atol=2e-4, rtol=1e-3
    )


@torch.no_grad()
def test_perplexity_excludes_reconstruction():
    model, sample = build_from_flags(COMMAND), tiny.build_batch()
    criterion = cross_entropy.CrossEntropyCriterion(tiny.build_task(), False)
    with metrics.aggregate(new_root=True) as logged:
        criterion.reduce_metrics([criterion(model, sample)[2]])
    nlls, reconstructions = zip(
        *(compute_reference_losses(model, *p) for p in iterate_pairs(sample)), strict=True
    )
    values = logged.get_smoothed_values()
    assert values["ppl"] == pytest.approx(torch.cat(nlls).mean().exp().item(), rel=1e-3)
    bits = sum(reconstructions).item() / 36 / math.log(2)
    assert values["reconstruction_nll"] == pytest.approx(bits, rel=1e-3)


def test_fallback_loss_includes_reconstruction():
    model, results = build_from_flags(COMMAND), []
    for report_accuracy in False, True:
        arguments = tiny.build_task(), False, 0.1, 0, report_accuracy
        criterion = cross_entropy.LabelSmoothedCrossEntropyCriterion(*arguments)
        loss, _, log = criterion(model, tiny.build_batch())
        results.append((loss, log["source_nll"], compute_gradients(loss, model)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_loads_translator_checkpoint():
    translator, model = build_from_flags("lstm_attention", seed=1), build_from_flags(COMMAND)
    initial_weight, inputs = model.reconstructor.mix.weight.clone(), tiny.build_batch()["net_input"]
    model.load_state_dict(translator.state_dict())
    assert torch.equal(model(**inputs)[0], translator(**inputs)[0])
    assert torch.equal(model.reconstructor.mix.weight, initial_weight)

    trained = build_from_flags(COMMAND, seed=2)
    model.load_state_dict(trained.state_dict())
    assert torch.equal(model.reconstructor.mix.weight, trained.reconstructor.mix.weight)


@torch.no_grad()
def test_beam_is_ranked_by_joint_score(monkeypatch):
    monkeypatch.setattr("fairseq_ext.models.rnn.reconstructor._MAX_RERANK_TOKENS", 60)
    model, sources = (
        build_from_flags(COMMAND, noise=0.4),
        tiny.build_batch()["net_input"]["src_tokens"],
    )
    options = SearchOptions(beam=3, nbest=3, max_len_a=0, max_len_b=6)
    for source, beam in zip(sources, ModelSearcher([model], str)(sources, options), strict=True):
        expected = []
        for tokens in (torch.tensor(hypothesis.tokens) for hypothesis in beam):
            nlls, reconstruction = compute_reference_losses(
                model, source[source != tiny.PAD], tokens
            )
            expected.append(
                -(nlls.mean() + 0.7 * reconstruction / (source != tiny.PAD).sum()).item()
            )
        assert [hypothesis.score for hypothesis in beam] == pytest.approx(expected, rel=1e-4)
        assert expected == sorted(expected, reverse=True)
    assert build_from_flags("lstm_reconstructor --reconstruction-weight 0").build_rescorer() is None
