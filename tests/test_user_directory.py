"""--user-dir, and checkpoints that were trained with a user's task or architecture."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from fairseq import tasks
from fairseq.models import FairseqDecoder
from fairseq.tasks import translation

from fairseq_ext import Translator
from fairseq_ext.checkpoints import read_checkpoint, write_checkpoint
from fairseq_ext.cli.main import COMMANDS, main
from fairseq_ext.errors import UserError
from fairseq_ext.tasks.translation import TranslationConfig, TranslationTask
from tests.tasks.test_translation import AssignsSearch

STORED = Path(__file__).parent / "stored" / "v1"


@dataclass
class PrefixConfig(TranslationConfig):
    prefix: str = "One"


class PrefixTask(TranslationTask):
    def get_interactive_tokens_and_lengths(self, lines, encode_fn):
        lines = [f"{self.cfg.prefix} {line.lower()}" for line in lines]
        return super().get_interactive_tokens_and_lengths(lines, encode_fn)


class DropsSecondToken(translation.TranslationTask):
    def build_dataset_for_inference(self, src_tokens, src_lengths):
        rows = [torch.cat([row[:1], row[2:]]) for row in src_tokens]
        return super().build_dataset_for_inference(rows, list(map(len, rows)))


class Unchanged(TranslationTask):
    pass


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Return a function that loads a stored model as if it had been trained with a user's task."""

    def load(task_class, directory="plain", checkpoint="transformer.pt", **task_values):
        state = read_checkpoint(STORED / checkpoint)
        state["cfg"].task.update(_name="user_task", **task_values)
        write_checkpoint(state, tmp_path / "model.pt")
        if task_class:
            monkeypatch.setitem(tasks.TASK_REGISTRY, "user_task", task_class)
            monkeypatch.setitem(tasks.TASK_DATACLASS_REGISTRY, "user_task", PrefixConfig)
        return Translator.load(STORED / directory, tmp_path / "model.pt")

    return load


@pytest.mark.parametrize(
    ("task_class", "task_values", "expected"),
    [
        (PrefixTask, {}, "Eins fünf zwei. Eins sechs vier."),
        (PrefixTask, {"prefix": "Three"}, "Drei fünf zwei. Drei sechs vier."),
        (AssignsSearch, {}, "Fünf Sechs"),
    ],
)
def test_translator_runs_user_task(load, task_class, task_values, expected):
    translator = load(task_class, **task_values)
    assert translator.translate(["Five two. Six four.", ""]) == [expected, ""]


def test_translator_runs_subclass_of_fairseq_task(load):
    assert load(DropsSecondToken).translate("Six one five.") == "Sechs fünf."


def test_user_task_without_overrides_changes_nothing(load):
    lines = ["One two. Six five.", "", "Three one."]
    options = {"factors": {"parity": ["odd even even odd", "", "odd odd"]}, "nbest": 3}
    paths = "factored", "factored_transformer.pt"
    translator = Translator.load(*(STORED / path for path in paths))
    expected = translator.translate(lines, sampling_heads=True, **options)
    assert load(Unchanged, *paths).translate(lines, sampling_heads=True, **options) == expected


def test_non_incremental_decoder_uses_fairseq_search():
    translator = Translator.load(STORED / "plain", STORED / "transformer.pt")

    class FullDecoder(FairseqDecoder):
        def __init__(self, decoder):
            super().__init__(decoder.dictionary)
            self.decoder = decoder

        def forward(self, prev_output_tokens, encoder_out):
            return self.decoder(prev_output_tokens, encoder_out)

    translator.models[0].decoder = FullDecoder(translator.models[0].decoder)
    assert translator.translate("One two. Six five.") == "Eins zwei. Sechs fünf."
    with pytest.raises(UserError, match="FairseqIncrementalDecoder"):
        translator.steer("One two.")


def test_unregistered_task_is_named(load):
    with pytest.raises(UserError, match=r"needs the task user_task.*--user-dir"):
        load(None)


def test_checkpoint_does_not_import_its_user_dir(tmp_path):
    (tmp_path / "stored_plugin").mkdir()
    (tmp_path / "stored_plugin" / "__init__.py").write_text("raise RuntimeError('imported')")
    state = read_checkpoint(STORED / "transformer.pt")
    state["cfg"].common.user_dir = str(tmp_path / "stored_plugin")
    state["cfg"].model._name = "user_model"
    write_checkpoint(state, tmp_path / "model.pt")
    with pytest.raises(UserError, match=r"needs the architecture user_model.*--user-dir"):
        Translator.load(STORED / "plain", tmp_path / "model.pt")
    with pytest.raises(RuntimeError, match="imported"):
        Translator.load(STORED / "plain", user_dir=tmp_path / "stored_plugin")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_validates_user_dir(command, tmp_path, capsys):
    assert main([command, f"--user-dir={tmp_path}"]) == 1
    assert "must be a directory with an __init__.py" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["json", "plugin.v2"])
def test_unimportable_directory_name_is_rejected(tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").touch()
    with pytest.raises(UserError, match="rename the directory"):
        Translator.load(STORED / "exported", user_dir=tmp_path / name)
