"""A translation model as a policy: sampling, scoring and the REINFORCE loss (Williams 1992).

Shapes: B sentences with K samples each, N = B * K; S source and T target positions.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_ext.corpus.vocabulary import BOS, PAD
from fairseq_ext.models.decoding import build_incremental_decoder
from fairseq_ext.ops.packing import move_eos_to_beginning
from fairseq_ext.ops.softmax import Readout, compute_cross_entropy
from fairseq_ext.search.batching import pad_rows
from fairseq_ext.search.beam_search import run_beam_search
from fairseq_ext.search.constraints import DecodingConstraints, compute_max_lengths
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.search.strategies import Sampling

Batch = dict[str, Any]


class Samples(NamedTuple):
    """Sampled translations. The K samples of a sentence are consecutive rows."""

    source: Tensor  # [N, S]
    target: Tensor  # [N, T], each row ending in EOS
    sampled_mask: Tensor  # [N, T], false for padding, and for a forced prefix or EOS
    reference: Tensor | None  # [N, T'], None for monolingual sentences


@dataclass
class Policy:
    """The distribution of `model`, which must be in evaluation mode, at `options.temperature`."""

    model: BaseFairseqModel
    options: SearchOptions
    left_pad: bool = True
    prefix_length: int = 0  # the reserved symbols that start each target, such as a language token

    def sample(
        self, source: Tensor, count: int, seed: int, reference: Tensor | None = None
    ) -> Samples:
        """Sample `count` translations of each row of `source` [B, S], and repeat `reference`.

        Each sample starts with the first `prefix_length` tokens of its row of `reference`.
        """
        prefix = None
        if self.prefix_length and reference is not None:
            prefix = _move_padding(reference)[:, : self.prefix_length]
        max_positions = self.model.max_decoder_positions() - 1  # Reconstruction prepends a tag.
        max_lengths = compute_max_lengths(self.options, (source != PAD).sum(1), max_positions)
        with torch.no_grad():
            decoder = build_incremental_decoder(self.model)
        with torch.inference_mode():
            constraints = DecodingConstraints(self.options, max_lengths, prefix)
            results = run_beam_search([decoder], source, Sampling(1, count), constraints, seed)
        target = pad_rows([beam[0].tokens for beams in results for beam in beams]).to(source.device)
        positions = torch.arange(target.shape[1], device=target.device)
        is_within_limit = positions < max_lengths.repeat_interleave(count)[:, None]
        return Samples(
            source.repeat_interleave(count, 0),
            target,
            (target != PAD) & is_within_limit & (positions >= self.prefix_length),
            None if reference is None else reference.repeat_interleave(count, 0),
        )

    def compute_loss(self, samples: Samples, advantages: Tensor) -> Tensor:
        """Return the REINFORCE loss for `advantages` [B, K], summed over the B sentences."""
        weights = advantages.reshape(-1, 1) * samples.sampled_mask / advantages.shape[1]
        batch = collate_pairs(samples.source, samples.target, self.left_pad)
        return _compute_nll(self.model, batch, weights, self.options.temperature)[0]


def compute_advantages(rewards: Tensor, normalize: bool) -> Tensor:
    """Subtract from `rewards` [B, K] the mean of the sentence's other samples.

    With K = 1 the baseline is the mean of the batch's other samples. Leaving a sample out of its
    baseline keeps the estimate unbiased. `normalize` scales the result to a mean square of 1.
    """
    groups = rewards if rewards.shape[1] > 1 else rewards.T
    count = groups.shape[1]
    advantages = (groups - groups.mean(1, keepdim=True)) * count / max(count - 1, 1)
    if normalize:
        advantages = advantages / (advantages.square().mean().sqrt() + 1e-4)
    return advantages.reshape(rewards.shape)


@torch.no_grad()
def compute_log_probability(model: BaseFairseqModel, batch: Batch) -> Tensor:
    """Return the log-probability [B] of each target sentence of `batch` under `model`."""
    return -_compute_nll(model, batch)[1]


def _compute_nll(
    model: BaseFairseqModel, batch: Batch, weights: Tensor | None = None, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return the tokens' NLL summed with constant `weights` [B, T], and each sentence's NLL [B]."""
    mask = batch["target"] != PAD
    tokens = batch["target"][mask]
    weights = None if weights is None else weights[mask]
    if hasattr(model, "readout") and not model.find_unsupported_feature():
        states, weight, bias = model(**batch["net_input"], readout=True)
        bias = None if bias is None else bias / temperature
        readout = Readout(states / temperature, weight, bias)
        loss, nlls = compute_cross_entropy(readout, tokens, weights=weights)
    else:
        log_probs = model.get_normalized_probs(model(**batch["net_input"]), log_probs=True)
        nlls = F.cross_entropy(log_probs[mask] / temperature, tokens, reduction="none")
        loss = (nlls if weights is None else nlls * weights).sum()
    return loss, nlls.new_zeros(mask.shape).masked_scatter_(mask, nlls.detach()).sum(1)


def collate_pairs(source: Tensor, target: Tensor, left_pad: bool) -> Batch:
    """Return fairseq's translation batch for `source` and `target`, each padded on either side."""
    target = _move_padding(target)
    net_input = _build_net_input(_move_padding(source, left_pad))
    net_input["prev_output_tokens"] = move_eos_to_beginning(target)
    return {"net_input": net_input, "target": target, "ntokens": int((target != PAD).sum())}


def collate_reconstruction(samples: Samples, left_pad: bool) -> Batch:
    """Return the batch that translates `samples` back to their sources.

    It is tagged as by `backtranslate --tag`, which keeps the monolingual domain's style out of the
    translations of untagged text.
    """
    tagged = F.pad(_move_padding(samples.target), (1, 0), value=BOS)
    return collate_pairs(tagged, samples.source, left_pad)


def collate_monolingual(tokens: Tensor) -> Batch:
    """Return fairseq's language-modeling batch for `tokens` [B, T]."""
    tokens = _move_padding(tokens)
    return {"net_input": _build_net_input(move_eos_to_beginning(tokens)), "target": tokens}


def _build_net_input(tokens: Tensor) -> Batch:
    return {"src_tokens": tokens, "src_lengths": (tokens != PAD).sum(1)}


def _move_padding(tokens: Tensor, left_pad: bool = False) -> Tensor:
    goes_last = tokens != PAD if left_pad else tokens == PAD
    return tokens.gather(1, goes_last.argsort(dim=1, stable=True))
