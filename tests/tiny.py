"""Tiny random models and ragged batches, with distinct sizes so that a swapped axis fails."""

import argparse
from types import SimpleNamespace

import torch
from fairseq.data import Dictionary, data_utils
from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_REGISTRY

import fairseq_ext.plugin  # noqa: F401

PAD, EOS = 1, 2


def build_dictionary(size):
    vocabulary = Dictionary()
    for index in range(size - len(vocabulary)):
        vocabulary.add_symbol(f"w{index}")
    return vocabulary


def build_task(source_size=37, target_size=37):
    return SimpleNamespace(
        source_dictionary=build_dictionary(source_size),
        target_dictionary=build_dictionary(target_size),
        data_directory=SimpleNamespace(factors={}),
    )


def build_transformer(seed=0, target_size=37, **options):
    """Return a Transformer with noise added to every weight, in evaluation mode."""
    sizes = {"embed_dim": 24, "ffn_embed_dim": 40, "layers": 2, "attention_heads": 4}
    flags = {
        f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()
    }
    args = argparse.Namespace(**{**flags, "dropout": 0.0, **options})
    ARCH_CONFIG_REGISTRY["transformer"](args)
    torch.manual_seed(seed)
    model = ARCH_MODEL_REGISTRY["transformer"].build_model(
        args, build_task(target_size=target_size)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


def build_sentences(lengths, seed=0, size=37):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.cat([torch.randint(4, size, (length - 1,), generator=generator), torch.tensor([EOS])])
        for length in lengths
    ]


def build_batch(source_lengths=(19, 7, 3, 2, 5), target_lengths=(4, 21, 2, 9, 1), left_pad=True):
    sources, targets = build_sentences(source_lengths), build_sentences(target_lengths, seed=1)
    return {
        "id": torch.arange(len(sources)),
        "ntokens": sum(target_lengths),
        "net_input": {
            "src_tokens": data_utils.collate_tokens(sources, PAD, left_pad=left_pad),
            "src_lengths": torch.tensor(source_lengths),
            "prev_output_tokens": data_utils.collate_tokens(
                targets, PAD, EOS, move_eos_to_beginning=True
            ),
        },
        "target": data_utils.collate_tokens(targets, PAD),
    }
