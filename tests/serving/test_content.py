"""Uploads, the marking of translations, and the service on real models."""

import base64
import gzip
import io
import random
import tempfile

import lxml.html
import pytest
from PIL import Image

from fairseq_ext import Translator
from fairseq_ext.cli.main import main
from fairseq_ext.errors import UserError
from fairseq_ext.serving import rendering, uploads
from fairseq_ext.serving.service import STRATEGIES, Direction, TranslationService
from tests.serving.echo import STORED, EchoTranslator, build_translation

EN_DE = Direction("en", "de")
TEXT = "Café crème.\n\nA dog runs.\n"


@pytest.fixture
def upload_directory(tmp_path, monkeypatch):
    """Check that a test leaves no temporary file."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield tmp_path
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (TEXT.encode(), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "utf-8"),
        (TEXT.encode("utf-16"), "utf-8"),
        (TEXT.encode("cp1252"), "windows-1252"),
        (gzip.compress(TEXT.encode(), mtime=0), "utf-8"),
    ],
    ids=["utf-8", "bom-crlf", "utf-16", "windows-1252", "gzip"],
)
def test_upload_is_decoded_and_deleted(content, encoding, upload_directory):
    assert uploads.read_upload("../a.txt", content, encoding) == ["Café crème.", "", "A dog runs."]


@pytest.mark.parametrize(
    ("content", "encoding", "expected"),
    [
        (TEXT.encode("cp1252"), "utf-8", "a.txt, line 1: not utf-8 text. Save"),
        (TEXT.encode(), "windows-1252", "a.txt is UTF-8 text, which windows-1252 would corrupt"),
        (b"PK\x03\x04word/document.xml", "utf-8", "as plain text"),
        (b" \n\n", "utf-8", "a.txt contains no text"),
        (b"a", "a.txt=hex", "encoding from the list"),
        (b"a\n" + b"a" * 10_001, "utf-8", "line 2: longer than the limit of 10,000"),
        (b"a\n" * 2_500_001, "utf-8", "limit of 5 MB"),
        (gzip.compress(b"\n" * 100_001, mtime=0), "utf-8", "limit of 100,000 lines"),
        (gzip.compress((b"a" * 9999 + b"\n") * 501, mtime=0), "utf-8", "5,000,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "content",
)
def test_invalid_upload_message_has_no_flag_or_path(content, encoding, expected, upload_directory):
    with pytest.raises(UserError, match=expected) as error:
        uploads.read_upload("a.txt", content, encoding)
    assert "--" not in str(error.value) and str(upload_directory) not in str(error.value)


def test_segments_mark_changes_omissions_and_confidence():
    baseline = build_translation("the big dog runs rare")
    segments = rendering.segment_translation(build_translation("the dog rarest rare"), baseline)
    assert [(item.text, list(item.classes)) for item in segments if item.classes] == [
        ("", ["omission"]),
        ("rarest", ["changed", "low-confidence"]),
        ("rare", ["medium-confidence"]),
    ]


def test_segments_concatenate_to_translation():
    rng = random.Random(0)
    for _ in range(200):
        text, baseline = ("".join(rng.choices("ab 猫", k=rng.randrange(12))) for _ in range(2))
        segments = rendering.segment_translation(*map(build_translation, [text, baseline]))
        assert "".join(segment.text for segment in segments) == text


def test_heatmap_has_one_pixel_for_each_weight():
    attention = EchoTranslator().compute_attention("a b c", "x y")
    document = lxml.html.fromstring(rendering.render_attention(attention, "x y"))
    urls = document.xpath("//label/img/@src")
    _, *heads = (Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls)
    assert [image.size for image in heads] == [(3, 2)] * 2
    is_white = [[image.getpixel((x, 1)) == (255, 255, 255) for x in range(3)] for image in heads]
    assert is_white == [[False, True, True], [True, True, False]]


def test_file_result_lists_flagged_lines():
    translations = [
        build_translation("a"),
        build_translation("b", truncated=True),
        build_translation("c", truncated=True, unseen_symbols=["☃"]),
    ]
    html = rendering.render_file_result("notes.txt.gz", ["a", "b", "c"], translations, EN_DE)
    text = " ".join(lxml.html.fromstring(html).text_content().split())
    assert "Download notes.de.txt" in text
    assert "length limit: lines 2, 3." in text and "in training: line 3." in text


@pytest.mark.parametrize(
    ("lang", "expected"),
    [("de", "German (de)"), ("deu_Latn", "German (deu_Latn)"), ("src", "src"), ("a b", "a b")],
)
def test_format_language(lang, expected):
    assert rendering.format_language(lang) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"text": " \n"}, "Type some text"),
        ({"text": "a" * 10_001}, "limit of 10,000 characters"),
        ({"text": "a\n" * 201}, "201 sentences, and the limit is 200"),
        ({"direction": Direction("zh", "de")}, "between these languages"),
        ({"strategy": "other"}, "Choose a strategy"),
        ({"nbest": 11}, "from 1 to 10"),
        ({"nbest": None}, "from 1 to 10"),
    ],
)
def test_invalid_request_is_user_error(overrides, expected):
    request = {"text": "a", "direction": EN_DE, "strategy": "beam", "nbest": 1} | overrides
    with pytest.raises(UserError, match=expected):
        TranslationService(EchoTranslator()).translate_text(**request)


def test_file_batches_keep_every_line_in_order():
    lines = [f"line {index}" if index % 7 else "" for index in range(2000)]
    batches = list(TranslationService(EchoTranslator()).translate_lines(lines, EN_DE, "beam"))
    assert len(batches) > 1
    actual = [translation.text for batch in batches for translation in batch]
    assert actual == [line and f"{line} #de-0" for line in lines]


@pytest.mark.parametrize(
    ("data", "checkpoints", "has_attention", "hidden_strategies"),
    [
        ("plain", ["transformer"], True, set()),
        ("words", ["gru_attention"], False, {"sampling_heads"}),
        ("plain", ["transformer"] * 2, False, set()),
    ],
    ids=["transformer", "rnn", "ensemble"],
)
def test_service_matches_translator_and_hides_missing_features(
    data, checkpoints, has_attention, hidden_strategies
):
    translator = Translator.load(STORED / data, [STORED / f"{name}.pt" for name in checkpoints])
    service = TranslationService(translator)
    assert service.has_attention == has_attention
    assert set(STRATEGIES) - set(service.strategies) == hidden_strategies
    lines = ["The dog runs. The cat sleeps.", "", "A man walks."]
    result = service.translate_text("\n".join(lines), EN_DE, "beam", 3)
    assert result.lines == translator.translate(lines)
    assert len(result.sentences) == 3
    assert (
        "Attention" in rendering.render_text_result(result, service.has_attention)
    ) == has_attention


def test_ctranslate2_export_has_no_attention(tmp_path):
    flags = ["--format=ctranslate2", f"--destdir={tmp_path / 'model'}"]
    assert main(["export", str(STORED / "plain"), f"--path={STORED}/transformer.pt", *flags]) == 0
    translator = Translator.load(tmp_path / "model")
    service = TranslationService(translator)
    assert not service.has_attention and "sampling_heads" not in service.strategies
    result = service.translate_text("The dog runs.", EN_DE, "beam", 2)
    assert result.lines == translator.translate(["The dog runs."])
