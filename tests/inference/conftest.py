"""The stored model of digits' names, also as a multilingual model with NLLB's template."""

import shutil
from pathlib import Path

import pytest
import torch

import fairseq_ext.plugin  # noqa: F401
from fairseq_ext import Translator
from fairseq_ext.checkpoints import FINGERPRINT_KEY, read_checkpoint, write_checkpoint
from fairseq_ext.cli.main import main
from fairseq_ext.corpus.manifest import Manifest, Template
from fairseq_ext.corpus.vocabulary import EOS

STORED = Path(__file__).parent.parent / "stored" / "v1"
LANGUAGE_TOKENS = {"en": "<0x01>", "de": "<0x02>", "fr": "<0x03>"}  # unused entries


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    path = shutil.copytree(STORED / "plain", tmp_path_factory.mktemp("plain") / "model")
    shutil.copy(STORED / "transformer.pt", path / "model.pt")
    return path


@pytest.fixture(scope="session")
def translator(model_path):
    return Translator.load(model_path)


@pytest.fixture(scope="session")
def multilingual_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("multilingual")
    shutil.copy(STORED / "plain" / "dict.en.txt", path / "dict.txt")
    shutil.copy(STORED / "plain" / "sentencepiece.bpe.model", path)
    Manifest(
        "en",
        "de",
        dict.fromkeys(LANGUAGE_TOKENS, "subword"),
        pairs=[["en", "de"], ["en", "fr"]],
        language_tokens=LANGUAGE_TOKENS,
        template=Template(["{source_lang}"], [], ["<s>", "{target_lang}"]),
    ).write(path)
    state = read_checkpoint(STORED / "transformer.pt")
    del state[FINGERPRINT_KEY]
    state["cfg"].task.target_lang = None
    write_checkpoint(state, path / "model.pt")
    return path


@pytest.fixture(scope="session")
def multilingual(multilingual_path):
    return Translator.load(multilingual_path)


@pytest.fixture
def run_command(tmp_path, capsys):
    """Run a command on the --input `text`, and return its standard output and error."""

    def run_command(name, text, *arguments):
        (tmp_path / "in").write_text(text)
        main([name, *map(str, arguments), f"--input={tmp_path / 'in'}"])
        return capsys.readouterr()

    return run_command


@torch.no_grad()
def compute_log_probs(model, source, prefix):
    """Return the log-probabilities [len(prefix) + 1, V] from fairseq's own forward pass."""
    logits, _ = model(torch.tensor([source]), None, torch.tensor([[EOS, *prefix]]))
    return logits[0].log_softmax(1)
