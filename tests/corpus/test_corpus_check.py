"""The choice of columns and files, and the check of a sample of the pairs."""

import json
import random
from itertools import islice

import pytest

from fairseq_ext.cli.main import main
from fairseq_ext.corpus.cleaning import read_lines
from fairseq_ext.corpus.readers.corpora import find_corpora, read_pairs
from fairseq_ext.corpus.readers.options import ReaderOptions
from fairseq_ext.corpus.readers.validation import MAX_SAMPLE_PAIRS, find_problem, sample_pairs
from fairseq_ext.errors import UserError

PAIRS = [
    ("The train leaves in the morning.", "Der Zug fährt am Morgen ab."),
    ("My brother is reading a book.", "Mein Bruder liest ein Buch."),
    ("They have sold their old house.", "Sie haben ihr altes Haus verkauft."),
    ("We are waiting for the doctor.", "Wir warten auf den Arzt."),
    ("The water in the lake is cold.", "Das Wasser im See ist kalt."),
    ("I would like another coffee.", "Ich möchte noch einen Kaffee."),
]
SWAPPED = [pair[::-1] for pair in PAIRS]
MIXED = [pair[::-1] if index % 2 else pair for index, pair in enumerate(PAIRS)]
ENGLISH, GERMAN = map(list, zip(*PAIRS, strict=True))


def join_rows(rows, delimiter="\t"):
    return [delimiter.join(map(str, row)) for row in rows]


def read_corpora(*paths, langs=("en", "de"), **options):
    reader_options = ReaderOptions(*langs, **options)
    corpora = find_corpora(list(map(str, paths)), langs)
    return [pair for corpus in corpora for pair in read_pairs(corpus, reader_options)]


@pytest.mark.parametrize("header", [[], [("id", "srcLang", "tgtLang", "srcString", "tgtString")]])
def test_columns_of_language_codes_are_not_text(write, header):
    rows = [*header, *((index, "en", "de", *pair) for index, pair in enumerate(PAIRS))]
    path = write("pairs.csv", join_rows(rows, ","))
    assert read_corpora(path) == PAIRS
    assert read_corpora(path, langs=("de", "en")) == SWAPPED


@pytest.mark.parametrize("index", [0, 1, 2])
def test_constant_title_column_is_skipped(write, index):
    rows = [(*pair[:index], "Travel guide", *pair[index:]) for pair in PAIRS]
    assert read_corpora(write("pairs.tsv", join_rows(rows))) == PAIRS


def test_varying_title_column_is_skipped_or_rejected(write):
    repeat_counts = random.Random(0).choices(range(1, 6), k=60)
    pairs = [
        tuple(" ".join([text] * count) + f" {index}" for text in PAIRS[index % 6])
        for index, count in enumerate(repeat_counts)
    ]
    rows = [(f"The history of the {'very ' * (i % 7)}old town", *pairs[i]) for i in range(60)]
    assert read_corpora(write("long.tsv", join_rows(rows))) == pairs
    rows = [(f"The history of the {'very ' * i}old town", *PAIRS[i]) for i in range(6)]
    with pytest.raises(UserError, match="columns 1, 2, 3 all hold text"):
        read_corpora(write("short.tsv", join_rows(rows)))


def test_short_sentences_do_not_lose_to_long_comments(write):
    pairs = [("Go.", "Geh."), ("Run!", "Lauf!"), ("Who?", "Wer denn?"), ("I see.", "Aha.")]
    rows = [(*pair, comment) for pair, comment in zip(pairs, ENGLISH, strict=False)]
    assert read_corpora(write("pairs.tsv", join_rows(rows))) == pairs


def test_third_language_without_a_header_is_skipped(write):
    rows = [
        (en, f"Le train numéro {'très ' * i}vieux part.", de) for i, (en, de) in enumerate(PAIRS)
    ]
    assert read_corpora(write("pairs.tsv", join_rows(rows))) == PAIRS


@pytest.mark.parametrize(
    "lines",
    [
        join_rows([("source", "target"), *SWAPPED], ","),
        join_rows([("de", "en"), *PAIRS]),
        join_rows([("source", "text", "translation"), *(("Daily News", *pair) for pair in PAIRS)]),
        [json.dumps({"source": de, "target": en}) for en, de in PAIRS],
    ],
    ids=["roles", "languages", "provenance", "json"],
)
def test_advised_columns_fix_a_misleading_header(write, lines):
    path = write("pairs", lines)
    with pytest.raises(UserError, match="give --columns") as error:
        read_corpora(path)
    columns = tuple(str(error.value).rpartition(" ")[2].split(","))
    assert read_corpora(path, columns=columns) == PAIRS


@pytest.mark.parametrize("file_format", ["jsonl", "tsv"])
def test_language_columns_orient_each_row(write, file_format):
    keys = "source_lang", "target_lang", "source", "target"
    directions = [("en", "de"), ("German", "ｅｎ")] * 3
    rows = [(*tags, *pair) for tags, pair in zip(directions, MIXED, strict=True)]
    rows.append(("en", "fr", "Good night.", "Bonne nuit."))
    records = [json.dumps(dict(zip(keys, row, strict=True))) for row in rows]
    path = write("pairs", records if file_format == "jsonl" else join_rows([keys, *rows]))
    assert read_corpora(path) == [*PAIRS, ("", "")]
    with pytest.raises(UserError, match=r"no pairs in en and it, only .*en to fr"):
        read_corpora(path, langs=("en", "it"))


def test_language_columns_do_not_reorder_columns_named_by_language(write):
    rows = [("en", "de", "source_lang", "target_lang"), *((*pair, "de", "en") for pair in PAIRS)]
    assert read_corpora(write("pairs.tsv", join_rows(rows))) == PAIRS


def test_header_with_one_known_language_is_not_a_pair(write):
    path = write("pairs.csv", join_rows([("english", "plautdietsch"), *PAIRS], ","))
    assert read_corpora(path, langs=("pdt", "en")) == SWAPPED


def test_column_of_one_language_code_is_not_a_header(write):
    pairs = [("Open file", "Datei öffnen"), *PAIRS]
    assert read_corpora(write("pairs.tsv", join_rows(("de", *pair) for pair in pairs))) == pairs


def test_language_names_in_file_names_give_the_order(write):
    paths = write("English.txt", ENGLISH), write("Deutsch.txt", GERMAN)
    assert read_corpora(*paths, langs=("de", "en")) == SWAPPED


@pytest.mark.parametrize(
    "format_lines",
    [
        lambda pairs: join_rows(pairs, " ||| "),
        lambda pairs: join_rows([("en", "de"), *pairs], ","),
        lambda pairs: [json.dumps({"en": en, "de": de}) for en, de in pairs],
    ],
    ids=["bars", "csv", "json"],
)
def test_two_files_of_pairs_are_not_aligned_with_each_other(write, format_lines):
    paths = write("a.txt", format_lines(PAIRS[:3])), write("b.txt", format_lines(PAIRS[3:]))
    assert read_corpora(*paths) == PAIRS


def test_table_of_one_language_is_not_paired_with_its_labels(write):
    rows = [(index, ("news", "sport")[index % 2], text) for index, text in enumerate(ENGLISH)]
    with pytest.raises(UserError, match="fewer than two columns of sentences"):
        read_corpora(write("en.tsv", join_rows([("id", "topic", "text"), *rows])))
    with pytest.raises(UserError, match="repeats a title or label"):
        read_corpora(write("en.tsv", join_rows(row[1:] for row in rows)))


@pytest.mark.parametrize("names", [("en.tsv", "de.tsv"), ("corpus.en", "corpus.de")])
def test_identifiers_are_never_read_as_text(write, names):
    paths = map(
        write, names, (join_rows(enumerate(ENGLISH)), join_rows(enumerate(GERMAN))), strict=True
    )
    with pytest.raises(UserError, match=r"numbers or identifiers|an identifier and a tab"):
        read_corpora(*paths)


def test_repeated_topic_column_is_skipped_in_dialogue(write):
    pairs = [(f"{ENGLISH[i % 6]} Yes, {i}?", f"{ENGLISH[i % 5]} {i}!") for i in range(18)]
    rows = [(f"About {'very ' * (i // 3)}old towns", *pair) for i, pair in enumerate(pairs)]
    assert read_corpora(write("chat.tsv", join_rows(rows)), langs=("post", "response")) == pairs


@pytest.mark.parametrize(
    ("header", "langs"),
    [
        (("no", "anglais", "allemand"), ("de", "en")),
        (("", "Bribri", "Huichol"), ("hch", "bzd")),
        (("id", "English", "Wixarika"), ("hch", "en")),
        (("", "Satz", "Übersetzung"), ("de", "en")),
    ],
)
def test_header_in_any_language(write, header, langs):
    rows = [header, *(("", *pair) for pair in PAIRS)]
    assert read_corpora(write("pairs.tsv", join_rows(rows)), langs=langs) == SWAPPED


def test_direction_columns_apply_to_rare_languages(write):
    rows = [("source_lang", "target_lang", "source", "target")]
    rows += [("hch", "bzd", *PAIRS[0]), ("bzd", "hch", *SWAPPED[1])]
    assert read_corpora(write("pairs.tsv", join_rows(rows)), langs=("hch", "bzd")) == PAIRS[:2]


def test_unknown_language_may_share_a_script(write):
    pairs = [
        ("Бӱгӱн кӱн јылу ла айас болды.", "Сегодня была тёплая и ясная погода."),
        ("Мениҥ карындажым бичик кычырат.", "Мой брат читает интересную книгу."),
    ]
    path = write("pairs.tsv", join_rows(pair[::-1] for pair in pairs))
    assert read_corpora(path, langs=("atv", "ru")) == pairs


def test_role_codes_have_no_script():
    assert find_problem([("שלום עולם", text) for text in ENGLISH[:3]], ("src", "trg")) is None


def test_prefix_may_hold_a_comma(write_aligned):
    assert read_corpora(write_aligned("news,2020", PAIRS)) == PAIRS
    assert read_corpora(f"{write_aligned('a', PAIRS[:3])},{write_aligned('b', PAIRS[3:])}") == PAIRS


def test_blank_rows_keep_their_position(write):
    pairs = [("", ""), PAIRS[0], ("", ""), ("", ""), (ENGLISH[1], ""), *PAIRS[2:]]
    lines = [line.rstrip() if index == 2 else line for index, line in enumerate(join_rows(pairs))]
    assert read_corpora(write("pairs.tsv", [*lines, "", "\t"])) == pairs
    assert read_corpora(write("pairs.tsv", ["", "en\tde", *lines])) == pairs


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        (SWAPPED, "swapped throughout"),
        (MIXED, "swapped in some pairs"),
        (PAIRS * 200 + SWAPPED * 200, "swapped in some pairs"),
        ([(en, "Contents") for en in ENGLISH], "the de side repeats a title or label"),
        ([("1", "Geh."), ("2", "Lauf!")], "the en side holds numbers or identifiers"),
        ([("en", "de")] * 6, "the en side repeats a title or label"),
        ([(en, f"<p>{de}</p>") for en, de in PAIRS], "the de side is markup"),
        ([(en, en) for en in ENGLISH], "sides are identical"),
        (list(zip(ENGLISH, ENGLISH[::-1], strict=True)), "the de side is in en"),
    ],
    ids=[
        "swapped",
        "mixed",
        "joined",
        "constant",
        "numbers",
        "codes",
        "markup",
        "identical",
        "monolingual",
    ],
)
def test_check_rejects_unless_skipped(write_aligned, pairs, cause):
    prefix = write_aligned("corpus", pairs)
    with pytest.raises(UserError, match=f"{cause}.*--skip-corpus-check"):
        read_corpora(prefix)
    assert read_corpora(prefix, skip_corpus_check=True) == pairs


def test_prepare_writes_nothing_until_the_check_is_skipped(write_aligned, tmp_path, capsys):
    destination = tmp_path / "data"
    command = ["prepare", "-s", "en", "-t", "de", "--train", write_aligned("corpus", SWAPPED)]
    command += ["--valid-size", "0", "--workers", "1", "--destdir", str(destination)]
    assert main(command) == 1
    assert "swapped" in capsys.readouterr().err and not destination.exists()
    assert main([*command, "--skip-corpus-check"]) == 0
    assert list(read_lines(destination / "train.en")) == GERMAN


@pytest.mark.parametrize(
    ("langs", "pairs"),
    [
        (("post", "response"), list(zip(ENGLISH, ENGLISH[::-1], strict=True))),
        (("en", "ans"), list(zip(["Hi", "Ok", "Yo", "Hm", "No", "So"], ENGLISH, strict=True))),
        (("src", "tgt"), [*((en, en) for en in ENGLISH * 9), ("He go.", "He goes.")]),
        (("en-US", "en-GB"), [(en, en) for en in ENGLISH]),
        (("gsw", "de"), list(zip(GERMAN, GERMAN[::-1], strict=True))),
        (("en", "hch"), PAIRS),
        (("en", "de"), [("OK", "OK"), ("Server", "Server"), ("Tag", "Tag"), ("Open", "Öffnen")]),
        (("en", "de"), [(f"Press <b>{en}</b>", f"Drücke <b>{de}</b>") for en, de in PAIRS]),
        (("en", "de"), [(en, f"{de} {i}") for en, de in PAIRS for i in range(8)]),
    ],
    ids=[
        *("dialogue", "short posts", "correction", "variants", "dialect", "unknown"),
        *("short strings", "inline tags", "several references"),
    ],
)
def test_check_accepts_unusual_correct_corpora(langs, pairs):
    assert find_problem(pairs, langs) is None


def test_script_identifies_languages_that_the_model_lacks(write):
    pairs = [("ᎠᎹ", "atl"), ("ᎩᏟ", "chichi"), ("ᏅᏓ", "tonatiuh")]
    path = write("words.tsv", join_rows(pair[::-1] for pair in pairs))
    assert read_corpora(path, langs=("chr", "nci")) == pairs


def test_sample_is_bounded_and_spread_over_the_corpus():
    pairs = [(str(index), "text") for index in range(20_000)]
    sample = []
    assert list(sample_pairs(pairs, sample)) == pairs
    assert MAX_SAMPLE_PAIRS // 2 <= len(sample) <= MAX_SAMPLE_PAIRS
    assert 0.35 < sum(int(index) < 10_000 for index, _ in sample) / len(sample) < 0.65


@pytest.mark.parametrize(
    ("prefix", "langs"),
    [("mongolian/libreoffice", ("mn", "zh")), ("multi30k/raw/val", ("en", "de"))],
)
def test_real_corpora_pass_in_their_own_direction_only(shared, prefix, langs):
    sides = (read_lines(shared / f"data/{prefix}.{lang}.gz") for lang in langs)
    pairs = list(islice(zip(*sides, strict=True), 100))
    assert find_problem(pairs, langs) is None
    assert "swapped throughout" in find_problem(pairs, langs[::-1])
