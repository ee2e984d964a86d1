from collections import Counter

import pytest
import torch

from fairseq_ext.search.stateless_rng import derive_keys, hash_sentences, sample_uniform
from tests import tiny
from tests.search.helpers import LIMIT, SOURCES, build_model, build_sample, generate, get_tokens

RANDOM = {
    "heads": {"sampling_heads": True, "beam": 3},
    "noise": {"attention_noise": 2.0, "beam": 2},
    "tokens": {"sampling": True},
    "top-k": {"sampling": True, "sampling_topk": 4},
    "top-p": {"sampling": True, "sampling_topp": 0.8},
}
parametrize_strategies = pytest.mark.parametrize("options", RANDOM.values(), ids=RANDOM)


@torch.no_grad()
def naive_log_probs(transformer, source, prefix, threshold, head):
    """Run fairseq's layers on the whole prefix, applying the paper's rule to the last token."""
    attention = transformer.decoder.layers[-1].encoder_attn

    def sample_head(module, args, kwargs, result):
        output, weights = result[0], result[1][:, 0, -1]  # [heads, source]
        if max(Counter(weights.argmax(1).tolist()).values()) <= threshold:
            values = module.v_proj(kwargs["value"])[:, 0]  # all heads' values, concatenated
            output[-1, 0] = module.out_proj(weights[head] @ values)

    hook = attention.register_forward_hook(sample_head, with_kwargs=True)
    logits, _ = transformer(source[None], None, torch.tensor([[tiny.EOS, *prefix]]))
    hook.remove()
    return logits[0, -1].log_softmax(0).tolist()


def naive_head_sampling(transformer, source, search, beam, threshold, seed):
    key = hash_sentences(source[None], tiny.PAD, seed)
    active, finished = [(0.0, [])], []
    for step in range(LIMIT + 1):
        candidates = []
        for slot, (score, prefix) in enumerate(active):
            head = int(4 * sample_uniform(derive_keys(key, ((search * beam + slot) << 20) + step)))
            for token, value in enumerate(
                naive_log_probs(transformer, source, prefix, threshold, head)
            ):
                banned = token == tiny.PAD or (step == 0 if token == tiny.EOS else step == LIMIT)
                if not banned:
                    candidates.append((score + value, [*prefix, token]))
        candidates.sort(reverse=True)
        finished += [(s / len(t), t) for s, t in candidates[:beam] if t[-1] == tiny.EOS]
        active = [(s, t) for s, t in candidates if t[-1] != tiny.EOS][:beam]
        if len(finished) >= beam:
            break
    return max(finished[:beam])


@pytest.mark.parametrize("threshold", [2, 4])
def test_head_sampling_matches_naive_reference(backend, threshold):
    transformer, sources = build_model(), SOURCES[1:4]
    options = {"beam": 2, "nbest": 3, "sampling_heads_k": threshold, "seed": 7}
    actual = get_tokens(generate([transformer], sources, sampling_heads=True, **options))
    for source, translations in zip(sources, actual, strict=True):
        naive = [naive_head_sampling(transformer, source, n, 2, threshold, 7) for n in range(3)]
        assert translations == [ids for _, ids in sorted(naive, reverse=True)]
    assert any(nbest[0] != nbest[-1] for nbest in actual)


def test_zero_threshold_is_beam_search(backend):
    actual = get_tokens(generate([build_model()], sampling_heads=True, sampling_heads_k=0, nbest=7))
    assert actual == [nbest[:1] * 7 for nbest in get_tokens(generate([build_model()]))]


def test_threshold_defaults_to_half_the_heads():
    options = {"sampling_heads": True, "nbest": 4}
    by_k = [get_tokens(generate([build_model()], sampling_heads_k=k, **options)) for k in (1, 2, 3)]
    assert [get_tokens(generate([build_model()], **options)) == nbest for nbest in by_k] == [
        False,
        True,
        False,
    ]


@parametrize_strategies
def test_samples_depend_on_seed_not_batch(backend, options):
    models = [build_model()]
    batched = get_tokens(generate(models, nbest=4, **options))
    assert batched == [get_tokens(generate(models, [s], nbest=4, **options))[0] for s in SOURCES]
    assert batched[::-1] == get_tokens(generate(models, SOURCES[::-1], nbest=4, **options))
    assert batched != get_tokens(generate(models, nbest=4, seed=2, **options))


def test_identical_ensemble_matches_single_model():
    options = {"sampling_heads": True, "nbest": 3}
    assert get_tokens(generate([build_model(), build_model()], **options)) == get_tokens(
        generate([build_model()], **options)
    )


@pytest.mark.parametrize(("top_k", "top_p"), [(-1, -1), (5, -1), (-1, 0.6), (3, 0.99)])
@torch.no_grad()
def test_sample_frequencies_match_model(backend, top_k, top_p):
    transformer, sample_count = build_model(), 8000
    inputs = build_sample(SOURCES[:1])["net_input"]
    logits, _ = transformer(**inputs, prev_output_tokens=torch.tensor([[tiny.EOS]]))
    expected = (logits[0, 0] / 0.8).softmax(0)
    expected[[tiny.PAD, tiny.EOS]] = 0
    ranked, order = expected.sort(descending=True)
    if top_k > 0:
        expected[order[top_k:]] = 0
    if top_p > 0:
        expected[order[ranked.cumsum(0) - ranked >= top_p]] = 0

    options = {"sampling_topk": top_k, "sampling_topp": top_p, "temperature": 0.8, "max_len_b": 1}
    (actual,) = get_tokens(
        generate([transformer], SOURCES[:1], sampling=True, nbest=sample_count, **options)
    )
    frequencies = torch.tensor([ids[0] for ids in actual]).bincount(minlength=37) / sample_count
    assert not frequencies[expected == 0].any()
    torch.testing.assert_close(frequencies, expected / expected.sum(), atol=0.02, rtol=0)


@torch.no_grad()
def test_sample_scores_match_teacher_forcing(backend):
    transformer = build_model()
    for source, (actual,) in zip(SOURCES, generate([transformer], sampling=True), strict=True):
        logits, _ = transformer(source[None], None, actual["tokens"].roll(1)[None])
        expected = logits[0].log_softmax(1).gather(1, actual["tokens"][:, None])[:, 0]
        torch.testing.assert_close(actual["positional_scores"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"sampling_heads": True, "sampling_heads_k": 1, "beam": 1},
        {"sampling": True, "temperature": 0.05},
        {"diverse_beam_groups": 5, "diverse_beam_strength": 0.01},
    ],
)
def test_distinct_is_batch_independent(options):
    def count_distinct(actual):
        return {len(set(map(tuple, nbest))) for nbest in actual}

    assert min(count_distinct(get_tokens(generate([build_model()], nbest=5, **options)))) < 5
    actual = get_tokens(generate([build_model()], nbest=5, distinct=True, **options))
    assert count_distinct(actual) == {5}
    assert actual[2:3] == get_tokens(
        generate([build_model()], SOURCES[2:3], nbest=5, distinct=True, **options)
    )
