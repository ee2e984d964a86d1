"""Scores, word confidences, alignment and flags, and the output formats that show them."""

import csv
import io
import json
import math
import random
import shutil

import numpy as np
import pytest

from fairseq_ext import Translator
from fairseq_ext.errors import UserError
from fairseq_ext.inference.engine import DecodedSequence
from fairseq_ext.inference.words import SourceAnalyzer, describe_words, group_tokens
from tests.inference.conftest import STORED, compute_log_probs


def test_score_and_confidences_match_forward_pass(translator):
    result = translator.translate("One two.", details=True)
    directory = translator.data_directory
    (source,), (target,) = (
        directory.encode_source(["One two."]),
        directory.target.encode([result.text]),
    )
    log_probs = compute_log_probs(translator.models[0], source, target[:-1])
    log_probs = log_probs[range(len(target)), target].tolist()
    assert result.score == pytest.approx(sum(log_probs) / len(target), abs=1e-4)
    assert [word.text for word in result.words] == ["Eins", "zwei", "."]
    first_length = len(directory.target.encode(["Eins"])[0]) - 1
    confidences = [word.confidence for word in result.words]
    assert confidences[0] == pytest.approx(math.exp(sum(log_probs[:first_length])), abs=1e-4)
    assert math.prod(confidences) == pytest.approx(math.exp(sum(log_probs[:-1])), abs=1e-4)
    assert not (result.truncated or result.unseen_symbols)


def test_spans_count_from_start_of_line(translator):
    result = translator.translate("  One two.\tSix five.", details=True)
    assert (result.source, result.text) == ("One two. Six five.", "Eins zwei. Sechs fünf.")
    assert [result.text[word.start : word.end] for word in result.words] == [
        *("Eins", "zwei", ".", "Sechs", "fünf", ".")
    ]
    assert [word.source_span[0] >= 9 for word in result.words] == [False] * 3 + [True] * 3


def test_alignment_sums_tokens_and_ignores_template(multilingual):
    directory = multilingual.data_directory
    (source,) = directory.encode_source(["ä two"])  # <lang> ▁ 0xC3 0xA4 ▁two </s>
    (part,) = SourceAnalyzer(directory).describe_parts("ä two", [source], offset=10)
    tokens = directory.target.encode(["zwei"])[0][:-1]
    attention = np.zeros((len(tokens), len(source)))
    attention[:, [0, 2, 3, -2, -1]] = 0.3, 0.1, 0.1, 0.15, 0.35
    sequence = DecodedSequence("zwei", tokens, 0, False, [0] * len(tokens), attention)
    (word,) = describe_words(directory.target, sequence, part, offset=3)
    assert (word.start, word.end, word.source_span) == (3, 7, (10, 11))


def test_alignment_discounts_word_that_all_tokens_attend_to(translator):
    directory = translator.data_directory
    (source,) = directory.encode_source(["one two three"])
    (part,) = SourceAnalyzer(directory).describe_parts("one two three", [source], offset=0)
    one, two, _ = (word.tokens.start for word in part.words)  # "three" gets no attention.
    tokens = directory.target.encode(["eins zwei"])[0][:-1]
    first_length = len(directory.target.encode(["eins"])[0]) - 1
    attention = np.zeros((len(tokens), len(source)), np.float32)
    attention[:first_length, [one, two]] = 0.45, 0.55
    attention[first_length:, two] = 1
    sequence = DecodedSequence("eins zwei", tokens, 0, False, [0] * len(tokens), attention)
    words = describe_words(directory.target, sequence, part, offset=0)
    assert [word.source_span for word in words] == [(0, 3), (4, 7)]


def test_words_cover_any_token_sequence(translator):
    vocabulary = translator.data_directory.target
    rng = random.Random(0)
    (part,) = SourceAnalyzer(translator.data_directory).describe_parts("a", [[4, 2]], 0)
    for _ in range(200):
        tokens = rng.choices(range(3, len(vocabulary)), k=rng.randint(1, 12))
        text = vocabulary.decode(tokens)
        sequence = DecodedSequence(text, tokens, 0, False, [-0.1] * len(tokens))
        words = describe_words(vocabulary, sequence, part, 0)
        assert "".join(word.text for word in words).replace(" ", "") == text.replace(" ", "")
        confidence = math.prod(word.confidence for word in words)
        assert not text or confidence == pytest.approx(math.exp(-0.1 * len(tokens)))


@pytest.mark.parametrize(
    ("text", "spans", "expected"),
    [
        ("uk+xi, a", [(0, 2), (2, 3), (3, 5), (5, 6), (6, 8)], ["uk+xi", ",", "a"]),
        ("我喜欢你", [(0, 0), (0, 1), (1, 3), (3, 4)], ["我", "喜欢", "你"]),
        ("हिंदी।", [(0, 1), (1, 5), (5, 6)], ["हिंदी", "।"]),
    ],
)
def test_word_boundaries(text, spans, expected):
    assert [text[slice(*word.span)] for word in group_tokens(text, spans)] == expected


def test_unseen_symbols_and_truncation(translator):
    result = translator.translate("One ☃ two ☃.", details=True, max_len_b=1)
    assert result.truncated and result.unseen_symbols[0] == "☃"
    assert result.unseen_symbols.count("☃") == 1


def test_long_line_has_words_for_every_part(translator):
    result = translator.translate("one two " * 200, details=True, beam=1, max_len_b=3)
    assert max(word.source_span[0] for word in result.words) > 800


def test_model_without_attention_has_confidences():
    model = Translator.load(STORED / "words", STORED / "lstm_seq2seq.pt")
    result = model.translate("One zebra.", details=True)
    assert result.words and not any(word.source_span for word in result.words)
    assert result.unseen_symbols == ["zebra"]


def test_jsonl_numbers_lines_across_batches(run_command, model_path):
    flags = "--output-format=jsonl", "--nbest=2", "--batch-size=2"
    output = run_command("translate", "One two.\n\nSix five.\n", model_path, *flags).out
    records = list(map(json.loads, output.splitlines()))
    assert [(r["line"], r["rank"]) for r in records] == [(n, k) for n in (1, 2, 3) for k in (1, 2)]
    assert records[4]["text"] == "Sechs fünf." and records[4]["score"] > records[5]["score"]


def test_tsv_keeps_text_as_text(run_command, model_path):
    text = '=1+1\n"One"\ttwo.\n@SUM(A1)\n'
    output = run_command("translate", text, model_path, "--output-format=tsv", "--batch-size=1").out
    rows = list(csv.DictReader(io.StringIO(output), dialect="excel-tab"))
    assert [row["source"] for row in rows] == ["'=1+1", '"One" two.', "'@SUM(A1)"]
    assert rows[0]["unseen_symbols"].startswith("'=") and float(rows[0]["score"]) < 0


def test_truncation_gives_one_warning(run_command, model_path):
    flags = "--max-len-b=1", "--batch-size=5"
    error = run_command("translate", "\n" + "One two.\n" * 12, model_path, *flags).err
    assert error.count("\n") == 1
    assert (
        "12 of 13 translations" in error and "(lines 2, 3, " in error and "11 and 2 more" in error
    )


def test_attention_follows_given_translation(translator):
    assert translator.compute_attention("One two.", "Eins zwei.") == translator.compute_attention(
        "One two."
    )
    attention = translator.compute_attention("One two.", "Sechs")
    assert attention.translation == "Sechs"
    assert np.sum(attention.weights, 2) == pytest.approx(1, abs=1e-3)


def test_generation_yaml_is_beneath_options(model_path, tmp_path, run_command):
    path = shutil.copytree(model_path, tmp_path / "model")
    (path / "generation.yaml").write_text("sampling: true\nsampling_topk: 1\nnbest: 2\n")
    model = Translator.load(path)
    assert model.translate("One two.") == ["Eins zwei."] * 2
    assert model.translate("One two.", nbest=3, sampling_topp=0.5) == ["Eins zwei."] * 3
    assert len(set(model.translate("One two.", diverse_mbr=True))) == 2
    assert run_command("translate", "One two.", path).out == "Eins zwei.\n" * 2


def test_run_directory_names_checkpoint_and_data(tmp_path):
    run = tmp_path / "runs" / "a"
    run.mkdir(parents=True)
    shutil.copy(STORED / "transformer.pt", run / "checkpoint_best.pt")
    (run / "checkpoint_last.pt").write_text("not selected")
    (run / "train.yaml").write_text("task: {data: data/x}")
    assert Translator.load(STORED / "plain", run).translate("One two.") == "Eins zwei."
    with pytest.raises(UserError, match=r"data directory data/x of the run .* is missing"):
        Translator.load(run)
    shutil.copytree(STORED / "plain", tmp_path / "data" / "x")
    assert Translator.load(run).data_directory.path == tmp_path / "data" / "x"
    event = {"event": "start", "data": {"path": str(STORED / "plain")}}
    (run / "train.jsonl").write_text(f"{json.dumps(event)}\n{{")
    assert Translator.load(run).data_directory.path == STORED / "plain"


def test_progress_bar_has_total_for_file(run_command, model_path, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert "3/3" in run_command("translate", "One.\n\nTwo.", model_path).err


def test_sweep_directory_error_names_a_run(tmp_path):
    (tmp_path / "seed=1").mkdir()
    (tmp_path / "seed=1/train.yaml").touch()
    with pytest.raises(UserError, match=r"contains run directories; pass one, such as .*seed=1$"):
        Translator.load(tmp_path)
