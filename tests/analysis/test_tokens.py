import pytest

from fairseq_ext.analysis.tokens import label_tokens, map_tokens_to_words
from fairseq_ext.corpus.tokenizers import WordTokenizer
from fairseq_ext.corpus.vocabulary import EOS, Vocabulary


def encode_pieces(pieces):
    vocabulary = Vocabulary(dict.fromkeys(pieces.split()), WordTokenizer("en"))
    return vocabulary, [*map(vocabulary.symbols.index, pieces.split()), EOS]


@pytest.mark.parametrize(
    ("pieces", "lengths"),
    [
        ("▁A ▁skate board er , ▁ 3 0 .", [1, 3, 3, 3, 0, 3, 3, 3, 0]),
        ("▁T - shirt", [1, 0, 1]),
        ("▁Өн өөдөр ▁caf <0xC3> <0xA9>", [2, 2, 3, 3, 3]),
        ("▁我们 喜欢 <0xE7> <0x8C> <0xAB> <0xE7> <0x8B> <0x97> 。", [1, 1, 3, 3, 3, 3, 3, 3, 0]),
    ],
)
def test_tokens_map_to_whole_words(pieces, lengths):
    assert [len(word or ()) for word in map_tokens_to_words(*encode_pieces(pieces))] == [
        *lengths,
        0,
    ]


def test_word_keeps_factors():
    vocabulary, token_ids = encode_pieces("▁skate board")
    tagged = [token_id + 3 * len(vocabulary) for token_id in token_ids[:-1]]
    assert map_tokens_to_words(vocabulary, tagged) == [tuple(tagged)] * 2


def test_byte_tokens_are_labeled_with_character():
    labels = label_tokens(*encode_pieces("<0xE7> <0x8C> <0xAB> <0x0A> <0xE7> ▁a"))
    assert labels == ["猫", "猫", "猫", "<0x0A>", "<0xE7>", "▁a", "</s>"]
