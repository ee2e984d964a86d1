import os
import random
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq_cli import train

from fairseq_ext.cli.main import main
from fairseq_ext.patches import distributed
from fairseq_ext.patches.patching import wrap
from fairseq_ext.training import entry_point
from fairseq_ext.training.trainer import SeededBatches, Trainer
from tests.harness import (
    FLAGS,
    WORDS,
    measure_weight_distance,
    read_update_count,
    send_signal_after,
)

LAST = "checkpoint_last.pt"

# Plain gradient descent shows a wrong scale, which Adam would hide. Dropout is on.
RECIPE = [*FLAGS, "--optimizer=sgd", "--lr=0.1", "--max-epoch=2", "--eval-bleu"]


@pytest.fixture(scope="module")
def factored(tmp_path_factory):
    """56 training pairs with source factors: 7 batches, so the ranks' shares are uneven."""
    directory, rng = tmp_path_factory.mktemp("factored"), random.Random(0)
    sentences = set()
    while len(sentences) < 76:
        sentences.add(" ".join(rng.choices([*WORDS, "Big", "Word"], k=4)))
    lines = sorted(sentences)
    rng.shuffle(lines)
    for split, part in ("train", lines[:56]), ("valid", lines[56:]):
        (directory / f"{split}.en").write_text("\n".join(part) + "\n")
        (directory / f"{split}.de").write_text("\n".join(part).lower() + "\n")
    flags = [f"--{split}={directory / split}" for split in ("train", "valid")]
    flags += ["--source-lang=en", "--target-lang=de", "--unit=word", "--factors=case,subword"]
    assert main(["prepare", *flags, f"--destdir={directory / 'data'}"]) == 0
    return directory / "data"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def two_ranks(command):
    """Start two processes with the environment that torchrun gives them."""

    def run(*arguments, before=(None, None), **options):
        port = find_free_port()

        def join(rank):
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2")
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            if before[rank]:
                before[rank]()

        ranks = [
            command.start("train", *arguments, before=lambda rank=rank: join(rank), **options)
            for rank in range(2)
        ]
        return [rank.wait() for rank in ranks]

    return run


def assert_same_run(first, second):
    assert read_update_count(first / LAST) == read_update_count(second / LAST)
    assert measure_weight_distance(first / LAST, second / LAST) < 1e-5


@pytest.fixture(scope="module")
def accumulated(command, factored, tmp_path_factory):
    directory = tmp_path_factory.mktemp("accumulated")
    command("train", factored, *RECIPE, "--update-freq=2", "--save-dir", directory).assert_success()
    return directory


@pytest.mark.parametrize(
    "criterion",
    [
        "label_smoothed_cross_entropy",
        "decayed_cross_entropy",
        "label_smoothed_cross_entropy_with_rdrop --rdrop-alpha=1",
    ],
)
def test_two_ranks_equal_gradient_accumulation(command, two_ranks, factored, tmp_path, criterion):
    flags = [factored, *RECIPE, "--criterion", *criterion.split(), "--label-smoothing=0.1"]
    flags += ["--save-dir"]
    command("train", *flags, tmp_path / "one", "--update-freq=4").assert_success()
    for rank in two_ranks(*flags, tmp_path / "two", "--update-freq=2"):
        rank.assert_success()
    assert_same_run(tmp_path / "one", tmp_path / "two")


def test_fairseq_miscounts_tokens_with_dummy_batch(command, two_ranks, factored, tmp_path):
    flags = [factored, *RECIPE, "--max-epoch=1", "--disable-validation", "--save-dir"]
    command("train", *flags, tmp_path / "one", "--update-freq=4").assert_success()

    def keep_empty_batches():
        def train_step(trainer, samples):
            return super(Trainer, trainer).train_step(SeededBatches(samples, trainer))

        Trainer.train_step = train_step

    two_ranks(*flags, tmp_path / "two", "--update-freq=2", before=[keep_empty_batches] * 2)
    assert measure_weight_distance(tmp_path / "one" / LAST, tmp_path / "two" / LAST) > 1e-3


def test_torchrun_nodes_restart_lost_worker(command, factored, accumulated, tmp_path):
    def die_once(original, trainer, *args):
        if trainer.get_num_updates() == 5 and trainer.data_parallel_rank and not died.exists():
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return original(trainer, *args)

    died = tmp_path / "died"
    flags = ["--nnodes=2", "--max-restarts=3", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    flags += [f"--rdzv-endpoint=127.0.0.1:{find_free_port()}"]
    flags += ["--start-method=fork", "--run-path", train.__file__]
    flags += [factored, *RECIPE, f"--save-dir={tmp_path}"]
    nodes = [
        command.start("torchrun", *flags, before=lambda: wrap(Trainer, "train_step", die_once))
        for _ in range(2)
    ]
    for node in nodes:
        node.assert_success()
    assert died.exists()
    assert_same_run(tmp_path, accumulated)
    assert read_bleu_scores(tmp_path) == read_bleu_scores(accumulated) != []


def test_new_process_finds_user_dir(factored, accumulated, tmp_path):
    """Every other command here is a fork, with the package imported already."""
    flags = [factored, "--user-dir=fairseq_ext", *RECIPE, "--update-freq=2", "--save-dir=."]
    run = subprocess.run(
        [sys.executable, "-m", "fairseq_cli.train", *flags],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert_same_run(tmp_path, accumulated)


def read_bleu_scores(directory):
    return re.findall(r"\| bleu (\S+)", (directory / "train.log").read_text())


def test_signal_stops_all_ranks_and_run_resumes(two_ranks, factored, accumulated, tmp_path):
    flags = [factored, *RECIPE, "--save-dir", tmp_path]
    ranks = two_ranks(*flags, before=(None, send_signal_after(3, signal.SIGTERM)))
    assert [rank.status for rank in ranks] == [128 + signal.SIGTERM] * 2
    assert read_update_count(tmp_path / LAST) == 3
    ranks = two_ranks(*flags, before=(None, send_signal_after(6, signal.SIGKILL)))
    assert [rank.status for rank in ranks] == [1, -signal.SIGKILL]
    assert read_update_count(tmp_path / LAST) == 4
    for rank in two_ranks(*flags):
        rank.assert_success()
    assert_same_run(tmp_path, accumulated)


def test_prefix_ignores_stale_keys():
    store, seen = torch.distributed.HashStore(), set()
    store.set("request/2", "the token of a dead worker")
    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            (prefix,) = set(
                pool.map(lambda rank: distributed.negotiate_prefix(store, rank, 3), range(3))
            )
            assert prefix not in seen
            seen.add(prefix)


def test_fairseq_trains_each_rank_alone(two_ranks, data):
    flags = [data, *FLAGS, "--max-update=1", "--no-save"]
    for rank in two_ranks(*flags, without=[entry_point.call_main]):
        assert "training on 1 devices" in rank.output


def test_fairseq_cannot_resume_several_ranks(two_ranks, data, trained):
    flags = [data, *FLAGS, "--max-update=7", "--no-save", "--restore-file", trained]
    assert "Weights only" in two_ranks(*flags, without=[distributed.broadcast_object])[1].output


def test_unsummable_outputs_are_gathered_on_cpu(two_ranks, data):
    def disable_summing():
        CrossEntropyCriterion.logging_outputs_can_be_summed = staticmethod(lambda: False)

    flags = [data, *FLAGS, "--max-update=1", "--no-save"]
    for without, status in ([], 0), ([distributed.gather_without_cuda], 1):
        ranks = two_ranks(*flags, before=(disable_summing, disable_summing), without=without)
        assert [rank.status for rank in ranks] == [status] * 2


def test_shards_equal_unsharded_output(command, data, trained, tmp_path):
    flags = [data, "--path", trained, "--batch-size=8", "--max-len-b=6"]
    flags += ["--sampling-heads", "--nbest=2"]

    def translate(*extra):
        command("generate", *flags, "--results-path", tmp_path, *extra).assert_success()
        newest = max(tmp_path.rglob("*.txt"), key=lambda file: file.stat().st_mtime_ns)
        return [line for line in newest.read_text().splitlines() if line.startswith("D-")]

    unsharded = translate()
    shards = [translate("--num-shards=2", f"--shard-id={shard}") for shard in range(2)]
    assert len(unsharded) == 2 * 19
    assert all(shards)
    assert sorted(shards[0] + shards[1]) == sorted(unsharded)
    assert len(list(tmp_path.rglob("*.txt"))) == 3
