"""`Translator` on a CTranslate2 export, against the model that it was exported from."""

import subprocess
import sys

import pytest

from fairseq_ext import Translator
from fairseq_ext.cli.main import main
from fairseq_ext.errors import UserError

pytest.importorskip("ctranslate2")

LINES = ["One two. Six five.", "", "Three ☃ four."]


def export_model(path, tmp_path_factory):
    destination = tmp_path_factory.mktemp("ctranslate2") / "model"
    assert main(["export", str(path), "--format=ctranslate2", f"--destdir={destination}"]) == 0
    return destination


@pytest.fixture(scope="module")
def export_path(model_path, tmp_path_factory):
    return export_model(model_path, tmp_path_factory)


def assert_same_results(actual, expected):
    for result, reference in zip(actual, expected, strict=True):
        assert (result.text, result.truncated) == (reference.text, reference.truncated)
        assert result.unseen_symbols == reference.unseen_symbols
        for word, other in zip(result.words, reference.words, strict=True):
            assert (word.start, word.source_span) == (other.start, other.source_span)
            assert word.confidence == pytest.approx(other.confidence, abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"beam": 1, "max_len_b": 2}, {"beam": 1, "min_len": 6}])
def test_details_equal_those_of_original(export_path, translator, options):
    actual = Translator.load(export_path).translate(LINES, details=True, **options)
    expected = translator.translate(LINES, details=True, **options)
    assert_same_results(actual, expected)
    if not options:
        assert actual[0].score == pytest.approx(expected[0].score, abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"max_len_b": 2}, {"min_len": 6}])
def test_target_prefix_is_forced(multilingual_path, multilingual, tmp_path_factory, options):
    options = options | {"target_lang": "fr", "details": True, "beam": 1}
    exported = Translator.load(export_model(multilingual_path, tmp_path_factory))
    assert_same_results(
        exported.translate(LINES, **options), multilingual.translate(LINES, **options)
    )


def test_unsupported_features_are_named(export_path):
    model = Translator.load(export_path)
    with pytest.raises(UserError, match="does not support --sampling-heads, --unkpen;"):
        model.translate("One.", sampling_heads=True, unkpen=1)
    with pytest.raises(UserError, match="can only translate"):
        model.steer("One.")


def test_command_imports_no_torch(export_path):
    script = (
        "import sys; from fairseq_ext.cli.main import main; main(sys.argv[1:]); "
        "assert not {'torch', 'fairseq', 'numba'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", script, "translate", str(export_path)]
    result = subprocess.run(command, input=b"One two.\n", capture_output=True, check=True)
    assert result.stdout == b"Eins zwei.\n"
