"""Reward functions. Each maps N samples to rewards [N]; a task optimizes their weighted sum.

The criterion calls them without gradients, and with every model in evaluation mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_ext.metrics import quality
from fairseq_ext.metrics.ngrams import map_batches
from fairseq_ext.metrics.tokenizers import build_word_splitter
from fairseq_ext.rl.discriminators import Discriminator
from fairseq_ext.rl.policy import (
    Samples,
    collate_monolingual,
    collate_reconstruction,
    compute_log_probability,
)

Reward = Callable[[Samples], Tensor]
Detokenizer = Callable[[Sequence[int]], str]


def score_discriminator(discriminator: Discriminator, samples: Samples) -> Tensor:
    """Return -log(1 - D(source, sample))."""
    return F.softplus(discriminator(samples.source, samples.target).float())


def score_language_model(language_model: BaseFairseqModel, samples: Samples) -> Tensor:
    """Return log P(sample) under `language_model`."""
    language_model.to(samples.target.device)
    return compute_log_probability(language_model, collate_monolingual(samples.target))


def score_reconstruction(reverse: BaseFairseqModel, left_pad: bool, samples: Samples) -> Tensor:
    """Return log P(source | sample) under `reverse`, the model of the opposite direction."""
    return compute_log_probability(reverse, collate_reconstruction(samples, left_pad))


def score_bleu(detokenize: Detokenizer, tokenizer_name: str, samples: Samples) -> Tensor:
    """Return sacreBLEU's sentence BLEU, from 0 to 1."""
    pairs = _tokenize_pairs(samples, detokenize, build_word_splitter(tokenizer_name))
    statistics = map_batches(lambda batch: quality.collect_bleu_statistics(batch, 1)[:, 0], pairs)
    scores = quality.compute_bleu(statistics, effective_order=True)
    return samples.target.new_tensor(scores / 100, dtype=torch.float32)


def score_chrf(detokenize: Detokenizer, samples: Samples) -> Tensor:
    """Return sacreBLEU's sentence chrF, from 0 to 1."""
    pairs = _tokenize_pairs(samples, detokenize, quality.remove_spaces)
    scores = quality.compute_chrf(map_batches(quality.collect_chrf_statistics, pairs))
    return samples.target.new_tensor(scores / 100, dtype=torch.float32)


def _tokenize_pairs(
    samples: Samples, detokenize: Detokenizer, tokenize: Callable[[str], Any]
) -> list[list[Any]]:
    """Return [reference, sample] for each sample, in a metric's units."""
    assert samples.reference is not None
    pairs = zip(samples.reference.tolist(), samples.target.tolist(), strict=True)
    return [[tokenize(detokenize(ids)) for ids in pair] for pair in pairs]
