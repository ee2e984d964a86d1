import itertools
import sys

import pytest

from fairseq_ext.cli.main import main
from fairseq_ext.corpus.codes import unpack
from fairseq_ext.corpus.factors import taggers
from fairseq_ext.corpus.factors.lexicons import cluster_words
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.preprocessing import binarizer

CHINESE = [
    (f"{a}{b}{c}。", f"{x} {y} {z}.")
    for (a, x), (b, y), (c, z) in itertools.product(
        [("我们", "We"), ("他们", "They"), ("老师", "Teachers")],
        [("喜欢", "love"), ("讨厌", "hate"), ("看见", "see")],
        [("音乐", "music"), ("苹果", "apples"), ("学校", "schools")],
    )
]


def tag_tokens(directory, text, name, **tags):
    """Return (symbol, tag) for each token but EOS."""
    [packed_ids] = directory.encode_source([text], {key: [line] for key, line in tags.items()})
    index = list(directory.factors).index(name)
    table = directory.factor_set.factors[index].table
    columns = [
        unpack(packed_id, [len(directory.source), *directory.factors.values()])
        for packed_id in packed_ids
    ]
    assert columns[-1] == [2] + [0] * len(directory.factors)
    return [(directory.source.symbols[row[0]], table[row[index + 1]]) for row in columns[:-1]]


def get_tags(*args, **tags):
    return [tag for _, tag in tag_tokens(*args, **tags)]


def test_english_built_in_factors(prepare_pairs, pairs):
    directory = prepare_pairs(pairs, unit="word", factors=["pos", "case", "sentiment"])
    assert get_tags(directory, "The dog hates apples.", "pos") == [
        "AT0",
        "NN1",
        "VVZ",
        "NN2",
        "PUN",
    ]
    cases = get_tags(directory, "Tom sees NASA iPhones 3", "case")
    assert cases == ["title", "lower", "upper", "mixed", "none"]
    assert get_tags(directory, "Tom LOVES, hates", "sentiment") == [
        "neutral",
        "positive",
        "neutral",
        "negative",
    ]


def test_german_pos_accepts_any_input(prepare_pairs, pairs):
    directory = prepare_pairs(
        [pair[::-1] for pair in pairs], ("de", "en"), unit="word", factors=["pos"]
    )
    assert get_tags(directory, "Der Hund malt.", "pos") == ["ART", "NN", "VV(FIN)", "$."]
    assert len(get_tags(directory, "ab" * 5000 + " 中 ▁" + " ja" * 250, "pos")) == 256


def test_word_tag_covers_subwords_and_bytes(prepare_pairs, pairs):
    directory = prepare_pairs(pairs, unit="char", factors=["case", "subword"])
    # Neither ж nor ▁ is in the vocabulary: they take two and three bytes.
    assert get_tags(directory, "To жe▁.", "case") == ["title"] * 3 + ["lower"] * 4 + ["none"] * 4
    assert get_tags(directory, "To ж.", "subword") == ["begins", "inside", "ends"] * 2 + ["whole"]


def test_tags_align_after_foreign_normalization(prepare_pairs, pairs, shared):
    directory = prepare_pairs(pairs, vocab_from=shared / "models/multi30k-en-de", factors=["case"])
    actual = tag_tokens(directory, "ﬁﬁ…Ｍan \u200b dog", "case")
    runs = itertools.groupby(actual, key=lambda token: token[1])
    assert [("".join(symbol for symbol, _ in run), tag) for tag, run in runs] == [
        ("▁fifi", "lower"),
        ("...", "none"),
        ("Man", "title"),
        ("▁dog", "lower"),
    ]


def test_chinese_pos_and_projected_sentiment(prepare_pairs):
    directory = prepare_pairs(
        CHINESE, ("zh", "en"), unit="char", factors=["pos", "sentiment", "subword"]
    )
    assert get_tags(directory, "我们喜欢音乐", "pos") == list("rrrvvnn")
    assert directory.factor_set.factors[1].words == {"喜欢": "positive", "讨厌": "negative"}
    assert get_tags(directory, "讨厌苹果", "sentiment") == ["negative"] * 3 + ["neutral"] * 2
    assert get_tags(directory, "讨厌苹果", "subword") == [
        "begins",
        "inside",
        "ends",
        "begins",
        "ends",
    ]


@pytest.mark.parametrize("workers", [1, 2])
def test_translation_tags_match_training_tags(
    prepare_pairs, pairs, write, load_dataset, monkeypatch, workers
):
    monkeypatch.setattr(binarizer, "_MIN_PARALLEL_BYTES", 1000)
    monkeypatch.setattr(binarizer, "_TAGGING_BATCH_CHARACTERS", 200)
    pairs = [("", "dropped"), *pairs]
    write("corpus.initial", [" ".join(word[0] for word in en.split()) for en, _ in pairs])
    names = ["pos", "case", "sentiment", "semantic", "subword", "initial"]
    directory = prepare_pairs(pairs, factors=names, vocab_size=320, valid_size=7, workers=workers)
    assert list(directory.factors) == names
    for split in ("train", "valid"):
        text = directory.text(split, "en")
        initials = [" ".join(word[0] for word in line.split()) for line in text]
        packed_ids = directory.encode_source(text, {"initial": initials})
        prefixes = [
            directory.get_data_prefix(split, "en"),
            *(directory.get_factor_prefix(split, n) for n in names),
        ]
        stored = zip(*map(load_dataset, prefixes), strict=True)
        sizes = [len(directory.source), *directory.factors.values()]
        for sentence, columns in zip(packed_ids, stored, strict=True):
            assert [tuple(unpack(packed_id, sizes)) for packed_id in sentence] == list(
                zip(*columns, strict=True)
            )


def test_user_tags_may_be_unseen_but_must_align(prepare_pairs, write):
    path = write("tags.txt", ["B O", "O"])
    directory = prepare_pairs(
        [("Tom runs.", "a"), ("Go!", "b")], unit="word", factor=[("ner", str(path))]
    )
    assert get_tags(directory, "Go, Tom", "ner", ner="O NEW") == ["O", "O", "<unk>"]
    with pytest.raises(UserError, match="ner, line 2: 1 tags for 2 words"):
        directory.encode_source(["Go", "Tom runs"], {"ner": ["O", "O"]})
    with pytest.raises(UserError, match="--factor ner=FILE"):
        directory.encode_source(["Tom runs"])
    with pytest.raises(UserError, match="no tags named nre"):
        directory.encode_source(["Tom"], {"nre": ["O"]})


def test_user_tags_per_character(prepare_pairs, write):
    write("corpus.zh.tone", ["3 5 0"])
    directory = prepare_pairs([("我们。", "Us.")], ("zh", "en"), unit="char", factors=["tone"])
    assert get_tags(directory, "们我", "tone", tone="5 3") == ["5", "5", "3"]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["O O", "O O O"], r"corpus\.ner, line 2: 3 tags for 1 words"),
        (["O O"], "has 1 lines for the 3 pairs"),
        (["O O", "O", "O", "O", ""], "has 4 lines for the 3 pairs"),
    ],
)
def test_misaligned_tag_file_is_rejected(prepare_pairs, write, lines, cause):
    write("corpus.ner", lines)
    with pytest.raises(UserError, match=cause):
        prepare_pairs([("a b", "c"), ("d", "e"), ("f", "g")], factors=["ner"])


def test_packed_id_overflow_is_rejected(prepare_pairs, write):
    path = write("tags", [" ".join(map(str, range(300)))])
    with pytest.raises(UserError, match="63 bits"):
        prepare_pairs([("a " * 300, "b")], factor=[(f"f{i}", str(path)) for i in range(7)])


@pytest.mark.parametrize(
    ("name", "choice"), [("pos", "spacy:PIPELINE"), ("sentiment", "list:FILE")]
)
def test_unsupported_language_lists_alternatives(prepare_pairs, pairs, name, choice):
    with pytest.raises(UserError, match=f"no tagger for mn.*{choice}"):
        prepare_pairs(pairs, ("mn", "zh"), factors=[name])


def test_missing_library_names_extra(prepare_pairs, monkeypatch):
    monkeypatch.setitem(sys.modules, "rjieba", None)
    with pytest.raises(UserError, match=r"fairseq-ext\[tag\]"):
        prepare_pairs(CHINESE, ("zh", "en"), factors=["pos"])


def test_word_list_is_stored_in_directory(prepare_pairs, pairs, write):
    path = write("list.tsv", "Apples\t2.5\nstreet\t-1\n")
    directory = prepare_pairs(pairs, unit="word", tagger=[("sentiment", f"list:{path}")])
    path.unlink()
    assert get_tags(directory, "apples the street", "sentiment") == [
        "positive",
        "neutral",
        "negative",
    ]


def test_words_with_same_context_share_class():
    slots = [["we", "they", "you"], ["eat", "buy", "see"], ["rice", "fish", "figs"]]
    classes = cluster_words([*itertools.product(*slots), ["we", "sneeze"]], 3, seed=1)
    groups = {frozenset(w for w in classes if classes[w] == tag) for tag in classes.values()}
    assert groups == set(map(frozenset, slots))


def test_spacy_pipeline_uses_own_tokenization(prepare_pairs, pairs, tmp_path):
    spacy = pytest.importorskip("spacy")
    pipeline = spacy.blank("xx")
    ruler = pipeline.add_pipe("attribute_ruler")
    ruler.add([[{"IS_TITLE": True}]], {"POS": "PROPN"})
    ruler.add([[{"IS_PUNCT": True}]], {"POS": "PUNCT"})
    pipeline.to_disk(tmp_path / "pipeline")
    directory = prepare_pairs(
        pairs, unit="char", tagger=[("pos", f"spacy:{tmp_path / 'pipeline'}")]
    )
    assert get_tags(directory, "a To.", "pos") == ["<unk>"] * 2 + ["PROPN"] * 3 + ["PUNCT"]
    with pytest.raises(UserError, match="spacy download xx_absent"):
        prepare_pairs(pairs, tagger=[("pos", "spacy:xx_absent")])


@pytest.fixture
def length_tagger(monkeypatch):
    @taggers.register_tagger("length")
    class LengthTagger(taggers.Tagger):
        def tag_words(self, words):
            threshold = int(self.factor.argument or 3)
            return ["long" if len(word) > threshold else "short" for word in words]

    yield LengthTagger
    taggers.TAGGER_REGISTRY.pop("length", None)


def test_plugin_tagger_is_stored_by_name(
    length_tagger, pairs, write_aligned, tmp_path, monkeypatch
):
    monkeypatch.setattr(binarizer, "_MIN_PARALLEL_BYTES", 1)
    command = [
        "prepare",
        "-s",
        "en",
        "-t",
        "de",
        "--train",
        write_aligned("train", pairs),
        "--unit=word",
    ]
    command += ["--factors=length", "--tagger=size=length:5", "--workers=2"]
    assert main([*command, f"--destdir={tmp_path}/data"]) == 0
    directory = DataFolder.open(tmp_path / "data")
    assert get_tags(directory, "Tom loves apples", "length") == ["short", "long", "long"]
    assert get_tags(directory, "Tom loves apples", "size") == ["short", "short", "long"]
    del taggers.TAGGER_REGISTRY["length"]
    with pytest.raises(UserError, match=r"needs the tagger length, .*--user-dir"):
        DataFolder.open(tmp_path / "data")


@pytest.mark.parametrize("tags", [["x"], ["x", ""], [1, 2]])
def test_invalid_plugin_tags_are_rejected(length_tagger, prepare_pairs, tags):
    length_tagger.tag_words = lambda self, words: tags
    with pytest.raises(UserError, match=r"tagger length returned .* for 2 words"):
        prepare_pairs([("Two words", "Zwei Wörter")], factors=["length"], unit="word")


@pytest.mark.parametrize("name", ["case", "given"])
def test_tagger_name_must_be_unused(name):
    with pytest.raises(ValueError, match="already registered"):
        taggers.register_tagger(name)(taggers.Tagger)


def test_built_in_tagger_name_still_reads_tag_file(prepare_pairs, write):
    write("corpus.spacy", ["x y"])
    directory = prepare_pairs([("Two words", "Zwei Wörter")], factors=["spacy"], unit="word")
    assert directory.factor_set.user_factor_names == ["spacy"]
