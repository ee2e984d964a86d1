"""Format 2: reserved symbols, templates, and views of several directions."""

import json

import pytest

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.manifest import Manifest, Template
from fairseq_ext.corpus.vocabulary import BOS, EOS, UNK
from fairseq_ext.errors import UserError

A, B, EN, DE, FR = range(4, 9)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "dict.txt").write_text("a 1\nb 1\n@en 1\n@de 1\n@fr 1\n")
    langs = ["en", "de", "fr"]
    Manifest(
        "en",
        "de",
        dict.fromkeys(langs, "spaced"),
        pairs=[["en", "de"], ["fr", "de"], ["en", "fr"]],
        language_tokens={lang: f"@{lang}" for lang in langs},
        template=Template(["<s>"], ["{source_lang}"], ["{target_lang}"]),
    ).write(tmp_path)
    return tmp_path


def test_template_follows_direction(path):
    directory = DataFolder.open(path)
    view = directory.select("fr", "en")
    assert directory.encode_source(["a b"]) == [[BOS, A, B, EN, EOS]]
    assert view.encode_source(["a b"]) == [[BOS, A, B, FR, EOS]]
    assert (directory.target_prefix, view.target_prefix) == ([DE], [EN])
    assert view.source is directory.source
    assert view.compute_fingerprint() == directory.compute_fingerprint()
    assert view.get_data_prefix("train", "fr") == path / "train.en-fr.fr"


@pytest.mark.parametrize(
    ("langs", "expected"),
    [((None, "fr"), ("en", "fr")), (("fr", None), ("fr", "de")), (("de", None), ("de", "en"))],
)
def test_open_completes_pair(path, langs, expected):
    directory = DataFolder.open(path, *langs)
    assert (directory.source_lang, directory.target_lang) == expected


def test_unknown_language_is_rejected(path):
    with pytest.raises(UserError, match="no language it; its languages are de, en, fr"):
        DataFolder.open(path, None, "it")


def test_reserved_symbols_are_never_text(path):
    vocabulary = DataFolder.open(path).source
    assert vocabulary.encode(["@de a"]) == [[UNK, A, EOS]]
    assert vocabulary.decode([DE, A, FR, B, EOS]) == vocabulary.join("@de a @fr b") == "a b"


def test_length_limit_counts_template(path):
    parts = DataFolder.open(path).encode_parts(["a b", "a b a", ""], 5)
    full_row = [BOS, A, B, EN, EOS]
    assert parts == [[full_row], [full_row, [BOS, A, EN, EOS]], []]


def test_copy_keeps_directions(path, tmp_path_factory):
    destination = tmp_path_factory.mktemp("copy")
    original = DataFolder.open(path, "fr", "de")
    original.copy_vocabulary(destination)
    copy = DataFolder.open(destination)
    assert (copy.pairs, copy.source_suffix) == (original.pairs, [FR])
    assert copy.compute_fingerprint() == original.compute_fingerprint()


def test_plain_manifest_is_written_as_format_1(tmp_path):
    Manifest("en", "de", {}).write(tmp_path)
    content = json.loads((tmp_path / "manifest.json").read_text())
    assert content["format"] == 1
    assert not {"pairs", "template", "language_tokens"} & content.keys()
