import io
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece

from fairseq_ext.corpus import vocabulary
from fairseq_ext.corpus.cleaning import clean, read_lines
from fairseq_ext.corpus.codes import check_capacity, pack, unpack
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import BOS, EOS, PAD, UNK
from fairseq_ext.corpus.words import join_sentences
from fairseq_ext.errors import UserError

EDGE_CASES = [
    "<unk> <s> </s> <pad> a<unk>b",
    "▁ ▁a a▁b ▁▁ ▅ ⁇",
    "@@ lo@@ w <0x41> <0x1F> #fairseq:overwrite",
    "你好，世界！（ﬁ）①",
    "ᠮᠣᠩᠭᠣᠯ\u202fᠤᠨ ᠠ\u180bᠨ 👩\u200d🔬 \x01",
    '"Don\'t," (she) said... 3.5-4 e-mails',
]


@pytest.mark.parametrize("unit", ["subword", "char", "word"])
def test_training_text_round_trip(prepare_pairs, pairs, unit):
    source = prepare_pairs(pairs + [(text, text) for text in EDGE_CASES] * 20, unit=unit).source
    for text, ids in zip(EDGE_CASES, source.encode(EDGE_CASES), strict=True):
        assert ids[-1] == EOS and min(ids[:-1]) > UNK
        assert source.decode(ids) == text
        assert source.join(" ".join(source.symbols[i] for i in ids[:-1])) == text


@pytest.mark.parametrize("unit", ["subword", "char"])
def test_unseen_text_round_trip(prepare_pairs, pairs, unit, monkeypatch):
    monkeypatch.setattr(vocabulary, "_CACHE_BYTES", 5000)
    source = prepare_pairs(pairs, unit=unit).source
    generator, alphabet = random.Random(2), "".join(EDGE_CASES) + "\t\n\x1f\u0301"
    for _ in range(100):
        texts = ["".join(generator.choices(alphabet, k=length)) for length in (0, 3, 20)]
        for text, ids in zip(texts, source.encode(texts), strict=True):
            assert source.decode(ids) == clean(text)
            assert len(source.find_token_spans(clean(text))) == len(ids) - 1


def test_word_unit_splits_punctuation_and_emits_unk(prepare_pairs, pairs):
    source = prepare_pairs(pairs, unit="word").source
    [ids] = source.encode(["Tom sees zebras."])
    assert [source.symbols[i] for i in ids] == ["▁Tom", "▁sees", "<unk>", ".", "</s>"]
    assert source.decode(ids) == "Tom sees <unk>."


def test_decode_returns_single_line(prepare_pairs, pairs):
    source = prepare_pairs(pairs).source
    ids = [source.symbols.index(symbol) for symbol in ("T", "<0x0A>", "<0xE4>", "T")]
    assert source.decode([BOS, *ids, EOS, PAD]) == "T \ufffdT"


def test_plain_fairseq_directory_gives_fairseq_ids(shared):
    from fairseq.data import Dictionary

    path = shared / "models/multi30k-en-de"
    directory = DataFolder.open(path, "en", "de")
    dictionary = Dictionary.load(str(path / "dict.en.txt"))
    model = sentencepiece.SentencePieceProcessor(str(path / "sentencepiece.bpe.model"))
    lines = list(read_lines(shared / "data/ntrex/newstest2019-src.eng.txt"))[:300]
    expected = [[*map(dictionary.index, model.encode(line, out_type=str)), EOS] for line in lines]
    assert directory.encode_source(lines) == expected
    assert len(directory.source) == len(dictionary)
    assert DataFolder.open(path, target_lang="en").source_lang == "de"
    with pytest.raises(UserError, match="--source-lang"):
        DataFolder.open(path)


def test_pieces_may_span_spaces(write, tmp_path, pairs):
    lines, proto = [english for english, _ in pairs], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=proto,
        model_type="bpe",
        vocab_size=120,
        split_by_whitespace=False,
        minloglevel=2,
    )
    write("sentencepiece.bpe.model", proto.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    for lang in ("en", "de"):
        write(f"dict.{lang}.txt", [f"{model.id_to_piece(i)} 1" for i in range(3, len(model))])
    actual = DataFolder.open(tmp_path, "en", "de").encode_source(lines)
    assert actual == [[*(i + 1 for i in ids), EOS] for ids in model.encode(lines)]


def test_preprocess_directory_splits_at_spaces(write, tmp_path):
    for lang in ("zh-CN", "pt-BR"):
        write(f"dict.{lang}.txt", ["lo@@ 5", "w 3"])
        write(f"train.zh-CN-pt-BR.{lang}.idx", b"")
    write("test.zh-CN", "lo@@ w")
    directory = DataFolder.open(tmp_path)
    assert (directory.source_lang, directory.target_lang) == ("zh-CN", "pt-BR")
    assert not directory.source.takes_raw_text
    assert directory.encode_source(["lo@@  w </s> new"]) == [[4, 5, UNK, UNK, EOS]]
    assert directory.target.decode([4, 5, EOS]) == "lo@@ w"
    assert directory.text("test", "zh-CN") is None


def test_reverse_direction_has_no_factors(prepare_pairs, pairs):
    directory = prepare_pairs(pairs, factors=["case"], separate_vocab=True)
    reverse = DataFolder.open(directory.path, source_lang="de")
    assert (reverse.target_lang, reverse.factors) == ("en", {})
    assert reverse.source.symbols == directory.target.symbols


def test_copied_vocabulary_encodes_identically(prepare_pairs, pairs, tmp_path):
    directory = prepare_pairs(pairs, source_unit="word", factors=["case", "semantic"])
    directory.copy_vocabulary(tmp_path / "model")
    copy = DataFolder.open(tmp_path / "model")
    assert copy.compute_fingerprint() == directory.compute_fingerprint()
    assert copy.encode_source(EDGE_CASES) == directory.encode_source(EDGE_CASES)
    assert not list(copy.path.glob("train*"))


def test_fingerprint_distinguishes_equal_sizes(prepare_pairs, pairs):
    first, second = (prepare_pairs(part, vocab_size=330) for part in (pairs[:40], pairs[40:]))
    assert len(first.source) == len(second.source)
    same = {
        key
        for key, digest in first.compute_fingerprint().items()
        if second.compute_fingerprint()[key] == digest
    }
    assert same == {"factors"}


def test_newer_format_or_corrupt_model_is_rejected(prepare_pairs, pairs):
    path = prepare_pairs(pairs).path
    (path / "sentencepiece.bpe.model").write_bytes(b"junk")
    with pytest.raises(UserError, match="not a SentencePiece model"):
        DataFolder.open(path)
    (path / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="upgrade fairseq-ext"):
        DataFolder.open(path)


def test_long_line_splits_at_sentence_ends(prepare_pairs, pairs):
    directory = prepare_pairs(pairs, unit="char")
    sentences = ["Dr. Tom sees 3.5 birds.", '"She paints!"', "你好。", "apples"]
    line = " ".join(sentences).replace("。 ", "。")
    long, blank, short = directory.encode_source_within(
        [line, " \t", "Go. Now."], 30, split_sentences=False
    )
    assert [directory.source.decode(chunk) for chunk in long] == sentences
    assert (blank, short) == ([], directory.encode_source(["Go. Now."]))


@pytest.mark.parametrize(
    ("parts", "joined"),
    [
        (["Er ist in 北京.", "", "Es regnet."], "Er ist in 北京. Es regnet."),
        (["你好。", "Tom来了。", "再见"], "你好。Tom来了。再见"),
        (["안녕.", "잘 가."], "안녕. 잘 가."),
    ],
)
def test_join_sentences_follows_script(parts, joined):
    assert join_sentences(parts) == joined


def test_long_sentence_splits_at_words_then_characters(prepare_pairs, pairs):
    directory = prepare_pairs(pairs, unit="char")
    [chunks] = directory.encode_source_within(["Tom sees the dog 一二三四五"], 11)
    texts = [directory.source.decode(chunk) for chunk in chunks]
    assert texts == ["Tom sees", "the dog", "一二三", "四五"]


def test_parts_fit_and_preserve_ids(prepare_pairs, pairs):
    directory = prepare_pairs(pairs, factors=["case", "subword"])
    generator = random.Random(3)
    for _ in range(100):
        line = "".join(generator.choices(["Tom", " ", ". ", "。", "界", "▁", "sees"], k=25))
        limit = generator.randint(2, 15)
        [chunks] = directory.encode_source_within([line], limit, split_sentences=False)
        [codes] = directory.encode_source([line])
        assert all(1 < len(chunk) <= limit and chunk[-1] == EOS for chunk in chunks)
        assert [code for chunk in chunks for code in chunk[:-1]] == codes[:-1]


def test_packing_is_mixed_radix():
    import torch

    sizes = [11, 5, 7]
    assert pack([3, 4, 6], sizes) == 3 + 11 * (4 + 5 * 6)
    assert unpack(377, sizes) == [3, 4, 6]
    columns = np.random.default_rng(4).integers(sizes, size=(20, 3)).T
    for kind in (np.asarray, torch.as_tensor):
        actual = unpack(pack(list(map(kind, columns)), sizes), sizes)
        assert [column.tolist() for column in actual] == columns.tolist()


def test_capacity_ends_exactly_at_63_bits():
    check_capacity(2**23, {"a": 2**20, "b": 2**20})
    with pytest.raises(UserError, match="63 bits"):
        check_capacity(2**23 + 1, {"a": 2**20, "b": 2**20})


def test_preparing_imports_no_heavy_library():
    check = (
        "import sys, fairseq_ext.preprocessing.pipeline;"
        "print({'torch', 'fairseq', 'spacy', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"
