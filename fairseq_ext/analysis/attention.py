"""Trace and steer the heads of the last layer's cross-attention (Sun et al. 2020).

Shapes: N unfinished sentences or prefixes, H heads, S source tokens, V target tokens.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from fairseq.modules import MultiheadAttention
from torch import Tensor

from fairseq_ext.analysis.tokens import label_tokens
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import EOS
from fairseq_ext.errors import UserError
from fairseq_ext.models.decoding import FallbackDecoder
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.search.decoder import AttentionEdit, DecoderState, StepOutput
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.search.searcher import TokenIds
from fairseq_ext.search.strategies import HeadSteering, broadcast_head
from fairseq_ext.tasks.target_prefix import apply_template


@dataclass(frozen=True)
class SteeringResult:
    """The result of copying one head's attention to all heads, for the token after the prefix."""

    head: int
    attends_to: str  # the source token with the largest weight
    weight: float
    next_token: str  # the most probable one
    probability: float
    translation: str  # the prefix and its best continuation


class AttentionStep(NamedTuple):
    sentences: Tensor  # [N], indices into the batch
    attention: Tensor  # [N, H, S], zero past the end of a sentence
    logits: Tensor  # [N, V]
    forced_logits: Tensor  # [N, H, V], with each head's attention copied to all heads


@dataclass(frozen=True)
class AttentionMap:
    translation: str
    source: list[str]  # S tokens
    target: list[str]  # T tokens
    weights: list[list[list[float]]]  # [H, T, S]


class SentenceAnalysis:
    """Analyzes the source `text`, whose translation starts with `prefix`, which may be empty."""

    def __init__(
        self,
        searcher: ModelSearcher,
        directory: DataFolder,
        text: str,
        prefix: str = "",
        tags: Mapping[str, Sequence[str]] | None = None,
        beam: int = 5,
    ) -> None:
        self.text = text
        self._searcher = searcher = enable_head_edits(searcher, directory)
        self._vocabulary = directory.target
        self._options = SearchOptions(beam=beam)
        (self._source,) = directory.encode_source([text], tags)
        self._prefix = directory.target.encode([prefix])[0][:-1]
        self._source_labels = label_tokens(directory.source, self._source)
        length = len(self._source)
        text_length = length - directory.source_template_length  # with EOS
        if text_length == 1:
            raise UserError("the sentence is blank: give some text to translate")
        if length > searcher.max_source_length:
            raise UserError(
                f"the sentence has {length:,} tokens, and this model translates at most "
                f"{searcher.max_source_length:,} at once: give a shorter one"
            )
        _, max_length = self._options.compute_length_limits(
            text_length, searcher.max_target_positions
        )
        if len(self._prefix) >= max_length:
            raise UserError(
                f"the prefix has {len(self._prefix):,} tokens, and the whole translation may have "
                f"{max_length:,}: give a shorter one"
            )

    def compute_attention(self, translation: str | None = None) -> AttentionMap:
        """Return each head's attention along `translation`.

        By default, that is the best translation that starts with the prefix.
        """
        if translation is None:
            prefixes = [self._prefix] if self._prefix else None
            target = self._searcher([self._source], self._options, prefixes)[0][0].tokens
        else:
            (target,) = self._vocabulary.encode([translation])
            if len(target) > self._searcher.max_target_positions:
                raise UserError(
                    f"the translation has {len(target):,} tokens, and this model supports at most "
                    f"{self._searcher.max_target_positions:,}: give a shorter one"
                )
        steps = trace_attention(self._searcher, [self._source], [target])
        weights = torch.stack([step.attention[0, :, : len(self._source)] for step in steps], dim=1)
        return AttentionMap(
            translation=self._vocabulary.decode(target),
            source=self._source_labels,
            target=label_tokens(self._vocabulary, target),
            weights=weights.double().round(decimals=4).tolist(),
        )

    def steer(self) -> list[SteeringResult]:
        """Force each head for the token after the prefix, and search for the continuation."""
        searcher = self._searcher
        *_, step = trace_attention(searcher, [self._source], [[*self._prefix, EOS]])
        weights, positions = step.attention[0].max(1)
        probabilities, tokens = step.forced_logits[0].softmax(1).max(1)
        (hypotheses_by_head,) = searcher.search_batch(
            searcher.pad_rows([self._source]),
            HeadSteering(self._options.beam, searcher.head_count, position=len(self._prefix)),
            self._options,
            searcher.pad_rows([self._prefix]) if self._prefix else None,
        )
        return [
            SteeringResult(
                head,
                attends_to=self._source_labels[positions[head]],
                weight=float(weights[head]),
                next_token=label_tokens(self._vocabulary, [int(tokens[head])])[0],
                probability=float(probabilities[head]),
                translation=self._vocabulary.decode(hypotheses[0].tokens),
            )
            for head, hypotheses in enumerate(hypotheses_by_head)
        ]


def enable_head_edits(searcher: ModelSearcher, directory: DataFolder) -> ModelSearcher:
    """Return a searcher for the direction of `directory` that can edit attention.

    Raises `UserError` if the model has no such attention.
    """
    if len(searcher.decoders) > 1:
        raise UserError("heads belong to one model: name a single checkpoint, not an ensemble")
    if isinstance(decoder := searcher.decoders[0], FallbackDecoder) and not searcher.head_count:
        searcher = copy.copy(searcher)
        searcher.decoders = [_HookedDecoder(decoder)]
    if not searcher.head_count:
        raise UserError(
            "heads can only be studied in a Transformer with ordinary multi-head attention, "
            "which this model lacks"
        )
    return apply_template(searcher, directory)


@torch.inference_mode()
def trace_attention(
    searcher: ModelSearcher, sources: Sequence[TokenIds], targets: Sequence[TokenIds]
) -> Iterator[AttentionStep]:
    """Decode `targets` with teacher forcing, and yield a step for each token of the longest."""
    variant_count = searcher.head_count + 1  # Each head is forced, and then none.
    device = searcher.device
    source = searcher.pad_rows(sources, searcher.left_pad)
    state = searcher.decoders[0].start(source, variant_count, False)
    inputs = searcher.pad_rows([[EOS, *target[:-1]] for target in targets])
    lengths = torch.tensor([len(target) for target in targets], device=device)
    captured = []

    def force_each_head(weights: Tensor) -> tuple[Tensor, Tensor]:
        index = torch.arange(len(weights) * variant_count, device=device)
        heads = index % variant_count
        prefixes, edited, rows = broadcast_head(heads, index // variant_count, weights)
        captured.append((weights, rows))
        return prefixes, edited

    sentences = torch.arange(len(sources), device=device)
    for position in range(inputs.shape[1]):
        parents = (lengths[sentences] > position).nonzero()[:, 0]
        sentences = sentences[parents]
        logits = state.step(parents, inputs[sentences, position], force_each_head).logits
        attention, rows = captured.pop()
        logits = logits[rows].float().unflatten(0, (-1, variant_count))
        yield AttentionStep(sentences, attention, logits[:, -1], logits[:, :-1])


class _HookedDecoder(FallbackDecoder):
    """Adds attention edits to a model that runs its own layers, such as a user's architecture."""

    def __init__(self, decoder: FallbackDecoder) -> None:
        super().__init__(decoder.model)
        self.rescore = decoder.rescore
        for module in self.model.decoder.modules():
            if isinstance(module, MultiheadAttention) and module.encoder_decoder_attention:
                self.attention = module
                has_extra_keys = module.bias_k is not None or module.add_zero_attn
                is_standard = type(module) is MultiheadAttention and not has_extra_keys
                self.heads = module.num_heads if is_standard else 0

    def start(self, source: Tensor, max_prefixes: int, with_attention: bool) -> DecoderState:
        return _HookedState(self, super().start(source, max_prefixes, with_attention))


@dataclass
class _HookedState(DecoderState):
    decoder: _HookedDecoder
    state: DecoderState

    def step(
        self, parents: Tensor, tokens: Tensor, edit: AttentionEdit | None = None
    ) -> StepOutput:
        """Run the step once to read the weights, and on a copy of the state to apply `edit`."""
        if edit is None:
            return self.state.step(parents, tokens)
        attention = self.decoder.attention
        shared_modules = {id(module): module for module in self.decoder.model.modules()}
        edited_state = copy.deepcopy(self.state, shared_modules)
        calls = []

        def record_call(module: Any, args: Any, kwargs: Any, output: Any) -> None:
            calls.append(inspect.signature(module.forward).bind(*args, **kwargs).arguments)

        with attention.register_forward_hook(record_call, with_kwargs=True):
            self.state.step(parents, tokens)
        weights, values = _compute_head_inputs(attention, calls[-1])
        prefixes, weights = edit(weights)
        context = torch.einsum("nhs,nshd->nhd", weights.to(values), values[prefixes]).flatten(1)

        def replace_output(module: Any, args: Any, output: Any) -> Any:
            return torch.cat([output[0][:-1], module.out_proj(context)[None]]), output[1]

        with attention.register_forward_hook(replace_output):
            return edited_state.step(parents[prefixes], tokens[prefixes])


def _compute_head_inputs(
    attention: MultiheadAttention, arguments: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Return the last query's weights [N, H, S] and the values [N, S, H, D], right-padded."""
    overrides = {"incremental_state": None, "static_kv": True, "need_head_weights": True}
    weights = attention.forward(**arguments | overrides)[1][:, :, -1].permute(1, 2, 0)
    values = attention.v_proj(arguments["key"]).transpose(0, 1)
    if (padding_mask := arguments.get("key_padding_mask")) is not None:
        columns = padding_mask.argsort(dim=1, stable=True)[:, :, None]
        weights = weights.take_along_dim(columns, 1)
        values = values.take_along_dim(columns, 1)
    return weights.mT, values.unflatten(2, (attention.num_heads, -1))
