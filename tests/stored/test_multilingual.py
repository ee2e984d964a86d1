"""The stored files of format 2 still open, and still mean the same."""

import json

import pytest

from fairseq_ext.corpus.folder import DataFolder
from tests.stored.make_multilingual import STORED_DIRECTORY, translate_test_sets

DATA = STORED_DIRECTORY / "multilingual"


@pytest.mark.parametrize(
    ("directory", "checkpoint"),
    [(DATA, STORED_DIRECTORY / "multilingual.pt"), (STORED_DIRECTORY / "exported", None)],
    ids=["checkpoint", "exported"],
)
def test_model_translates_as_released(directory, checkpoint):
    expected = json.loads((STORED_DIRECTORY / "translations.json").read_bytes())
    assert expected.keys() == {"de", "es"}
    assert translate_test_sets(directory, checkpoint, DATA) == expected


def test_extended_directory_records_its_parent():
    parent = DataFolder.open(DATA)
    child = DataFolder.open(STORED_DIRECTORY / "extended")
    assert child.manifest.parent_fingerprints == [parent.compute_fingerprint()]
    assert child.source_prefix == [len(parent.source)]
