"""Write the data and checkpoints of a new format version: `python -m tests.stored.make v2`.

What an earlier version wrote is never made again: every later release has to open it as it is.
The task is to translate digits' English names into German ones.
"""

import json
import random
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from fairseq_cli import train

from fairseq_ext import Translator
from fairseq_ext.cli.main import main

ENGLISH = ["one", "two", "three", "four", "five", "six"]
GERMAN = ["eins", "zwei", "drei", "vier", "fünf", "sechs"]

EMBEDDINGS = "--encoder-embed-dim=16 --decoder-embed-dim=16 --share-all-embeddings"
TRANSFORMER = (
    f"--arch=transformer {EMBEDDINGS} --encoder-layers=1 --decoder-layers=1 "
    "--encoder-ffn-embed-dim=32 --encoder-attention-heads=2 --decoder-attention-heads=2 "
    "--encoder-normalize-before --decoder-normalize-before"
)
RECURRENT = (
    f"{EMBEDDINGS} --encoder-hidden-size=16 --decoder-hidden-size=16 --no-save-optimizer-state"
)
DATA_DIRECTORIES = {
    "plain": [],
    "words": ["--unit=word"],
    "factored": ["--factors=case,subword,semantic,parity"],
}
MODELS = {
    "transformer": ("plain", TRANSFORMER),
    "factored_transformer": ("factored", f"{TRANSFORMER} --no-save-optimizer-state"),
    **{
        name: ("words", f"--arch={name} {RECURRENT}")
        for name in ("gru_attention", "lstm_seq2seq", "lstm_attention", "lstm_reconstructor")
    },
}
TRAINING = (
    "--optimizer=adam --lr=0.02 --lr-scheduler=inverse_sqrt --warmup-updates=60 --dropout=0 "
    "--clip-norm=1 --batch-size=50 --no-epoch-checkpoints --validate-interval=50 --save-interval=50"
)


def write_corpus(directory):
    rng = random.Random(0)
    rows = {tuple(rng.choices(range(6), k=rng.randint(1, 4))) for _ in range(900)}
    rows = rng.sample(sorted(rows), len(rows))
    for split, part in {"valid": rows[:8], "test": rows[8:20], "train": rows[20:]}.items():
        columns = {
            "en": [" ".join(ENGLISH[i] for i in row).capitalize() + "." for row in part],
            "de": [" ".join(GERMAN[i] for i in row).capitalize() + "." for row in part],
            "parity": [" ".join("even" if i % 2 else "odd" for i in row) for row in part],
        }
        for suffix, lines in columns.items():
            (directory / f"{split}.{suffix}").write_text("\n".join(lines) + "\n", encoding="utf-8")


def translate_test_set(directory, checkpoint=None, text_directory=None):
    """Translate the test set in `text_directory`, by default that of `directory`."""

    def read_lines(suffix):
        return ((text_directory or directory) / f"test.{suffix}").read_text("utf-8").splitlines()

    translator = Translator.load(directory, checkpoint)
    tags = {"parity": read_lines("parity")} if translator.data_directory.factors else None
    return translator.translate(read_lines("en"), factors=tags)


def make_fixtures(output_directory):
    splits = [f"--{split}={split}" for split in ("train", "valid", "test")]
    write_corpus(Path())
    for name, extra in DATA_DIRECTORIES.items():
        assert not main(["prepare", "-s=en", "-t=de", *splits, *extra, f"--destdir={name}"])
    expected = {}
    for name, (directory, flags) in MODELS.items():
        sys.argv = [
            "train",
            directory,
            *f"{flags} {TRAINING} --max-epoch=50 --save-dir={name}".split(),
        ]
        train.cli_main()
        shutil.copy(f"{name}/checkpoint_last.pt", output_directory / f"{name}.pt")
        expected[name] = translate_test_set(Path(directory), output_directory / f"{name}.pt")
    assert not main(["export", "factored", "--path=factored_transformer", "--destdir=exported"])
    for directory in (*DATA_DIRECTORIES, "exported"):
        shutil.copytree(directory, output_directory / directory)
    record = json.dumps(expected, ensure_ascii=False, indent=1)
    (output_directory / "translations.json").write_text(record + "\n", encoding="utf-8")


if __name__ == "__main__":
    target = Path(__file__).resolve().parent / sys.argv[1]
    target.mkdir()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        chdir(temporary_directory),
    ):  # so that no path is recorded
        make_fixtures(target)
