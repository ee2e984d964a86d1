import bz2
import gzip
import lzma
import os
import random
import tracemalloc

import pytest
from xopen import xopen

from fairseq_ext.corpus.cleaning import clean, read_line_batches, read_lines
from fairseq_ext.errors import UserError
from fairseq_ext.utils import text_io

LINES = ["Grüße, 世界！", "", "a 😀 b"]
TEXT = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.rstrip().encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r").encode(),
        gzip.compress(TEXT.encode("utf-16")),
        bz2.compress(TEXT.encode()),
        lzma.compress(TEXT.encode()),
    ],
    ids=["plain", "unended", "bom", "windows", "big-endian", "macintosh", "gz", "bz2", "xz"],
)
@pytest.mark.parametrize("chunk", [1, 7, 4096])
def test_encodings_and_compressions_give_same_lines(write, monkeypatch, content, chunk):
    monkeypatch.setattr(text_io, "_CHUNK_BYTES", chunk)
    assert list(read_lines(write("text", content))) == LINES


def test_zstandard_is_read(tmp_path):
    with xopen(tmp_path / "text.zst", "w", threads=0) as file:
        file.write(TEXT)
    assert list(read_lines(tmp_path / "text.zst")) == LINES


@pytest.mark.parametrize("stray", "\r\u2028\u2029\x85\x0c\x0b\t\x1c\xa0\u202f\u3000")
def test_unicode_whitespace_is_space(write, stray):
    assert list(read_lines(write("text", f"a{stray}b {stray}\nc\n"))) == ["a b", "c"]


@pytest.mark.parametrize(
    "word", ["می\u200cخواهم", "👩\u200d🔬", "ᠮᠣᠩᠭᠣᠯ\u202fᠤᠨ", "ᠠ\u180bᠨ\u180eᠠ"]
)
def test_joiners_and_selectors_are_preserved(word):
    assert clean(f" {word}\t") == word


def test_nfc_preserves_compatibility_characters():
    assert clean("cafe\u0301，ﬁn！") == "café，ﬁn！"


def test_clean_is_idempotent():
    generator = random.Random(0)
    for _ in range(2000):
        once = clean("".join(generator.choices("e \u0301\ufeff\u202fᠤ\n\u2000", k=6)))
        assert clean(once) == once


def test_decoding_error_names_line_and_flag(write):
    path = write("text", "one\ntwo\ncafé ’\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"line 3: not utf-8.*--encoding"):
        list(read_lines(path, "utf-8"))
    with pytest.raises(UserError, match="line 3: not utf-8 text; save it as UTF-8"):
        list(read_lines(path))  # for a command without the flag
    assert list(read_lines(path, "windows-1252"))[2] == "café ’"
    with pytest.raises(UserError, match="--encoding klingon is unknown"):
        list(read_lines(path, "klingon"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("one\n".encode("utf-16-le"), "--encoding .*text=utf-16le"),
        (gzip.compress(TEXT.encode())[:-9], "truncated"),
        (b"PK\x03\x04rest", "zip archive"),
    ],
)
def test_invalid_file_is_rejected(write, content, cause):
    with pytest.raises(UserError, match=cause):
        list(read_lines(write("text", content), "utf-8"))


@pytest.mark.parametrize("name", ["utf-9", "hex"])
def test_unknown_encoding_is_rejected(write, name):
    with pytest.raises(UserError, match=f"--encoding {name} is unknown"):
        list(read_lines(write("text", "a\n"), name))


def test_long_line_is_rejected_in_bounded_memory(write):
    path = write("text.gz", gzip.compress(b"first\n") + gzip.compress(b"a" * 10**6) * 100)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="line 2: longer than the limit"):
            list(read_lines(path))
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_batches_from_a_file_are_full(write, monkeypatch):
    monkeypatch.setattr(text_io, "_CHUNK_BYTES", 5)
    batches = read_line_batches(write("text", list("abcdefg")), limit=3)
    assert list(batches) == [list("abc"), list("def"), ["g"]]


def test_open_pipe_yields_complete_lines(monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(reader) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        batches = read_line_batches("-")
        os.write(writer, b"a\n")
        assert next(batches) == ["a"]
        os.write(writer, b"b\nunfinis")
        assert next(batches) == ["b"]
        os.write(writer, b"hed")
        os.close(writer)
        assert list(batches) == [["unfinished"]]


@pytest.mark.parametrize("encoding", ["windows-1252", "gb18030", "utf-16le"])
@pytest.mark.parametrize("chunk_size", [7, 4096])
def test_encoding_of_one_file_never_corrupts_another(write, monkeypatch, encoding, chunk_size):
    monkeypatch.setattr(text_io, "_CHUNK_BYTES", chunk_size)
    expected = ["plain text first", "Größe"]
    legacy = write("legacy=1.txt", "\n".join(expected).encode(encoding))
    utf8 = write("utf8.txt", expected)
    for flags in [f"{legacy}={encoding}"], [encoding, f"{utf8}=utf-8"]:
        assert list(read_lines(legacy, flags)) == expected
        assert list(read_lines(utf8, flags)) == expected
    with pytest.raises(UserError, match=f"utf8.txt is UTF-8 text.*--encoding FILE={encoding}"):
        list(read_lines(utf8, encoding))


def test_file_encoding_matches_any_spelling_of_the_path(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write("text", "Ã©".encode("cp1252"))  # also valid UTF-8
    assert list(read_lines(path, "./text=cp1252")) == ["Ã©"]
    with pytest.raises(UserError, match="there is no file txet"):
        list(read_lines(path, "txet=cp1252"))
