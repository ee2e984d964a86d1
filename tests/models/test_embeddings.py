import pytest
import torch
from fairseq.models import build_model, transformer

from fairseq_ext.corpus.codes import pack
from fairseq_ext.errors import UserError
from fairseq_ext.models.embeddings import add_factor_embeddings
from tests import tiny
from tests.models.rnn_helpers import SIZES, build_from_flags, parse_flags

FACTORS = {"pos": 5, "case": 3}
TRANSFORMER = (
    "--encoder-embed-dim 20 --encoder-ffn-embed-dim 7 --encoder-layers 1 --decoder-layers 1 "
    "--encoder-attention-heads 2 --decoder-attention-heads 2"
)


def build_factored_model(command):
    task = tiny.build_task()
    task.data_directory.factors = FACTORS
    return build_from_flags(
        command, task, TRANSFORMER if command.startswith("transformer") else SIZES
    )


def add_random_tags(tokens):
    """Return the packed ids of `tokens` with random tags, and the tags."""
    words = tokens > 3
    tags = [torch.randint(1, size, tokens.shape) * words for size in FACTORS.values()]
    return pack([tokens, *tags], [37, *FACTORS.values()]), tags


@pytest.mark.parametrize("arch", ["lstm_attention", "transformer"])
@pytest.mark.parametrize("flags", ["", "--share-all-embeddings --decoder-embed-dim 20"])
def test_concatenated_factors_keep_embed_dim(arch, flags):
    model = build_factored_model(f"{arch} --factor-embed-dim 3 {flags}")
    table, tokens = model.encoder.embed_tokens, tiny.build_batch()["net_input"]["src_tokens"]
    packed_ids, (pos, case) = add_random_tags(tokens)
    parts = table.tokens.weight[tokens, :14], table.tags[0].weight[pos], table.tags[1].weight[case]
    assert torch.equal(table(packed_ids), torch.cat(parts, dim=2))
    assert table(packed_ids).shape[2] == 20
    assert table.tokens.embedding_dim == (20 if flags else 14)
    assert (table.tokens is model.decoder.embed_tokens) == bool(flags)


def test_summed_factors_add_to_token():
    table = build_factored_model("gru_attention --factor-combine sum").encoder.embed_tokens
    expected = table.tokens.weight[9] + table.tags[0].weight[4] + table.tags[1].weight[2]
    torch.testing.assert_close(table(torch.tensor(9 + 37 * (4 + 5 * 2))), expected)


@pytest.mark.parametrize("arch", ["lstm_seq2seq", "lstm_reconstructor", "transformer"])
@torch.no_grad()
def test_factors_affect_training_and_search(arch):
    model, inputs = build_factored_model(arch), tiny.build_batch()["net_input"]
    untagged = model(**inputs)[0]
    inputs["src_tokens"] = add_random_tags(inputs["src_tokens"])[0]
    logits, mask = model(**inputs)[0], inputs["prev_output_tokens"] != tiny.PAD
    assert not torch.allclose(logits, untagged)
    states, weight, _ = model(**inputs, readout=True)
    torch.testing.assert_close(states @ weight.T, logits[mask], atol=1e-4, rtol=1e-4)
    state = model.build_incremental_decoder().start(inputs["src_tokens"], 1, with_attention=False)
    first = state.step(torch.arange(5), inputs["prev_output_tokens"][:, 0])
    torch.testing.assert_close(first.logits, logits[:, 0], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_fairseq_lstm_accepts_factors():
    task, inputs = tiny.build_task(), tiny.build_batch(source_lengths=(9, 7, 3, 2, 2))["net_input"]
    task.data_directory.factors = FACTORS
    args = parse_flags("lstm --decoder-out-embed-dim 5")
    args.criterion = "cross_entropy"
    model = build_model(args, task).eval()
    add_factor_embeddings(model, args, task)
    untagged = model(**inputs)[0]
    add_factor_embeddings(model, args, task)
    assert torch.equal(model(**inputs)[0], untagged)
    inputs["src_tokens"] = add_random_tags(inputs["src_tokens"])[0]
    assert not torch.equal(model(**inputs)[0], untagged)


def test_unfactored_weights_match_fairseq():
    task = tiny.build_task()
    del task.data_directory
    actual = build_from_flags("transformer", task, TRANSFORMER, noise=0).state_dict()
    torch.manual_seed(0)
    expected = transformer.TransformerModel.build_model(
        parse_flags("transformer", TRANSFORMER), task
    )
    torch.testing.assert_close(actual, expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--factor-embed-dim 10", "pos, case would take 20 of --encoder-embed-dim 20"),
        ("--factor-embed-dim 3 --factor-combine sum", "takes no --factor-embed-dim"),
    ],
)
def test_invalid_factor_dims_are_rejected(flags, message):
    with pytest.raises(UserError, match=message):
        build_factored_model(f"gru_attention {flags}")
