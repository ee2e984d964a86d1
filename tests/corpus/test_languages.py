import pytest

from fairseq_ext.corpus import languages


@pytest.mark.parametrize(
    ("requested", "actual", "expected"),
    [
        ("de", "DE", 3),
        ("de", "ger", 2),
        ("zh", "cmn", 2),
        ("pt_BR", "pt-br", 2),
        ("zh-Hans", "zh_CN", 1),
        ("zh-CN", "zh-Hant", 0),
        ("en-US", "en-GB", 0),
        ("post", "response", 0),
        ("en", "", 0),
    ],
)
def test_code_match_score(requested, actual, expected):
    assert languages.score_code(requested, actual) == expected


@pytest.mark.parametrize(
    ("code", "expected"), [("mon", "Cyrl"), ("mn-Mong", "Mong"), ("zh_TW", "Hant"), ("post", "")]
)
def test_default_script(code, expected):
    assert languages.get_default_script(code) == expected


def test_names_match_exactly():
    assert languages.is_name("de", "Alemán") and not languages.is_name("de", "Germany")
    assert languages.is_common_language("French") and not languages.is_common_language("dog")
