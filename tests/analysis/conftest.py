"""A random Transformer with a small vocabulary, and reference decoding on fairseq's own layers."""

from types import SimpleNamespace

import pytest
import torch

from fairseq_ext.corpus.tokenizers import WhitespaceTokenizer
from fairseq_ext.corpus.vocabulary import EOS, Vocabulary
from fairseq_ext.models.searcher import ModelSearcher
from tests.search.helpers import build_model

HEADS = 4
VOCABULARY = Vocabulary(
    [".", "sub@@", *(f"w{index}" for index in range(31))], WhitespaceTokenizer()
)
DIRECTORY = SimpleNamespace(
    source=VOCABULARY,
    target=VOCABULARY,
    encode_source=lambda sentences, tags: VOCABULARY.encode(sentences),
    add_source_template=list,
    source_template_length=0,
    target_prefix=[],
)


@pytest.fixture
def transformer():
    """Few positions keep its translations short."""
    return build_model(max_target_positions=30)


@pytest.fixture(params=["fast_path", "user_code"])
def searcher(request, transformer, backend):
    if request.param == "user_code":
        transformer.encoder.register_forward_hook(lambda *args: None)
    return ModelSearcher([transformer], VOCABULARY.decode)


@torch.no_grad()
def run_reference_step(transformer, source, prefix, head=None):
    """Return the attention [H, S] and log-probabilities [V] after `prefix`, forcing `head`."""
    captured = []

    def edit_output(module, args, kwargs, result):
        output, weights = result[0], result[1][:, 0, -1]
        captured.append(weights)
        if head is not None:
            output[-1, 0] = module.out_proj(weights[head] @ module.v_proj(kwargs["value"])[:, 0])

    attention = transformer.decoder.layers[-1].encoder_attn
    hook = attention.register_forward_hook(edit_output, with_kwargs=True)
    logits, _ = transformer(torch.tensor([source]), None, torch.tensor([[EOS, *prefix]]))
    hook.remove()
    return captured[0], logits[0, -1].log_softmax(0)


def run_reference_greedy(transformer, source, limit, prefix=(), head=None):
    """Return up to `limit` tokens without EOS, forcing `head` for the first after `prefix`."""
    tokens = list(prefix)
    while len(tokens) < limit:
        forced = head if len(tokens) == len(prefix) else None
        log_probs = run_reference_step(transformer, source, tokens, forced)[1]
        log_probs[[1] if tokens else [1, EOS]] = -torch.inf
        if (token := int(log_probs.argmax())) == EOS:
            break
        tokens.append(token)
    return tokens
