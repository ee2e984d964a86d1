import numpy as np
import pytest
import torch
from fairseq.data import LanguagePairDataset, TokenBlockDataset
from fairseq.modules import DynamicCRF

from fairseq_ext.patches.numpy_aliases import restore_removed_names
from fairseq_ext.patches.patching import unpatched
from tests import tiny

LENGTHS = [2, 3, 5, 8, 9]


def get_bucket_sizes():
    pairs = LanguagePairDataset(
        tiny.build_sentences(LENGTHS), LENGTHS, tiny.build_dictionary(37), num_buckets=2
    )
    return pairs.src_sizes.tolist()


def get_block_sizes():
    sentences = tiny.build_sentences(LENGTHS)
    return TokenBlockDataset(sentences, LENGTHS, 99, tiny.PAD, tiny.EOS, "eos").sizes.tolist()


def sum_crf_probabilities():
    """Return the total probability of the three possible outputs of one token."""
    crf, emissions = DynamicCRF(3, beam_size=3), torch.randn(1, 1, 3).expand(3, 1, 3)
    return crf(emissions, torch.arange(3)[:, None], torch.ones(3, 1).bool()).exp().sum().item()


@pytest.mark.parametrize(
    ("function", "expected"),
    [(get_bucket_sizes, [5, 5, 5, 9, 9]), (get_block_sizes, LENGTHS), (sum_crf_probabilities, 1)],
)
def test_removed_numpy_names_are_restored(function, expected):
    percentile = np.percentile
    assert function() == pytest.approx(expected, abs=1e-5)
    assert np.percentile is percentile and "float" not in vars(np)
    if np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        with unpatched(restore_removed_names), pytest.raises((AttributeError, TypeError)):
            function()
