"""Sentence splitting, and detection of corpora with several sentences a line."""

import json
import random
import shutil
from pathlib import Path

import pytest
from xopen import xopen

from fairseq_ext.corpus.cleaning import clean
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.sentences import (
    SAMPLE_LINE_COUNT,
    has_multi_sentence_lines,
    sample_lines,
    split_sentences,
)

STORED = Path(__file__).parent.parent / "stored" / "v1"


@pytest.mark.parametrize(
    ("lang", "expected"),
    [
        ("en", "Dr. Lee ran 3.5 km.|It rained!|Did it?"),
        ("en", "So do I.|We ask Dr. Who or J. K. Smith."),
        ("en", "We nap.|Vitamin A is good, plan A was bad, and the hepatitis A virus spreads."),
        ("en", "Tom sits on a wall Two men wave."),
        ("en", "Go from A to Z and stop.|Wait."),
        ("post", "hi there.|ask Prof. Lee"),
        ("en", "\"Sit down.|Stay.\"|(It rains.|It pours.)|It's Tom's."),
        ("en", '"Stop!" he said.|"O.K., fine," she said.'),
        ("en", "1. Open the door.|Go in. :)"),
        ("deu", "Am 3. Mai kam z. B. Tom.|„Er wohnt im 2. Stock.“|Gut."),
        ("fr", "J. Martin et le Dr. Roux sont là.|« Viens ! »|Il part."),
        ("es", "Dijo que no.|¿Por qué?|¡Vaya!"),
        ("mn", "А. Бат ирсэн.|Тэр явсан."),
        ("zh-CN", "下雨了。|他说：“好。|走吧。”|“你呢？”"),
        ("ja", "雨です。|「寒いですか？」"),
        ("en", "Tom waits…|Ann runs… and stops."),
        ("km", "ខ្ញុំទៅ។|គាត់មក។"),
        ("bo", "ང་འགྲོ།|ཁོ་ཡོང་།"),
        ("hi", "भागो।|चलो।"),
    ],
)
def test_split_sentences(lang, expected):
    separator = "" if lang in ("zh-CN", "ja") else " "
    assert split_sentences(expected.replace("|", separator), lang) == expected.split("|")


def test_splitting_preserves_every_character():
    generator = random.Random(0)
    fragments = ["Tom", "runs", "Dr", " ", " ", ". ", *".!?。界\"'“”()😀\t1"]
    for _ in range(1000):
        line = "".join(generator.choices(fragments, k=generator.randrange(20)))
        sentences = split_sentences(line, generator.choice(["en", "de", "zh"]))
        assert all(sentence and sentence == sentence.strip() for sentence in sentences)
        assert "".join(sentences).replace(" ", "") == clean(line).replace(" ", "")


@pytest.mark.parametrize(
    ("name", "lang", "expected"),
    [
        ("multi30k/raw/train.de.gz", "de", False),
        ("tatoeba/cmn.txt.gz", "en", False),
        ("ntrex/newstest2019-ref.mon.txt", "mn", False),
        ("ntrex/newstest2019-ref.deu.txt", "de", False),
        ("topical-chat/valid.post.gz", "post", True),
    ],
)
def test_detection_on_public_corpora(shared, name, lang, expected):
    with xopen(shared / "data" / name, encoding="utf-8", threads=0) as file:
        lines = [line.split("\t")[0] for line in file][-SAMPLE_LINE_COUNT:]
    assert has_multi_sentence_lines(lines, lang) is expected


@pytest.mark.parametrize("line_count", [0, 3, 50_000])
def test_sample_lines_covers_the_whole_file(tmp_path, line_count):
    (tmp_path / "text").write_text("".join(f"{index:06}\n" for index in range(line_count)))
    indices = [int(line) for line in sample_lines(tmp_path / "text")]
    assert len(set(indices)) == min(line_count, SAMPLE_LINE_COUNT)
    assert line_count - max(indices, default=0) < 30


def test_manifest_overrides_training_text_and_is_copied(tmp_path):
    directory = shutil.copytree(STORED / "plain", tmp_path / "data")
    assert not DataFolder.open(directory).multi_sentence_lines

    (directory / "train.en").write_text("One two. Six five.\nOne.\n")
    DataFolder.open(directory).copy_vocabulary(tmp_path / "copy")
    assert DataFolder.open(tmp_path / "copy").multi_sentence_lines

    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps(manifest | {"multi_sentence_lines": False}))
    assert not DataFolder.open(directory).multi_sentence_lines


@pytest.mark.parametrize("dataset_impl", ["mmap", "lazy"])
def test_detection_reads_binary_training_data(tmp_path, dataset_impl):
    import torch
    from fairseq.data import indexed_dataset

    DataFolder.open(STORED / "plain").copy_vocabulary(tmp_path)
    (tmp_path / "manifest.json").unlink()
    directory = DataFolder.open(tmp_path, "en", "de")
    assert not directory.multi_sentence_lines

    builder = indexed_dataset.make_builder(f"{tmp_path}/train.de-en.en.bin", dataset_impl)
    builder.add_item(torch.tensor(directory.encode_source(["One two. Six five."])[0]))
    builder.finalize(f"{tmp_path}/train.de-en.en.idx")
    assert DataFolder.open(tmp_path, "en", "de").multi_sentence_lines
