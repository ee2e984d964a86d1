"""`fairseq-ext heads` and `Translator.steer`, on stored models that translate digits' names."""

import importlib
import json
import sys
import warnings
from dataclasses import asdict
from pathlib import Path

import pytest

from fairseq_ext import Translator
from fairseq_ext.analysis.attention import AttentionMap
from fairseq_ext.cli.main import main
from fairseq_ext.errors import UserError

STORED = Path(__file__).parents[1] / "stored" / "v1"


@pytest.fixture
def heads(capsysbinary):
    def heads(*flags, data="plain", model="transformer"):
        paths = [str(STORED / data), f"--path={STORED / model}.pt"]
        status = main(["heads", *paths, *map(str, flags)])
        out, err = capsysbinary.readouterr()
        return (err if status else out).decode()

    return heads


def test_input_file_gives_tables_json_and_plots(heads, tmp_path):
    (tmp_path / "in").write_text("\nOne two.\nSix five four.\n")
    printed = heads("--input", tmp_path / "in", "--prefix", "Eins", "--destdir", tmp_path / "out")
    study, sentence = (
        json.loads((tmp_path / "out" / name).read_bytes())
        for name in ("study.json", "sentence.json")
    )
    assert (study["sentences"], sentence["text"]) == (2, "One two.")
    assert sentence["attention"]["translation"] == "Eins zwei."
    assert f"{study['all_heads']['nll']:.2f}" in printed
    assert "Eins zwei." in printed
    for name in "attention", "ranks", "nll":
        assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_translator_steer_matches_command(heads):
    report = json.loads(heads("--sentence", "Six five four.", "--prefix", "Sechs", "--json"))
    translator = Translator.load(STORED / "plain", STORED / "transformer.pt")
    steered = translator.steer("Six five four.", "Sechs")
    assert "study" not in report
    assert report["sentence"]["steering"] == list(map(asdict, steered))


def test_user_tags_are_applied(heads):
    text, tags = STORED / "factored" / "test.en", STORED / "factored" / "test.parity"
    flags = "--input", text, f"--factor=parity={tags}", "--json"
    report = json.loads(heads(*flags, data="factored", model="factored_transformer"))
    assert report["study"]["sentences"] == 12
    reference = text.with_suffix(".de").read_text("utf-8").splitlines()[0]
    assert report["sentence"]["attention"]["translation"] == reference


def test_user_errors_are_one_line(heads, tmp_path):
    (tmp_path / "blank").write_text("\n\n")
    assert "no sentences" in heads("--input", tmp_path / "blank")
    recurrent = heads("--sentence=One.", data="words", model="gru_attention")
    assert "only be studied in a Transformer" in recurrent
    assert "--beam must be above 0" in heads("--sentence=One.", "--beam=0")


def test_plots_have_cjk_glyphs_and_no_mathtext(tmp_path):
    import matplotlib

    from fairseq_ext.analysis.head_report import plot_attention

    source, target = ["▁我们", "說", "ひらがな", "한국어"], ["▁Өнөөдөр", "үү", r"$\nosuch{$"]
    attention = AttentionMap("", source, target, [[[0.25] * 4] * 3] * 2)
    with warnings.catch_warnings(), matplotlib.rc_context({"text.usetex": True}):
        warnings.simplefilter("error")  # a missing glyph is a warning
        plot_attention(attention, tmp_path / "map.png")
    assert (tmp_path / "map.png").stat().st_size


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "fairseq_ext.utils.plotting", raising=False)
    with pytest.raises(UserError, match=r"plots need matplotlib.*fairseq-ext\[report\]"):
        importlib.import_module("fairseq_ext.utils.plotting")
