"""The errors of `fairseq-ext import`, its corpora, and conversions that involve our own models."""

import json
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import httpx2
import huggingface_hub
import pytest
import torch
import transformers
import yaml
from fairseq_cli import train
from huggingface_hub.utils import _http
from safetensors.torch import load_file, save_file

from fairseq_ext import Translator
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.readers.options import ReaderOptions
from fairseq_ext.export.generation import list_unsupported_keys
from fairseq_ext.importing.corpora import read_text_batches
from tests.harness import FLAGS
from tests.importing.assertions import assert_same_logits, compute_logits
from tests.importing.conftest import run_command
from tests.importing.published import NEW_LINES, SOURCE_LINES, Reference

STORED = Path(__file__).parents[1] / "stored" / "v1"


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def get_import_error(get_error, tmp_path):
    def run_failing_import(*arguments):
        message = get_error("import", *arguments, "--destdir", tmp_path / "out")
        assert not (tmp_path / "out").exists()
        return message

    return run_failing_import


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    """Return a function that answers every request of the Hub's client with a handler."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # between retries

    def set_handler(handler):
        transport = httpx2.MockTransport(handler)
        huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport))

    yield set_handler
    huggingface_hub.set_client_factory(_http.default_client_factory)


def test_generation_settings_are_converted(get_imported):
    settings = yaml.safe_load((get_imported("bart") / "generation.yaml").read_text())
    assert settings == {"beam": 4, "no_repeat_ngram_size": 2, "min_len": 3, "max_len_b": 9}


def test_opus_mt_repository_of_2020_imports(get_published, get_import_error, tmp_path, capsys):
    """Its weights are in torch's format from before 1.6, and config.json has its beam size."""
    reference = Reference(get_published("marian"), "marian")
    directory = shutil.copytree(get_published("marian"), tmp_path / "model")
    for name in "model.safetensors", "generation_config.json":
        (directory / name).unlink()
    weights_path = directory / "pytorch_model.bin"
    weights = reference.model.half().state_dict()
    torch.save(weights, weights_path, _use_new_zipfile_serialization=False)
    reference.model.float()
    bad_words = [[reference.tokenizer.pad_token_id]]
    update_json(directory / "config.json", num_beams=6, max_length=512, bad_words_ids=bad_words)
    update_json(directory / "tokenizer_config.json", source_lang="eng", target_lang="deu")

    with warnings.catch_warnings(record=True) as caught:
        run_command("import", directory, "-s", "en", "-t", "de", "--destdir", tmp_path / "opus")
    assert not [warning for warning in caught if "hydra" in str(warning.message).lower()]
    assert "Ignoring" not in capsys.readouterr().err
    translator = Translator.load(tmp_path / "opus")
    assert translator.default_options == {"beam": 6}
    assert_same_logits(translator, reference)
    assert "is eng, not de" in get_import_error(directory, "-s", "de", "-t", "en")
    assert "name its directory" in get_import_error(weights_path)


def test_banned_words_are_reported_as_unsupported():
    config = {"pad_token_id": 1, "bad_words_ids": [[1], [7]]}
    assert list_unsupported_keys(config) == ["bad_words_ids"]


def test_translation_needs_no_transformers(get_imported, monkeypatch):
    directory = get_imported("bart")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert Translator.load(directory).translate(SOURCE_LINES[0])


def test_missing_library_is_named(get_import_error, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'fairseq-ext[pretrained]'" in get_import_error("owner/name")


def test_missing_model_is_named(get_import_error, mock_hub):
    mock_hub(lambda request: httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"}))
    assert "owner/name is neither a local path nor a model" in get_import_error("owner/name")
    assert "./a/b/c is neither a local path nor a model" in get_import_error("./a/b/c")


def test_unreachable_hub_is_named(get_import_error, mock_hub):
    def raise_connection_error(request):
        raise httpx2.ConnectError("no route", request=request)

    mock_hub(raise_connection_error)
    assert "Hugging Face is unreachable" in get_import_error("owner/name")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "has the architecture t5"),
        ({"auto_map": {"AutoModelForSeq2SeqLM": "code.Model"}}, "its own model code"),
        ({"activation_function": "mish"}, "activation_function mish"),
        ({"d_model": 32}, "cannot load the weights"),
    ],
)
def test_unsupported_config_is_named(get_published, get_import_error, tmp_path, changes, message):
    directory = shutil.copytree(get_published("bart"), tmp_path / "model")
    update_json(directory / "config.json", **changes)
    assert message in get_import_error(directory)


def test_incomplete_directory_is_named(get_published, get_import_error, tmp_path):
    directory = shutil.copytree(get_published("bart"), tmp_path / "model")
    weights = load_file(directory / "model.safetensors")
    weights = {name: weight.clone() for name, weight in weights.items() if ".fc1." not in name}
    save_file(weights, directory / "model.safetensors")
    assert "lacks 6 weights" in get_import_error(directory)
    for name in "tokenizer.json", "vocab.json", "merges.txt":
        (directory / name).unlink()
    assert "has no tokenizer files" in get_import_error(directory)
    (directory / "config.json").unlink()
    assert "has no config.json" in get_import_error(directory)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("nllb", "-t bzd", "has no language bzd"),
        ("nllb", "-t zh", "has zho_Hans and zho_Hant for zh"),
        ("nllb", "-t ../de", "is not a language code"),
        ("nllb", "-s de -t de", "are both deu_Latn"),
        ("nllb", "--related-lang es", "no language token is new"),
        ("marian", "-t fr", "is de, not fr"),
        ("nllb", "-s en --trim-vocab {corpora}/full", "pass -s and -t to name those"),
        ("mbart", "", "does not record its languages"),
        ("mbart", "-t de,fr", "one direction at a time"),
        ("marian", "--trim-vocab {corpora}/full.en", "no target text"),
        ("marian", "--trim-vocab {corpora}/absent", "found neither a file"),
    ],
)
def test_invalid_option_is_named(get_published, get_import_error, corpora, name, flags, message):
    assert message in get_import_error(get_published(name), *flags.format(corpora=corpora).split())


def test_corpus_forms_give_same_text(corpora, tmp_path):
    sides = [(corpora / f"short.{lang}").read_text().splitlines() for lang in ("en", "de")]
    rows = ["en\tde", *map("\t".join, zip(*sides, strict=True))]
    (tmp_path / "pairs.tsv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    for paths in (
        [corpora / "short"],
        [corpora / "short.de", corpora / "short.en"],
        [tmp_path / "pairs.tsv"],
    ):
        values = list(map(str, paths))
        batches = read_text_batches(values, (["en"], ["de"]), ReaderOptions("en", "de"))
        assert [list(lines) for _, lines in sorted(batches)] == sides


def test_fairseq_checkpoint_imports_with_its_dictionaries(tmp_path):
    archive = shutil.copytree(STORED / "plain", tmp_path / "archive")
    shutil.copyfile(STORED / "transformer.pt", archive / "model1.pt")
    run_command("import", archive / "model1.pt", "--destdir", tmp_path / "out")
    lines = DataFolder.open(archive).text("test", "en")[:2]
    expected = Translator.load(archive, archive / "model1.pt").translate(lines)
    assert Translator.load(tmp_path / "out").translate(lines) == expected


def test_multilingual_run_with_untied_embeddings_exports_to_other_formats(corpora, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    languages = ["-s", "en", "-t", "de,bzd"]
    split_flags = ["--train", corpora / "full", "--valid-size", 2, "--skip-corpus-check"]
    run_command("prepare", *languages, *split_flags, "--workers", 1, "--destdir", data)
    flags = ["--encoder-normalize-before", "--decoder-normalize-before", "--max-epoch=1"]
    with mock.patch.object(sys, "argv", ["train", str(data), *FLAGS, *flags, f"--save-dir={run}"]):
        train.cli_main()
    for name in "fairseq", "huggingface", "ctranslate2":
        run_command("export", run, "--format", name, "--destdir", tmp_path / name)

    translator = Translator.load(tmp_path / "fairseq")
    assert translator.pairs == [("en", "de"), ("en", "bzd")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "huggingface")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "huggingface")
    inputs = tokenizer(f">>bzd<< {SOURCE_LINES[0]}", text_target=NEW_LINES[0], return_tensors="pt")
    view = translator.select_direction(target_lang="bzd")
    expected = compute_logits(view, SOURCE_LINES[0], NEW_LINES[0])
    torch.testing.assert_close(model(**inputs).logits[0], expected, atol=1e-4, rtol=0)

    run_command("import", tmp_path / "huggingface", *languages, "--destdir", tmp_path / "imported")
    options = {"target_lang": "bzd", "beam": 1, "min_len": 3, "max_len_b": 6}
    for name in "ctranslate2", "imported":
        actual = Translator.load(tmp_path / name).translate(SOURCE_LINES[:3], **options)
        assert actual == translator.translate(SOURCE_LINES[:3], **options)
