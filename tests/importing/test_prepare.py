"""`prepare --vocab-from` an imported model."""

import pytest
import torch

from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import UNK
from fairseq_ext.errors import UserError
from fairseq_ext.training.parent_model import extend_vocabulary
from tests.importing.conftest import run_command
from tests.importing.published import NEW_LINES, SOURCE_LINES


def prepare_new_language(parent_path, corpora, destination):
    run_command(
        *("prepare", "-s=en", "-t=bzd", "--train", corpora / "full", "--skip-corpus-check"),
        *("--vocab-from", parent_path, "--workers=1", "--destdir", destination),
    )
    return DataFolder.open(destination)


@pytest.mark.parametrize("name", ["marian_multilingual", "marian_separate", "nllb", "bart"])
def test_new_language_extends_imported_vocabulary(name, get_imported, corpora, tmp_path):
    parent = DataFolder.open(get_imported(name))
    child = prepare_new_language(parent.path, corpora, tmp_path / "data")
    assert child.target.symbols[: len(parent.target)] == parent.target.symbols
    assert child.source.encode(SOURCE_LINES) == parent.source.encode(SOURCE_LINES)
    assert child.manifest.parent_fingerprints[-1] == parent.compute_fingerprint()
    assert child.manifest.origin == parent.manifest.origin
    rows = child.target.encode(NEW_LINES)
    assert not any(UNK in row for row in rows)
    assert list(map(child.target.decode, rows)) == NEW_LINES
    assert sum(map(len, rows)) < 0.6 * sum(map(len, parent.target.encode(NEW_LINES)))


def test_related_language_accepts_equivalent_code(get_imported, corpora, tmp_path):
    child = prepare_new_language(get_imported("nllb"), corpora, tmp_path / "data")
    state = read_checkpoint(get_imported("nllb") / "model.pt")
    table = extend_vocabulary(state, child, "bzd:es")["model"]["decoder.embed_tokens.weight"]
    (new_id,) = child.target_prefix
    assert torch.equal(table[new_id], table[child.target.symbols.index("spa_Latn")])
    with pytest.raises(UserError, match="'zh' matches zho_Hans and zho_Hant"):
        extend_vocabulary(state, child, "bzd:zh")


@pytest.mark.parametrize("languages", [("-s=de", "-t=en"), ("-s=en", "-t=bzd")])
def test_mbart_rejects_direction_that_its_start_symbol_contradicts(
    languages, get_imported, get_error, corpora, tmp_path
):
    flags = ["--train", corpora / "full", "--skip-corpus-check", "--destdir", tmp_path / "data"]
    message = get_error("prepare", *languages, *flags, "--vocab-from", get_imported("mbart"))
    assert "was imported for en_XX to de_DE only" in message
