import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from fairseq_ext.cli.main import main

REFERENCE = "Ein Hund läuft über die Wiese.\nZwei Männer stehen am Herd.\nSie liest ein Buch.\n"
REFERENCE_TWICE = "".join(line * 2 for line in REFERENCE.splitlines(keepends=True))
OUTPUT = "Ein Hund läuft über das Gras.\n\nSie liest gern ein Buch.\n"
TWO_BEST = (
    "Ein Hund läuft über das Gras.\nEin Hund rennt.\n"
    "\nZwei Männer.\n"
    "Sie liest gern ein Buch.\nSie liest.\n"
)
GENERATED = """\
2025-01-01 10:00:00 | INFO | fairseq_cli.generate | loading model(s) from model.pt
S-2\tShe reads a book.
T-2\tSie liest ein Buch.
H-2\t-0.25\t▁Sie ▁liest ▁gern ▁ein ▁Buch .
D-2\t-0.25\tSie liest gern ein Buch.
P-2\t-0.1000 -0.2000
D-2\t-1.5e-05\tSie liest.
D-0\t-0.5\tEin Hund läuft über das Gras.
D-0\t-0.75\tEin Hund rennt.
D-1\t-2.0\t
D-1\t-inf\tZwei Männer.
Generate test with beam=5: BLEU4 = 1.00
"""


@pytest.fixture
def score(tmp_path, monkeypatch, capsys):
    """Run the command on files given as keywords; return what it prints, or its error."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, **files):
        for name, text in ({"ref": REFERENCE, "hyp": OUTPUT} | files).items():
            Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
        status = main(["score", "--ref", "ref", "--resamples", "40", *arguments.split()])
        printed = capsys.readouterr()
        assert bool(status) == bool(printed.err)
        return printed.err or (json.loads(printed.out) if "--json" in arguments else printed.out)

    return run


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.rstrip("\n"),
        lambda text: text + "\n \n",
        lambda text: text.replace("ä", "a\u0308").replace(" ein", "\u2028ein"),
    ],
)
def test_file_variants_give_same_scores(score, save):
    clean = score("hyp --json")
    assert score("hyp --json", hyp=save(OUTPUT)) == clean
    assert score("hyp --json", ref=save(REFERENCE)) == clean


def test_trailing_blank_hypothesis_is_scored(score):
    report = score("hyp --json", hyp=REFERENCE.replace("Sie liest ein Buch.", ""))
    assert report["sentences"] == 3
    assert report["systems"][0]["recall"] == pytest.approx(100 * 13 / 18)


def test_generate_output_is_sorted_by_source(score):
    assert score("hyp --json", hyp=GENERATED) == score("hyp --json")
    assert score("hyp --json --nbest 2", hyp=GENERATED) == score(
        "hyp --json --nbest 2", hyp=TWO_BEST
    )


def test_multiple_references(score):
    other = OUTPUT.replace("\n\n", "\nZwei Männer.\n")
    report = score("hyp --ref other --json", hyp=other, other=other)
    assert report["systems"][0]["ter"] == 0
    assert report["signatures"]["bleu"].startswith("nrefs:2|")


def test_deq_requires_explicit_baseline(score):
    files = {"beam": REFERENCE_TWICE, "hyp": TWO_BEST}
    implied = score("beam hyp --nbest 2 --json", **files)
    named = score("hyp --baseline beam --nbest 2 --json", **files)
    assert implied["baseline"] == named["baseline"] == "beam"
    assert implied["systems"][1] == named["systems"][1] | {"deq": None}
    assert named["systems"][1]["deq"] > 0
    assert list(named["systems"][1]["p_values"]) == ["bleu", "chrf", "ter", "f1", "rfb", "pwb"]


def test_table_shows_scores_and_undefined_deq(score):
    files = {"beam": TWO_BEST, "hyp": REFERENCE_TWICE}
    table = score("hyp --baseline beam --nbest 2", **files)
    report = score("hyp --baseline beam --nbest 2 --json", **files)
    assert f"{report['systems'][0]['chrf']:.2f} ± " in table
    assert all(signature in table for signature in report["signatures"].values())
    assert "p against beam" in table and "no quality is lost" in table
    assert "pwb" not in score("hyp")


@pytest.mark.parametrize(
    ("arguments", "files", "message"),
    [
        ("hyp", {"hyp": "a\nb\n"}, "hyp has 2 lines and ref has 3"),
        ("hyp", {"hyp": "title\n" + OUTPUT}, "hyp has 4 lines and ref has 3"),
        ("hyp", {"hyp": TWO_BEST}, "pass --nbest 2"),
        ("hyp", {"hyp": TWO_BEST, "ref": REFERENCE + "\n"}, "pass --nbest 2"),
        ("hyp --nbest 2", {"hyp": "a\n" * 5}, "--nbest 2 needs 6"),
        ("hyp --ref other", {"other": "a\n"}, "other has 1 lines and ref has 3"),
        ("hyp", {"ref": "\n"}, "ref is empty"),
        ("hyp", {"hyp": GENERATED.replace("D-1", "X-1")}, "no line D-1, for line 2 of ref"),
        ("hyp", {"hyp": GENERATED.replace("D-1", "D-3")}, "has a line D-3"),
        ("hyp --nbest 3", {"hyp": GENERATED}, "has 2 of the 3 D-0 lines"),
        ("hyp", {"hyp": "▁a b\n" * 9, "ref": "ab\n" * 9}, "still split into subwords"),
        ("- --baseline -", {}, "only one file can be standard input"),
        ("hyp --nbest 0", {}, "--nbest must be at least 1"),
        ("hyp --metrics comet", {}, "unknown metric 'comet'"),
        ("missing", {}, "missing"),
    ],
)
def test_user_error_is_one_line(score, arguments, files, message):
    error = score(arguments, **files)
    assert message in error and error.count("\n") == 1


def test_table_is_utf8_in_any_locale(score, monkeypatch):
    expected, stdout = score("hyp"), io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", stdout)
    score("hyp")
    assert stdout.buffer.getvalue().decode() == expected and "±" in expected


def test_standard_input_is_scored_without_importing_torch(score):
    expected = score("hyp --json")["systems"][0]["bleu"]
    program = (
        "import sys; from fairseq_ext.cli.main import main; "
        "main(['score', '--ref', 'ref', '--json']); sys.exit('torch' in sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", program], input=OUTPUT.encode(), capture_output=True, check=True
    )
    assert json.loads(process.stdout)["systems"][0]["bleu"] == expected


def test_advised_encoding_applies_to_one_file(score):
    files = {"ref": REFERENCE.encode("cp1252"), "hyp": REFERENCE}
    flag = score("hyp", **files).split("as in ")[1]
    assert flag == "--encoding ref=windows-1252\n"
    assert score(f"hyp --json {flag}", **files)["systems"][0]["bleu"] == pytest.approx(100)
    assert "hyp is UTF-8 text" in score("hyp --encoding windows-1252", **files)


def test_tab_separated_columns_are_rejected_but_a_stray_tab_is_a_space(score):
    columns = "".join(f"{line}\t{line}!\n" for line in REFERENCE.splitlines())
    assert "ref has tab-separated columns" in score("hyp", ref=columns)
    assert "hyp has tab-separated columns" in score("hyp", hyp=columns)
    expected = score("hyp")
    assert score("hyp", ref=REFERENCE.replace(" ", "\t", 1)) == expected
    assert score("hyp", ref=REFERENCE.replace("\n", "\t\n")) == expected


def test_blank_references_are_skipped_and_counted(score):
    files = {"ref": f"\n{REFERENCE}\n", "hyp": f"Hallo.\n{OUTPUT}Ende.\n"}
    report = score("hyp --json", **files)
    assert report["systems"] == score("hyp --json")["systems"]
    assert (report["sentences"], report["skipped_sentences"]) == (5, 2)
    assert "Skipped 2 of 5 sentences" in score("hyp", **files)
