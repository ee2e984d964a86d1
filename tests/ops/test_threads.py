import pytest
import torch

from fairseq_ext.search import batching
from tests import tiny
from tests.models.rnn_helpers import build_from_flags, compute_gradients
from tests.models.test_transformer import compute_fused_loss
from tests.search import helpers


@pytest.mark.parametrize(
    "make_model",
    [lambda: tiny.build_transformer(dropout=0.2), lambda: build_from_flags("lstm_attention")],
    ids=["transformer", "lstm_attention"],
)
def test_gradients_are_independent_of_thread_count(make_model, monkeypatch):
    monkeypatch.setattr("fairseq_ext.kernels.dispatch._MIN_PARALLEL_SIZE", 0)
    model, results, thread_count = make_model().train(), [], torch.get_num_threads()
    try:
        for threads in 1, 2:
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            results.append(compute_gradients(compute_fused_loss(model, tiny.build_batch()), model))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)  # A forked command could not use the threads.
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"diverse_mbr": True}], ids=str)
@pytest.mark.parametrize(
    "make_model",
    [helpers.build_model, lambda: build_from_flags("gru_attention")],
    ids=["tf", "gru"],
)
def test_search_is_independent_of_thread_count(make_model, options, monkeypatch):
    monkeypatch.setitem(batching._LIMITS, "cpu", (64, 1000))
    models, thread_count = [make_model()], torch.get_num_threads()
    expected = helpers.generate(models, nbest=3, **options)
    try:
        torch.set_num_threads(2)
        helpers.assert_same(helpers.generate(models, nbest=3, **options), expected)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)
