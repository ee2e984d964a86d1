"""Escaping of user text in HTML (in a real browser), LaTeX and Markdown."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from fairseq_ext.cli.main import main
from fairseq_ext.report import writer
from tests.report.conftest import write_run

NAME = "_a<img src=x onerror=alert(1)>$&%#{}~^\\input|*b*"
TEXT = "</dd><script>document.title='run'</script> {{ 7 * 7 }} 猫"

# Frames the page, clicks "by time", and leaves what it sees where --dump-dom prints it.
PROBE = """<iframe src="report/report.html" width="360" onload="
const page = this.contentDocument, all = (query) => [...page.querySelectorAll(query)];
const shown = () => all('img').filter((x) => x.offsetWidth && x.naturalWidth).map((x) => x.alt);
const before = shown();
page.querySelector('label[for=by-time]').click();
document.body.textContent = JSON.stringify({
  before, after: shown(), text: page.body.innerText,
  foreign: all('script, [onerror], [href], [src]:not([src^=data])').length,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
})"></iframe>"""
# Leaves the number of hidden pixels of each table.
TABLE_PROBE = """<iframe src="report/report.html" width="1300" onload="
const tables = [...this.contentDocument.querySelectorAll('.scrolls')];
document.body.textContent = JSON.stringify(tables.map((x) => x.scrollWidth - x.clientWidth))
"></iframe>"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    write_run(directory / "runs/A", [3, 2], model="gru_attention", data="words")
    write_run(directory / "runs" / NAME, [4], model="transformer", ended=False, note=TEXT[:-2])
    (directory / "text").write_text(f"{TEXT}\n")
    files = [f"--{flag}={directory / 'text'}" for flag in ("input", "ref")]
    flags = [
        f"--destdir={directory / 'report'}",
        "--figure=valid-loss.svg",
        "--max-len-b=8",
        "--cpu",
    ]
    assert main(["report", str(directory / "runs"), *files, *flags]) == 0
    return directory


def run_probe(directory, probe):
    """Open the HTML `probe` in Chromium, and return the JSON that it leaves in its body."""
    (directory / "probe.html").write_text(probe)
    command = ["chromium", "--headless", "--disable-gpu", "--allow-file-access-from-files"]
    command += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={directory / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command += ["--dump-dom", (directory / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_page_renders_in_browser(directory):
    page_state = run_probe(directory, PROBE)
    assert f"{NAME} (unfinished)" in page_state["text"] and TEXT in page_state["text"]
    assert (page_state["foreign"], page_state["overflow"]) == (0, 0)
    assert (page_state["before"][0], page_state["after"][0]) == (
        "valid loss by update",
        "valid loss by time",
    )
    assert len(page_state["before"]) == len(page_state["after"]) == 3  # with two attention maps


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_latex_tables_compile(directory):
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (directory / "paper.tex").write_text(start + r"\input{report/tables}\end{document}")
    command = ["pdflatex", "-halt-on-error", "-draftmode", "paper"]
    process = subprocess.run(command, cwd=directory, capture_output=True, stdin=subprocess.DEVNULL)
    assert process.returncode == 0, process.stdout


def test_user_text_is_escaped_in_every_file(directory):
    for name in "report.html", "tables.md", "tables.tex":
        text = (directory / "report" / name).read_text()
        assert "onerror" in text and not re.search(r"(?<!\\)<(script|img src=x)", text)
    assert "<!-- _a&lt;img" in (directory / "report/valid-loss.svg").read_text()  # in the legend


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_wide_tables_fit_1300_pixels(tmp_path):
    for index in range(8):
        name = f"model=transformer_with_a_long_name_{index},optimization.lr=0.000{index}"
        options = {f"option_{key}": f"/long/path/{'x' * 70}{index}" for key in "abcdefghi"}
        write_run(tmp_path / "runs" / name, [5, 4], **options)
    flags = [f"--destdir={tmp_path / 'report'}", *(f"--target-loss={x}" for x in range(4, 9))]
    assert main(["report", str(tmp_path / "runs"), *flags]) == 0
    overflows = run_probe(tmp_path, TABLE_PROBE)
    assert len(overflows) > 3 and not any(overflows)  # Some of the three tables are split.


def test_escape_functions():
    assert writer.escape_latex("[a]_5% \\x{y}--\n") == r"{[}a{]}\_5\% \textbackslash{}x\{y\}-{}-?"
    assert (
        writer.escape_markdown("a_b _c_ |[d](http://e) <f>")
        == r"a_b \_c\_ \|\[d\](http\://e) \<f\>"
    )
