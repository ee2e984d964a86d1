"""Write the stored files of format 2: `python -m tests.stored.make_multilingual`.

They are a multilingual data directory, its checkpoint and exported model, and a data directory
that extends its vocabulary by a new language.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from fairseq_cli import train

from fairseq_ext import Translator
from fairseq_ext.cli.main import main
from tests.stored.make import ENGLISH, TRAINING, TRANSFORMER, write_corpus

STORED_DIRECTORY = Path(__file__).resolve().parent / "v2"
NUMERALS = {
    "es": ["uno", "dos", "tres", "cuatro", "cinco", "seis"],
    "mn": ["нэг", "хоёр", "гурав", "дөрөв", "тав", "зургаа"],
}
TRAINING_FLAGS = (
    f"{TRANSFORMER} {TRAINING} --no-save-optimizer-state --max-epoch=14 --validate-interval=14 "
    "--save-interval=14 --save-dir=run"
)


def write_further_languages(directory):
    for path in directory.glob("*.en"):
        rows = [line.lower().removesuffix(".").split() for line in path.read_text().splitlines()]
        for lang, numerals in NUMERALS.items():
            lines = [" ".join(numerals[ENGLISH.index(word)] for word in row) for row in rows]
            text = "".join(f"{line.capitalize()}.\n" for line in lines)
            path.with_suffix(f".{lang}").write_text(text, encoding="utf-8")


def translate_test_sets(directory, checkpoint, text_directory):
    """Return the translations of the test set of `text_directory`, by target language."""
    sources = (text_directory / "en-de" / "test.en").read_text("utf-8").splitlines()
    translator = Translator.load(directory, checkpoint, target_lang="de")
    return {lang: translator.translate(sources, target_lang=lang) for _, lang in translator.pairs}


def make_fixtures(output_directory):
    write_corpus(Path())
    write_further_languages(Path())
    prepare = ["prepare", "-s=en", *(f"--{split}={split}" for split in ("train", "valid", "test"))]
    assert not main([*prepare, "-t=de,es", "--destdir=multilingual"])
    assert not main([*prepare, "-t=mn", "--vocab-from=multilingual", "--destdir=extended"])
    sys.argv = ["train", "multilingual", *TRAINING_FLAGS.split()]
    train.cli_main()
    assert not main(["export", "multilingual", "--path=run", "--destdir=exported"])
    checkpoint = shutil.copy("run/checkpoint_last.pt", output_directory / "multilingual.pt")
    for directory in "multilingual", "extended", "exported":
        shutil.copytree(directory, output_directory / directory)
    expected = translate_test_sets(Path("multilingual"), checkpoint, Path("multilingual"))
    record = json.dumps(expected, ensure_ascii=False, indent=1)
    (output_directory / "translations.json").write_text(record + "\n", encoding="utf-8")


if __name__ == "__main__":
    STORED_DIRECTORY.mkdir()
    # Relative paths keep the location of the temporary directory out of the files.
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        make_fixtures(STORED_DIRECTORY)
