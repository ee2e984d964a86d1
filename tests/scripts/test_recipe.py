"""scripts/recipe.sh, through a recipe that needs no model."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sacrebleu

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
LINES = [f"the number {n} is not as large as the number {n + 1}" for n in range(30)]

HEADER = """
source "$LIBRARY"
option keep-words N 9 7 "words to keep"
option cuts short,long short,long short "systems"
option text FILE "" "" "references"
option label TEXT "" "" "free text"
start "A toy." "$@"
"""


@pytest.fixture
def run_recipe(tmp_path):
    (tmp_path / "my text").write_text("\n".join(LINES))

    def run(body, *args, launch=subprocess.run):
        (tmp_path / "toy.sh").write_text(HEADER + body)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = os.environ | {"LIBRARY": str(SCRIPTS / "recipe.sh"), "PATH": path}
        command = ["bash", "toy.sh", *args]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return launch(command, cwd=tmp_path, env=env, text=True, **pipes)

    return run


def test_results_entries(run_recipe, tmp_path):
    body = """
        save ref first 20 "$text"
        save short/out cut -d' ' -f1-"$keep_words" ref
        system short short/out words="$keep_words" how=cut
        save twice/out sed p ref
        system twice twice/out --uses ref
        system same twice/out --against twice
        results --ref ref --target-lang en
    """
    process = run_recipe(body, "--quick", "--text", "my text", "--out", "a b", "common.bf16=true")
    assert process.returncode == 0, process.stderr
    short, twice, same = json.loads((tmp_path / "a b/results.json").read_text())
    cut = [" ".join(line.split()[:7]) for line in LINES[:20]]
    expected = sacrebleu.corpus_bleu(cut, [LINES[:20]]).score
    assert short["scores"]["bleu"] == pytest.approx(expected, abs=1e-3)
    assert short["settings"] == {"words": 7, "how": "cut", "common.bf16": True}
    assert (short["baseline"], short["p_values"]) == (None, {})
    assert twice["baseline"] == "short" and twice["p_values"]["bleu"] < 0.01
    assert twice["scores"]["pwb"] == 100
    assert list(twice["time"]["steps"]) == ["ref", "twice/out"]
    assert same["baseline"] == "twice" and same["p_values"]["bleu"] == 1
    assert f"{expected:.2f}" in process.stdout


def test_rerun_skips_finished_steps_and_save_is_atomic(run_recipe, tmp_path):
    body = """
        log_call() { echo "$1" >>ran; }
        failing() { log_call second; echo partial; test -e ../repaired; echo complete; }
        step first log_call first
        save second failing
        step third log_call third
    """
    assert run_recipe(body, "--out", "out").returncode == 1
    assert not (tmp_path / "out/second").exists()
    (tmp_path / "repaired").touch()
    for _ in range(2):
        assert run_recipe(body, "--out=out").returncode == 0
    assert (tmp_path / "out/ran").read_text().split() == ["first", "second", "second", "third"]
    assert (tmp_path / "out/second").read_text() == "partial\ncomplete\n"
    assert len((tmp_path / "out/steps/second.time").read_text().splitlines()) == 2


# Steps synchronize through files, so that no test depends on their speed.
HELPERS = """
    log_call() { echo "$1" >>ran; }
    wait_for_file() { for _ in {1..200}; do [[ ! -e $1 ]] || return 0; sleep 0.05; done; return 9; }
"""


def start_process_group(command, **options):
    """Start `command` in a new process group, with SIGINT enabled even if pytest ignores it."""

    def restore_sigint():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    return subprocess.Popen(command, start_new_session=True, preexec_fn=restore_sigint, **options)


def test_concurrent_jobs_divide_threads(run_recipe, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    body = """
        synchronize() { touch "$1.began"; wait_for_file "$2.began"; sleep 0.2; touch "$1.ended"; }
        third() { [[ -e a.ended || -e b.ended ]]; echo "$OMP_NUM_THREADS"; }
        meanwhile step a synchronize a b
        meanwhile step b synchronize b a
        meanwhile save c third
        await
        save d echo "$(<c) ${OMP_NUM_THREADS-all}"
    """
    process = run_recipe(HELPERS + body, "--out", "out", "--jobs", "2")
    assert process.returncode == 0, process.stderr
    half = max(len(os.sched_getaffinity(0)) // 2, 1)
    assert (tmp_path / "out/d").read_text() == f"{half} all\n"


@pytest.mark.parametrize("prefix", ["meanwhile", ""], ids=["background", "foreground"])
def test_failure_waits_for_running_jobs(run_recipe, tmp_path, prefix):
    body = f"""
        slow() {{ wait_for_file failed; sleep 0.5; log_call slow; }}
        failing() {{ touch failed; test -e ../repaired || return 3; log_call failing; }}
        meanwhile step slow slow
        {prefix} step failing failing
        meanwhile step later log_call later
        await
    """
    with run_recipe(
        HELPERS + body, "--out", "out", "--jobs", "2", launch=start_process_group
    ) as process:
        assert process.wait() == 3
        assert (tmp_path / "out/ran").read_text().split() == ["slow"]
    (tmp_path / "repaired").touch()
    assert run_recipe(HELPERS + body, "--out", "out").returncode == 0
    assert (tmp_path / "out/ran").read_text().split() == ["slow", "failing", "later"]


TRAINER = """
import os, signal, sys, time
if not os.path.exists("../resumed"):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    os.write(1, b"ready\\n")
    number = signal.sigwait([signal.SIGINT, signal.SIGTERM])
    time.sleep(0.3)
    with open("ran", "a") as file:
        file.write("saved\\n")
    sys.exit(128 + number)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("jobs", "next_line"), [(1, ""), (2, ""), (2, "meanwhile step c log_call c")]
)
def test_signal_lets_jobs_save_and_resume(run_recipe, tmp_path, signal_number, jobs, next_line):
    (tmp_path / "trainer.py").write_text(TRAINER)
    body = f"""
        run_job() {{ step "$1/first" log_call first; step "$1/train" python ../trainer.py; }}
        meanwhile run_job a
        meanwhile run_job b
        {next_line}
        await
    """
    with run_recipe(
        HELPERS + body, "--out", "out", f"--jobs={jobs}", launch=start_process_group
    ) as process:
        assert [process.stdout.readline() for _ in range(jobs)] == ["ready\n"] * jobs
        os.killpg(process.pid, signal_number)
        assert process.wait() in (128 + signal_number, -signal_number)
        assert (tmp_path / "out/ran").read_text().split() == ["first"] * jobs + ["saved"] * jobs
    (tmp_path / "resumed").touch()
    assert run_recipe(HELPERS + body, "--out", "out", "--jobs", "2").returncode == 0
    assert (tmp_path / "out/ran").read_text().count("first") == 2
    assert len((tmp_path / "out/steps/a/train.time").read_text().splitlines()) == 2


def test_signal_to_shell_stops_after_step(run_recipe, tmp_path):
    body = """
        kill_shell() { kill $$; log_call first; }
        step first kill_shell
        step second log_call second
    """
    assert run_recipe(HELPERS + body, "--out", "out").returncode == 128 + signal.SIGTERM
    assert (tmp_path / "out/ran").read_text().split() == ["first"]
    assert run_recipe(HELPERS + body, "--out", "out").returncode == 0
    assert (tmp_path / "out/ran").read_text().split() == ["first", "second"]


@pytest.mark.parametrize("change", [["--quick"], ["--keep-words", "3"], ["model.dropout=0.1"]])
def test_rerun_rejects_changed_options(run_recipe, change):
    assert run_recipe("", "--out", "out").returncode == 0
    assert "contains a run with other options" in run_recipe("", "--out", "out", *change).stderr
    assert run_recipe("", "--out", "out", "--keep-words", "9").returncode == 0


def test_rerun_rejects_changed_data(run_recipe, tmp_path):
    directory = tmp_path / "corpora/tatoeba"
    directory.mkdir(parents=True)
    for content, status in ("one", 0), ("two", 1):
        (directory / "cmn.txt.gz").write_text(content)
        process = run_recipe("corpus tatoeba/cmn", "--data", "corpora")
        assert process.returncode == status
    assert "other files in tatoeba/cmn" in process.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--keep"], "unknown option --keep"),
        (["--keep-words", "--quick"], "needs a value"),
        (["--keep-words", "5,000"], "takes a non-negative integer"),
        (["--cuts", "short,lung"], "not lung"),
        (["--data", "nowhere"], "is not a directory"),
        (["--out", "."], "contains other files"),
        (["--text", "nowhere"], "is not a file"),
        (["--jobs", "0"], "from 1 to 9999"),
        (["stray"], "unknown argument stray"),
        (["task.data=x"], "set by the recipe"),
    ],
)
def test_usage_error_is_one_line_and_writes_nothing(run_recipe, tmp_path, args, message):
    process = run_recipe("", *args)
    assert process.returncode == 1 and message in process.stderr and process.stderr.count("\n") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my text", "toy.sh"]


def test_corpus_without_download_names_its_files(run_recipe):
    process = run_recipe("corpus topical-chat")
    assert (
        process.returncode == 1 and "train.post.gz" in process.stderr and "--data" in process.stderr
    )


def test_second_run_is_locked_out(run_recipe):
    process = run_recipe('cd ..; bash toy.sh --out "$out"', "--out", "out")
    assert process.returncode == 1
    assert "another run is using" in process.stderr


def test_help_exits_before_setup(run_recipe, tmp_path):
    process = run_recipe("echo unreachable", "--help")
    assert process.returncode == 0
    assert "  --keep-words N\n      words to keep (default: 9; quick: 7)\n" in process.stdout
    assert "unreachable" not in process.stdout
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("value", ["-inf", "it's $(touch x) `y` \\ *", "a=b\nc", "猫 {x} %s"])
def test_values_reach_shell_verbatim(run_recipe, value):
    body = """printf '%s|' "$label" "${overrides[@]}" """
    for _ in range(2):
        process = run_recipe(body, "--label", value, f"key={value}")
        assert process.stdout == f"{value}|key={value}|", process.stderr


def test_stored_run_resumes(run_recipe, tmp_path):
    """The files under steps/ are those of version 1 of the format."""
    (tmp_path / "link").symlink_to(tmp_path)
    (tmp_path / "tatoeba").mkdir()
    (tmp_path / "tatoeba/cmn.txt.gz").write_text("one")
    steps = tmp_path / "out/steps"
    steps.mkdir(parents=True)
    (steps / "options.txt").write_text(
        "recipe toy\n--quick true\na=1\n--keep-words 7\n--cuts short\n"
        f"--text {tmp_path}/link/my text\n--label \n"
    )
    (steps / "corpus-tatoeba-cmn.txt").write_text("digest fe8d7a873dc48961\n")
    (steps / "first.done").touch()
    body = "corpus tatoeba/cmn; step first echo first; step second echo second"
    process = run_recipe(body, "--quick", "--out=out", "--data=.", "--text=./link/my text", "a=1")
    assert process.stdout == "second\n", process.stderr
