"""Text that was pasted with its Markdown code fence."""

import pytest

from fairseq_ext.corpus.readers.corpora import Corpus, read_pairs
from fairseq_ext.corpus.readers.options import ReaderOptions


def read_corpus(*paths):
    return list(read_pairs(Corpus(paths), ReaderOptions("en", "de")))


@pytest.mark.parametrize("header", [[], ["en\tde"]])
def test_fence_around_table_is_no_pair(write, pairs, header):
    path = write("corpus.tsv", ["```tsv", *header, *map("\t".join, pairs), "```", ""])
    assert read_corpus(path) == pairs


def test_only_enclosing_fence_is_removed(write):
    source = write("corpus.en", ["```", "Run this:", "```", "", "Done.", "```"])
    target = write("corpus.de", ["Starte das:", "```", "", "Fertig."])
    expected = [("Run this:", "Starte das:"), ("```", "```"), ("", ""), ("Done.", "Fertig.")]
    assert read_corpus(source, target) == expected
