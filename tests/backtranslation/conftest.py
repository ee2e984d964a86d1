"""Parallel data, and a stub of the reverse model with predictable output."""

import pytest

import fairseq_ext.plugin  # noqa: F401 (training needs its patches)
from fairseq_ext.backtranslation.options import BacktranslationOptions
from fairseq_ext.backtranslation.pipeline import backtranslate
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.inference.results import Translation
from fairseq_ext.search.options import SearchOptions
from tests.corpus.conftest import load_dataset, pairs, prepare_pairs, write, write_aligned  # noqa: F401


class UppercaseTranslator:
    """Translates `text` as "TEXT 0", "TEXT 1" and so on, unless `overrides` says otherwise.

    An output that ends in an ellipsis is truncated.
    """

    def __init__(self, directory, overrides=None, stop_after=None):
        self.data_directory = DataFolder.open(
            directory.path, directory.target_lang, directory.source_lang
        )
        self.engine = self
        self.inputs = []
        self.overrides = overrides or {}
        self.stop_after = stop_after

    def check_options(self, options):
        pass

    def compute_checksum(self):
        return "weights"

    def translate_lines(self, sentences, options, split_sentences, with_words):
        if len(self.inputs) == self.stop_after:
            raise KeyboardInterrupt
        self.inputs += sentences
        return [
            [self.translate_line(text, rank) for rank in range(options.nbest)] for text in sentences
        ]

    def translate_line(self, text, rank):
        output = self.overrides.get(text, f"{text.upper()} {rank}")
        return Translation(output, text, 0.0, truncated=output.endswith("…"))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def parallel(prepare_pairs, write_aligned, pairs):  # noqa: F811
    held_out = {
        "valid": [[write_aligned("valid", pairs[60:70])]],
        "test": [[write_aligned("test", pairs[70:])]],
    }
    return prepare_pairs(pairs[:60], vocab_size=330, **held_out)


@pytest.fixture
def run_backtranslation(tmp_path, write):  # noqa: F811
    """Back-translate some lines for a directory, and return the summary."""

    def run_backtranslation(directory, lines, model=None, nbest=1, **options):
        options.setdefault("destdir", tmp_path / "out")
        search = SearchOptions(nbest=nbest)
        files = [str(write("mono.txt", lines))]
        options = BacktranslationOptions(data=directory.path, input=files, search=search, **options)
        return backtranslate(model or UppercaseTranslator(directory), options)

    return run_backtranslation
