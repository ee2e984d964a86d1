from pathlib import Path

import pytest
import torch
from fairseq.data import LanguagePairDataset

from fairseq_ext.tasks.dataset import TranslationDataset
from fairseq_ext.tasks.translation import TranslationConfig, TranslationTask
from tests import tiny

FACTORED = Path(__file__).parent.parent / "stored" / "v1" / "factored"


@pytest.mark.parametrize("left_pad", [True, False])
def test_collater_matches_fairseq(left_pad):
    lengths, words = ([3, 9, 1, 9, 5], [7, 2, 4, 1, 7]), tiny.build_dictionary(37)
    sources, targets = tiny.build_sentences(lengths[0]), tiny.build_sentences(lengths[1], seed=1)
    reference = LanguagePairDataset(
        sources, lengths[0], words, targets, lengths[1], words, left_pad
    )
    samples = [reference[index] for index in (4, 0, 3, 1, 2)]
    batch = TranslationDataset(reference, list("abcde")).collater(samples)
    assert batch.pop("references") == ["abcde"[index] for index in batch["id"]]
    torch.testing.assert_close(batch, reference.collater(samples))


def test_collater_keeps_decoder_input_of_items():
    sentences, words = tiny.build_sentences([3]), tiny.build_dictionary(37)
    dataset = TranslationDataset(LanguagePairDataset(sentences, [3], words, sentences, [3]), None)
    batch = dataset.collater([dataset[0] | {"prev_output_tokens": torch.tensor([3, 3, 3])}])
    assert batch["net_input"]["prev_output_tokens"].tolist() == [[3, 3, 3]]


def test_binarized_tags_match_raw_encoding():
    config = TranslationConfig(data=str(FACTORED), dataset_impl=None, required_seq_len_multiple=1)
    task = TranslationTask.setup_task(config)
    task.load_dataset("test")
    text, tags = (task.data_directory.text("test", suffix) for suffix in ("en", "parity"))
    stored = [task.dataset("test")[index]["source"].tolist() for index in range(len(text))]
    assert stored == task.data_directory.encode_source(text, {"parity": tags})
    assert max(map(max, stored)) >= len(task.src_dict)


def test_gradients_are_clipped_by_value():
    task = TranslationTask(TranslationConfig(clip_value=1.0), *[tiny.build_dictionary(9)] * 2)
    weight = torch.zeros(3, requires_grad=True)
    weight.grad = torch.tensor([-5.0, 0.5, 3.0])
    optimizer = torch.optim.SGD([weight], lr=1)
    optimizer.params = [weight]
    task.optimizer_step(optimizer, None, 0)
    assert weight.tolist() == [1, -0.5, -1]
