import gzip
import logging

import pytest
import torch

from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.corpus.vocabulary import SPECIALS
from fairseq_ext.errors import UserError
from fairseq_ext.models.word_vectors import load_word_vectors
from tests.harness import FLAGS, WORDS, CommandRunner, write_data_directory

GLOVE = "the 1 1\ndog 2 2\nDog 3 3\nart 4 4\n. 5 5\n猫 6 6\n"
LSTM = "--arch=lstm_attention --encoder-embed-dim=16 --decoder-embed-dim=16"
LSTM = [*FLAGS[-4:], *f"{LSTM} --encoder-hidden-size=8 --decoder-hidden-size=8".split()]


def load_first_components(directory, content, symbols="the dog cat", name="vectors.txt"):
    """Return the first component of each symbol's vector, or 0 where the file has none."""
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    symbols = [*SPECIALS, *symbols.split()]
    table = torch.nn.Embedding.from_pretrained(torch.zeros(len(symbols), 2))
    load_word_vectors(table, symbols, str(path), "encoder")
    return table.weight[len(SPECIALS) :, 0].tolist()


@pytest.mark.parametrize(
    "content",
    [
        GLOVE,
        f"6 2\n{GLOVE}",
        "\ufeff6 2\r\n" + GLOVE.replace("\n", " \r\n") + "\r\n",
        GLOVE.replace(" ", "\t"),
        gzip.compress(GLOVE.encode()),
        f"{GLOVE}. . . 7 7\ncat\u00a0food 8 8\n\u00a0 -0.5 0.5\nthe 9 9",
    ],
    ids=["GloVe", "word2vec", "Windows", "tabs", "gzip", "odd words"],
)
def test_file_formats_give_same_vectors(tmp_path, caplog, content):
    with caplog.at_level(logging.INFO):
        assert load_first_components(tmp_path, content) == [1, 2, 0]
    assert "for 2 of the encoder's 7 symbols" in caplog.text


def test_word_vectors_skip_inner_subwords(tmp_path):
    assert load_first_components(tmp_path, GLOVE, "▁The ▁dog ▁Dog ▁art art . 猫 ▁") == [
        1,
        2,
        3,
        4,
        0,
        5,
        6,
        0,
    ]


def test_subword_vectors_match_exactly(tmp_path):
    assert load_first_components(tmp_path, "▁art 1 1\nart 2 2\ndog 3 3", "▁art art ▁dog") == [
        1,
        2,
        0,
    ]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("the 1 2 3", "a.txt", "width 3, not 2; pass --encoder-embed-dim 3"),
        ("the 1 1\ndog 2", "a.txt", "a.txt, line 2: expected a word and 2 numbers"),
        ("the 1 1\ndog 2,5 2", "a.txt", "line 2"),
        ("the 1 1\ndog nan 2", "a.txt", "line 2"),
        ("the,1,1", "a.csv", "line 1: expected a word and its numbers"),
        ("der 1 1\n</s> 2 2", "a.txt", "none of its words"),
        ("", "a.txt", "none of its words"),
        (b"2 2\nthe \0\0", "a.bin", "binary vectors"),
        (GLOVE, "a.pt", "a.pt"),
    ],
)
def test_invalid_file_is_reported(tmp_path, content, name, message):
    with pytest.raises(UserError, match=message):
        load_first_components(tmp_path, content, name=name)


def read_encoder_embeddings(path):
    return read_checkpoint(path)["model"]["encoder.embed_tokens.weight"]


@pytest.mark.parametrize("flags", [FLAGS, LSTM], ids=["Transformer", "LSTM"])
def test_checkpoint_loads_without_vector_file(tmp_path, flags):
    command, data, vectors = (
        CommandRunner(tmp_path),
        write_data_directory(tmp_path / "data"),
        tmp_path / "v.txt",
    )
    vectors.write_text("w0" + " 0.5" * 16)
    paths = [f"--{side}-embed-path={vectors}" for side in ("encoder", "decoder")]
    training = ["train", data, *flags, *paths, "--max-update=1", "--lr=1e-6"]
    command(*training).assert_success()
    vectors.unlink()
    checkpoint = tmp_path / "checkpoints/checkpoint_last.pt"
    torch.testing.assert_close(read_encoder_embeddings(checkpoint)[4], torch.full([16], 0.5))
    command("generate", data, f"--path={checkpoint}", "--max-len-b=2").assert_success()
    assert "v.txt: no such file" in command(*training).get_error_line()


def test_language_model_embeddings_match_by_symbol(tmp_path):
    command, data = CommandRunner(tmp_path), write_data_directory(tmp_path / "data")
    text = write_data_directory(tmp_path / "text", WORDS[::-1])
    for old in [*text.glob("*.xx-yy.xx.*"), text / "dict.xx.txt"]:
        old.rename(text / old.name.replace(".xx-yy", "").replace(".xx", ""))
    sizes = [f"--decoder-{name}=16" for name in ("embed-dim", "hidden-size", "out-embed-dim")]
    flags = ["--task=language_modeling", "--arch=lstm_lm", "--max-update=1", "--save-dir=lm"]
    command("train", text, *FLAGS[-4:], *flags, *sizes).assert_success()

    model = tmp_path / "lm/checkpoint_last.pt"
    flags = [f"--encoder-embed-path={model}", "--encoder-freeze-embed", "--max-update=2"]
    command("train", data, *LSTM, *flags).assert_success()
    expected = read_checkpoint(model)["model"]["decoder.embed_tokens.weight"]
    actual = read_encoder_embeddings(tmp_path / "checkpoints/checkpoint_last.pt")
    assert torch.equal(actual[4:], expected[4:].flip(0))

    (text / "dict.txt").unlink()
    assert "copy the dict.txt" in command("train", data, *LSTM, *flags).get_error_line()
