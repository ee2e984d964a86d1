"""--replace-unk, with a stored model whose "zwei" is made to come out as <unk>."""

import re
from pathlib import Path

import pytest
from fairseq import utils

from fairseq_ext.checkpoints import read_checkpoint, write_checkpoint
from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import UNK
from fairseq_ext.tasks.replace_unk import list_token_words
from tests.patches.test_decoding import parse_lines

STORED = Path(__file__).parent.parent / "stored" / "v1"
SOURCES = ["Six Zoë five.", "One three four Ulm.", "Five one.", "Five one. Six Ulm five."]
COPIED = ["Sechs Zoë fünf.", "Eins drei vier Ulm.", "Fünf eins.", "Fünf eins. Sechs Ulm fünf."]


@pytest.fixture(scope="module")
def generate(command, tmp_path_factory):
    root, words = tmp_path_factory.mktemp("unknown"), STORED / "words"
    for lang, text in ("en", SOURCES), ("de", COPIED):
        (root / f"new.{lang}").write_text("\n".join(text), "utf-8")
    flags = f"--train={words / 'train'}", f"--test={root / 'new'}", f"--vocab-from={words}"
    assert not main(["prepare", "-s=en", "-t=de", *flags, f"--destdir={root / 'data'}"])

    # One table holds both languages: <unk> now reads as "two", and is written for "zwei".
    state = read_checkpoint(STORED / "gru_attention.pt")
    symbols = DataFolder.open(words).source.symbols
    table = state["model"]["encoder.embed_tokens.weight"]
    source, target = table.clone(), table.clone()
    source[UNK] = table[symbols.index("▁two")]
    target[[UNK, symbols.index("▁zwei")]] = table[[symbols.index("▁zwei"), UNK]]
    state["cfg"].model.share_all_embeddings = False
    state["model"]["encoder.embed_tokens.weight"] = source
    for name in "embed_tokens", "output_projection":
        state["model"][f"decoder.{name}.weight"] = target
    write_checkpoint(state, root / "model.pt")
    arguments = "generate", root / "data", f"--path={root / 'model.pt'}"
    return lambda *flags, **options: command(*arguments, *flags, **options)


def test_bare_flag_copies_source_word(generate):
    assert parse_lines(generate()) == [[re.sub("Zoë|Ulm", "<unk>", line)] for line in COPIED]
    process = generate("--replace-unk")
    assert parse_lines(process) == [[line] for line in COPIED]
    assert "BLEU = 100.00" in process.output
    assert parse_lines(generate("--replace-unk", "--print-alignment=soft"))[0] == [COPIED[0]]
    with pytest.raises(FileNotFoundError):  # fairseq opens the bare flag's value as a file.
        utils.load_align_dict("@@ ")


def test_lexicon_translates_known_words(generate, tmp_path):
    (path := tmp_path / "names").write_text("Zoë Zoe\n\n", "utf-8")
    assert parse_lines(generate(f"--replace-unk={path}"))[:2] == [["Sechs Zoe fünf."], [COPIED[1]]]
    path.write_text("Ulm\n")
    assert "line 1: expected a word and" in generate(f"--replace-unk={path}").get_error_line()


def test_subword_maps_to_whole_word():
    directory, sentence = DataFolder.open(STORED / "plain"), "Zoë, Ulm"
    words = list_token_words(sentence, directory)
    assert len(words) > 3 and list(dict.fromkeys(words)) == ["Zoë", ",", "Ulm"]


def test_unsupported_use_is_rejected(command, generate, data, trained):
    seq2seq = STORED / "words", f"--path={STORED / 'lstm_seq2seq.pt'}", "--replace-unk"
    assert "need attention" in command("generate", *seq2seq).get_error_line()
    assert "only in fairseq-generate" in command("interactive", *seq2seq).get_error_line()
    assert "with SequenceScorer" in generate("--score-reference", "--replace-unk").get_error_line()
    process = command("generate", data, f"--path={trained}", "--replace-unk")
    assert "needs the source's text" in process.get_error_line()
