"""The gradient estimator, the rewards and the discriminators, on tiny models."""

import itertools

import pytest
import sacrebleu
import torch
import torch.nn.functional as F

from fairseq_ext.corpus.vocabulary import BOS
from fairseq_ext.rl import rewards
from fairseq_ext.rl.discriminators import Discriminator
from fairseq_ext.rl.policy import Policy, Samples, compute_advantages
from fairseq_ext.rl.update_schedule import UpdateSchedule
from fairseq_ext.search.batching import pad_rows
from fairseq_ext.search.options import SearchOptions
from tests import tiny
from tests.models.rnn_helpers import build_from_flags, compute_gradients

SOURCE = tiny.build_sentences([5])[0][None]


@torch.no_grad()
def build_small_model(kind):
    """Build a model of six target symbols, with a constant feature that suppresses padding."""
    if kind == "transformer":
        model = tiny.build_transformer(target_size=6)
        last = model.decoder.layers[-1].final_layer_norm
    else:
        model = build_from_flags(
            "gru_attention --no-share-decoder-input-output-embed", tiny.build_task(37, 6)
        )
        last = model.decoder.mix
    last.weight[0], last.bias[0] = 0, 1
    model.decoder.output_projection.weight[tiny.PAD, 0] = -40
    return model


def compute_reward(tokens):
    return tokens.count(4) - 0.5 * tokens.count(5) + 3.0


@pytest.mark.parametrize("kind", ["transformer", "gru"])
def test_estimator_matches_exact_gradient(kind):
    model, temperature, limit = build_small_model(kind), 0.8, 2
    words, expected = [0, 3, 4, 5], 0
    for length in range(limit + 1):
        for tokens in itertools.product(words, repeat=length):
            target = torch.tensor([*tokens, tiny.EOS])
            logits = model(SOURCE, torch.tensor([5]), target.roll(1)[None])[0][0] / temperature
            sampled_count = min(length + 1, limit)  # at the limit, the end is forced
            probability = (
                -F.cross_entropy(logits[:sampled_count], target[:sampled_count], reduction="sum")
            ).exp()
            expected += probability * compute_reward(tokens)
    exact = compute_gradients(-expected, model)

    policy = Policy(model, SearchOptions(temperature=temperature, max_len_b=limit, min_len=0))
    samples = policy.sample(SOURCE, 6000, seed=1)
    scores = torch.tensor([[compute_reward(row) for row in samples.target.tolist()]])
    actual = compute_gradients(
        policy.compute_loss(samples, compute_advantages(scores, normalize=False)), model
    )
    assert (actual - exact).norm() < 0.1 * exact.norm()


def test_target_prefix_is_forced_and_not_trained():
    policy = Policy(build_small_model("transformer"), SearchOptions(max_len_b=4), prefix_length=1)
    reference = torch.tensor([[4, 3, tiny.EOS], [5, 3, tiny.EOS]])
    samples = policy.sample(SOURCE.repeat(2, 1), 8, 1, reference)
    assert samples.target[:, 0].tolist() == [4] * 8 + [5] * 8
    assert not samples.sampled_mask[:, 0].any() and samples.sampled_mask[:, 1].all()


def test_policy_learns_known_reward():
    model = build_small_model("transformer")
    policy = Policy(model, SearchOptions(min_len=3, max_len_b=3))
    optimizer, fractions = torch.optim.Adam(model.parameters(), 0.003), []
    for seed in range(35):
        samples = policy.sample(SOURCE, 128, seed)
        hits = (samples.target[:, :3] == torch.tensor([5, 4, 5])).all(1).float()
        fractions.append(hits.mean())
        optimizer.zero_grad()
        policy.compute_loss(samples, compute_advantages(hits[None], normalize=True)).backward()
        optimizer.step()
    assert fractions[0] < 0.1 and fractions[-1] > 0.9


def test_baseline_is_leave_one_out():
    several = compute_advantages(torch.tensor([[1.0, 2.0, 6.0], [5.0, 5.0, 5.0]]), normalize=False)
    assert several.tolist() == [[-3, -1.5, 4.5], [0, 0, 0]]
    single = compute_advantages(torch.tensor([[1.0], [2.0], [6.0]]), normalize=False)
    assert single.tolist() == [[-3], [-1.5], [4.5]]
    assert compute_advantages(torch.tensor([[1.0, 3.0]]), True).tolist() == [
        pytest.approx([-1, 1], 1e-3)
    ]
    assert compute_advantages(torch.tensor([[7.0]]), True).tolist() == [[0]]


def test_sentence_rewards_match_sacrebleu():
    references = [row.tolist() for row in tiny.build_sentences([9, 6, 3], size=8)]
    outputs = [row.tolist() for row in tiny.build_sentences([7, 8, 2], seed=3, size=8)]
    samples = Samples(None, pad_rows(outputs), None, pad_rows(references))

    def detokenize(ids):
        return " ".join(f"w{token}" for token in ids if token > 3)

    for actual, score in (
        (rewards.score_bleu(detokenize, "13a", samples), sacrebleu.sentence_bleu),
        (rewards.score_chrf(detokenize, samples), sacrebleu.sentence_chrf),
    ):
        pairs = zip(outputs, references, strict=True)
        expected = [
            score(detokenize(output), [detokenize(reference)]).score / 100
            for output, reference in pairs
        ]
        assert actual.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"scale_fc": True}], ids=["fused", "fairseq's layers"])
def test_reconstruction_reward_is_source_log_probability(options):
    model, batch = tiny.build_transformer(**options), tiny.build_batch()
    source, target = batch["net_input"]["src_tokens"], batch["target"]
    expected = []
    for original, sample in zip(source, target, strict=True):
        original, sample = original[original != tiny.PAD], sample[sample != tiny.PAD]
        sample = F.pad(sample, (1, 0), value=BOS)
        logits = model(sample[None], torch.tensor([len(sample)]), original.roll(1)[None])[0][0]
        expected.append(-F.cross_entropy(logits, original, reduction="sum").item())
    for left_pad in True, False:
        actual = rewards.score_reconstruction(model, left_pad, Samples(source, target, None, None))
        assert actual.tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("kind", ["cnn", "lstm"])
def test_discriminator_conditions_on_source(kind):
    """Every target occurs with both labels, so only the pair determines the label."""
    torch.manual_seed(0)
    discriminator = Discriminator(kind, 8, 8, 12)
    optimizer = torch.optim.Adam(discriminator.parameters(), 0.02)
    words = torch.arange(4, 8).repeat(8)
    source, human, generated = (
        pad_rows([[word] * (1 + row % 3) + [tiny.EOS] for row, word in enumerate(column.tolist())])
        for column in (words, words, words.roll(1))
    )
    for _ in range(60):
        optimizer.zero_grad()
        discriminator.compute_loss(source, human, generated)[0].backward()
        optimizer.step()
    assert discriminator.eval().compute_loss(source, human, generated)[1].all()
    scores = [
        rewards.score_discriminator(discriminator, Samples(source, t, None, None))
        for t in (human, generated)
    ]
    torch.testing.assert_close(scores[1], -(1 - discriminator(source, generated).sigmoid()).log())
    assert scores[0].min() > scores[1].max()


@pytest.mark.parametrize("kind", ["cnn", "lstm"])
def test_discriminator_ignores_padding(kind):
    discriminator, batch = Discriminator(kind, 37, 37, 6).eval(), tiny.build_batch()
    source, target = batch["net_input"]["src_tokens"], batch["target"]
    pairs = zip(source, target, strict=True)
    unbatched = [discriminator(s[s != tiny.PAD][None], t[t != tiny.PAD][None]) for s, t in pairs]
    torch.testing.assert_close(discriminator(source, target), torch.cat(unbatched))


@pytest.mark.parametrize(("accuracy", "expected"), [(0.5, "DDDDDGGDGGD"), (1.0, "DDDGGDGGDGG")])
def test_pretraining_ends_at_accuracy_or_limit(accuracy, expected):
    schedule = UpdateSchedule(5, 0.6, 2)
    actual = ""
    for update in range(len(expected)):
        if schedule.is_discriminator_update(update):
            actual += "D"
            schedule.record_accuracy(accuracy, update)
        else:
            actual += "G"
    assert actual == expected
    fractions = [
        schedule.get_warmup_factor(update) for update, phase in enumerate(actual) if phase == "G"
    ]
    assert fractions == pytest.approx([(index + 1) / 30 for index in range(len(fractions))])
    assert schedule.get_warmup_factor(1000) == UpdateSchedule(0, 0.6, 2).get_warmup_factor(0) == 1
