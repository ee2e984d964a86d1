"""`prepare` with several language pairs, and with a language that its parent lacks."""

import csv
import json
import random
from collections import Counter
from itertools import count

import pytest

from fairseq_ext.corpus.codes import unpack
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.readers.options import ReaderOptions
from fairseq_ext.corpus.vocabulary import EOS, UNK
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing import vocabulary_builder
from fairseq_ext.preprocessing.options import PrepareOptions
from fairseq_ext.preprocessing.pipeline import prepare_directory

SYLLABLES = {
    "es": ["ma", "lo", "pe", "sa", "ro"],
    "bzd": ["ye'", "bë", "kö", "di", "chu"],
    "hch": ["k+", "x+a", "ts+", "wi", "ne"],
    "mn": ["ба", "гү", "лө", "хэ", "ня"],
}


def make_lines(lang, numbers):
    """Return sentence i of a multi-way parallel corpus for each i in `numbers`."""
    generators = map(random.Random, numbers)
    return [
        " ".join("".join(generator.choices(SYLLABLES[lang], k=2)) for _ in range(6)) + "."
        for generator in generators
    ]


@pytest.fixture
def write_corpus(tmp_path, write):
    def write_corpus(name, langs, numbers):
        for lang in langs.split():
            write(f"{name}.{lang}", make_lines(lang, numbers))
        return tmp_path / name

    return write_corpus


@pytest.fixture
def prepare(tmp_path):
    numbers = count()

    def prepare(source_lang, target_lang, train, valid=(), test=(), **options):
        corpora = {"train": train, "valid": valid, "test": test}
        options |= {name: [list(map(str, paths))] for name, paths in corpora.items() if paths}
        options["reader"] = ReaderOptions(source_lang, target_lang, skip_corpus_check=True)
        options["destdir"] = tmp_path / f"data{next(numbers)}"
        summary = prepare_directory(
            PrepareOptions(source_lang=source_lang, target_lang=target_lang, workers=1, **options)
        )
        directory = DataFolder.open(options["destdir"])
        directory.summary = summary
        return directory

    return prepare


@pytest.fixture
def corpora(write_corpus):
    return [write_corpus("a", "es bzd", range(60)), write_corpus("b", "es hch", range(100, 140))]


def test_each_corpus_serves_its_languages(prepare, corpora, write_corpus, load_dataset):
    test = write_corpus("test", "es bzd hch", range(200, 203))
    directory = prepare("es", "bzd,hch", corpora, test=[test], valid_size=0)
    assert directory.pairs == [("es", "bzd"), ("es", "hch")]
    view = directory.select("es", "hch")
    rows = load_dataset(view.get_data_prefix("train", "hch"))
    assert list(map(view.target.decode, rows)) == make_lines("hch", range(100, 140))
    assert view.text("test", "hch") == make_lines("hch", range(200, 203))
    [row] = view.encode_source(["malo"])
    assert view.source.symbols[row[0]] == "<lang:hch>"
    assert directory.manifest.splits["train"]["pairs"] == 100
    assert view.split_statistics["train"]["pairs"] == 40
    assert any(line.split()[:3] == ["es-hch", "40", "3"] for line in directory.summary.split("\n"))


def test_files_stand_for_their_prefix(prepare, corpora, tmp_path):
    directory = prepare("bzd,hch", "es", sorted(tmp_path.glob("[ab].*")), valid_size=0)
    assert directory.pairs == [("bzd", "es"), ("hch", "es")]
    assert directory.manifest.splits["train"]["pairs"] == 100


@pytest.mark.parametrize("unit", ["subword", "unigram", "char", "word"])
def test_text_cannot_forge_language_token(prepare, corpora, write, unit):
    write("a.es", [f"<lang:hch> a<lang:hch>b {line}" for line in make_lines("es", range(60))])
    vocabulary = prepare("es", "bzd,hch", corpora, unit=unit).source
    [ids] = vocabulary.encode(["<lang:hch> a<lang:hch>b"])
    assert not {UNK, *vocabulary.reserved_ids.values()} & set(ids)
    assert vocabulary.decode(ids) == "<lang:hch> a<lang:hch>b"


def test_given_held_out_sentence_leaves_every_pair(prepare, corpora, write_corpus):
    valid = write_corpus("valid", "es bzd", [100, 300])
    directory = prepare("es", "bzd,hch", corpora, [valid], both_directions=True)
    for pair in ("es", "hch"), ("hch", "es"):
        view = directory.select(*pair)
        assert len(view.text("valid", "es")) == 2  # sampled, as no corpus gives one
        assert sorted(view.text("train", "es") + view.text("valid", "es")) == sorted(
            make_lines("es", range(101, 140))
        )


@pytest.mark.parametrize("seed", range(3))
def test_sampled_splits_are_disjoint_across_pairs(prepare, write_corpus, seed):
    train = [write_corpus("a", "es bzd", range(60)), write_corpus("b", "es hch", range(30, 90))]
    directory = prepare(
        "es", "bzd,hch", train, both_directions=True, valid_size=6, test_size=6, seed=seed
    )
    lines = {"train": set(), "valid": set(), "test": set()}
    for source, target in directory.pairs:
        view = directory.select(source, target)
        reverse = directory.select(target, source)
        for split, split_lines in lines.items():
            split_lines.update(view.text(split, source), view.text(split, target))
            assert view.text(split, source) == reverse.text(split, source)
        assert len(view.text("valid", source)) == len(view.text("test", source)) == 6
    assert max(Counter(line for group in lines.values() for line in group).values()) == 1


@pytest.mark.parametrize("kind", ["table", "records", "directions", "tmx", "names"])
def test_files_of_pairs_serve_their_languages(prepare, write, kind):
    lines = {lang: make_lines(lang, range(8)) for lang in ("es", "bzd", "hch")}
    paths = []
    for lang in "bzd", "hch":
        rows = list(zip(lines["es"], lines[lang], strict=True))
        variant = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'.format
        units = [f"<tu>{variant('es', a)}{variant(lang, b)}</tu>" for a, b in rows]
        name, content = {
            "table": ("c.tsv", [f"{lang}\tes", *(f"{b}\t{a}" for a, b in rows)]),
            "records": ("c.jsonl", [json.dumps({"es": a, lang: b}) for a, b in rows]),
            "directions": (
                "c.csv",
                ["source,target,source_lang,target_lang", *(f"{a},{b},es,{lang}" for a, b in rows)],
            ),
            "tmx": ("c.tmx", ["<tmx><body>", *units, "</body></tmx>"]),
            "names": (f".es-{lang}.tsv", ["source\ttarget", *map("\t".join, rows)]),
        }[kind]
        paths.append(write(f"{len(paths)}{name}", content))
    directory = prepare("es", "bzd,hch", paths, both_directions=True, valid_size=0)
    assert len(directory.pairs) == 4
    for pair in directory.pairs:
        assert [directory.select(*pair).text("train", lang) for lang in pair] == [
            lines[lang] for lang in pair
        ]


def test_corpus_errors_name_the_cause(prepare, corpora, write):
    unnamed = write("c.tsv", ["es\ttranslation", "malo\tk+wi"])
    with pytest.raises(UserError, match=r"c\.tsv has no sentence pairs that name two"):
        prepare("es", "bzd,hch", [*corpora, unnamed])
    with pytest.raises(UserError, match="no corpus of --train holds mn"):
        prepare("es", "bzd,hch,mn", corpora)
    with pytest.raises(UserError, match="b has text in es only"):
        prepare("es", "bzd,mn", corpora)


def test_factor_tables_are_shared(prepare, corpora, write, load_dataset):
    write("a.bzd.genre", ["news " * 6] * 60)
    write("b.hch.genre", ["tale " * 6] * 40)
    directory = prepare("bzd,hch", "es", corpora, factors=["genre", "case"])
    view = directory.select("hch", "es")
    table = view.factor_set.factors[0].table
    assert table[2:] == ["news", "tale"]
    stored = load_dataset(view.get_factor_prefix("train", "genre"))[0]
    [row] = view.encode_source(view.text("train", "hch")[:1], {"genre": ["tale " * 6]})
    sizes = [len(view.source), *view.factors.values()]
    assert [unpack(packed_id, sizes)[1] for packed_id in row] == [0, *stored]
    assert set(stored) == {table.index("tale"), 0}


def test_small_language_is_upweighted(write):
    line_counts = {"es": 1024, "bzd": 1024, "hch": 1}
    paths = {lang: [write(lang, ["word"] * count)] for lang, count in line_counts.items()}
    counts = vocabulary_builder.count_words(paths, seed=1)
    assert [counts[lang]["word"] for lang in paths] == [1024, 1024, 128]  # 1024 / 1024**0.3


def test_new_language_keeps_parent_ids(prepare, corpora, write_corpus):
    parent = prepare("es", "bzd,hch", corpora)
    child = prepare("es", "mn", [write_corpus("c", "es mn", range(60))], vocab_from=parent.path)
    old_size = len(parent.source)
    assert child.target.symbols[:old_size] == parent.target.symbols
    assert child.target.symbols[old_size] == "<lang:mn>"
    assert child.source_prefix == [old_size]
    assert child.pairs == [("es", "mn")]
    assert child.manifest.parent_fingerprints == [parent.compute_fingerprint()]
    old_lines = make_lines("hch", range(5))
    assert child.target.encode(old_lines) == parent.target.encode(old_lines)
    new_lines = make_lines("mn", range(70, 80))
    rows = child.target.encode(new_lines)
    assert list(map(child.target.decode, rows)) == new_lines
    assert sum(map(len, rows)) <= 10 * 10  # six words, a full stop and EOS; 55 tokens as bytes

    counts = dict(
        line.split() for line in (child.path / "dict.txt").read_text("utf-8").splitlines()
    )
    assert int(counts["."]) == 2 * (57 + 38 + 57)  # the parent's pairs and the child's, both sides

    grandchild = prepare(
        "es", "mn,hch", [corpora[1], corpora[1].with_name("c")], vocab_from=child.path
    )
    assert grandchild.compute_fingerprint() == child.compute_fingerprint()
    assert grandchild.manifest.parent_fingerprints == child.manifest.parent_fingerprints


def test_equivalent_code_takes_parent_token(prepare, corpora):
    parent = prepare("bzd,hch", "es", corpora)
    child = prepare("hch", "spa", corpora[1:], vocab_from=parent.path)
    assert child.compute_fingerprint() == parent.compute_fingerprint()
    assert child.source_prefix == parent.source_prefix


def test_bilingual_parent_becomes_multilingual(prepare, corpora):
    parent = prepare("es", "bzd", corpora[:1])
    child = prepare("es", "bzd,hch", corpora, vocab_from=parent.path, extend_vocab=0)
    tokens = ["<lang:es>", "<lang:bzd>", "<lang:hch>"]
    assert child.source.symbols == parent.source.symbols + tokens
    assert child.encode_source([""]) == [[len(parent.source) + 1, EOS]]


@pytest.mark.parametrize("unit", ["subword", "unigram", "word"])
def test_extend_vocab_limits_new_symbols(prepare, corpora, unit):
    parent = prepare("es", "bzd", corpora[:1], unit=unit)
    child = prepare("es", "hch", corpora[1:], vocab_from=parent.path, extend_vocab=5)
    new_symbols = child.target.symbols[len(parent.target) :]
    assert len([symbol for symbol in new_symbols if len(symbol) > 1 or unit == "word"]) == 5
    assert child.source.symbols == child.target.symbols


def test_dropped_pairs_are_listed(prepare, write, write_corpus):
    first = write_corpus("a", "es hch", range(5))
    write("b.es", ["=1+1", *make_lines("es", [7, 2, 9])])
    second = write("b.hch", ["", *make_lines("hch", [7, 2, 9])])
    valid = write_corpus("valid", "es hch", [9])
    train = [first, second.with_suffix("")]
    directory = prepare("es", "hch", train, [valid], drop_duplicates=True, write_dropped=True)
    with (directory.path / "dropped.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["pair"], row["reason"], row["source"]) for row in rows] == [
        ("1", "with a blank or missing side", "'=1+1"),
        ("3", "repeating an earlier pair", *make_lines("es", [2])),
        ("4", "sharing a sentence with valid or test", *make_lines("es", [9])),
    ]
    assert all(row["corpus"].endswith("b.hch") for row in rows)
