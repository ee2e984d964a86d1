"""A small synthetic corpus, and fixtures that run `prepare` on it."""

import itertools

import pytest

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.readers.options import ReaderOptions
from fairseq_ext.preprocessing.options import PrepareOptions
from fairseq_ext.preprocessing.pipeline import prepare_directory

SUBJECTS = [("The dog", "Der Hund"), ("Tom", "Tom"), ("My aunt", "Meine Tante"), ("She", "Sie")]
VERBS = [("sees", "sieht"), ("loves", "liebt"), ("hates", "hasst"), ("paints", "malt")]
OBJECTS = [
    ("the street", "die Straße"),
    ("apples", "Äpfel"),
    ("this café", "dieses Café"),
    ("NASA", "die NASA"),
    ("3 birds", "3 Vögel"),
]


@pytest.fixture
def pairs():
    """80 English-German pairs, all different."""
    return [
        tuple(" ".join(words) + "." for words in zip(*parts, strict=True))
        for parts in itertools.product(SUBJECTS, VERBS, OBJECTS)
    ]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        if isinstance(content, list):
            content = "".join(f"{line}\n" for line in content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def write_aligned(tmp_path, write):
    def write_aligned(name, pairs, langs=("en", "de")):
        for side, lang in enumerate(langs):
            write(f"{name}.{lang}", [pair[side] for pair in pairs])
        return str(tmp_path / name)

    return write_aligned


@pytest.fixture
def prepare_pairs(tmp_path, write_aligned):
    """Prepare `pairs`, by default with nothing held out, and open the directory."""
    numbers = itertools.count()

    def prepare_pairs(pairs, langs=("en", "de"), **options):
        options.setdefault("destdir", tmp_path / f"data{next(numbers)}")
        if "valid" not in options:
            options.setdefault("valid_size", 0)
        train = write_aligned("corpus", pairs, langs)
        options.setdefault("workers", 1)
        options["reader"] = ReaderOptions(
            *langs, skip_corpus_check=options.pop("skip_corpus_check", False)
        )
        summary = prepare_directory(
            PrepareOptions(source_lang=langs[0], target_lang=langs[1], train=[[train]], **options)
        )
        directory = DataFolder.open(options["destdir"])
        directory.summary = summary
        return directory

    return prepare_pairs


@pytest.fixture(scope="session")
def load_dataset():
    """Read a binarized file with fairseq's own reader."""
    from fairseq.data.indexed_dataset import MMapIndexedDataset

    def load(prefix):
        dataset = MMapIndexedDataset(str(prefix))
        return [dataset[i].tolist() for i in range(len(dataset))]

    return load
