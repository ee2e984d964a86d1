"""Validation scores are sacreBLEU's corpus scores, however the data is split into batches."""

import pytest
import torch
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.logging import metrics
from sacrebleu.metrics import BLEU, CHRF

from tests.tasks.test_translation import build_task


def compute_expected_scores(outputs, references, tokenize="13a"):
    scorers = {"bleu": BLEU(tokenize=tokenize), "chrf": CHRF(), "chrf++": CHRF(word_order=2)}
    return {name: s.corpus_score(outputs, [references]).score for name, s in scorers.items()}


def run_validation(task, model, batches, monkeypatch):
    """Return the logged values. Each batch is a list of (output, reference, pair index)."""
    criterion = CrossEntropyCriterion(task, sentence_avg=False)
    dataset = task.dataset("valid")
    with metrics.aggregate(new_root=True) as meters, torch.no_grad():
        for rows in batches:
            outputs, references, pair_indices = map(list, zip(*rows, strict=True))
            encoded = task.data_directory.target.encode(outputs)
            hypotheses = [[{"tokens": torch.tensor(ids)}] for ids in encoded]
            monkeypatch.setattr(task, "inference_step", lambda *_, result=hypotheses, **__: result)
            sample = dataset.collater([dataset[index] for index in range(len(rows))])
            sample |= {"references": references, "pair_indices": pair_indices}
            task.reduce_metrics([task.valid_step(sample, model, criterion)[2]], criterion)
    return meters.get_smoothed_values()


def test_scores_match_sacrebleu_across_batches(monkeypatch):
    task, model, batch = build_task()
    references = batch["references"]
    outputs = [" ".join(line.split()[1:]) for line in references[:-2]] + ["", ""]
    rows = [(output, line, 0) for output, line in zip(outputs, references, strict=True)]
    blank_reference = (references[0], " ", 0)
    batches = [rows[:1], [*rows[1:-2], blank_reference], rows[-2:]]  # The last has no output.
    values = run_validation(task, model, batches, monkeypatch)
    for name, expected in compute_expected_scores(outputs, references).items():
        assert 0 < values[name] == pytest.approx(expected, abs=0.005)
