"""Running our search and fairseq's on the same tiny models."""

from functools import partial

import torch
from fairseq.data import data_utils
from fairseq.sequence_generator import SequenceGenerator

from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.search.options import SearchOptions
from fairseq_ext.tasks.generator import SearchGenerator
from tests import tiny

SOURCES = tiny.build_sentences([19, 9, 7, 5, 3, 2])
LIMIT = 12


def build_model(seed=0, **options):
    """Build a random Transformer whose outputs vary in length and depend on the source."""
    transformer = tiny.build_transformer(seed, **options)
    with torch.no_grad():
        transformer.decoder.output_projection.weight[tiny.EOS] *= 1.5
        for layer in transformer.decoder.layers:
            layer.encoder_attn.q_proj.weight *= 4
            layer.encoder_attn.out_proj.weight *= 3
    return transformer


def build_sample(sources=SOURCES):
    tokens = data_utils.collate_tokens(sources, tiny.PAD, left_pad=True)
    return {"net_input": {"src_tokens": tokens, "src_lengths": (tokens != tiny.PAD).sum(1)}}


def generate(models, sources=SOURCES, prefix=None, alignment=None, **options):
    options = SearchOptions(**{"max_len_b": LIMIT, **options})
    build_searcher = partial(ModelSearcher, models, lambda ids: " ".join(map(str, ids)))
    generator = SearchGenerator(models, options, alignment, build_searcher, build_fallback=None)
    return generator.generate(models, build_sample(sources), prefix_tokens=prefix)


def generate_with_fairseq(models, prefix=None, generator_class=SequenceGenerator, **options):
    generator = generator_class(
        models, models[0].decoder.dictionary, **{"max_len_b": LIMIT, **options}
    )
    return generator.generate(models, build_sample(), prefix_tokens=prefix)


def get_tokens(actual):
    return [[hypothesis["tokens"].tolist() for hypothesis in nbest] for nbest in actual]


def assert_same(actual, expected):
    assert get_tokens(actual) == get_tokens(expected)
    for hypotheses, references in zip(actual, expected, strict=True):
        for hypothesis, reference in zip(hypotheses, references, strict=True):
            for key in ("score", "positional_scores"):
                torch.testing.assert_close(hypothesis[key], reference[key], atol=1e-4, rtol=1e-4)
