import pytest

from fairseq_ext.metrics.tokenizers import select_tokenizer


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        (["zh", "ZH", "zh-CN", "zh_TW", "zho_Hans", "cmn", "yue", "cn"], "zh"),
        (["ja", "jpn_Jpan", "ko-KR", "th", "km", "lo", "my", "bo"], "char"),
        (["en", "de-AT", "mn", "zu", "tgt", "", None], "13a"),
    ],
)
def test_tokenizer_from_language_code(codes, expected):
    assert {select_tokenizer(code) for code in codes} == {expected}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("我们明天去北京。", "zh"),
        ("请在 LibreOffice Writer 中打开这个文档。", "zh"),
        ("明日は東京へ行きます。", "char"),
        ("พรุ่งนี้เราจะไปกรุงเทพ", "char"),
        ("The sign above the door reads 北京.", "13a"),
        ("Маргааш бид явна.", "13a"),
        ("", "13a"),
    ],
)
def test_tokenizer_from_script(line, expected):
    assert select_tokenizer(None, [line]) == select_tokenizer("tgt", [line] * 1000) == expected
