"""Tiny recurrent models built from flags, and an unbatched reference implementation."""

import argparse

import torch
import torch.nn.functional as F
from fairseq import models

from tests import tiny

SIZES = (
    "--encoder-embed-dim 20 --decoder-embed-dim 12 --encoder-hidden-size 19 "
    "--decoder-hidden-size 19 --dropout 0"
)
VARIANTS = {
    "conditional GRU": "gru_attention --encoder-hidden-size 9",
    "plain GRU, normed, stacked": "gru_attention --no-conditional --layer-norm --encoder-layers 2 "
    "--decoder-layers 3 --no-share-decoder-input-output-embed --decoder-out-embed-dim 7",
    "attention LSTM, stacked": "lstm_attention --encoder-layers 2 --decoder-layers 2",
    "conditional LSTM, one way": "lstm_attention --conditional --no-encoder-bidirectional",
    "seq2seq": "lstm_seq2seq",
    "seq2seq, unreversed": "lstm_seq2seq --no-reverse-source --layer-norm",
}


def parse_flags(command, sizes=SIZES):
    """Parse `command`, an architecture name and flags that override `sizes`."""
    arch, *flags = command.split()
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    models.ARCH_MODEL_REGISTRY[arch].add_args(parser)
    args = parser.parse_args([*sizes.split(), *flags], argparse.Namespace(arch=arch))
    models.ARCH_CONFIG_REGISTRY[arch](args)
    return args


def build_from_flags(command, task=None, sizes=SIZES, noise=0.2, seed=0):
    """Return a model with `noise` added to every weight, in evaluation mode."""
    torch.manual_seed(seed)
    model = models.build_model(parse_flags(command, sizes), task or tiny.build_task())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * noise)
    return model.eval()


def compute_gradients(loss, model):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, model.parameters())])


# The equations, for one sentence and one token at a time. The gates are torch's own.


def project(layer, x):
    y = layer.weight @ x
    if layer.gain is not None:
        y = F.layer_norm(y, y.shape) * layer.gain
    return y if layer.bias is None else y + layer.bias


def update_state(cell, projected, state):
    """Run torch's cell with the two projections as their biases."""
    size, biases = len(state[0]), (projected, project(cell.hidden, state[0]))
    zeros = torch.zeros(1, size), torch.zeros(len(projected), size)
    if len(state) == 1:
        return (torch.gru_cell(zeros[0], state[0][None], zeros[1], zeros[1], *biases)[0],)
    state = [part[None] for part in state]
    new = torch.lstm_cell(zeros[0], state, zeros[1], zeros[1], *biases)
    return tuple(part[0] for part in new)


def encode_reference(encoder, tokens, reverse_flags, residual):
    """Return the top states [S, C], and each layer's last state."""
    x, last_states = encoder.embed_tokens(tokens), []
    for depth, cells in enumerate(encoder.layers):
        outputs, final_states = [], []
        for cell, from_end in zip(cells, reverse_flags, strict=True):
            state, hidden_states = (torch.zeros(encoder.hidden_size),) * encoder.state_count, []
            for row in x.flip(0) if from_end else x:
                state = update_state(cell, project(cell.input, row), state)
                hidden_states.append(state[0])
            outputs.append(torch.stack(hidden_states[::-1] if from_end else hidden_states))
            final_states.append(state)
        x = torch.cat(outputs, dim=1) + (x if depth and residual else 0)
        last_states.append(tuple(torch.cat(parts) for parts in zip(*final_states, strict=True)))
    return x, last_states


def decode_reference(decoder, encoder_states, last_states, previous):
    """Return log-probabilities [T, V], and the top states [T, H]."""
    first, states, logits, top_states = decoder.layers[0], list(last_states), [], []
    if decoder.has_attention:
        bridged = project(decoder.bridge, last_states[-1][0]).tanh()
        states = [
            tuple(state) for state in bridged.view(-1, decoder.state_count, decoder.hidden_size)
        ]
        keys = torch.stack([project(first.key, row) for row in encoder_states])

    def attend(state):
        return ((project(first.query, state[0]) + keys).tanh() @ first.vector).softmax(
            0
        ) @ encoder_states

    for embedded in decoder.embed_tokens(previous):
        if not decoder.has_attention:
            states[0] = update_state(first, project(first.input, embedded), states[0])
        elif first.conditional:
            intermediate = update_state(first.cell, project(first.cell.input, embedded), states[0])
            context = attend(intermediate)
            states[0] = update_state(
                first.second, project(first.second.input, context), intermediate
            )
        else:
            context = attend(states[0])
            projected = project(first.cell.input, embedded) + project(first.context, context)
            states[0] = update_state(first.cell, projected, states[0])
        x = states[0][0]
        for depth, cell in enumerate(decoder.layers[1:], 1):
            states[depth] = update_state(cell, project(cell.input, x), states[depth])
            x = states[depth][0] + (x if decoder.has_attention else 0)
        mix_input = torch.cat([x, context, embedded]) if decoder.has_attention else x
        logits.append(decoder.output_projection(project(decoder.mix, mix_input).tanh()))
        top_states.append(x)
    return torch.stack(logits).log_softmax(1), torch.stack(top_states)


def translate_reference(model, command, source, target):
    """Return the NLL of each token of `target`, and the decoder's top states."""
    if command.startswith("lstm_seq2seq"):
        reverse_flags, residual = ["--no-reverse-source" not in command], False
    else:
        reverse_flags, residual = (
            [False, True][: 2 - ("--no-encoder-bidirectional" in command)],
            True,
        )
    encoder_states, last_states = encode_reference(model.encoder, source, reverse_flags, residual)
    log_probs, states = decode_reference(model.decoder, encoder_states, last_states, target.roll(1))
    return F.nll_loss(log_probs, target, reduction="none"), states


def iterate_pairs(sample):
    for source, target in zip(sample["net_input"]["src_tokens"], sample["target"], strict=True):
        yield source[source != tiny.PAD], target[target != tiny.PAD]
