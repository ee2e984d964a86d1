import shutil

import numpy as np
import pytest
from fairseq.data import LanguagePairDataset, data_utils

from fairseq_ext.patches import batching
from fairseq_ext.patches.patching import unpatched
from tests import tiny
from tests.harness import FLAGS, measure_weight_distance, read_update_count


def make_batches(lengths, vectorised=True, **limits):
    lengths = np.array(lengths, dtype=np.int64)
    vector = lengths if vectorised else None
    return data_utils.batch_by_size(np.arange(len(lengths)), lengths.item, vector, **limits)


def test_last_batch_is_kept():
    limits = {"max_sentences": 8, "required_batch_size_multiple": 8}
    with unpatched():
        assert list(map(len, make_batches([3] * 11, **limits))) == [8]
    assert list(map(len, make_batches([3] * 11, **limits))) == [8, 3]


def test_overlong_sentence_is_batched_alone():
    with unpatched(), pytest.raises(AssertionError):
        make_batches([2, 2, 9], max_tokens=5)
    assert [list(batch) for batch in make_batches([2, 2, 9], max_tokens=5)] == [[0, 1], [2]]


def test_batches_partition_indices_within_limits():
    rng = np.random.default_rng(0)
    for trial in range(300):
        lengths = rng.integers(1, 30, rng.integers(0, 60))
        max_tokens = rng.integers(5, 200)
        max_sentences = int(rng.integers(1, 20))
        batches = make_batches(
            lengths,
            vectorised=trial % 2,
            max_tokens=max_tokens,
            max_sentences=max_sentences,
            required_batch_size_multiple=int(rng.choice([1, 4, 8])),
        )
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        for batch in batches:
            assert 1 <= len(batch) <= max_sentences
            assert len(batch) == 1 or len(batch) * lengths[batch].max() <= max_tokens


def test_training_keeps_pairs_longer_than_max_tokens(command, data, tmp_path):
    flags = [data, *FLAGS, "--max-tokens=4", "--max-epoch=1", "--disable-validation"]
    command("train", *flags, "--save-dir", tmp_path / "fixed").assert_success()
    command("train", *flags, "--save-dir", tmp_path, without=[batching.train_on_long_pairs])
    assert read_update_count(tmp_path / "checkpoint_last.pt") < 44
    assert read_update_count(tmp_path / "fixed/checkpoint_last.pt") == 44


def test_buckets_preserve_updates(command, data, tmp_path):
    def train(name, *flags, **options):
        # All of an epoch is one update, however it is batched.
        flags = [*flags, "--optimizer=sgd", "--dropout=0", "--update-freq=99", "--max-epoch=1"]
        return command("train", data, *FLAGS, *flags, f"--save-dir={tmp_path / name}", **options)

    buckets = "--num-batch-buckets=2", "--max-tokens=30"
    train("plain").assert_success()
    train("buckets", *buckets).assert_success()
    assert (
        measure_weight_distance(
            tmp_path / "plain/checkpoint1.pt", tmp_path / "buckets/checkpoint1.pt"
        )
        < 1e-6
    )
    assert "needs --max-tokens" in train("unsized", buckets[0]).get_error_line()


def test_buckets_do_not_shift_padding():
    targets = tiny.build_sentences([2, 4])
    pairs = LanguagePairDataset(
        targets,
        [2, 4],
        tiny.build_dictionary(37),
        targets,
        [2, 4],
        tiny.build_dictionary(37),
        num_buckets=1,
    )

    def get_decoder_input():
        return pairs.collater([pairs[0]])["net_input"]["prev_output_tokens"].tolist()

    word = int(targets[0][0])
    with unpatched():
        assert get_decoder_input() == [[tiny.EOS, word, tiny.EOS, tiny.PAD]]
    assert get_decoder_input() == [[tiny.EOS, word, tiny.PAD, tiny.PAD]]


def test_overlong_pairs_are_reported(command, data):
    flags = [data, *FLAGS, "--max-source-positions=4", "--max-update=1", "--no-save"]
    output = command("train", *flags).get_error_line()
    assert "of 11 sentences in 'valid'" in output
    assert "--skip-invalid-size-inputs-valid-test" in output
    log = command.started[-1].output
    assert "of 44 sentences in 'train' have more tokens than the model's limit of (4, 1024)" in log


def test_all_validation_sets_are_reported(command, data, tmp_path):
    data_directory = shutil.copytree(data, tmp_path / "data")
    for path in data_directory.glob("test.*"):
        path.rename(data_directory / path.name.replace("test", "valid1"))
    flags = [data_directory, *FLAGS, "--max-update=1", "--no-save"]
    log = command("train", *flags).assert_success().output
    assert log.index("valid on 'valid' subset") < log.index("valid on 'valid1' subset")
    flags.append("--valid-subset=valid,valid1")
    unpatched_run = command("train", *flags, without=[batching.validate_on_every_set])
    assert "will be ignored" in unpatched_run.output
