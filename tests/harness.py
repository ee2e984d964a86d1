"""A toy corpus, and fairseq's commands as real processes that start at once by forking."""

import importlib
import logging
import os
import random
import signal
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from fairseq.data import Dictionary, indexed_dataset
from fairseq.trainer import Trainer

import fairseq_ext.cli.main
import fairseq_ext.plugin
from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.config.command import LOG_FORMAT
from fairseq_ext.patches.patching import unpatched, wrap

WORDS = [f"w{number}" for number in range(12)]

MODEL = {
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_embed_dim": 16,
    "encoder_ffn_embed_dim": 16,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
FLAGS = [
    *(f"--{key.replace('_', '-')}={value}" for key, value in MODEL.items()),
    *["--arch=transformer", "--optimizer=adam", "--lr=0.01", "--batch-size=8", "--num-workers=0"],
]


def write_data_directory(directory, words=WORDS):
    """Write fairseq-preprocess's output for sentence reversal: 5.5 training batches of 8."""
    directory.mkdir()
    dictionary = Dictionary()
    for word in words:
        dictionary.add_symbol(word)
    rng = random.Random(0)
    for split, count in ("train", 44), ("valid", 11), ("test", 19):
        sentences = [rng.choices(WORDS, k=rng.randint(2, 4)) for _ in range(count)]
        for lang, step in ("xx", 1), ("yy", -1):
            dictionary.save(str(directory / f"dict.{lang}.txt"))
            prefix = directory / f"{split}.xx-yy.{lang}"
            builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(dictionary))
            for sentence in sentences:
                builder.add_item(dictionary.encode_line(" ".join(sentence[::step])))
            builder.finalize(f"{prefix}.idx")
    return directory


def send_signal_after(update, number):
    """Return a `before` that sends signal `number` to the process group after `update`."""

    def step(original, trainer, *args):
        result = original(trainer, *args)
        if trainer.get_num_updates() == update:
            if not (sender := os.fork()):  # From another process, as from a terminal.
                os.killpg(0, number)
                os._exit(0)
            os.waitpid(sender, 0)
        return result

    return lambda: wrap(Trainer, "train_step", step)


def read_update_count(path):
    return read_checkpoint(path)["optimizer_history"][-1]["num_updates"]


def measure_weight_distance(first, second):
    """Return the largest difference between two checkpoints' weights."""
    first, second = read_checkpoint(first)["model"], read_checkpoint(second)["model"]
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def run_fairseq_ext():
    sys.exit(fairseq_ext.cli.main.main())


@dataclass
class Process:
    pid: int
    log: Path
    status: int | None = None

    def wait(self):
        if self.status is None:
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self

    @property
    def output(self):
        return self.log.read_text()

    def assert_success(self):
        assert self.wait().status == 0, self.output
        return self

    def get_error_line(self):
        """Return the one-line message of a user error."""
        assert self.wait().status in (1, 2), self.output
        assert "Traceback" not in self.output, self.output
        last = self.output.splitlines()[-1]
        assert ": error: " in last, self.output
        return last


class CommandRunner:
    def __init__(self, directory):
        self.directory = directory
        self.started = []

    def start(self, command, *args, without=(), before=None, cwd=None):
        """Fork `command` without the patches in `without`, and call `before()` in it first."""
        if command == "torchrun":
            main = importlib.import_module("torch.distributed.run").main
        elif command == "ext":
            main = run_fairseq_ext
        else:
            main = importlib.import_module(f"fairseq_cli.{command.replace('-', '_')}").cli_main
        log = self.directory / f"{len(self.started)}.log"
        log.touch()
        if pid := os.fork():
            self.started.append(Process(pid, log))
            return self.started[-1]
        status = 1
        try:
            os.setsid()
            signal.alarm(120)  # A hang must fail, not wait.
            os.chdir(cwd or self.directory)
            sys.stdout = sys.stderr = log.open("a", buffering=1)
            os.dup2(sys.stdout.fileno(), 1)
            os.dup2(sys.stdout.fileno(), 2)
            sys.argv = [f"fairseq-{command}", *map(str, args)]
            sys.excepthook = sys.__excepthook__
            logging.basicConfig(format=LOG_FORMAT, level=logging.INFO, force=True)
            fairseq_ext.plugin.install_hooks()
            with unpatched(*without) if without else nullcontext():
                if before:
                    before()
                main()
            status = 0
        except SystemExit as stop:
            status = stop.code or 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)

    def __call__(self, *args, **options):
        return self.start(*args, **options).wait()
