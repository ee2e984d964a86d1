"""The checks of test_families.py on a published model, which CI does not download.

PRETRAINED_MODEL=facebook/bart-large-cnn PRETRAINED_VARIANT=bart pytest -s THIS_FILE

The variant is a key of `VARIANTS`. A translation model must translate English to German.
"""

import os

import pytest

from fairseq_ext import Translator
from tests.importing.assertions import (
    assert_same_greedy_output,
    assert_same_logits,
    assert_same_model,
    assert_same_tokens,
)
from tests.importing.conftest import run_command
from tests.importing.published import HARD_LINES, Reference

MODEL = os.getenv("PRETRAINED_MODEL")
LANGUAGES = ["-s", "en", "-t", "de"]
SOURCES = [
    "The harbour closed on Monday after a storm damaged two cranes, and officials said that "
    "repairs would cost £3.5 million.",
    "Researchers recorded 40 speakers of a language that has no written grammar.",
]
TARGETS = [
    "Der Hafen wurde am Montag nach einem Sturm geschlossen.",
    "Forscher nahmen 40 Sprecher einer Sprache auf.",
]

pytestmark = pytest.mark.skipif(not MODEL, reason="needs PRETRAINED_MODEL")


@pytest.fixture(scope="module")
def reference():
    return Reference(MODEL, os.environ["PRETRAINED_VARIANT"])


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    directory = tmp_path_factory.mktemp("imported")
    run_command("import", MODEL, *LANGUAGES, "--destdir", directory)
    return directory


def test_matches_transformers(imported, reference):
    translator = Translator.load(imported)
    assert_same_tokens(translator.data_directory, reference, [*SOURCES, *TARGETS, *HARD_LINES])
    print("largest logit error", assert_same_logits(translator, reference, SOURCES[0], TARGETS[0]))
    assert_same_greedy_output(translator, reference, SOURCES)


def test_export_and_import_change_nothing(imported, tmp_path):
    run_command("export", imported, "--format", "huggingface", "--destdir", tmp_path / "exported")
    run_command("import", tmp_path / "exported", *LANGUAGES, "--destdir", tmp_path / "reimported")
    assert_same_model(imported, tmp_path / "reimported")


def test_trimmed_model_keeps_logits(reference, tmp_path):
    for lang, lines in ("en", SOURCES), ("de", TARGETS):
        (tmp_path / f"text.{lang}").write_text("\n".join(lines))
    flags = ["--trim-vocab", tmp_path / "text", "--destdir", tmp_path / "trimmed"]
    run_command("import", MODEL, *LANGUAGES, *flags)
    assert_same_logits(Translator.load(tmp_path / "trimmed"), reference, SOURCES[0], TARGETS[0])
