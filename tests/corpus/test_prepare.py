import io
import random
from collections import Counter

import numpy as np
import pytest
import sentencepiece

from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.manifest import stage_directory
from fairseq_ext.corpus.vocabulary import EOS, UNK
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing import pipeline, vocabulary_builder
from fairseq_ext.preprocessing.binarizer import write_dataset


def read_pairs(directory, split):
    texts = (directory.text(split, lang) for lang in (directory.source_lang, directory.target_lang))
    return list(zip(*texts, strict=True))


def read_files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.mark.parametrize("langs", [("en", "de"), ("zh-CN", "pt_BR")])
def test_plain_fairseq_reads_directory(prepare_pairs, pairs, langs):
    from fairseq.data import Dictionary
    from fairseq.tasks.translation import load_langpair_dataset

    directory = prepare_pairs(pairs, langs)
    source, target = (Dictionary.load(str(directory.path / f"dict.{lang}.txt")) for lang in langs)
    dataset = load_langpair_dataset(
        str(directory.path),
        "train",
        langs[0],
        source,
        langs[1],
        target,
        True,
        None,
        1,
        True,
        False,
        99,
        99,
    )
    actual = [
        (
            directory.source.join(source.string(item["source"])),
            directory.target.decode(item["target"]),
        )
        for item in map(dataset.__getitem__, range(len(dataset)))
    ]
    assert actual == pairs
    counts = Counter(
        i for side in (dataset.src, dataset.tgt) for n in range(80) for i in side[n].tolist()
    )
    assert source.count[4:] == [counts[i] for i in range(4, len(source))]


def test_dataset_stores_ids_above_16_bits(tmp_path, load_dataset):
    with write_dataset(tmp_path / "wide", 70_000) as append:
        append(np.array([69_999, 2, 5]), np.array([2, 1]))
        append(np.array([7, 8, 9]), np.array([3]))
    assert load_dataset(tmp_path / "wide") == [[69_999, 2], [5], [7, 8, 9]]


def test_word_counts_match_sentence_training(prepare_pairs, pairs):
    directory, proto = prepare_pairs(pairs, vocab_size=340), io.BytesIO()
    lines = [sentence for pair in pairs for sentence in pair]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=proto,
        model_type="bpe",
        vocab_size=340,
        character_coverage=1.0,
        byte_fallback=True,
        pad_id=3,
        minloglevel=2,
    )
    expected = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue()).encode(lines)
    assert directory.source.encode(lines) == [[*ids, EOS] for ids in expected]


def test_command_reads_pipe_and_several_test_sets(
    pairs, write_aligned, tmp_path, monkeypatch, capsys
):
    table = "".join(f"{de}\t{en}\n" for en, de in pairs[:60])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(table.encode())))
    tests = [write_aligned("a", pairs[60:70]), write_aligned("b", pairs[70:])]
    command = ["prepare", "-s", "en", "-t", "de", "--train", "-", "--test", *tests]
    assert main([*command, "--destdir", str(tmp_path / "data")]) == 0
    directory = DataFolder.open(tmp_path / "data")
    assert (read_pairs(directory, "test"), read_pairs(directory, "test1")) == (
        pairs[60:70],
        pairs[70:],
    )
    assert sorted(read_pairs(directory, "train") + read_pairs(directory, "valid")) == sorted(
        pairs[:60]
    )
    assert "3 held out as valid" in capsys.readouterr().out


@pytest.mark.parametrize("size", [5, 300, 100_000])
@pytest.mark.parametrize("unit", ["subword", "char"])
def test_any_vocabulary_size_with_large_alphabet(prepare_pairs, size, unit):
    lines = ["".join(chr(0x4E00 + 5 * i + j) for j in range(5)) for i in range(200)]
    corpus = [(line, "a") for line in lines]
    directory = prepare_pairs(corpus, unit=unit, vocab_size=size, skip_corpus_check=True)
    assert [directory.source.decode(ids) for ids in directory.source.encode(lines)] == lines
    assert f"{len(directory.source):,} symbols, not {size:,}" in directory.summary


def test_unit_and_size_per_side(prepare_pairs, pairs):
    directory = prepare_pairs(pairs, source_unit="word", source_vocab_size=12, target_unit="char")
    assert len(directory.source) == 12
    assert len(directory.target.encode(["Tom malt"])[0]) == len(" Tom malt") + 1


def test_sampled_vocabulary_is_deterministic(prepare_pairs, pairs, monkeypatch):
    monkeypatch.setattr(vocabulary_builder, "SAMPLE_BYTES", 500)
    monkeypatch.setattr(vocabulary_builder, "_MAX_TOTAL_WORD_LENGTH", 60)
    first, again, other = (prepare_pairs(pairs, valid_size=9, seed=seed) for seed in (5, 5, 6))
    assert read_files(first.path) == read_files(again.path)
    assert read_pairs(first, "valid") != read_pairs(other, "valid")


def test_reused_vocabulary_keeps_ids_and_factors(prepare_pairs, pairs):
    first = prepare_pairs(pairs[:30], source_unit="word", factors=["case", "semantic"])
    assert (
        prepare_pairs(pairs[30:], vocab_from=first.path).compute_fingerprint()
        == first.compute_fingerprint()
    )
    with pytest.raises(UserError, match="but not fr"):
        prepare_pairs(pairs, ("en", "fr"), vocab_from=first.path)


def test_plain_fairseq_vocabulary_is_reusable(prepare_pairs, pairs, shared, load_dataset):
    origin = DataFolder.open(shared / "models/multi30k-en-de", "en", "de")
    directory = prepare_pairs([*pairs, ("中", "x")], vocab_from=origin.path)
    assert directory.compute_fingerprint() == origin.compute_fingerprint()
    ids = load_dataset(directory.get_data_prefix("train", "en"))
    assert ids == origin.encode_source(directory.text("train", "en"))
    assert f"{sum(row.count(UNK) for row in ids)} en tokens not in the" in directory.summary


def test_held_out_splits_partition_corpus(prepare_pairs):
    generator = random.Random(7)
    numbers = [(generator.randrange(400), generator.randrange(400)) for _ in range(250)]
    pairs = [(generator.choice(["Go {}!", "go {}。"]).format(a), f"geh {b}") for a, b in numbers]
    origin = dict(zip(pairs, numbers, strict=True))
    directory = prepare_pairs(pairs, valid_size=30, test_size=40)
    splits = [read_pairs(directory, split) for split in ("train", "valid", "test")]
    assert [len(split) for split in splits] == [180, 30, 40]
    assert sorted(pair for split in splits for pair in split) == sorted(pairs)
    for side in (0, 1):
        sentences = [{origin[pair][side] for pair in split} for split in splits]
        assert sum(map(len, sentences)) == len(set.union(*sentences))


def test_unsplittable_corpus_is_rejected(prepare_pairs):
    with pytest.raises(UserError, match="without a leak"):
        prepare_pairs(
            [("same", f"other {i}") for i in range(30)], valid_size=3, skip_corpus_check=True
        )


def test_vocabulary_excludes_held_out_text(prepare_pairs):
    directory = prepare_pairs([(f"a{i}", f"b{i}") for i in range(20)], unit="word", valid_size=5)
    assert directory.source.encode(directory.text("valid", "en")) == [[UNK, EOS]] * 5


def test_noisy_pairs_are_reported_or_dropped(prepare_pairs, pairs, write_aligned):
    noisy = [*pairs, pairs[1], ("Hm.", "sehr " * 20 + "lang"), ("", "leer")]
    test = [[write_aligned("test", [(pairs[0][0].upper(), "neu"), ("new", "anders")])]]
    report = prepare_pairs(noisy, test=test, keep_overlap=True)
    assert read_pairs(report, "train") == noisy[:-1]
    for finding in (
        "1 dropped with a blank or missing side (first at pair 83)",
        "1 kept that repeat an earlier pair",
        "1 kept with a length ratio over 3",
        "1 en sentences also in train",
    ):
        assert finding in report.summary
    strict = prepare_pairs(noisy, test=test, drop_duplicates=True, max_ratio=3)
    assert read_pairs(strict, "train") == pairs[1:]


def test_length_filters_skip_test_set_and_count_chinese(prepare_pairs, write_aligned):
    pairs = [
        ("好。", "Good ."),
        ("我们喜欢音乐。", "We love music !"),
        ("我们都很喜欢音乐", "We do"),
    ]
    langs = ("zh", "en")
    test = [[write_aligned("t", pairs, langs)]]
    directory = prepare_pairs(pairs, langs, min_words=2, max_words=3, test=test, keep_overlap=True)
    assert (read_pairs(directory, "train"), read_pairs(directory, "test")) == (pairs[1:2], pairs)


def test_overwrite_is_explicit_and_keeps_checkpoints(prepare_pairs, pairs):
    path = prepare_pairs(pairs, test_size=5).path
    (path / "model.pt").write_text("weights")
    before = read_files(path)
    with pytest.raises(UserError, match="--overwrite"):
        prepare_pairs(pairs[:9], destdir=path)
    assert read_files(path) == before
    assert read_pairs(prepare_pairs(pairs[:9], destdir=path, overwrite=True), "train") == pairs[:9]
    assert (path / "model.pt").read_text() == "weights"
    assert not list(path.glob("test*")) and not list(path.parent.glob("*replaced*"))


def test_overwrite_keeps_monolingual_checkpoint(prepare_pairs, pairs, write):
    mono = [str(write("mono", [german for _, german in pairs[40:]]))]
    path = prepare_pairs(pairs[:40], target_mono=mono).path
    (path / "mono.de/lm.pt").write_text("weights")
    for files, file_count in (mono, 5), ([], 1):
        prepare_pairs(pairs[:30], target_mono=files, destdir=path, overwrite=True)
        assert (path / "mono.de/lm.pt").read_text() == "weights"
        assert len(list((path / "mono.de").iterdir())) == file_count


def test_summary_is_utf8_in_any_locale(write, tmp_path, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", stdout)
    table = write("pairs.tsv", "Greetings.\tGrüße.\n")
    flags = [f"--train={table}", "--valid-size=0", "--unit=word", f"--destdir={tmp_path / 'data'}"]
    assert main(["prepare", "-s", "en", "-t", "de", *flags]) == 0
    assert "'Grüße.'" in stdout.buffer.getvalue().decode()


def test_foreign_directory_is_not_overwritten(prepare_pairs, pairs, tmp_path):
    with pytest.raises(UserError, match="prepare did not write"):
        prepare_pairs(pairs, destdir=tmp_path, overwrite=True)


def test_interrupted_run_changes_nothing(prepare_pairs, pairs, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = prepare_pairs(pairs).path
    before, listing = read_files(path), set(tmp_path.iterdir())
    monkeypatch.setattr(pipeline, "describe_split", interrupt)
    for destdir in (path, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            prepare_pairs(pairs[:9], destdir=destdir, overwrite=True)
    assert (read_files(path), set(tmp_path.iterdir())) == (before, listing)


def test_stale_staging_is_cleared_and_live_run_is_locked(tmp_path):
    (tmp_path / ".data.partial").mkdir()
    (tmp_path / ".data.partial/train.en").write_text("half")
    with stage_directory(tmp_path / "data", "prepare", False) as staging:
        (staging / "complete").write_text("")
        second_run = stage_directory(tmp_path / "data", "prepare", False)
        with pytest.raises(UserError, match="another run"), second_run:
            pass
    assert [path.name for path in tmp_path.rglob("*")] == ["data", "complete"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-t", "EN"], "must differ"),
        (["-t", "../de"], "cannot name a language"),
        (["--test-size", "80"], "cannot hold out"),
        (["--max-words", "1"], "dropped 80 with a side over 1 words"),
        (["--vocab-from", "x", "--unit", "char"], "--vocab-from determines"),
        (["--workers", "0"], "--workers must be at least 1, not 0"),
        (["--drop-overlap", "--keep-overlap"], "not both"),
        (["--vocab-from", "nowhere"], "nowhere is not a"),
        (["--columns", "0,1"], "--columns takes"),
        (["--factors", "poss"], "the built-in factors are pos,"),
    ],
)
def test_user_error_is_one_line(pairs, write_aligned, tmp_path, capsys, flags, cause):
    command = ["prepare", "-s", "en", "-t", "de", "--train", write_aligned("a", pairs), *flags]
    assert main([*command, "--destdir", str(tmp_path / "data")]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("sentence_count", "flags", "expected"),
    [
        (1, [], False),
        (2, [], True),
        (1, ["--multi-sentence-lines"], True),
        (2, ["--no-multi-sentence-lines"], False),
    ],
)
def test_manifest_records_multi_sentence_lines(
    pairs, write_aligned, tmp_path, sentence_count, flags, expected
):
    lines = [[" ".join([sentence] * sentence_count) for sentence in pair] for pair in pairs]
    command = ["prepare", "-s", "en", "-t", "de", "--train", write_aligned("train", lines), *flags]
    assert main([*command, f"--destdir={tmp_path}/data"]) == 0
    assert DataFolder.open(tmp_path / "data").manifest.multi_sentence_lines is expected


def test_encoding_flag_applies_to_one_file(write, tmp_path):
    write("train.en", "A naïve café.\n")
    target = write("train.de", "Weiße Bäume.\n".encode("cp1252"))
    tags = write("train.role", "é x x\n".encode("cp437"))
    monolingual = write("mono", "Größe.\n".encode("mac-roman"))
    encodings = [f"{target}=cp1252", f"{tags}=cp437", f"{monolingual}=mac-roman"]
    command = ["prepare", "-s", "en", "-t", "de", f"--train={tmp_path}/train", "--valid-size=0"]
    command += ["--factors=role", f"--target-mono={monolingual}", f"--destdir={tmp_path}/data"]
    assert main([*command, *(f"--encoding={value}" for value in encodings)]) == 0
    directory = DataFolder.open(tmp_path / "data")
    assert read_pairs(directory, "train") == [("A naïve café.", "Weiße Bäume.")]
    assert directory.text("train", "role") == ["é x x"]
    assert (directory.path / "mono.de/sentences.de").read_text() == "Größe.\n"
