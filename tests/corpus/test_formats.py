import csv
import gzip
import io
import json
import os
import random
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from xml.sax.saxutils import escape

import pytest

from fairseq_ext.corpus.readers.corpora import Corpus, find_corpora, read_pairs
from fairseq_ext.corpus.readers.options import ReaderOptions
from fairseq_ext.errors import UserError

PAIRS = [
    ('"Stop," she said; it is late.', "„Halt“, sagte sie; es ist spät."),
    ("You & the <dog>.", "Du & der <Hund>."),
    ("What is this?", "Was ist das?"),
    ("We are here.", "Wir sind hier."),
]
SWAPPED = [pair[::-1] for pair in PAIRS]


def read_files(*paths, langs=("en", "de"), **options):
    return list(read_pairs(Corpus(paths), ReaderOptions(*langs, **options)))


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def format_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def format_tmx(units, doctype=""):
    body = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{lang}"><seg>{text}</seg></tuv>' for lang, text in unit.items())
        + "</tu>\n"
        for unit in units
    )
    return f'<?xml version="1.0"?>{doctype}<tmx version="1.4"><header/><body>\n{body}</body></tmx>'


FORMS = {
    "tsv": format_tsv(PAIRS),
    "tsv, other order": format_tsv(SWAPPED),
    "tsv, credits": format_tsv((*pair, f"CC-BY #{i}") for i, pair in enumerate(PAIRS)),
    "tsv, credits first": format_tsv((f"CC-BY #{i}", *pair) for i, pair in enumerate(SWAPPED)),
    "tsv, ids": format_tsv((f"s{i}", en, str(i), de) for i, (en, de) in enumerate(PAIRS)),
    "tsv, domain": format_tsv(("news", *pair) for pair in PAIRS),
    "tsv from a spreadsheet": format_csv(PAIRS, delimiter="\t"),
    "tsv, all quoted": format_csv(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "csv": format_csv(PAIRS),
    "csv, codes": format_csv([("DE", "en-GB"), *SWAPPED]),
    "csv, names": format_csv([("Deutsch", "English text"), *SWAPPED]),
    "csv, roles": format_csv([("Target", "source_text"), *SWAPPED]),
    "csv, a language and a role": format_csv([("Translation", "English"), *SWAPPED]),
    "csv, index": format_csv([("", "eng", "deu"), *((i, *pair) for i, pair in enumerate(PAIRS))]),
    "csv, titles": format_csv(
        [("My corpus", ""), ("Saved:", "May"), (), ("en", "de"), *PAIRS, ("", "")]
    ),
    "csv, joined": format_csv([("en", "de"), *PAIRS[:2], ("en", "de"), *PAIRS[2:]]),
    "csv, joined with marks": "\ufeff".join(
        format_csv([("en", "de"), *part], quoting=csv.QUOTE_ALL) for part in (PAIRS[:2], PAIRS[2:])
    ),
    "csv, joined in two orders": format_csv([("en", "de"), *PAIRS[:2], ("DE", "EN"), *SWAPPED[2:]]),
    "csv, line breaks": format_csv((en.replace(" ", "\n", 1), de) for en, de in PAIRS),
    "semicolons": format_csv(PAIRS, delimiter=";"),
    "semicolons, declared": "sep=;\n" + format_csv([("en", "de"), *PAIRS], delimiter=";"),
    "bars": "".join(f"{en} ||| {de}\n" for en, de in PAIRS),
    "jsonl": "\n".join(json.dumps({"id": 1, "de": de, "EN": en}) for en, de in PAIRS),
    "jsonl, nested": "\n\n".join(json.dumps({"translation": {"en": a, "de": b}}) for a, b in PAIRS),
    "json array": json.dumps([{"en": en, "de": de} for en, de in PAIRS], indent=2),
    "tmx": format_tmx({"DE-de": escape(de), "fr": "non", "en-US": escape(en)} for en, de in PAIRS),
}


@pytest.mark.parametrize("form", FORMS)
def test_format_is_independent_of_name_and_encoding(write, form):
    assert read_files(write("plain", FORMS[form])) == PAIRS
    assert read_files(write("packed", gzip.compress(FORMS[form].encode("utf-16")))) == PAIRS


@pytest.mark.parametrize("form", ["tsv", "csv, names", "jsonl", "tmx"])
def test_reverse_direction(write, form):
    assert read_files(write("pairs", FORMS[form]), langs=("de", "en")) == SWAPPED


@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_round_trip(write, delimiter):
    generator = random.Random(1)
    for _ in range(40):
        cells = ["a" + "".join(generator.choices('b,;"|\t', k=4)) + "c" for _ in range(10)]
        rows = list(zip(cells[:5], cells[5:], strict=True))
        actual = read_files(write("pairs", format_csv([("en", "de"), *rows], delimiter=delimiter)))
        assert actual == [tuple(" ".join(cell.split()) for cell in row) for row in rows]


def test_tsv_quotes_are_text(write):
    pairs = [('"Go."', '"Geh."'), ('"It is open', "Es ist offen"), *PAIRS]
    assert read_files(write("pairs.tsv", format_tsv(pairs))) == pairs


def test_tsv_quotation_across_rows(write):
    pairs = [('"It is late.', "„Es ist spät."), ('We are here."', "Wir sind hier.“"), *PAIRS[1:]]
    assert read_files(write("pairs.tsv", format_tsv(pairs))) == pairs


@pytest.mark.parametrize("form", ["csv", "jsonl", "tmx"])
def test_stray_line_break_is_space(write, form):
    content = FORMS[form].replace("We are here", "We\u2028are\x85\r\there")
    assert read_files(write("pairs", content)) == PAIRS


def test_aligned_files_may_be_named_pipes(tmp_path):
    paths = tmp_path / "a", tmp_path / "b"
    with ThreadPoolExecutor(2) as pool:
        for side, path in enumerate(paths):
            os.mkfifo(path)
            text = "\n".join(pair[side] for pair in PAIRS)
            pool.submit(path.write_bytes, gzip.compress(text.encode()))
        (corpus,) = find_corpora(list(map(str, paths)), ("en", "de"))
        assert read_files(*corpus.paths) == PAIRS


def test_selected_keys_are_noted(write):
    options = ReaderOptions("en", "de")
    path = write("pairs", '{"output": "Ja.", "input": "Yes."}\n' * 2)
    assert list(read_pairs(Corpus((path,)), options)) == [("Yes.", "Ja.")] * 2
    assert options.notes == [f"{path}: the key 'input' is en and 'output' is de"]


@pytest.mark.parametrize("form", ["csv", "jsonl", "tmx"])
@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "windows-1252"])
def test_bom_overrides_encoding_flag(write, form, saved_as):
    assert (
        read_files(write("pairs", FORMS[form].encode(saved_as)), encoding="windows-1252") == PAIRS
    )


def test_short_words_are_not_language_codes(write):
    pairs = [("No", "Hi"), *PAIRS]
    assert read_files(write("pairs.tsv", format_tsv(pairs))) == pairs


@pytest.mark.parametrize("write_rows", [format_csv, format_tsv])
@pytest.mark.parametrize(
    "header",
    [
        "Question,Answer",
        "answers,questions",
        "prompt_text,completion_text",
        "Front,Back",
        "问题,答案",
        "sentence1,sentence2",
        "Column 1,Column 2",
        "text_a,text_b",
        "0,1",
    ],
)
def test_generic_header_is_skipped(write, write_rows, header):
    names = header.split(",")
    path = write("pairs", write_rows([names, *PAIRS[:2], names, *PAIRS[2:]]))
    assert read_files(path) == read_files(path, columns=("1", "2")) == PAIRS
    assert read_files(path, langs=("de", "en")) == SWAPPED


@pytest.mark.parametrize("index", ["id", ""])
def test_names_above_numbers_are_header(write, index):
    rows = [(index, "Satz", "Bedeutung"), *((i, *pair) for i, pair in enumerate(PAIRS))]
    assert read_files(write("pairs.csv", format_csv(rows))) == PAIRS


@pytest.mark.parametrize(
    "first",
    [
        ("Question", "Frage"),
        ("Answer", "Antwort"),
        ("Question", "Question"),
        ("Question?", "Answer."),
        ("Page 1", "Seite 1"),
        ("1", "1"),
    ],
)
def test_header_like_first_pair_is_kept(write, first):
    pairs = [first, *PAIRS]
    assert read_files(write("pairs.csv", format_csv(pairs))) == pairs
    assert (
        read_files(write("ids.csv", format_csv((i, *pair) for i, pair in enumerate(pairs))))
        == pairs
    )


def test_guessed_header_is_noted(write):
    options, pairs = ReaderOptions("en", "de"), [("Question", "Answer"), *PAIRS]
    list(read_pairs(Corpus((write("pairs.csv", format_csv(pairs)),)), options))
    assert "'Question' and 'Answer' on line 1 are taken for a header" in options.notes[0]
    assert read_files(write("pairs.csv", format_csv([("en", "de"), *pairs]))) == pairs


def test_column_order_from_file_name_or_flag(write):
    rows, langs = [("bonjour", "hallo"), ("merci", "danke")], ("de", "fr")
    assert read_files(write("words.fr-de.tsv", format_tsv(rows)), langs=langs)[0] == (
        "hallo",
        "bonjour",
    )
    path = write("words.tsv", format_tsv(rows))
    assert read_files(path, langs=langs)[0] == ("bonjour", "hallo")
    assert read_files(path, langs=langs, columns=("2", "1"))[0] == ("hallo", "bonjour")


def test_column_order_from_previous_table(write):
    options = ReaderOptions("de", "en")
    list(read_pairs(Corpus((write("train.tsv", format_tsv(PAIRS)),)), options))
    small = Corpus((write("valid.tsv", "Yes.\tJa.\n"),))
    assert list(read_pairs(small, options)) == [("Ja.", "Yes.")]


def test_columns_may_be_named(write):
    path = write("pairs.csv", format_csv([("Answer", "Question"), *SWAPPED]))
    assert read_files(path, columns=("question", "answer")) == PAIRS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            format_tsv([*PAIRS, ("a stray", "tab", "here")]),
            "line 5: 3 columns where the others have 2",
        ),
        (format_csv([("en", "de"), *PAIRS]) + '"never closed,b\nc,d\n', "line 6: broken quoting"),
        (format_csv([("en", "fr"), *PAIRS]), "no columns named en and de"),
        (format_csv([("en-US", "en-GB", "de")]), "en-US and en-GB could each be en"),
        ("a,b;c\nd,e;f\n", "give --delimiter"),
        ("Only prose.\nYes, really.\nNothing more.\n", "does not look like a table"),
        ('{"en": "a", "de": "b"}\n{"en": \n', "line 2: not JSON"),
        ('{"en": "a", "fr": "b"}\n', "no record has the keys en and de"),
        ('{"en": ["a"], "de": "b"}\n', "line 1: en is not a string"),
        ('{"en": "\\ud83d", "de": "b"}\n', "line 1: en holds"),
        (format_tmx([{"en": "a", "fr": "b"}]), "its languages are: en, fr"),
        (
            format_tmx([{"en": "a", "de-AT": "b", "de-CH": "c"}]),
            "line 2: de-AT and de-CH could each be",
        ),
        (format_tmx([{"en": "a & b", "de": "c"}]), "line 2: not readable XML"),
    ],
    ids=lambda value: value[:25],
)
def test_invalid_file_is_rejected(write, content, cause):
    with pytest.raises(UserError, match=cause):
        read_files(write("pairs", content))


def test_json_array_may_exceed_line_limit(write):
    records = [{"en": en, "de": de} for en, de in PAIRS] * 5000
    assert read_files(write("array", json.dumps(records))) == PAIRS * 5000
    with pytest.raises(UserError, match="item 1: en is over the limit"):
        read_files(write("array", json.dumps([{"en": "a" * 1_000_001, "de": "b"}])))


def test_language_suffixes_override_tabs(write):
    paths = write("a.de", "Ein\tHund\n"), write("a.en", "A\tdog\n")
    (corpus,) = find_corpora(list(map(str, paths)), ("en", "de"))
    assert read_files(*corpus.paths) == [("A dog", "Ein Hund")]


def test_tmx_inline_codes_and_missing_language(write):
    marked = "a <bpt>&lt;b></bpt>bo<ept>&lt;/b></ept><hi>ld</hi><ph>&lt;br/></ph>word<!-- c -->."
    path = write("memory.tmx", format_tmx([{"en": marked, "de": "b"}, {"en": "alone"}]))
    assert read_files(path) == [("a bold word.", "b"), ("", "")]


def test_tmx_matches_script(write):
    units = [{"en": "book", "zh-TW": "書", "zh-Hans": "书"}, {"en": "horse", "zh-Hant": "馬"}]
    assert read_files(write("memory.tmx", format_tmx(units)), langs=("en", "zh_CN")) == [
        ("book", "书"),
        ("", ""),
    ]


def test_entity_expansion_is_limited(write):
    entities = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(10))
    doctype = f'<!DOCTYPE tmx [<!ENTITY e0 "boom">{entities}]>'
    path = write("bomb.tmx", format_tmx([{"en": "&e10;", "de": "b"}], doctype))
    # tracemalloc does not see libxml2, so a process of its own is held to 5 seconds and 1 GB.
    command = [sys.executable, "-m", "fairseq_ext", "prepare", "-s", "en", "-t", "de"]
    command += ["--train", path, "--destdir", path.with_name("data")]
    limits = "ulimit -t 5; ulimit -d 1000000; OPENBLAS_NUM_THREADS=1"
    process = subprocess.run(["sh", "-c", f'{limits} "$@"', "sh", *command], capture_output=True)
    assert process.returncode == 1 and b"amplification" in process.stderr


@pytest.mark.parametrize("start", ["en,de\na,", '{"en": "a", "de": "b"}\n{"en": "'])
def test_long_row_is_rejected_in_bounded_memory(write, start):
    path = write("pairs", gzip.compress(start.encode()) + gzip.compress(b"a" * 10**6) * 100)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="line 2: longer than the limit"):
            read_files(path)
        assert tracemalloc.get_traced_memory()[1] < 2 * 10**7
    finally:
        tracemalloc.stop()


def test_external_entity_is_rejected(write):
    doctype = f'<!DOCTYPE tmx [<!ENTITY e SYSTEM "{write("other.txt", "private")}">]>'
    with pytest.raises(UserError, match="not readable XML"):
        read_files(write("memory.tmx", format_tmx([{"en": "&e;", "de": "b"}], doctype)))


def test_unequal_line_counts_are_rejected(write):
    with pytest.raises(UserError, match=r"a\.en has 2 lines but .*a\.de has 4"):
        read_files(write("a.en", "a\nb\n"), write("a.de", "a\nb\n\nd\n"))


def test_trailing_blank_lines_are_ignored(write):
    assert read_files(write("a.en", "a"), write("a.de", "b\n\n\n")) == [("a", "b")]


def test_prefix_matches_compression_and_equivalent_codes(write, tmp_path):
    files = write("a.eng.txt", "a"), write("a.de.gz", b"")
    assert find_corpora([str(tmp_path / "a")], ("en", "de")) == [Corpus(files)]
    with pytest.raises(UserError, match=r"a\.fr"):
        find_corpora([str(tmp_path / "a")], ("en", "fr"))
    with pytest.raises(UserError, match="holds one language; give the prefix"):
        find_corpora([str(files[1])], ("en", "de"))


@pytest.mark.parametrize("name", ["train.{}.txt", "{}.txt", "train_{}.txt.gz", "de-en.{}"])
def test_file_order_from_language_names(write, name):
    german, english = (write(name.format(lang), gzip.compress(b"a")) for lang in ("de", "en"))
    assert find_corpora([str(german), str(english)], ("en", "de")) == [Corpus((english, german))]


def test_direction_in_names_keeps_file_order(write):
    paths = write("en-de.txt", "a"), write("de-en.txt", "b")
    assert find_corpora(list(map(str, paths)), ("en", "de")) == [Corpus(paths)]


def test_two_paths_are_aligned_unless_tables(write):
    english, german = write("a.en", "a"), write("a.de", "b")
    assert find_corpora([str(german), str(english)], ("en", "de")) == [Corpus((english, german))]
    tables = [write(name, format_tsv(PAIRS)) for name in ("one.txt", "two.txt")]
    assert find_corpora(list(map(str, tables)), ("en", "de")) == [Corpus((t,)) for t in tables]


@pytest.mark.parametrize(
    ("name", "langs", "first"),
    [
        ("tatoeba/cmn.txt.gz", ("zh", "en"), ("嗨。", "Hi.")),
        ("tatoeba/cmn.txt.gz", ("en", "zh-CN"), ("Hi.", "嗨。")),
        ("tatoeba/fra.txt.gz", ("fr", "en"), ("Va !", "Go.")),
        ("tatoeba/fra.txt.gz", ("eng", "fra"), ("Go.", "Va !")),
    ],
)
def test_tatoeba_needs_no_flag_in_either_direction(shared, name, langs, first):
    assert next(read_pairs(Corpus((shared / "data" / name,)), ReaderOptions(*langs))) == first


def test_real_translation_memories_are_read(shared):
    formats = shared / "data/formats"
    assert len(read_files(formats / "tico19.en-zh.tmx.gz", langs=("zh", "en"))) == 3071
    marked = read_files(formats / "ImportTest2A.tmx", langs=("en", "fr"))
    assert marked[0][0] == "The big black cat sleeps."
    regions = read_files(formats / "ImportTest1J_many.tmx", langs=("en-US", "en_GB"))
    assert [bool(target) for _, target in regions] == [True, True, False]
