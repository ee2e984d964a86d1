"""The recurrent layers, and their unrolling over packed rows [N, D] with no work on padding."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from fairseq_ext.models.fast_path import has_custom_code
from fairseq_ext.ops.additive_attention import AttentionFunction, bind_attention
from fairseq_ext.ops.dropout_layer_norm import dropout
from fairseq_ext.ops.matmul import Linear, bind_linear
from fairseq_ext.ops.packing import PackedLayout
from fairseq_ext.ops.rnn_cells import CellType, State

# A layer's outputs, each [N, ...], and its new state.
LayerOutput = tuple[tuple[Tensor, ...], State]


class Recurrence(NamedTuple):
    project_input: Linear  # needs no state, so it runs on all steps at once
    step: Callable[[Tensor, State, Tensor], LayerOutput]  # projected input, state, sentence indices


class EncoderOutput(NamedTuple):
    states: Tensor  # [P, C], one row per non-padding token
    non_padding_mask: Tensor  # [B, S]
    final_states: list[State]  # each layer's, after the whole sentence

    def select(self, sentences: Tensor) -> EncoderOutput:
        rows = self.non_padding_mask.flatten().cumsum(0).view_as(self.non_padding_mask) - 1
        mask = self.non_padding_mask[sentences]
        final_states = [tuple(part[sentences] for part in state) for state in self.final_states]
        return EncoderOutput(self.states[rows[sentences][mask]], mask, final_states)


class Projection(nn.Module):
    """A linear layer, with a layer norm (Ba et al. 2016) before its bias if `norm`."""

    def __init__(self, in_dim: int, out_dim: int, bias: bool = True, norm: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(out_dim, in_dim)))
        self.bias = nn.Parameter(torch.zeros(out_dim)) if bias else None
        self.gain = nn.Parameter(torch.full([out_dim], 0.5)) if norm else None

    def forward(self, x: Tensor) -> Tensor:
        return self.bind_weights()(x)

    def bind_weights(self) -> Linear:
        """Return `forward` with the current weights prepacked for repeated calls."""
        gain, bias = self.gain, self.bias
        if gain is None:
            return bind_linear(self.weight, bias)
        linear = bind_linear(self.weight)

        def project_and_normalize(x: Tensor) -> Tensor:
            y = linear(x)
            return F.layer_norm(y, gain.shape, gain, bias).to(y.dtype)

        return project_and_normalize


class BoundLayers:
    """The projections and dropouts of `model` as fast functions, valid until its weights change.

    A layer of another type, or with a hook or a replaced method, is called as a module instead.
    """

    def __init__(self, model: nn.Module, with_dropout: bool = True) -> None:
        self._functions: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
        layer: Any
        for layer in model.modules():
            if type(layer) is Projection and not has_custom_code(layer):
                self._functions[layer] = layer.bind_weights()
            elif type(layer) is FairseqDropout and not has_custom_code(layer):
                active = with_dropout and (layer.training or layer.apply_during_inference)
                self._functions[layer] = partial(dropout, probability=layer.p if active else 0.0)

    def __getitem__(self, layer: nn.Module) -> Callable[[Tensor], Tensor]:
        return self._functions.get(layer, layer)


class Cell(nn.Module):
    """A GRU or LSTM layer. Its only output is the new hidden state."""

    def __init__(self, cell_type: CellType, in_dim: int, hidden_size: int, norm: bool) -> None:
        super().__init__()
        self.cell_type = cell_type
        biases = torch.tensor(cell_type.initial_biases).repeat_interleave(hidden_size)
        self.input = Projection(in_dim, len(biases), norm=norm)
        self.input.bias = nn.Parameter(biases)
        self.hidden = Projection(hidden_size, len(biases), bias=False, norm=norm)

    def forward(self, bound: BoundLayers, projected: Tensor, state: State) -> State:
        """Return the state after one step, given that step's `projected` input."""
        return self.cell_type.update_state(state[-1], projected, bound[self.hidden](state[0]))

    def build_recurrence(self, bound: BoundLayers) -> Recurrence:
        def step(projected: Tensor, state: State, sentences: Tensor) -> LayerOutput:
            state = self(bound, projected, state)
            return state[:1], state

        return Recurrence(bound[self.input], step)


class AttentionCell(nn.Module):
    """A layer that attends at each step. It outputs the hidden state, context and weights.

    The plain form (Bahdanau et al. 2015) attends from the previous state, then reads the token and
    the context together. The `conditional` form (Sennrich et al. 2017) reads the token, attends
    from the resulting state, and reads the context with a second cell.
    """

    def __init__(self, cell: Cell, context_dim: int, conditional: bool) -> None:
        super().__init__()
        gates_dim, hidden_size = cell.hidden.weight.shape
        norm = cell.hidden.gain is not None
        self.cell = cell
        self.key = Projection(context_dim, hidden_size)
        self.query = Projection(hidden_size, hidden_size, bias=False)
        self.vector = nn.Parameter(torch.randn(hidden_size) * hidden_size**-0.5)
        self.conditional = conditional
        if conditional:
            self.second = Cell(cell.cell_type, context_dim, hidden_size, norm)
        else:
            self.context = Projection(context_dim, gates_dim, bias=False, norm=norm)

    def forward(
        self,
        bound: BoundLayers,
        attend: AttentionFunction,
        x: Tensor,
        state: State,
        sentences: Tensor,
    ) -> LayerOutput:
        """Run one step on the projected input `x`, whose rows belong to `sentences`."""
        if self.conditional:
            state = self.cell(bound, x, state)
        context, weights = attend(bound[self.query](state[0]), sentences)
        if self.conditional:
            state = self.second(bound, bound[self.second.input](context), state)
        else:
            state = self.cell(bound, x + bound[self.context](context), state)
        return (state[0], context, weights), state

    def build_recurrence(self, bound: BoundLayers, encoder_out: EncoderOutput) -> Recurrence:
        states, mask, _ = encoder_out
        layout = PackedLayout(mask.nonzero()[:, 0].contiguous(), *mask.shape)
        attend = bind_attention(bound[self.key](states), states, self.vector, layout)
        return Recurrence(bound[self.cell.input], partial(self, bound, attend))


class _Permute(torch.autograd.Function):
    """`x[indices]`, whose gradient is a second gather rather than torch's slower scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.contiguous().index_select(0, ctx.inverse), None, None


class _Permutation:
    def __init__(self, indices: Tensor) -> None:
        self.indices = indices
        self.inverse = torch.empty_like(indices)
        self.inverse[indices] = torch.arange(len(indices), device=indices.device)

    def apply(self, x: Tensor) -> Tensor:
        return _Permute.apply(x, self.indices, self.inverse)

    def undo(self, groups: Iterable[Sequence[Tensor]]) -> tuple[Tensor, ...]:
        """Concatenate the corresponding matrices of `groups`, and restore their row order."""
        concatenated = map(torch.cat, zip(*groups, strict=True))
        return tuple(_Permute.apply(x, self.inverse, self.indices) for x in concatenated)


class SequenceUnroller:
    """Applies a recurrence to whole sentences of `lengths` [B], from their end if `reverse`.

    Rows are reordered by time step, longest sentence first, so the batch shrinks as sentences end.
    """

    def __init__(self, lengths: Tensor, reverse: bool = False) -> None:
        order = lengths.argsort(descending=True, stable=True)
        ends, lengths = lengths.cumsum(0)[order], lengths[order]
        steps = torch.arange(int(lengths[0]), device=lengths.device)[:, None]
        is_active = steps < lengths
        rows = ends - 1 - steps if reverse else ends - lengths + steps
        self.sentence_order = _Permutation(order)
        self.token_order = _Permutation(rows[is_active])
        self.batch_sizes: list[int] = is_active.sum(1).tolist()

    def __call__(self, recurrence: Recurrence, x: Tensor, state: State) -> LayerOutput:
        sentences = self.sentence_order.indices
        state = tuple(map(self.sentence_order.apply, state))
        outputs, final_states = [], []
        inputs = recurrence.project_input(self.token_order.apply(x))
        for projected in inputs.split(self.batch_sizes):
            batch_size = projected.shape[0]
            if ended_count := sentences.shape[0] - batch_size:
                splits = [part.split([batch_size, ended_count]) for part in state]
                state, final_state = zip(*splits, strict=True)
                final_states.append(final_state)
                sentences = sentences[:batch_size]
            output, state = recurrence.step(projected, state, sentences)
            outputs.append(output)
        final_states.append(state)
        return self.token_order.undo(outputs), self.sentence_order.undo(reversed(final_states))
