"""Sampling of language pairs, and augmentation in the data loader."""

import itertools
import random
import signal
from collections import Counter

import numpy as np
import pytest
import sentencepiece

from fairseq_ext.cli.main import main
from fairseq_ext.corpus.codes import unpack
from fairseq_ext.corpus.folder import JOINT_MODEL, DataFolder
from fairseq_ext.corpus.tokenizers import WhitespaceTokenizer
from fairseq_ext.corpus.vocabulary import EOS, PAD, Vocabulary
from fairseq_ext.errors import UserError
from fairseq_ext.tasks.augmentation import BIDIRECTIONAL_BATCH_KEY, compute_sample_counts
from fairseq_ext.tasks.sequences import Sequences
from fairseq_ext.tasks.subword_dropout import SubwordDropout
from fairseq_ext.tasks.translation import TranslationConfig, TranslationTask
from tests.harness import FLAGS, measure_weight_distance, send_signal_after

WORDS = ["Walking", "talking", "Tower", "water", "winter", "kitten", "linger", "ringing"]
TRANSLATIONS = {"de": str.upper, "fr": lambda text: text.lower().replace("i", "é")}
PAIR_COUNTS = {"de": 160, "fr": 40}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A directory with factors, in which en-de has four times the pairs of en-fr."""
    root = tmp_path_factory.mktemp("augmentation")
    sentences = list(map(" ".join, itertools.permutations(WORDS, 3)))
    random.Random(0).shuffle(sentences)
    sentences = iter(sentences)
    for lang, translate in TRANSLATIONS.items():
        for split, count in ("train", PAIR_COUNTS[lang]), ("valid", 5):
            lines = list(itertools.islice(sentences, count))
            (root / f"{split}-{lang}.en").write_text("\n".join(lines))
            (root / f"{split}-{lang}.{lang}").write_text("\n".join(map(translate, lines)))
    arguments = ["prepare", "-s", "en", "-t", "de,fr", "--factors", "case,subword", "--workers=1"]
    for split in ("train", "valid"):
        arguments += [f"--{split}", *(str(root / f"{split}-{lang}") for lang in TRANSLATIONS)]
    main([*arguments, "--skip-corpus-check", "--vocab-size=400", f"--destdir={root / 'data'}"])
    return root / "data"


def load_split(path, split="train", **options):
    cfg = TranslationConfig(data=str(path), **options)
    cfg.dataset_impl, cfg.train_subset, cfg.required_seq_len_multiple = "mmap", "train", 1
    cfg.seed, cfg.max_update, cfg.max_epoch = 1, 10, 0
    task = TranslationTask.setup_task(cfg)
    task.load_dataset(split, combine=split == "train")
    dataset = task.dataset(split)
    return task, dataset, dataset.collater([dataset[index] for index in range(len(dataset))])


def decode_batch(task, batch):
    """Return each row's language token, source text and target text."""
    vocabulary = task.data_directory.source
    rows = []
    for source, target in zip(batch["net_input"]["src_tokens"], batch["target"], strict=True):
        source = (source[source != PAD] % len(vocabulary)).tolist()
        assert source.count(EOS) == target.tolist().count(EOS) == 1
        language_tokens = task.data_directory.manifest.language_tokens
        (lang,) = (
            lang
            for lang, symbol in language_tokens.items()
            if symbol == vocabulary.symbols[source[0]]
        )
        rows.append((lang, vocabulary.decode(source), vocabulary.decode(target.tolist())))
    return rows


def test_sample_counts_match_worked_example():
    assert compute_sample_counts([900, 100], 1) == [900, 100]
    assert compute_sample_counts([900, 100, 0], 2) == [750, 250, 0]
    assert compute_sample_counts([900, 100], float("inf")) == [500, 500]


def test_epoch_samples_pairs_by_temperature(path):
    task, dataset, batch = load_split(path, pair_temperature=2)
    rows = decode_batch(task, batch)
    assert Counter(lang for lang, _, _ in rows) == {"de": 134, "fr": 67}
    assert set(Counter(row for row in rows if row[0] == "fr").values()) == {1, 2}
    first_ids = dataset.src.ids
    dataset.set_epoch(2)
    assert not np.array_equal(dataset.src.ids, first_ids)
    dataset.set_epoch(1)
    assert np.array_equal(dataset.src.ids, first_ids)


def test_target_language_selects_its_pairs(path):
    task, _, batch = load_split(path, target_lang="fr")
    assert Counter(lang for lang, _, _ in decode_batch(task, batch)) == {"fr": 40}


def test_validation_rows_keep_their_pair_and_reference(path):
    task, _, batch = load_split(path, "valid", subword_dropout=1.0, max_concatenated_pairs=3)
    langs, _, targets = zip(*decode_batch(task, batch), strict=True)
    assert len(langs) == 10
    assert list(langs) == [task.directories[i].target_lang for i in batch["pair_indices"]]
    assert list(targets) == batch["references"]


def test_augmented_rows_are_translations(path):
    options = {"subword_dropout": 0.2, "max_concatenated_pairs": 3, "bidirectional_fraction": 1}
    task, _, batch = load_split(path, pair_temperature=1, **options)
    rows = decode_batch(task, batch)
    assert all(TRANSLATIONS[lang](source) == target for lang, source, target in rows)
    word_counts = [len(source.split()) for _, source, _ in rows]
    assert (set(word_counts), sum(word_counts)) == ({3, 6, 9}, 3 * 200)

    mixed_rows = decode_batch(task, batch[BIDIRECTIONAL_BATCH_KEY])
    swapped = [(target, source) for lang, source, target in mixed_rows if lang == "en"]
    unswapped = [(source, target) for lang, source, target in mixed_rows if lang != "en"]
    assert 0.3 < len(swapped) / len(rows) < 0.7
    assert sorted(swapped + unswapped) == sorted(row[1:] for row in rows)


def test_augmentation_stays_within_length_limits(path):
    _, plain, _ = load_split(path, pair_temperature=1)
    options = {"subword_dropout": 0.5, "max_concatenated_pairs": 5, "pair_temperature": 1}
    _, dataset, _ = load_split(path, max_source_positions=14, **options)
    assert plain.sizes.max() < dataset.sizes.max() <= 14
    _, dataset, _ = load_split(path, max_concatenated_pairs=5, max_concatenated_tokens=9)
    assert plain.sizes.max() < dataset.sizes.max() <= 9


def test_pieces_get_the_factors_of_their_word(path):
    directory = DataFolder.open(path)
    factors = directory.factor_set.factors
    rows = Sequences.from_rows([directory.encode_source(["Tower water"])[0][1:-1]])
    ids = SubwordDropout(directory.source, 1.0)(rows, np.random.default_rng(0), factors).ids
    tokens, cases, positions = unpack(ids, [len(directory.source), *directory.factors.values()])
    assert [directory.source.symbols[token] for token in tokens] == list("▁Tower▁water")
    assert [factors[0].table[tag] for tag in cases] == 6 * ["title"] + 6 * ["lower"]
    expected = factors[1].encode_tags(2 * ["begins", *4 * ["inside"], "ends"])
    assert positions.tolist() == expected.tolist()


def test_dropout_matches_worked_example():
    """With the merges a+b and ab+c, "abc" needs both, and "ab c" the first alone."""
    vocabulary = Vocabulary(["ab@@", "abc", "a@@", "b@@", "c"], WhitespaceTokenizer())
    rows = Sequences.from_rows(10_000 * [[vocabulary.text_ids["abc"]]])
    rows = SubwordDropout(vocabulary, 0.2)(rows, np.random.default_rng(0))
    counts = Counter(vocabulary.decode(rows[index].tolist()) for index in range(len(rows)))
    expected = {"abc": 6400, "ab@@ c": 1600, "a@@ b@@ c": 2000}
    assert counts == pytest.approx(expected, abs=150)


def test_dropout_adds_about_as_many_tokens_as_sentencepiece(path):
    directory = DataFolder.open(path)
    lines = 5 * directory.text("train", "en")
    processor = sentencepiece.SentencePieceProcessor(model_file=str(path / JOINT_MODEL))
    sentencepiece.set_random_generator_seed(0)
    expected = processor.encode(lines, enable_sampling=True, alpha=0.1, num_threads=1)
    rows = Sequences.from_rows(row[:-1] for row in directory.source.encode(lines))
    dropped = SubwordDropout(directory.source, 0.1)(rows, np.random.default_rng(0))
    # SentencePiece can replace a dropped merge by another, so its result is somewhat shorter.
    assert 1 <= len(dropped.ids) / sum(map(len, expected)) < 1.3
    assert len(dropped.ids) > 1.3 * len(rows.ids)


@pytest.mark.parametrize("seed", range(5))
def test_sequences_match_lists(seed):
    rng = random.Random(seed)
    rows = [rng.choices(range(300), k=rng.randrange(4)) for _ in range(6)]
    indices = rng.choices(range(6), k=5)
    result = Sequences.from_rows(rows).compact().take(np.array(indices)).join(np.array([2, 0, 3]))
    result = result.surround([7], [8, 9])
    groups = indices[:2], [], indices[2:]
    expected = [[7, *(token for i in group for token in rows[i]), 8, 9] for group in groups]
    assert [result[index].tolist() for index in range(3)] == expected


@pytest.mark.parametrize(
    "option", [{"subword_dropout": 2}, {"max_concatenated_pairs": 0}, {"pair_temperature": 0}]
)
def test_invalid_value_is_rejected(path, option):
    with pytest.raises(UserError, match=f"--{next(iter(option)).replace('_', '-')} must be"):
        load_split(path, **option)


def test_dropout_rejects_whole_words(data):
    with pytest.raises(UserError, match="needs subwords"):
        load_split(data, subword_dropout=0.1)


def test_resume_is_bit_identical(command, path, tmp_path):
    def train(name, *flags, before=None):
        augmentation = "--subword-dropout=0.1", "--max-concatenated-pairs=2", "--batch-size=32"
        flags = *augmentation, "--bidirectional-fraction=0.7", "--max-update=12", *flags
        command("train", path, *FLAGS, *flags, f"--save-dir={tmp_path / name}", before=before)
        return tmp_path / name / "checkpoint_last.pt"

    whole = train("whole")
    stopped = train("stopped", before=send_signal_after(7, signal.SIGTERM))
    assert measure_weight_distance(stopped, whole) > 0
    assert measure_weight_distance(train("stopped"), whole) == 0
    assert measure_weight_distance(train("longer", "--bidirectional-fraction=1"), whole) > 0
