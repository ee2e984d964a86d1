"""Learning, storing and reading shortlists."""

import numpy as np
import pytest

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.shortlist import get_shortlist_path, load_shortlist
from fairseq_ext.corpus.vocabulary import EOS, PAD
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing import shortlist_builder as builder
from fairseq_ext.preprocessing.binarizer import binarize_text

WORD_COUNT = 1600


@pytest.fixture
def directory(tmp_path):
    """Source word sN translates to tN. Both sides have a name, and the target a byte token."""
    for lang, extra in ("s", ["Ada"]), ("t", ["<0x41>", "Ada"]):
        symbols = [*(f"{lang}{index}" for index in range(WORD_COUNT)), *extra]
        (tmp_path / f"dict.{lang}.txt").write_text("".join(f"{s} 1\n" for s in symbols))
    return DataFolder.open(tmp_path, "s", "t")


def build_lines(lang, count=2500, seed=0):
    rows = np.random.default_rng(seed).integers(WORD_COUNT, size=(count, 6))
    return [" ".join(f"{lang}{index}" for index in row) for row in rows]


def test_shortlist_has_translations_bytes_names_and_prefix(directory):
    assert builder.write_shortlist_from_text(
        directory, directory.path, build_lines("s"), build_lines("t")
    )
    shortlist = load_shortlist(directory)
    sentences = directory.encode_source(["s7 s1200 Ada", "s33"])
    rows = shortlist.select_tokens(sentences, [[], [1500]])
    first, second = ({directory.target.symbols[token] for token in row} for row in rows)
    assert {"t7", "t1200", "Ada", "<0x41>", "</s>", "<unk>"} <= first
    assert {"t33", "t1496"} <= second and "Ada" not in second and len(second) < 520
    assert [shortlist.covers(sentence) for sentence in sentences] == [False, True]
    alone = shortlist.select_tokens(sentences[1:], [[1500]])[0]
    assert rows[1].tolist() == [*alone, *[PAD] * (rows.shape[1] - len(alone))]


def test_candidates_have_highest_dice_coefficients(directory, monkeypatch):
    monkeypatch.setattr(builder, "CANDIDATE_COUNT", 5)
    monkeypatch.setattr(builder, "_BLOCK_COOCCURRENCES", 5000)
    sources = directory.source.encode(build_lines("s"))
    targets = directory.target.encode(build_lines("t"))
    shortlist = builder.learn_shortlist(directory.source, directory.target, sources, targets)
    for token in 4, 800, 1603:
        lines = {index for index, row in enumerate(sources) if token in row}
        dice = {}
        for other in {other for index in lines for other in targets[index]}:
            other_lines = {index for index, row in enumerate(targets) if other in row}
            dice[other] = len(lines & other_lines) / (len(lines) + len(other_lines))
        candidates = shortlist.candidates[shortlist.offsets[token] : shortlist.offsets[token + 1]]
        assert sorted(dice[other] for other in candidates) == sorted(dice.values())[-5:]


def test_unrelated_pairs_give_no_shortlist(directory):
    targets = build_lines("t", seed=1)
    assert not builder.write_shortlist_from_text(
        directory, directory.path, build_lines("s"), targets
    )
    assert load_shortlist(directory) is None


def test_shortlist_is_learned_from_binarized_split_and_copied(directory, tmp_path_factory):
    assert not builder.write_shortlist(directory, directory.path)
    for lang, vocabulary in ("s", directory.source), ("t", directory.target):
        path = directory.path / f"train.{lang}"
        path.write_text("\n".join(build_lines(lang)) + "\n")
        binarize_text(path, vocabulary, directory.get_data_prefix("train", lang))
    assert builder.write_shortlist(directory, directory.path)
    assert 900 in load_shortlist(directory).select_tokens([[900, EOS]])
    destination, path = tmp_path_factory.mktemp("export"), get_shortlist_path(directory)
    assert builder.write_shortlist(directory, destination)
    assert (destination / path.name).read_bytes() == path.read_bytes()


def test_damaged_or_foreign_file_is_rejected(directory):
    path = get_shortlist_path(directory)
    for content in b"", b"text", b"PK\x03\x04":
        path.write_bytes(content)
        with pytest.raises(UserError, match="is damaged; restore it, or delete it"):
            load_shortlist(directory)
    offsets = np.minimum(np.arange(len(directory.source) + 1), 1)
    np.savez(path, common_tokens=range(4), offsets=offsets, candidates=[len(directory.target)])
    with pytest.raises(UserError, match="does not match the dictionaries"):
        load_shortlist(directory)
