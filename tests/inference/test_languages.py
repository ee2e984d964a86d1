"""Selecting a direction, and forcing its target prefix."""

from argparse import Namespace

import pytest
import torch

from fairseq_ext import Translator
from fairseq_ext.corpus.vocabulary import EOS, PAD
from fairseq_ext.errors import UserError
from fairseq_ext.search.batching import pad_rows
from fairseq_ext.user_directory import build_task
from tests.inference.conftest import compute_log_probs

MAX_LENGTH = 4


def run_reference_greedy(translator, text, target_lang):
    """Return the tokens after the target prefix, with EOS, and their mean log-probability."""
    directory = translator.data_directory.select("en", target_lang)
    (source,) = directory.encode_source([text])
    tokens, total = [], 0
    while EOS not in tokens:
        prefix = directory.target_prefix + tokens
        log_probs = compute_log_probs(translator.models[0], source, prefix)[-1]
        log_probs[[PAD] if tokens else [PAD, EOS]] = -torch.inf
        tokens.append(EOS if len(tokens) == MAX_LENGTH else int(log_probs.argmax()))
        total += float(log_probs[tokens[-1]])
    return tokens, total / len(tokens)


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 1},
        {"sampling": True, "sampling_topk": 1},
        {"beam": 1, "sampling_heads": True, "sampling_heads_k": 0},
    ],
)
@pytest.mark.parametrize("lang", ["de", "fr"])
def test_prefix_counts_in_no_length_or_score(multilingual, lang, options):
    tokens, score = run_reference_greedy(multilingual, "Six five one.", lang)
    result = multilingual.translate(
        "Six five one.", target_lang=lang, details=True, max_len_b=MAX_LENGTH, **options
    )
    assert result.text == multilingual.data_directory.target.decode(tokens)
    assert result.score == pytest.approx(score, abs=1e-4)
    assert "".join(word.text for word in result.words) == result.text.replace(" ", "")


@pytest.mark.parametrize(
    ("langs", "expected"),
    [
        ({}, r"several directions; pass --target-lang \(de, fr\)$"),
        ({"target_lang": "it"}, "no language it; its languages are de, en, fr"),
        ({"source_lang": "fr"}, "does not translate from fr; choose from en"),
        ({"source_lang": "en", "target_lang": "en"}, "both en"),
    ],
)
def test_missing_or_unknown_language_lists_choices(multilingual, langs, expected):
    assert multilingual.pairs == [("en", "de"), ("en", "fr")]
    with pytest.raises(UserError, match=expected):
        multilingual.translate("One.", **langs)


def test_languages_of_load_are_defaults(multilingual_path, multilingual):
    french = Translator.load(multilingual_path, target_lang="fr")
    results = {
        lang: multilingual.translate("One.", target_lang=lang, details=True)
        for lang in ("de", "fr")
    }
    assert french.translate("One.", details=True) == results["fr"] != results["de"]
    assert french.translate("One.", details=True, target_lang="de") == results["de"]


def test_head_studies_omit_prefix(multilingual, multilingual_path, run_command):
    attention = multilingual.compute_attention("One two.", target_lang="fr")
    assert attention.translation == multilingual.translate("One two.", target_lang="fr")
    assert "<s>" not in attention.target and len(attention.weights[0]) == len(attention.target)
    assert "--target-lang (de, fr)" in run_command("heads", "One.", multilingual_path).err
    output = run_command("heads", "One two.", multilingual_path, "-t", "fr").out
    assert attention.translation in output


@pytest.mark.parametrize("uses_fairseq_search", [False, True])
def test_batch_of_mixed_directions(multilingual, multilingual_path, uses_fairseq_search):
    task = build_task(Namespace(), data=str(multilingual_path), source_lang=None, target_lang=None)
    args = Namespace(beam=1, max_len_b=MAX_LENGTH + 2 * uses_fairseq_search)
    generator = task.build_generator(multilingual.models, args)
    if uses_fairseq_search:
        assert generator.search
    source = pad_rows(task.data_directory.encode_source(["Six five one."] * 2))
    net_input = {"src_tokens": source, "src_lengths": (source != PAD).sum(1)}
    sample = {"net_input": net_input, "pair_indices": [1, 0]}
    rows = task.inference_step(generator, multilingual.models, sample)
    for (hypothesis,), index in zip(rows, [1, 0], strict=True):
        directory = task.directories[index]
        tokens, score = run_reference_greedy(multilingual, "Six five one.", directory.target_lang)
        if uses_fairseq_search:
            assert hypothesis["tokens"].tolist() == directory.target_prefix + tokens
        else:
            assert hypothesis["tokens"].tolist() == tokens
            assert float(hypothesis["score"]) == pytest.approx(score, abs=1e-4)


def test_interactive_lines_get_template_and_need_direction(multilingual_path):
    def encode_lines(target_lang):
        langs = {"source_lang": None, "target_lang": target_lang}
        task = build_task(Namespace(), data=str(multilingual_path), **langs)
        rows, _ = task.get_interactive_tokens_and_lengths(["One.", ""], task.build_bpe(None).encode)
        return [row.tolist() for row in rows], task.data_directory

    rows, directory = encode_lines("fr")
    assert rows == [*directory.encode_source(["One."]), [EOS]]
    with pytest.raises(UserError, match=r"--target-lang \(de, fr\)"):
        encode_lines(None)
