"""XLIFF, gettext, workbooks, Parquet, archives, and the markup of WMT and IWSLT."""

import gzip
import io
import zipfile
from xml.sax.saxutils import escape

import pytest

from fairseq_ext.corpus.readers import binary_files, files
from fairseq_ext.errors import UserError
from tests.corpus.test_corpus_check import PAIRS as PLAIN_PAIRS
from tests.corpus.test_corpus_check import read_corpora

PAIRS = [("Salt & pepper < sugar", "Salz & Pfeffer < Zucker"), *PLAIN_PAIRS]
SWAPPED = [pair[::-1] for pair in PAIRS]
ENGLISH, GERMAN = map(list, zip(*PAIRS, strict=True))
OFFICE_SCHEMAS = "http://schemas.openxmlformats.org"


def build_zip(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def build_cell(value):
    if isinstance(value, str):
        return f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>'
    return f"<c><v>{value}</v></c>"


def build_workbook(*tables, extra_row=""):
    numbers = range(1, len(tables) + 1)
    relation = f"{OFFICE_SCHEMAS}/officeDocument/2006/relationships"
    sheets = "".join(f'<sheet name="S{n}" sheetId="{n}" r:id="r{n}"/>' for n in numbers)
    links = "".join(
        f'<Relationship Id="r{n}" Type="{relation}/worksheet" Target="worksheets/sheet{n}.xml"/>'
        for n in numbers
    )
    root = f'<Relationship Id="r" Type="{relation}/officeDocument" Target="xl/workbook.xml"/>'
    members = {
        "[Content_Types].xml": "<Types/>",
        "_rels/.rels": f"<Relationships>{root}</Relationships>",
        "xl/workbook.xml": f'<workbook xmlns:r="{relation}"><sheets>{sheets}</sheets></workbook>',
        "xl/_rels/workbook.xml.rels": f"<Relationships>{links}</Relationships>",
    }
    for number, table in zip(numbers, tables, strict=True):
        rows = "".join(f"<row>{''.join(map(build_cell, row))}</row>" for row in table)
        members[f"xl/worksheets/sheet{number}.xml"] = (
            f"<worksheet><sheetData>{rows}{extra_row}</sheetData></worksheet>"
        )
    return build_zip(members)


def build_parquet(records):
    import pyarrow.parquet

    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content)
    return content.getvalue()


def build_units(element, pairs):
    return "".join(
        f"<{element}><source>{escape(source)}</source><target>{escape(target)}</target></{element}>"
        for source, target in pairs
    )


def build_xliff(*files):
    body = "".join(
        f'<file source-language="{source}" target-language="{target}"><body>{units}</body></file>'
        for source, target, units in files
    )
    return f'<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2">{body}</xliff>'


def build_catalog(pairs, header="Language: de\\n"):
    entries = (
        f'#: app.c\nmsgid "{key}"\nmsgstr "{text}"\n' for key, text in [("", header), *pairs]
    )
    return "# Translators\n" + "\n".join(entries)


def build_segments(texts, convert=escape):
    return "".join(f'<seg id="{i}">{convert(text)}</seg>\n' for i, text in enumerate(texts, 1))


def build_wmt_document(sources, targets, langs=("en", "de")):
    return (
        f'<doc><src lang="{langs[0]}"><p>{build_segments(sources)}</p></src>'
        f'<hyp lang="{langs[1]}"><p>{build_segments("x" * len(sources))}</p></hyp>'
        f'<ref lang="{langs[1]}"><p>{build_segments(targets)}</p></ref></doc>'
    )


BUILDERS = {
    "xliff 1": lambda: build_xliff(
        ("en-US", "de", build_units("trans-unit", PAIRS[:3])),
        ("de", "en", build_units("trans-unit", SWAPPED[3:])),
    ),
    "xliff 2": lambda: (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de">'
        f"<file><unit>{build_units('segment', PAIRS)}</unit></file></xliff>"
    ),
    "gettext": lambda: build_catalog(PAIRS),
    "gettext without a language": lambda: build_catalog(PAIRS, header="MIME-Version: 1.0\\n"),
    "gettext in latin-1": lambda: build_catalog(
        PAIRS, header="Content-Type: text/plain; charset=ISO-8859-1\\n"
    ).encode("latin-1"),
    "wmt": lambda: (
        f"<dataset>{build_wmt_document(ENGLISH[:3], GERMAN[:3])}"
        f"{build_wmt_document(['Yes.'], ['Oui.'], ('en', 'fr'))}"
        f"{build_wmt_document(GERMAN[3:], ENGLISH[3:], ('de', 'en'))}</dataset>"
    ),
    "xlsx": lambda: build_workbook([(i, *pair) for i, pair in enumerate(SWAPPED)]),
    "xlsx with sheets": lambda: build_workbook(
        [("Author", "Ann")], [("en", "de"), *PAIRS[:3]], [("German", "English"), *SWAPPED[3:]]
    ),
    "parquet": lambda: build_parquet([{"id": 1, "de": de, "en": en} for en, de in PAIRS]),
    "nested parquet": lambda: build_parquet(
        [{"translation": {"de": de, "en": en}} for en, de in PAIRS]
    ),
    "opus": lambda: build_zip(
        {
            "README": "About",
            "Books.de-en.de": "\n".join(GERMAN),
            "Books.de-en.en": "\n".join(ENGLISH),
            "Books.de-en.xml": "<cesAlign/>",
        }
    ),
    "zipped table": lambda: build_zip(
        {"_about.txt": "About", "deu.txt": "\n".join(map("\t".join, PAIRS))}
    ),
}


@pytest.mark.parametrize("file_format", BUILDERS)
def test_format_is_read_by_content_in_either_direction(write, file_format):
    path = write("corpus", BUILDERS[file_format]())
    assert read_corpora(path) == PAIRS
    compressed_path = write("compressed", gzip.compress(path.read_bytes()))
    assert read_corpora(compressed_path, langs=("de", "en")) == SWAPPED


@pytest.mark.parametrize("file_format", ["xliff 1", "gettext", "wmt", "opus", "parquet"])
def test_absent_language_is_rejected(write, file_format):
    with pytest.raises(UserError, match=r"en and it|\*\.it"):
        read_corpora(write("corpus", BUILDERS[file_format]()), langs=("en", "it"))


@pytest.mark.parametrize("file_format", ["xliff 1", "gettext", "xlsx", "parquet", "opus"])
def test_truncated_file_is_rejected(write, file_format):
    path = write("corpus", BUILDERS[file_format]())
    with pytest.raises(UserError, match=r"not (a )?readable|damaged or truncated"):
        read_corpora(write("truncated", path.read_bytes()[:-30]))


@pytest.mark.parametrize(
    ("template", "convert"),
    [
        ('<refset setid="a">\n<DOC docid="b">\n<p>\n{}</p>\n</DOC>\n</refset>', str),
        ('<?xml version="1.0"?>\n<mteval><srcset><doc><title>T</title>{}</doc></srcset>', escape),
    ],
    ids=["wmt", "iwslt"],
)
def test_segment_files_are_aligned_by_name_and_keep_blank_segments(write, template, convert):
    german, english = (
        write(f"dev.de-en.{lang}.xml", template.format(build_segments(["", *texts], convert)))
        for lang, texts in (("de", GERMAN), ("en", ENGLISH))
    )
    expected = [("", ""), *PAIRS]
    assert read_corpora(german, english) == expected
    assert read_corpora(german.with_name("dev.de-en")) == expected
    assert read_corpora(english) == [(source, "") for source, _ in expected]


def test_iwslt_training_text_loses_its_metadata_lines(write_aligned):
    metadata = [("<url>talk</url>",) * 2, ("<title>Rain</title>", "<title>Regen</title>")]
    assert read_corpora(write_aligned("train.tags.de-en", [*metadata, *PAIRS])) == PAIRS


def test_placeholder_tokens_are_not_iwslt_metadata(write_aligned):
    pairs = [("<url> is down", "<url> ist offline"), *PAIRS]
    assert read_corpora(write_aligned("posts", pairs)) == pairs


def test_wmt_segments_are_paired_by_id(write):
    document = build_wmt_document(ENGLISH, GERMAN).replace(f'<seg id="2">{GERMAN[1]}</seg>', "")
    expected = [PAIRS[0], (ENGLISH[1], ""), *PAIRS[2:]]
    assert read_corpora(write("test.xml", f"<dataset>{document}</dataset>")) == expected


@pytest.mark.parametrize("opening", ["1\n00:00:01,000 --> 00:00:02,000", "WEBVTT\n"])
def test_subtitles_are_rejected_as_such(write, opening):
    paths = write("a.en.srt", [opening, "Hello."]), write("a.de.srt", [opening, "Hallo.", "Du."])
    with pytest.raises(UserError, match="holds subtitles"):
        read_corpora(*paths)


def test_xliff_drops_inline_codes_and_unfinished_targets(write):
    units = (
        '<trans-unit><source>A <g>big</g><x ctype="lb"/>dog<ph>&lt;/b></ph></source>'
        "<target>Ein Hund</target><alt-trans><target>Falsch</target></alt-trans></trans-unit>"
        '<trans-unit><source>Open</source><target state="new">Open</target></trans-unit>'
        '<group translate="no"><trans-unit><source>x</source><target>x</target></trans-unit>'
        "</group>"
    )
    expected = [("A big dog", "Ein Hund"), ("Open", ""), ("", "")]
    assert read_corpora(write("app.xlf", build_xliff(("en", "de", units)))) == expected


def test_gettext_plurals_follow_the_header_and_fuzzy_entries_are_blank(write):
    header = "Language: ru\\nPlural-Forms: nplurals=3; plural=n==1 ? 0 : n<5 ? 1 : 2;\\n"
    entries = (
        '\nmsgid "a day"\nmsgid_plural "days"\n'
        'msgstr[0] "день"\nmsgstr[1] "дня"\nmsgstr[2] "дней"\n'
        '\n#, fuzzy\nmsgid "night"\nmsgstr "нож"\n'
        '\n#~ msgid "old"\n#~ msgstr "старый"\n'
    )
    path = write("ru.po", build_catalog([], header) + entries)
    expected = [("a day", "день"), ("days", "дней"), ("night", "")]
    assert read_corpora(path, langs=("en", "ru")) == expected


@pytest.mark.parametrize("tag", ["de-DE-1996", "de-1901", "de-x-formal", "de_DE@euro"])
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("&amp;nbsp;", "Ann Lee"),
        ("&amp;#160;", "Ann Lee"),
        ("&lt;/p>", "Ann Lee"),
        ("&amp;amp;", "Ann&Lee"),
        ("&lt;b>", "AnnLee"),
    ],
)
def test_tmx_variant_tags_match_and_codes_keep_their_spaces(write, tag, code, expected):
    variants = (
        f'<tuv xml:lang="en"><seg>Ann<ph>{code}</ph>Lee</seg></tuv>'
        f'<tuv xml:lang="{tag}"><seg>Anna</seg></tuv>'
    )
    path = write("memory.tmx", f"<tmx><body><tu>{variants}</tu></body></tmx>")
    assert read_corpora(path) == [(expected, "Anna")]


def test_workbook_numbers_are_written_as_shown(write):
    path = write("book.xlsx", build_workbook([("en", "de"), (1984, 1984), (2.5, "2,5")]))
    assert read_corpora(path) == [("1984", "1984"), ("2.5", "2,5")]


def test_workbook_with_unnamed_sheets_is_rejected(write):
    with pytest.raises(UserError, match="has 2 sheets, and none with columns named en and de"):
        read_corpora(write("book.xlsx", build_workbook(PAIRS, [("Author", "Ann")])))


@pytest.mark.parametrize("file_format", ["xlsx", "gettext"])
def test_formats_parsed_whole_have_a_size_limit(write, monkeypatch, file_format):
    monkeypatch.setattr(binary_files, "MAX_WORKBOOK_BYTES", 100)
    monkeypatch.setattr(files, "MAX_DOCUMENT_CHARACTERS", 100)
    with pytest.raises(UserError, match="over the limit of 100"):
        read_corpora(write("corpus", BUILDERS[file_format]()))
