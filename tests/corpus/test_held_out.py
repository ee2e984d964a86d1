"""Held-out sentences are on neither side of training, and a given test set keeps every line."""

import itertools
import random
import sys
import unicodedata

import pytest

from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import EOS
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing.deduplication import hash_sentences
from tests.corpus.test_prepare import read_pairs

DIALOGUE = ("post", "response")
OVERLAP_REASON = "sharing a sentence with valid or test"


def is_same_sentence(first, second):
    return len(set(hash_sentences([first, second]))) == 1


def make_conversation(name, pair_count):
    return list(itertools.pairwise(f"{name} turn {index}" for index in range(pair_count + 1)))


def assert_disjoint(splits):
    sentence_sets = [set(itertools.chain(*split)) for split in splits]
    assert sum(map(len, sentence_sets)) == len(set.union(*sentence_sets))


def test_hashes_ignore_every_unicode_punctuation_mark():
    characters = map(chr, range(sys.maxunicode + 1))
    marks = [mark for mark in characters if unicodedata.category(mark).startswith("P")]
    assert len(set(hash_sentences(["चलो", *(f"चलो{mark}" for mark in marks)]))) == 1


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("كيف حالك؟", "كيف حالك", True),
        ("Straße", "STRASSE", True),
        ("ＯＫ～", "ok", True),
        ("می\u200cروم", "می روم", True),
        ("कल", "काल", False),
        ("año", "ano", False),
        ("...", "", False),
        (":)", ":(", False),
        (":)", ":)", True),
    ],
)
def test_hashes_distinguish_only_different_sentences(first, second, expected):
    assert is_same_sentence(first, second) == expected


def test_overlap_is_dropped_unless_flag_keeps_it(pairs, write_aligned, tmp_path, capsys):
    valid = [(pairs[0][0].upper(), "Ein neuer Satz.")]
    test = [("A new sentence.", pairs[1][1].replace(".", "!"))]
    command = [
        "prepare",
        "-s",
        "en",
        "-t",
        "de",
        "--train",
        write_aligned("train", pairs),
        "--overwrite",
    ]
    command += ["--valid", write_aligned("valid", valid), "--test", write_aligned("test", test)]
    for flags, dropped_count in ([], 2), (["--drop-overlap"], 2), (["--keep-overlap"], 0):
        assert main([*command, f"--destdir={tmp_path}/data", *flags]) == 0
        directory = DataFolder.open(tmp_path / "data")
        assert read_pairs(directory, "train") == pairs[dropped_count:]
        assert (read_pairs(directory, "valid"), read_pairs(directory, "test")) == (valid, test)
        summary = capsys.readouterr().out
        assert (f"2 dropped {OVERLAP_REASON}" in summary) == bool(dropped_count)
        assert ("1 de sentences also in train" in summary) != bool(dropped_count)


def test_total_overlap_error_names_the_flag(prepare_pairs, pairs, write_aligned):
    with pytest.raises(UserError, match=r"dropped 80 sharing.*--keep-overlap"):
        prepare_pairs(pairs, valid=[[write_aligned("valid", pairs)]])


def test_given_sentence_is_dropped_from_both_sides_and_monolingual_text(
    prepare_pairs, write_aligned, write
):
    turns = make_conversation("a", 6)
    monolingual = [str(write("mono", [*turns[2], "new text"]))]
    test = [[write_aligned("test", [turns[2]], DIALOGUE)]]
    directory = prepare_pairs(turns, DIALOGUE, test=test, target_mono=monolingual)
    assert read_pairs(directory, "train") == [turns[0], *turns[4:]]
    assert directory.manifest.monolingual["response"]["dropped"] == {"held out": 2}


def test_whole_conversations_are_held_out_without_loss(prepare_pairs):
    turns = [pair for name in "abcdefghij" for pair in make_conversation(name, 10)]
    directory = prepare_pairs(turns, DIALOGUE, valid_size=10, test_size=20, unit="word")
    splits = [read_pairs(directory, split) for split in ("train", "valid", "test")]
    assert list(map(len, splits)) == [70, 10, 20]
    assert_disjoint(splits)


@pytest.mark.parametrize("seed", range(6))
def test_single_chain_is_split_without_leak(prepare_pairs, seed):
    turns = make_conversation("a", 200)
    is_shuffled = seed % 2
    if is_shuffled:
        random.Random(seed).shuffle(turns)
    directory = prepare_pairs(turns, DIALOGUE, valid_size=10, test_size=20, unit="word", seed=seed)
    train, valid, test = (read_pairs(directory, split) for split in ("train", "valid", "test"))
    assert (len(valid), len(test)) == (10, 20)
    assert_disjoint([train, valid, test])
    dropped_count = directory.manifest.splits["train"]["dropped"][OVERLAP_REASON]
    assert len(train) + dropped_count == 170
    assert dropped_count <= (60 if is_shuffled else 6)


def test_test_set_keeps_blank_lines(prepare_pairs, pairs, write_aligned, write, load_dataset):
    test = [pairs[70], (pairs[71][0], ""), ("", ""), ("", pairs[72][1]), pairs[73], ("", "")]
    for name, rows in ("corpus", pairs[:70]), ("test", test):
        write(f"{name}.role", [" ".join("x" for _ in source.split()) for source, _ in rows])
    directory = prepare_pairs(
        pairs[:70], test=[[write_aligned("test", test)]], factors=["case", "role"]
    )
    assert read_pairs(directory, "test") == test
    assert "4 kept with a blank side (first at pair 2)" in directory.summary
    sources = load_dataset(directory.get_data_prefix("test", "en"))
    assert [ids == [EOS] for ids in sources] == [not source for source, _ in test]
    tags = load_dataset(directory.get_factor_prefix("test", "role"))
    assert list(map(len, tags)) == list(map(len, sources))


@pytest.mark.parametrize("names", [["a", "b"], ["a.en", "b.en"]])
def test_test_sets_need_no_references(prepare_pairs, pairs, write, tmp_path, names):
    sources = {"test": [pairs[0][0], "", "A new one."], "test1": ["Another one."]}
    write("a.en", sources["test"])
    write("b.en", sources["test1"])
    directory = prepare_pairs(pairs, test=[[str(tmp_path / name) for name in names]])
    assert {split: directory.text(split, "en") for split in sources} == sources
    assert read_pairs(directory, "train") == pairs[1:]
    assert not list(directory.path.glob("test*.de")) + list(directory.path.glob("test*.de.*"))
    assert "no references" in directory.summary


def test_validation_set_needs_references(prepare_pairs, pairs, write, tmp_path):
    write("valid.en", ["A new one."])
    with pytest.raises(UserError, match=r"valid\.de"):
        prepare_pairs(pairs, valid=[[str(tmp_path / "valid")]])


def test_tag_file_path_may_contain_comma(prepare_pairs, write):
    path = write("tags,v2", ["x y"])
    assert (
        prepare_pairs([("Two words", "Zwei Wörter")], factor=[("role", str(path))]).factors["role"]
        == 4
    )


def test_sentence_inside_paragraph_does_not_leak(prepare_pairs, write_aligned, write):
    train = [("My aunt paints the old street.", "A"), ("Thank you.", "B"), ("Other text.", "C")]
    test = [("Thank you. My aunt paints the old street. Tom sees three small birds.", "D")]
    lines = ["It rains. Tom sees three small birds!", "It snows. Thank you."]
    monolingual = [str(write("mono", lines))]
    directory = prepare_pairs(train, test=[[write_aligned("test", test)]], source_mono=monolingual)
    assert read_pairs(directory, "train") == train[1:]
    assert (directory.path / "mono.en/sentences.en").read_text() == f"{lines[1]}\n"


@pytest.mark.parametrize(
    "test_line", ["Tom sees three birds fly.", "No. Tom sees three birds fly!"]
)
def test_training_paragraph_with_test_sentence_is_dropped(prepare_pairs, write_aligned, test_line):
    train = [("It rains. Tom sees three birds fly.", "A"), ("No. It snows.", "B")]
    directory = prepare_pairs(train, test=[[write_aligned("test", [(test_line, "C")])]])
    assert read_pairs(directory, "train") == train[1:]


def test_held_out_paragraph_shares_no_sentence_with_training(prepare_pairs):
    sentences = [f"Tom sees {number} small birds." for number in range(41)]
    train = [(" ".join(pair), str(i)) for i, pair in enumerate(itertools.pairwise(sentences))]
    directory = prepare_pairs(train, valid_size=3, skip_corpus_check=True)
    train_text, valid_text = (" ".join(directory.text(split, "en")) for split in ("train", "valid"))
    assert not any(sentence in train_text and sentence in valid_text for sentence in sentences)
