"""Embeddings for any architecture: source factors, and initialization from word vectors."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.models import BaseFairseqModel, FairseqDecoder, FairseqEncoder
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig
from torch import Tensor, nn

from fairseq_ext.corpus.codes import unpack
from fairseq_ext.errors import UserError
from fairseq_ext.models.word_vectors import load_word_vectors

type ModelConfig = Namespace | DictConfig | FairseqDataclass


@dataclass
class FactorEmbeddingConfig(FairseqDataclass):
    factor_combine: ChoiceEnum(["concat", "sum"]) = field(  # type: ignore[valid-type]
        default="concat", metadata={"help": "how to combine token and factor embeddings"}
    )
    factor_embed_dim: int | None = field(
        default=None,
        metadata={
            "help": "width of each factor when concatenated; by default its number of tags, "
            "up to a sixteenth of --encoder-embed-dim"
        },
    )


class FactoredEmbedding(nn.Module):
    """An `nn.Embedding` for packed ids of a token and its tags (Sennrich and Haddow 2016).

    Tag embeddings of `embed_dim` are added to the token's. Smaller ones are concatenated with it,
    replacing its last columns if `tokens` has the full dimension because a decoder shares it.
    """

    def __init__(self, tokens: nn.Embedding, tags: Sequence[nn.Embedding], embed_dim: int) -> None:
        super().__init__()
        self.tokens = tokens
        self.tags = nn.ModuleList(tags)
        self.embedding_dim = embed_dim
        self.padding_idx = tokens.padding_idx
        self._sizes = [table.num_embeddings for table in (tokens, *tags)]
        self._summed = tags[0].embedding_dim == embed_dim
        self._token_dim = embed_dim - sum(table.embedding_dim for table in tags)

    def forward(self, packed_ids: Tensor) -> Tensor:
        columns = zip((self.tokens, *self.tags), unpack(packed_ids, self._sizes), strict=True)
        token, *tags = (table(ids) for table, ids in columns)
        if self._summed:
            return sum(tags, token)
        return torch.cat([token[..., : self._token_dim], *tags], dim=-1)


def add_factor_embeddings(model: BaseFairseqModel, cfg: ModelConfig, task: FairseqTask) -> None:
    """Make `model.encoder` embed the factors of the task's data directory, if it has any."""
    factors = getattr(getattr(task, "data_directory", None), "factors", None)
    if not factors:
        return
    tokens = getattr(getattr(model, "encoder", None), "embed_tokens", None)
    if isinstance(tokens, FactoredEmbedding):
        return
    if not isinstance(tokens, nn.Embedding):
        raise UserError("this architecture cannot read factors; prepare the data without --factors")
    embed_dim = tokens.embedding_dim
    std = tokens.weight.std().item()
    factor_dim = getattr(cfg, "factor_embed_dim", None)
    if getattr(cfg, "factor_combine", FactorEmbeddingConfig.factor_combine) == "sum":
        if factor_dim not in (None, embed_dim):
            raise UserError("--factor-combine sum takes no --factor-embed-dim: tags are full width")
        factor_dims = [embed_dim] * len(factors)
        std /= 2 * len(factors) ** 0.5  # their sum has half the token's std
    else:
        default_dims = [min(size, max(embed_dim // 16, 1)) for size in factors.values()]
        factor_dims = default_dims if factor_dim is None else [factor_dim] * len(factors)
        if not 0 < sum(factor_dims) < embed_dim:
            raise UserError(
                f"the factors {', '.join(factors)} would take {sum(factor_dims)} of "
                f"--encoder-embed-dim {embed_dim}: tags and tokens each need some, so change it or "
                "--factor-embed-dim"
            )
        if tokens is not model.decoder.embed_tokens:
            token_weight = tokens.weight.detach()[:, sum(factor_dims) :].contiguous()
            frozen = not tokens.weight.requires_grad
            tokens = nn.Embedding.from_pretrained(token_weight, frozen, tokens.padding_idx)
    tags = [
        build_embedding(*shape, 0, std) for shape in zip(factors.values(), factor_dims, strict=True)
    ]
    model.encoder.embed_tokens = FactoredEmbedding(tokens, tags, embed_dim)


def build_embedding(size: int, embed_dim: int, padding_index: int, std: float) -> nn.Embedding:
    table = nn.Embedding(size, embed_dim, padding_index)
    table.weight.data.mul_(std)
    return table


def get_token_embedding(side: FairseqEncoder | FairseqDecoder) -> nn.Embedding:
    """Return the token embedding table of `side`, without its factors."""
    return getattr(side.embed_tokens, "tokens", side.embed_tokens)


def pop_embedding_paths(cfg: ModelConfig) -> dict[str, str]:
    """Return each side's embedding path, and clear it so that checkpoints do not need the file."""
    # fairseq may give a model a copy of its config, and it saves the original.
    original = getattr(cfg._get_parent(), "model", cfg) if isinstance(cfg, DictConfig) else cfg
    paths = {}
    for side in "encoder", "decoder":
        key = f"{side}_embed_path"
        if path := getattr(cfg, key, None):
            paths[side] = path
            setattr(cfg, key, None)
            setattr(original, key, None)
    return paths


def load_pretrained_embeddings(model: BaseFairseqModel, paths: dict[str, str]) -> None:
    if len(set(paths.values())) > 1 and get_token_embedding(model.encoder) is get_token_embedding(
        model.decoder
    ):
        raise UserError("with --share-all-embeddings, give --encoder-embed-path alone")
    for name, path in paths.items():
        side = getattr(model, name)
        table = get_token_embedding(side)
        has_factors = table.embedding_dim < side.embed_tokens.embedding_dim
        load_word_vectors(table, side.dictionary.symbols, path, name, has_factors)
