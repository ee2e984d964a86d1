"""The commands of the README and the tutorials, run at a small size on the synthetic corpus."""

import gzip
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from markdown_it import MarkdownIt

from tests.importing.published import save_published_model

ROOT = Path(__file__).parents[2]
TUTORIALS = ROOT / "docs" / "tutorials"

# Each regular expression is replaced in the code blocks. WORKSPACE is the working directory.
SUBSTITUTIONS = {
    r"https://raw\.githubusercontent\.com/multi30k/\S+": "file://WORKSPACE/download",
    r"Helsinki-NLP/opus-mt-en-de": "WORKSPACE/marian",
    r"time_budget_minutes=\d+": r"\g<0> optimization.max_update=10",
    r"(max_update(=|: ))600\b": r"\g<1>2",
    r"--tune-generation": "--tune-generation --tune-size 2",
    r"fairseq-ext serve": "fairseq-ext serve --port 0",
}
# These install the package or run the tests.
SKIPPED_COMMANDS = ("source scripts/setup.sh", "scripts/test.sh", "pip install")
FORKED_COMMANDS = ("fairseq-ext", "fairseq-hydra-train", "fairseq-generate")
SPLITS = {"train": ("train", 200), "valid": ("val", 4), "test": ("test_2016_flickr", 4)}
SERVER_TIMEOUT_SECONDS = 90


class PageRunner:
    """Runs the code blocks of a page in the directory `workspace`, and fails at the first error."""

    def __init__(self, command_runner, workspace):
        self.command_runner = command_runner
        self.workspace = workspace

    def run_page(self, path):
        """Run the blocks of `path` in order, and return the output of the forked commands."""
        output = ""
        for token in MarkdownIt().parse(path.read_text()):
            if token.type != "fence":
                continue
            code = token.content
            for pattern, replacement in SUBSTITUTIONS.items():
                code = re.sub(pattern, replacement, code)
            code = code.replace("WORKSPACE", str(self.workspace)).replace("\\\n", "")
            if token.info == "console":
                output += self.run_shell_block("\n".join(re.findall(r"(?m)^\$ (.*)", code)))
            elif token.info == "sh":
                output += self.run_shell_block(code)
            elif file_comment := re.match(r"# (\S+\.(py|yaml))\n", code):
                file = self.workspace / file_comment[1]
                file.parent.mkdir(exist_ok=True)
                file.write_text(code)
            elif token.info == "python":
                subprocess.run([sys.executable, "-c", code], cwd=self.workspace, check=True)
        return output

    def run_shell_block(self, code):
        lines = [line for line in code.splitlines() if not line.startswith(SKIPPED_COMMANDS)]
        if not any(name in line for line in lines for name in FORKED_COMMANDS):
            self.run_bash("\n".join(lines))
            return ""
        return "".join(self.run_command_line(line) for line in lines if line)

    def run_bash(self, script):
        arguments = ["bash", "-e", "-o", "pipefail", "-c", script]
        return subprocess.check_output(arguments, cwd=self.workspace)

    def run_command_line(self, line):
        """Fork a line of the form `[PRODUCER |] COMMAND ARGUMENTS [> FILE]`; return its output."""
        producer, _, consumer = line.rpartition(" | ")
        input_path = self.workspace / "standard-input"
        input_path.write_bytes(self.run_bash(producer))
        name, *arguments = shlex.split(consumer, comments=True)
        assert name in FORKED_COMMANDS, line
        output_path = None
        if arguments[-2] == ">":
            *arguments, _, output_path = arguments

        def redirect_streams():
            sys.stdin = input_path.open()
            os.dup2(sys.stdin.fileno(), 0)
            if output_path:
                sys.stdout = Path(output_path).open("w")  # noqa: SIM115
                os.dup2(sys.stdout.fileno(), 1)

        process = self.command_runner.start(
            name.removeprefix("fairseq-"), *arguments, before=redirect_streams, cwd=self.workspace
        )
        if arguments[0] == "serve":
            assert_serves_page(process)
        else:
            process.assert_success()
        return process.output


def assert_serves_page(process):
    """Request the page at the URL that `process` prints, and then stop it as Ctrl-C does."""
    deadline = time.monotonic() + SERVER_TIMEOUT_SECONDS
    while not (match := re.search(r"Open (http://\S+)", process.output)):
        assert time.monotonic() < deadline and "error" not in process.output, process.output
        time.sleep(0.1)
    with build_opener(ProxyHandler({})).open(match[1], timeout=SERVER_TIMEOUT_SECONDS) as response:
        assert response.status == 200
    os.kill(process.pid, signal.SIGINT)
    assert process.wait().status == 128 + signal.SIGINT, process.output


@pytest.fixture
def workspace(tmp_path):
    """Return a directory whose `download` has the synthetic corpus under Multi30k's file names."""
    script = ROOT / "scripts" / "synthetic_corpus.py"
    subprocess.run([sys.executable, script, tmp_path / "synthetic"], check=True)
    (tmp_path / "download").mkdir()
    for split, (name, line_count) in SPLITS.items():
        for suffix, lang in ("src", "en"), ("tgt", "de"):
            lines = (tmp_path / "synthetic" / f"{split}.{suffix}").read_bytes().splitlines(True)
            text = b"".join(lines[:line_count])
            (tmp_path / "download" / f"{name}.{lang}.gz").write_bytes(gzip.compress(text))
    return tmp_path


def count_lines(path):
    return len(path.read_text().splitlines())


def test_readme_commands_run(command, workspace):
    (workspace / "corpus").mkdir()
    for split, (name, _) in SPLITS.items():
        for lang in "en", "de":
            text = gzip.decompress((workspace / "download" / f"{name}.{lang}.gz").read_bytes())
            (workspace / "corpus" / f"{split}.{lang}").write_bytes(text)
    output = PageRunner(command, workspace).run_page(ROOT / "README.md")
    assert "runs/auto/checkpoint_best.pt" in output
    assert count_lines(workspace / "output.de") == count_lines(workspace / "corpus" / "test.en")


def test_tutorial_commands_run(command, workspace):
    runner = PageRunner(command, workspace)
    output = runner.run_page(TUTORIALS / "own-corpus.md")
    assert "chrF++" in output and "Open http://127.0.0.1" in output
    test_line_count = SPLITS["test"][1]
    assert count_lines(workspace / "output.de") == test_line_count

    save_published_model("marian", workspace / "marian")
    runner.run_page(TUTORIALS / "published-model.md")
    assert count_lines(workspace / "finetuned.de") == test_line_count
    assert (workspace / "hf" / "finetuned" / "model.safetensors").is_file()
    assert "Differences from the baseline" in (workspace / "report/opus/tables.md").read_text()

    runner.run_page(TUTORIALS / "own-idea.md")
    tables = (workspace / "report" / "focal" / "tables.md").read_text()
    assert "gamma=0" in tables and "gamma=2" in tables and "not scored" not in tables
