import pytest

from fairseq_ext.corpus.readers.word_lists import read_word_list
from fairseq_ext.errors import UserError


@pytest.mark.parametrize(
    "content",
    [
        "gut\tPositive\n\nmies\tnegative\nnicht gut\tnegative",
        "Gut   2\nnicht gut -1\nmies -2\n",
        'Word,Score\r\n"gut",0.5\r\nmies, -2\r\n',
        "gut;0,5\nmies;-0,25\n",
        "gut\t1.5e-03\nmies\t−２\n",
        "0.5\tgut\n-2\tmies\n",
        "Wort,Wert\ngut,1\nmies,-1\n",
        "My list\n\nid,score,word,remarks\n1,0.5,gut,checked\n2,-2,mies,\n",
        "sep=;\nTerm;Valence;\ngut;1;\n;;\nmies;-1;\n",
    ],
)
def test_word_list_formats(write, content):
    actual = read_word_list(write("list", content), "utf-8", "sentiment")
    assert actual == {"gut": "positive", "mies": "negative"}


def test_factor_header_and_tag_case(write):
    path = write("list", "note,Domain,word\n,Law,writ\n,LAW,term\nrare,7,tort\n")
    assert read_word_list(path, "utf-8", "domain") == {"writ": "Law", "term": "Law", "tort": "7"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "among 0 columns"),
        ("abandon\tanger\t0\nabandon\tfear\t1\n", "among 3 columns"),
        ("gut,1\nmies\nfein,2\n", "line 2: expected one word and its tag"),
        ("gut,1\nmies,-0,5\nfein,2\n", "line 2: expected one word and its tag"),
        ("gut,1\nmies,(0.5)\n", r"line 2: '\(0.5\)' is not a score"),
        ("gut,1\nmies,-1\nfein,NaN\n", "line 3: 'NaN' is not a score"),
        ("gut,8.1\nmies,2.3\n", "none is below 0"),
        ("sehr gut,1\nnicht gut,-1\n", "no line of just one word"),
    ],
)
def test_invalid_word_list_is_rejected(write, content, cause):
    with pytest.raises(UserError, match=cause):
        read_word_list(write("list", content), "utf-8", "sentiment")
