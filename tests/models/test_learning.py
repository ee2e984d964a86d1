"""Small tasks that each architecture has to learn, evaluated on held-out sentences."""

import pytest
import torch
from fairseq.data import data_utils

from fairseq_ext.corpus.codes import pack
from fairseq_ext.criterions.cross_entropy import CrossEntropyCriterion
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.search.options import SearchOptions
from tests import tiny
from tests.models.rnn_helpers import build_from_flags

SIZE = 10
SIZES = "--encoder-embed-dim 32 --decoder-embed-dim 32 --dropout 0"
RECURRENT = f"{SIZES} --encoder-hidden-size 48 --decoder-hidden-size 48"
TRANSFORMER = (
    f"{SIZES} --encoder-layers 1 --decoder-layers 1 --encoder-ffn-embed-dim 32 "
    "--encoder-attention-heads 2 --decoder-attention-heads 2 "
    "--encoder-normalize-before --decoder-normalize-before"
)


def collate(examples):
    """Return a batch of `examples`, which are sentence pairs without EOS."""
    end = torch.tensor([tiny.EOS])
    sources, targets = ([torch.cat([s, end]) for s in side] for side in zip(*examples, strict=True))
    previous = data_utils.collate_tokens(targets, tiny.PAD, tiny.EOS, move_eos_to_beginning=True)
    source = data_utils.collate_tokens(sources, tiny.PAD, left_pad=True)
    return {
        "ntokens": sum(map(len, targets)),
        "net_input": {"src_tokens": source, "src_lengths": None, "prev_output_tokens": previous},
        "target": data_utils.collate_tokens(targets, tiny.PAD),
    }


def train_and_evaluate(command, task, make_pair, updates):
    """Train a model, and return its exact-match accuracy on held-out sentences."""
    sizes = TRANSFORMER if command.startswith("transformer") else RECURRENT
    model = build_from_flags(command, task, sizes, noise=0).train()
    words = {tuple(torch.randint(4, SIZE, [2 + i % 4]).tolist()): 0 for i in range(3000)}
    examples = [make_pair(torch.tensor(sentence)) for sentence in words]
    unseen, seen = examples[50:100], examples[:50] + examples[100:]
    batches = [collate(seen[start::24]) for start in range(24)]

    criterion = CrossEntropyCriterion(task, sentence_avg=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.015, (0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, updates)
    for update in range(updates):
        optimizer.zero_grad()
        criterion(model, batches[update % len(batches)])[0].backward()
        optimizer.step()
        schedule.step()

    source = collate(unseen)["net_input"]["src_tokens"]
    results = ModelSearcher([model.eval()], str)(source, SearchOptions(beam=2))
    outputs = [list(hypotheses[0].tokens[:-1]) for hypotheses in results]
    return (
        sum(output == example[1].tolist() for output, example in zip(outputs, unseen, strict=True))
        / 50
    )


@pytest.mark.parametrize("reverse", [False, True], ids=["copying", "reversing"])
@pytest.mark.parametrize(
    ("command", "updates"),
    [
        ("gru_attention", 70),
        ("lstm_attention", 90),
        ("lstm_reconstructor", 100),
        ("lstm_seq2seq --encoder-layers 1 --decoder-layers 1", 200),
    ],
)
def test_each_architecture_learns(command, updates, reverse):
    def make_pair(words):
        return words, words.flip(0) if reverse else words

    assert train_and_evaluate(command, tiny.build_task(SIZE, SIZE), make_pair, updates) >= 0.9


@pytest.mark.parametrize(
    ("command", "updates"),
    [
        ("gru_attention --factor-combine sum", 80),
        ("transformer --share-all-embeddings --factor-embed-dim 8", 150),
    ],
)
def test_factors_solve_tag_only_task(command, updates):
    def make_tagged_pair(words):  # a random tag says whether to copy each word or to write <unk>
        tags = torch.randint(2, 4, words.shape)
        return pack([words, tags], [SIZE, 4]), torch.where(tags == 2, words, 3)

    def make_untagged_pair(words):
        return words, make_tagged_pair(words)[1]

    task = tiny.build_task(SIZE, SIZE)
    assert train_and_evaluate(command, task, make_untagged_pair, updates) < 0.3
    task.data_directory.factors = {"keep": 4}
    assert train_and_evaluate(command, task, make_tagged_pair, updates) >= 0.9
