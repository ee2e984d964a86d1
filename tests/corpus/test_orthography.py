"""Subword boundaries, and the default size of the vocabulary."""

import random
from collections import Counter

import pytest

from fairseq_ext.preprocessing.orthography import find_letter_marks, split_word
from fairseq_ext.preprocessing.vocabulary_builder import choose_vocabulary_size


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("m+k+ x+ka, ne. ne,ne ne, ne, ne, ne,", "+"),
        ("ka3ni2 nda3a1 ta:ka (sa:)", "3:"),
        ("你好，世界。再见，朋友", ""),
        ("a<b>c", ""),
    ],
)
def test_letter_marks_come_from_text(text, expected):
    assert set(find_letter_marks(Counter(text.split()))) == {*expected, "'", "’"}


def test_runs_cover_word():
    assert split_word("¿m+k+ʼa?»", "+") == ["¿", "m+k+ʼa", "?»"]
    assert split_word("iPhone手机，12个", "") == ["iPhone", "手机", "，12", "个"]
    generator = random.Random(0)
    for _ in range(200):
        word = "".join(generator.choices("aя手ก\u0301\u202f+]^-\\&~|1.▁", k=6))
        assert "".join(split_word(word, "".join(generator.sample("+]^-\\&~|1", 3)))) == word


@pytest.mark.parametrize("unit", ["subword", "unigram"])
def test_letter_marks_join_subwords(prepare_pairs, unit):
    words = ["m+k+", "ye'", "paꞌa", "kaʼi", "he’i"]
    pairs = [(f"frase {i}.", f"{word} {word}, {word}.") for i in range(20) for word in words]
    directory = prepare_pairs(pairs, ("es", "hch"), unit=unit, skip_corpus_check=True)
    for word in words:
        [ids] = directory.target.encode([f"{word}."])
        assert [directory.target.symbols[i] for i in ids[:-1]] == [f"▁{word}", "."]


def test_vocabulary_size_grows_with_corpus():
    pair_counts = [1, 5000, 29_000, 103_000, 10**8]
    assert list(map(choose_vocabulary_size, pair_counts)) == [1000, 3000, 5000, 6000, 32000]
    assert choose_vocabulary_size(5000, alphabet_size=2500) == 5000
