import gc
import weakref

import pytest
import torch
from fairseq.sequence_generator import SequenceGenerator

from fairseq_ext.errors import UserError
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.ops.softmax import compute_cross_entropy
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.tasks.generator import SearchGenerator
from tests import tiny
from tests.models.rnn_helpers import (
    VARIANTS,
    build_from_flags,
    compute_gradients,
    iterate_pairs,
    translate_reference,
)

each_variant = pytest.mark.parametrize("command", VARIANTS.values(), ids=VARIANTS)
ARCHS = ["gru_attention", "lstm_attention", "lstm_seq2seq"]


def build_generator(model, options, alignment):
    return SearchGenerator([model], options, alignment, lambda: ModelSearcher([model], str), None)


def compute_fused_loss(model, sample):
    targets = sample["target"][sample["target"] != tiny.PAD]
    return compute_cross_entropy(model(**sample["net_input"], readout=True), targets)[0]


@each_variant
def test_loss_and_gradients_match_reference(backend, command):
    model, sample = build_from_flags(command).train(), tiny.build_batch()
    actual = compute_fused_loss(model, sample)
    reference = sum(
        translate_reference(model, command, *pair)[0].sum() for pair in iterate_pairs(sample)
    )
    torch.testing.assert_close(actual, reference)
    torch.testing.assert_close(
        compute_gradients(actual, model), compute_gradients(reference, model), atol=2e-4, rtol=1e-3
    )


@each_variant
@torch.no_grad()
def test_output_is_independent_of_padding(command):
    model, inputs = build_from_flags(command), tiny.build_batch(left_pad=False)["net_input"]
    right = model(**inputs)[0]
    torch.testing.assert_close(model(**tiny.build_batch(left_pad=True)["net_input"])[0], right)
    source, previous = inputs["src_tokens"][2:3, :3], inputs["prev_output_tokens"][2:3, :2]
    torch.testing.assert_close(model(source, None, previous)[0][0], right[2, :2])
    left_padded = torch.nn.functional.pad(previous, (3, 0), value=tiny.PAD)
    torch.testing.assert_close(model(source, None, left_padded)[0][0, 3:], right[2, :2])


@each_variant
@torch.no_grad()
def test_incremental_steps_match_forward(backend, command):
    model, inputs = build_from_flags(command), tiny.build_batch(target_lengths=[9] * 5)["net_input"]
    logits, extra = model(**inputs)
    state = model.build_incremental_decoder().start(
        inputs["src_tokens"], 1, with_attention=model.has_attention
    )
    for step, tokens in enumerate(inputs["prev_output_tokens"].T):
        output = state.step(torch.arange(5), tokens)
        torch.testing.assert_close(output.logits, logits[:, step], atol=1e-4, rtol=1e-4)
        if model.has_attention:
            torch.testing.assert_close(output.attention[1, :7], extra["attn"][0][1, step, -7:])


@each_variant
def test_beam_search_matches_fairseq(command):
    model, sample = build_from_flags(command, noise=0.4), tiny.build_batch()
    options = SearchOptions(beam=4, nbest=4, max_len_a=0, max_len_b=12)
    generator = build_generator(model, options, "hard" if model.has_attention else None)
    stock_generator = SequenceGenerator(
        [model], tiny.build_dictionary(37), beam_size=4, max_len_b=12
    )
    results = generator.generate([model], sample), stock_generator.generate([model], sample)
    for actual_beam, expected_beam in zip(*results, strict=True):
        for hypothesis, reference in zip(actual_beam, expected_beam, strict=True):
            assert hypothesis["tokens"].tolist() == reference["tokens"].tolist()
            torch.testing.assert_close(
                hypothesis["score"], reference["score"], atol=1e-4, rtol=1e-4
            )
            torch.testing.assert_close(
                hypothesis["attention"], reference["attention"], atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("arch", ["gru_attention --no-conditional", "lstm_attention"])
@torch.no_grad()
def test_attention_depends_on_state(arch):
    attention = build_from_flags(arch, noise=0.5)(**tiny.build_batch()["net_input"])[1]["attn"][0][
        1
    ]
    torch.testing.assert_close(attention.sum(1), torch.ones(21))
    assert not attention[:, :-7].any()
    assert (attention[1:] - attention[0]).abs().max() > 0.05


@pytest.mark.parametrize("command", [*ARCHS, "gru_attention --layer-norm"])
def test_bfloat16_gradients_match_float32(backend, command):
    model, sample = build_from_flags(command).train(), tiny.build_batch()
    with torch.autocast("cpu", torch.bfloat16):
        bfloat16_loss = compute_fused_loss(model, sample)
    float32_loss = compute_fused_loss(model, sample)
    assert bfloat16_loss.item() == pytest.approx(float32_loss.item(), rel=5e-3)
    assert (
        torch.cosine_similarity(
            compute_gradients(bfloat16_loss, model), compute_gradients(float32_loss, model), dim=0
        )
        > 0.995
    )


def test_repeated_backward_gives_same_gradients():
    model = build_from_flags("gru_attention").train()
    loss = compute_fused_loss(model, tiny.build_batch())
    first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    torch.testing.assert_close(
        torch.cat([g.flatten() for g in first]), compute_gradients(loss, model)
    )


@pytest.mark.parametrize("backward", [True, False])
def test_graph_has_no_reference_cycles(backward):
    model, inputs, references = (
        build_from_flags("gru_attention").train(),
        tiny.build_batch()["net_input"],
        [],
    )
    model.encoder.embed_tokens.register_forward_hook(
        lambda *call: references.append(weakref.ref(call[1][0]))
    )
    model(**inputs, readout=True).states.sum().backward()  # compiling leaves cycles of its own
    gc.disable()
    try:
        states = model(**inputs, readout=True).states
        if backward:
            states.sum().backward()
        del states
        assert references[-1]() is None
    finally:
        gc.enable()


@torch.no_grad()
def test_dropout_applies_only_in_training():
    model, sample = build_from_flags("gru_attention --dropout 0.4"), tiny.build_batch()
    inputs, clean = sample["net_input"], compute_fused_loss(model, sample)
    logits = model(**inputs)[0][:, 0]
    assert compute_fused_loss(model.train(), sample) != clean
    state = model.build_incremental_decoder().start(inputs["src_tokens"], 1, with_attention=False)
    first = state.step(torch.arange(5), inputs["prev_output_tokens"][:, 0])
    torch.testing.assert_close(first.logits, logits)


def test_unsupported_search_options_are_rejected():
    model = build_from_flags("lstm_seq2seq")
    searcher = ModelSearcher([model], str)
    with pytest.raises(UserError, match="--sampling-heads needs a Transformer"):
        searcher.build_strategy(SearchOptions(sampling_heads=True))
    with pytest.raises(UserError, match="need attention; this model has none"):
        build_generator(model, SearchOptions(), "hard").generate([model], tiny.build_batch())
