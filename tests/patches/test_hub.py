"""fairseq's hub interface, on a stored model that translates digits' names."""

import shutil
from pathlib import Path

import pytest
import torch
from fairseq.hub_utils import GeneratorHubInterface
from fairseq.models.transformer import TransformerModel

from fairseq_ext import Translator
from fairseq_ext.errors import UserError
from fairseq_ext.patches.hub import use_text_interface
from fairseq_ext.patches.patching import unpatched

STORED = Path(__file__).parent.parent / "stored" / "v1"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A plain fairseq model directory, whose checkpoint does not name its SentencePiece model."""
    path = tmp_path_factory.mktemp("hub")
    for name in "dict.en.txt", "dict.de.txt", "sentencepiece.bpe.model":
        shutil.copy(STORED / "plain" / name, path)
    shutil.copy(STORED / "transformer.pt", path / "model.pt")
    return str(path)


@pytest.fixture(scope="module")
def hub(directory):
    return TransformerModel.from_pretrained(directory)


def test_hub_takes_and_returns_plain_text(hub, directory):
    assert hub.translate("One two.") == "Eins zwei."
    assert hub.decode(hub.generate(hub.encode("Six five."))[0]["tokens"]) == "Sechs fünf."
    with unpatched(use_text_interface):
        assert hub.src_dict.unk() in TransformerModel.from_pretrained(directory).encode("One two.")


def test_hub_translates_every_sentence(hub):
    line, expected = "One two. Six five.", "Eins zwei. Sechs fünf."
    assert hub.translate([line, "", "Six five."]) == [expected, "", "Sechs fünf."]
    whole_line = hub.translate(line, split_sentences=False)
    assert GeneratorHubInterface.sample(hub, [line], beam=5)[0] == whole_line != expected


def test_hub_returns_segmented_text_for_segmented_input(directory):
    hub = TransformerModel.from_pretrained(directory)
    assert hub.translate("▁One ▁two .") == "▁Eins ▁zwei ."


def test_hub_samples_are_fresh_unless_seeded(hub):
    def sample(**options):
        return hub.sample(["One two."] * 3, sampling=True, temperature=3.0, max_len_b=9, **options)

    torch.manual_seed(0)
    first, second = sample(), sample()
    assert len({*first, *second}) == 6
    torch.manual_seed(0)
    assert sample() == first
    assert sample(seed=5) == sample(seed=5)
    assert len(hub.generate(hub.encode("One."), beam=4, sampling=True)) == 4


def test_hub_tags_the_source_of_a_factored_model():
    hub = TransformerModel.from_pretrained(str(STORED / "exported"))
    line, factors = "One two. Six five.", {"parity": "odd even even odd"}
    expected = Translator.load(STORED / "exported").translate(line, factors=factors)
    assert hub.translate(line, factors=factors) == expected
    with pytest.raises(UserError, match="reads your own parity tags"):
        hub.encode(line)
