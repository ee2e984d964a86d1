import argparse

import pytest
import torch
from fairseq import search
from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_REGISTRY
from fairseq.sequence_generator import SequenceGeneratorWithAlignment

from fairseq_ext.errors import UserError
from fairseq_ext.models.searcher import ModelSearcher
from fairseq_ext.search.options import SearchOptions
from tests import tiny
from tests.search.helpers import (
    LIMIT,
    SOURCES,
    assert_same,
    build_model,
    generate,
    generate_with_fairseq,
    get_tokens,
)


@pytest.mark.parametrize(
    ("options", "fairseq_options"),
    [
        ({"beam": 1}, {"beam_size": 1}),
        ({"beam": 5}, {"beam_size": 5}),
        (
            {"beam": 3, "lenpen": 0.4, "min_len": 4},
            {"beam_size": 3, "len_penalty": 0.4, "min_len": 4},
        ),
        ({"beam": 4, "unnormalized": True}, {"beam_size": 4, "normalize_scores": False}),
        (
            {"unkpen": -2, "temperature": 0.6},
            {"beam_size": 5, "unk_penalty": -2, "temperature": 0.6},
        ),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_beam_matches_fairseq(backend, seed, options, fairseq_options):
    models = [build_model(seed, decoder_normalize_before=bool(seed))]
    assert_same(generate(models, **options), generate_with_fairseq(models, **fairseq_options))


def test_fixture_has_varied_output_lengths():
    lengths = {len(ids) for beam in get_tokens(generate([build_model()])) for ids in beam}
    assert len(lengths) > 3 and max(lengths) == 13


def test_ensemble_matches_fairseq(backend):
    models = [build_model(0), build_model(1, decoder_layers=1, decoder_attention_heads=2)]
    assert_same(generate(models, beam=3), generate_with_fairseq(models, beam_size=3))


def test_prefixes_match_fairseq(backend):
    prefix = torch.tensor([[5, 6, 7], [8, 1, 1], [9, 9, 1]] * 2)
    assert_same(
        generate([build_model()], prefix=prefix),
        generate_with_fairseq([build_model()], prefix=prefix, beam_size=5),
    )


def test_diverse_siblings_match_fairseq():
    strategy = search.DiverseSiblingsSearch(tiny.build_dictionary(37), 0.4)
    expected = generate_with_fairseq([build_model()], beam_size=4, search_strategy=strategy)
    assert_same(generate([build_model()], beam=4, diversity_rate=0.4), expected)


def test_diverse_beam_matches_fairseq_at_fixed_length(backend):
    strategy = search.DiverseBeamSearch(tiny.build_dictionary(37), 3, 0.7)
    expected = generate_with_fairseq(
        [build_model()], beam_size=6, min_len=12, search_strategy=strategy
    )
    actual = generate(
        [build_model()], beam=6, min_len=12, diverse_beam_groups=3, diverse_beam_strength=0.7
    )
    assert [sorted(nbest) for nbest in get_tokens(actual)] == [
        sorted(nbest) for nbest in get_tokens(expected)
    ]


@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_alignments_match_fairseq(backend, kind):
    actual = generate([build_model()], beam=2, alignment=kind)
    expected = generate_with_fairseq(
        [build_model()],
        generator_class=SequenceGeneratorWithAlignment,
        beam_size=2,
        print_alignment=kind,
    )
    for (hypothesis, _), (reference, _) in zip(actual, expected, strict=True):
        torch.testing.assert_close(hypothesis["attention"], reference["attention"])
        assert kind == "soft" or hypothesis["alignment"] == reference["alignment"]


def build_fairseq_lstm():
    args = argparse.Namespace(
        criterion=None, encoder_embed_dim=12, decoder_embed_dim=12, decoder_out_embed_dim=12
    )
    ARCH_CONFIG_REGISTRY["lstm"](args)
    torch.manual_seed(0)
    lstm = ARCH_MODEL_REGISTRY["lstm"].build_model(args, tiny.build_task()).eval()
    for parameter in lstm.parameters():
        parameter.data *= 8
    return lstm


@pytest.mark.parametrize("build", [build_fairseq_lstm, lambda: build_model(scale_fc=True)])
def test_models_without_fast_path_match_fairseq(build):
    assert_same(generate([build()], beam=3), generate_with_fairseq([build()], beam_size=3))
    with pytest.raises(UserError, match="--sampling-heads needs a Transformer"):
        generate([build()], sampling_heads=True)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_ngram_blocking(size):
    def has_repeats(actual):
        rows = [ids for nbest in get_tokens(actual) for ids in nbest]
        grams = [list(zip(*(ids[i:] for i in range(size)), strict=False)) for ids in rows]
        return any(len(set(row)) < len(row) for row in grams)

    assert has_repeats(generate([build_model()], min_len=12))
    assert not has_repeats(generate([build_model()], min_len=12, no_repeat_ngram_size=size))


def test_max_length_is_per_sentence():
    actual = generate([build_model()], beam=2, min_len=30, max_len_a=0.5, max_len_b=2)
    assert [len(nbest[0]) - 1 for nbest in get_tokens(actual)] == [len(s) // 2 + 2 for s in SOURCES]


@pytest.mark.parametrize("options", [{}, {"sampling": True}, {"sampling_heads": True}])
def test_min_len_a_equals_min_len_of_each_sentence(backend, options):
    models = [build_model()]
    actual = generate(models, min_len_a=1.5, nbest=3, **options)
    for source, nbest in zip(SOURCES, actual, strict=True):
        min_len = min(int(1.5 * (len(source) - 1)), LIMIT)
        assert_same([nbest], generate(models, [source], min_len=min_len, nbest=3, **options))
    assert get_tokens(actual) != get_tokens(generate(models, nbest=3, **options))


def test_default_max_length_grows_with_source():
    never_ends = build_model()
    never_ends.decoder.output_projection.weight.data[tiny.EOS] = 0
    actual = generate([never_ends], tiny.build_sentences([50, 3]), beam=1, max_len_b=-1)
    assert [len(nbest[0]) - 1 for nbest in get_tokens(actual)] == [300, 200]


def test_max_length_respects_learned_positions(backend):
    short = build_model(decoder_learned_pos=True, max_target_positions=6)
    assert {
        len(nbest[0])
        for nbest in get_tokens(generate([short], tiny.build_sentences([2]), min_len=9))
    } == {6}


def test_match_source_len():
    actual = generate([build_model()], match_source_len=True)
    assert [{len(h) for h in nbest} for nbest in get_tokens(actual)] == [{len(s)} for s in SOURCES]


def test_nbest_widens_beam():
    assert get_tokens(generate([build_model()], beam=2, nbest=6)) == get_tokens(
        generate([build_model()], beam=6)
    )


def test_beam_margin_extremes():
    best = [nbest[0] for nbest in get_tokens(generate([build_model()], beam_margin=1e-6))]
    assert best == [nbest[0] for nbest in get_tokens(generate([build_model()], beam=1))]
    assert get_tokens(generate([build_model()], beam_margin=100.0)) == get_tokens(
        generate([build_model()])
    )


def test_empty_source_gives_empty_output():
    assert get_tokens(generate([build_model()], tiny.build_sentences([1]), nbest=3)) == [
        [[tiny.EOS]] * 3
    ]


def test_released_decoders_are_rebuilt():
    searcher, options = ModelSearcher([build_model()], str), SearchOptions(max_len_b=4)
    expected = searcher([[5, 6, tiny.EOS]], options)
    searcher.release_decoders()
    assert not searcher.decoders
    assert searcher([[5, 6, tiny.EOS]], options) == expected


def test_non_finite_weights_raise():
    broken = build_model()
    broken.decoder.layers[0].fc2.bias.data[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        generate([broken])
