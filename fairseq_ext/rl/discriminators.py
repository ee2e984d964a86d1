"""Classifiers of sentence pairs as human or generated (Wu et al. 2018, Yang et al. 2018).

Shapes: B sentences of at most T tokens, padded on either side; N non-padding tokens.
The attribute names of submodules, such as `read` and `judge`, are state-dict keys.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_ext.corpus.vocabulary import PAD
from fairseq_ext.models.rnn.layers import BoundLayers, Cell, SequenceUnroller
from fairseq_ext.ops.dropout_layer_norm import dropout
from fairseq_ext.ops.packing import unpack_to_padded
from fairseq_ext.ops.rnn_cells import LSTM

_KERNEL_SIZES = 1, 2, 3, 4
_DROPOUT = 0.2


class ConvolutionalPooler(nn.Module):
    """Convolutions of several kernel sizes, batch norm, ReLU, and max-pooling over time."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.output_dim = dim * len(_KERNEL_SIZES)
        self.filters = nn.ModuleList(nn.Linear(dim * k, dim, bias=False) for k in _KERNEL_SIZES)
        self.norm = nn.BatchNorm1d(self.output_dim)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Pool embeddings `x` [N, dim], at the true positions of `mask`, to [B, output_dim]."""
        # Keep only windows that start on a token, so that padding stays out of the batch norm.
        padded = F.pad(unpack_to_padded(x, mask), (0, 0, 0, _KERNEL_SIZES[-1] - 1))
        windows = padded.unfold(1, _KERNEL_SIZES[-1], 1).mT[mask].flatten(1)
        features = torch.cat([conv(windows[:, : conv.in_features]) for conv in self.filters], 1)
        return unpack_to_padded(self.norm(features).relu(), mask).amax(1)


class RecurrentPooler(nn.Module):
    """The final hidden state of an LSTM."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.output_dim = 2 * dim
        self.cell = Cell(LSTM, dim, self.output_dim, norm=False)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        initial_state = (x.new_zeros(len(mask), self.output_dim),) * LSTM.state_count
        _, final_state = SequenceUnroller(mask.sum(1))(
            self.cell.build_recurrence(BoundLayers(self)), x, initial_state
        )
        return final_state[0]


POOLERS = {"cnn": ConvolutionalPooler, "lstm": RecurrentPooler}


class _SentenceEncoder(nn.Module):
    def __init__(self, pooler: str, vocab_size: int, dim: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, dim)
        self.read = POOLERS[pooler](dim)

    def forward(self, packed_ids: Tensor) -> Tensor:
        mask = packed_ids != PAD
        x = self.embed(packed_ids[mask] % self.embed.num_embeddings)  # Discard the factors.
        return self.read(dropout(x, _DROPOUT if self.training else 0.0), mask)


class Discriminator(nn.Module):
    """Classifies a translation given its source, or alone if `source_vocab_size` is None."""

    def __init__(
        self, pooler: str, source_vocab_size: int | None, target_vocab_size: int, dim: int
    ) -> None:
        super().__init__()
        self.source = None
        if source_vocab_size is not None:
            self.source = _SentenceEncoder(pooler, source_vocab_size, dim)
        self.target = _SentenceEncoder(pooler, target_vocab_size, dim)
        dim = cast(int, self.target.read.output_dim)
        input_dim = dim if self.source is None else 2 * dim
        # Without a hidden layer, the source could not change which of two targets scores higher.
        self.judge = nn.Sequential(nn.Linear(input_dim, dim), nn.ReLU(), nn.Linear(dim, 1))

    def forward(self, source: Tensor, *targets: Tensor) -> Tensor:
        """Return the logits that the pairs are human: [B] for each of `targets`, concatenated."""
        max_length = max(target.shape[1] for target in targets)
        target = torch.cat([F.pad(t, (0, max_length - t.shape[1]), value=PAD) for t in targets])
        features = [] if self.source is None else [self.source(source).repeat(len(targets), 1)]
        features.append(self.target(target))
        return self.judge(torch.cat(features, 1))[:, 0]

    def compute_loss(
        self, source: Tensor, human: Tensor, generated: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the 2B pairs' summed cross-entropy, and whether each was classified correctly."""
        logits = self(source, human, generated).float()
        labels = torch.arange(len(logits), device=logits.device) < len(source)
        loss = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum")
        return loss, (logits > 0) == labels
