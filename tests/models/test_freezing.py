import pytest
import torch

from fairseq_ext.errors import UserError
from fairseq_ext.models.freezing import FinetuningOptions, freeze_parameters
from fairseq_ext.ops import softmax
from tests import tiny
from tests.models.test_embeddings import add_random_tags, build_factored_model
from tests.models.test_transformer import compute_fused_loss


@pytest.mark.parametrize("arch", ["transformer --output-bias", "gru_attention"])
def test_frozen_model_keeps_remaining_gradients(arch, monkeypatch):
    model = build_factored_model(f"{arch} --dropout 0 --factor-combine sum").train()
    sample = tiny.build_batch()
    sample["net_input"]["src_tokens"] = add_random_tags(sample["net_input"]["src_tokens"])[0]
    compute_fused_loss(model, sample).backward()
    frozen = "encoder.layers.0.", "encoder.embed_tokens.tokens", "decoder.embed", "decoder.output_p"
    expected = {
        name: weight.grad
        for name, weight in model.named_parameters()
        if not name.startswith(frozen)
    }

    model.zero_grad()
    freeze_parameters(model, FinetuningOptions(freeze_embeddings=True, freeze_encoder_layers=1))
    monkeypatch.delattr(softmax, "compute_weight_gradient")  # The fused loss must not call it.
    compute_fused_loss(model, sample).backward()
    actual = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze_decoder_layers": 3}, "--freeze-decoder-layers must be from 0 to 2"),
        ({"freeze_encoder_layers": -1}, "--freeze-encoder-layers must be from 0 to 2"),
        (
            {"freeze_embeddings": True, "freeze_encoder_layers": 2, "freeze_decoder_layers": 2},
            "no parameter to train",
        ),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        freeze_parameters(tiny.build_transformer(), FinetuningOptions(**options))
