"""Token cutoff (Gao et al. 2022): the embeddings of randomly selected input tokens are zeroed.

A selected token is marked by a negative id, which a hook on the embedding tables maps to zeros. The
mark is part of the id, so a model may pack or reorder its input in any way.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor, nn

from fairseq_ext.corpus.vocabulary import EOS
from fairseq_ext.errors import UserError


def mark_tokens(
    tokens: Tensor, probability: float, vocabulary_size: int, reserved_ids: Collection[int] = ()
) -> Tensor:
    """Return `tokens` with each id made negative with `probability`.

    Args:
        tokens: Token ids, which may be packed with factors. BOS, PAD and EOS are never marked.
        probability: The probability of marking a token.
        vocabulary_size: V. A marked id keeps its value modulo V, which a reconstructor predicts.
        reserved_ids: Further ids that are never marked, such as language tokens.
    """
    is_selected = torch.rand(tokens.shape, device=tokens.device) < probability
    is_selected &= tokens > EOS
    if reserved_ids:
        is_selected &= ~torch.isin(tokens, tokens.new_tensor(list(reserved_ids)))
    return torch.where(is_selected, tokens % vocabulary_size - vocabulary_size, tokens)


@contextmanager
def zero_marked_tokens(model: BaseFairseqModel) -> Iterator[None]:
    """Make the token embeddings of `model` return zeros for the ids that `mark_tokens` marked."""
    masks: list[Tensor] = []

    def clear_marks(_: nn.Module, args: tuple) -> tuple:
        masks.append(args[0] < 0)
        return args[0].clamp(min=0), *args[1:]

    def zero_embeddings(_: nn.Module, args: tuple, embeddings: Tensor) -> Tensor:
        return embeddings.masked_fill(masks.pop()[..., None], 0)

    sides = [getattr(model, name) for name in ("encoder", "decoder") if hasattr(model, name)]
    if not sides or not all(hasattr(side, "embed_tokens") for side in sides):
        raise UserError(
            "--token-cutoff needs a model whose encoder and decoder have `embed_tokens`; "
            "leave it out for this architecture"
        )
    with ExitStack() as stack:
        for table in {side.embed_tokens for side in sides}:
            stack.enter_context(table.register_forward_pre_hook(clear_marks))
            stack.enter_context(table.register_forward_hook(zero_embeddings))
        yield
