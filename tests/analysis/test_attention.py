import pytest
import torch

from fairseq_ext.analysis.attention import SentenceAnalysis
from fairseq_ext.errors import UserError
from fairseq_ext.models.searcher import ModelSearcher
from tests.analysis.conftest import (
    DIRECTORY,
    HEADS,
    VOCABULARY,
    run_reference_greedy,
    run_reference_step,
)

TEXT = "w3 w11 w7 w29 w20 w2 ."
SOURCE = VOCABULARY.encode([TEXT])[0]


@pytest.mark.parametrize("prefix", ["", "w4 w17"])
def test_steering_matches_reference(transformer, searcher, prefix):
    start = VOCABULARY.encode([prefix])[0][:-1]
    steered = SentenceAnalysis(searcher, DIRECTORY, TEXT, prefix, beam=1).steer()
    assert [result.head for result in steered] == list(range(HEADS))
    for result in steered:
        attention, log_probs = run_reference_step(transformer, SOURCE, start, result.head)
        assert result.attends_to == VOCABULARY.symbols[SOURCE[attention[result.head].argmax()]]
        assert result.weight == pytest.approx(float(attention[result.head].max()), abs=1e-4)
        assert result.next_token == VOCABULARY.symbols[log_probs.argmax()]
        assert result.probability == pytest.approx(float(log_probs.max().exp()), abs=1e-4)
        tokens = run_reference_greedy(
            transformer, SOURCE, searcher.max_target_positions - 1, start, result.head
        )
        assert result.translation == VOCABULARY.decode(tokens)
    assert len({result.translation for result in steered}) > 1


def test_steering_keeps_prefix_with_beam(searcher):
    steered = SentenceAnalysis(searcher, DIRECTORY, TEXT, "w4 w17", beam=3).steer()
    assert [result.translation.split()[:2] for result in steered] == [["w4", "w17"]] * HEADS


def test_attention_matches_reference(transformer, searcher):
    actual = SentenceAnalysis(searcher, DIRECTORY, TEXT, "w4").compute_attention()
    assert actual.source == [*TEXT.split(), "</s>"]
    assert (actual.target[0], actual.target[-1]) == ("w4", "</s>")
    target = list(map(VOCABULARY.symbols.index, actual.target))
    steps = [
        run_reference_step(transformer, SOURCE, target[:position])[0]
        for position in range(len(target))
    ]
    torch.testing.assert_close(
        torch.tensor(actual.weights), torch.stack(steps, 1), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("models", "text", "prefix", "message"),
    [
        (1, " ", "", "blank"),
        (1, "w1 " * 50, "", "sentence has 51 tokens"),
        (1, TEXT, "w1 " * 50, "prefix has 50 tokens"),
        (2, TEXT, "", "not an ensemble"),
    ],
)
def test_invalid_input_is_rejected(transformer, models, text, prefix, message):
    with pytest.raises(UserError, match=message):
        SentenceAnalysis(
            ModelSearcher([transformer] * models, VOCABULARY.decode), DIRECTORY, text, prefix
        )
