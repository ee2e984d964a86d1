import io
import random

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from fairseq_ext.corpus.tokenizers import (
    JsonTokenizer,
    SentencePieceTokenizer,
    load_subword_tokenizer,
)
from fairseq_ext.errors import UserError

RNG = random.Random(0)
SYLLABLES = ["ka", "ti", "ron", "mé", "su", "al", "ne", "ok"]
WORDS = ["".join(RNG.choices(SYLLABLES, k=RNG.randint(1, 4))) for _ in range(60)]
LINES = [" ".join(RNG.choices(WORDS, k=5)) for _ in range(100)]


def train_sentencepiece(model_type):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        model_type=model_type,
        vocab_size=90,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())


def train_byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(LINES, trainer)
    return JsonTokenizer(backend.to_str().encode())


def build_json_unigram():
    pieces = train_sentencepiece("unigram").pieces
    vocabulary = [(piece, -3 - index / 20) for index, piece in enumerate(pieces)]
    backend = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    return JsonTokenizer(backend.to_str().encode())


@pytest.fixture(scope="module", params=["bpe", "unigram", "byte_level", "json_unigram"])
def tokenizer(request):
    builders = {"byte_level": train_byte_level, "json_unigram": build_json_unigram}
    if request.param in builders:
        return builders[request.param]()
    return train_sentencepiece(request.param)


def test_keep_pieces_preserves_segmentation_and_covers_other_text(tokenizer):
    expected = tokenizer.tokenize_batch(LINES[:2])
    trimmed = tokenizer.keep_pieces({symbol for row in expected for symbol in row})
    assert len(trimmed.pieces) < len(tokenizer.pieces) - 10
    assert trimmed.tokenize_batch(LINES[:2]) == expected
    for line, symbols in zip(LINES, trimmed.tokenize_batch(LINES), strict=True):
        assert set(symbols) <= set(trimmed.pieces)
        assert trimmed.join(symbols).strip() == line


def test_add_pieces_applies_only_to_text_that_contains_them(tokenizer):
    extended = tokenizer.add_pieces(["x", "z", "xz", "xzx"])
    assert extended.pieces[: len(tokenizer.pieces)] == tokenizer.pieces
    assert extended.tokenize_batch(["xzx"])[0][-1] == "xzx"
    assert extended.tokenize_batch(LINES) == tokenizer.tokenize_batch(LINES)


def test_byte_level_symbols_mark_words_and_spans_exclude_spaces():
    tokenizer = train_byte_level()
    assert tokenizer.tokenize("x z") == [("x", (0, 1)), ("▁", (2, 2)), ("z", (2, 3))]
    text = "▁ Ġ 😀"
    assert tokenizer.join(tokenizer.tokenize_batch([text])[0]) == text


@pytest.mark.parametrize("name", ["tokenizer.json", "sentencepiece.bpe.model"])
def test_damaged_tokenizer_file_is_named(tmp_path, name):
    (tmp_path / name).write_text("damaged")
    with pytest.raises(UserError, match=f"{name} is missing or is not a"):
        load_subword_tokenizer(tmp_path / name)
