"""Word lists for the factors: VADER's, and those learnt from the training text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import product

import numpy as np
lazy from scipy.sparse import coo_array
lazy from sklearn.cluster import KMeans
lazy from sklearn.preprocessing import normalize
lazy from sklearn.utils.extmath import randomized_svd

from fairseq_ext.corpus.readers.word_lists import get_polarity
from fairseq_ext.corpus.words import import_tagger

Sentences = Sequence[Sequence[str]]  # of lower-case words

_MIN_DICE = 0.1
_MAX_CLUSTERED_WORDS = 50_000
_MAX_CONTEXT_WORDS = 2000
_EMBED_DIM = 64


def load_vader_lexicon() -> dict[str, str]:
    """Return the polarity of each word in VADER's lexicon (Hutto and Gilbert 2014)."""
    lexicon = files(import_tagger("vaderSentiment")) / "vader_lexicon.txt"
    rows = [line.split("\t") for line in lexicon.read_text(encoding="utf-8").splitlines() if line]
    return {word.lower(): get_polarity(float(score)) for word, score, *_ in rows}


def project_lexicon(
    sources: Sentences, targets: Sentences, target_lexicon: Mapping[str, str]
) -> dict[str, str]:
    """Return a source-language lexicon, projected from `target_lexicon` over sentence pairs.

    In each pair, a listed target word is linked to the source word with which it has the highest
    Dice coefficient over the corpus. A source word takes the class that it is linked to in at
    least three, and at least a third, of its sentences.
    """
    pairs = [
        (
            [word for word in dict.fromkeys(source) if word.isalpha()],
            [word for word in dict.fromkeys(target) if word in target_lexicon],
        )
        for source, target in zip(sources, targets, strict=True)
    ]
    source_counts = Counter(word for source, _ in pairs for word in source)
    target_counts = Counter(word for _, target in pairs for word in target)
    joint_counts = Counter(link for source, target in pairs for link in product(source, target))

    def compute_dice(source: str, target: str) -> float:
        return 2 * joint_counts[source, target] / (source_counts[source] + target_counts[target])

    links: Counter[tuple[str, str]] = Counter()
    for source, target in pairs:
        linked = []
        for word in target if source else []:
            dice, best = max((compute_dice(other, word), other) for other in source)
            if dice >= _MIN_DICE:
                linked.append((best, target_lexicon[word]))
        links.update(dict.fromkeys(linked, 1))
    classes: dict[str, str] = {}
    for (word, tag), count in links.most_common():
        if count >= max(3, source_counts[word] / 3):
            classes.setdefault(word, tag)
    return classes


def cluster_words(sentences: Sentences, class_count: int, seed: int) -> dict[str, str]:
    """Return a class for each word, such that words with similar contexts share one.

    Runs k-means on word vectors from the SVD of positive pointwise mutual information (Levy and
    Goldberg 2014). Words seen once are omitted, so that the unknown tag is trained too.
    """
    counts = Counter(word for sentence in sentences for word in sentence)
    words = [word for word, count in counts.most_common(_MAX_CLUSTERED_WORDS) if count > 1]
    if len(words) < 2:
        return {}
    # Id 0 is the sentence boundary: a context, but not a word. Rare words have the id -1.
    index = {"": 0} | {word: i for i, word in enumerate(words, 1)}
    ids = np.array([0] + [index.get(word, -1) for line in sentences for word in (*line, "")])
    context_count = min(len(index), _MAX_CONTEXT_WORDS)
    rows = np.concatenate([ids[1:], ids[:-1]])
    neighbours = np.concatenate([ids[:-1], ids[1:]])
    columns = neighbours + np.repeat([0, context_count], len(ids) - 1)  # left, then right
    is_valid = (rows > 0) & (neighbours >= 0) & (neighbours < context_count)
    matrix = coo_array(
        (np.ones(is_valid.sum()), (rows[is_valid] - 1, columns[is_valid])),
        shape=(len(words), 2 * context_count),
    )
    matrix.sum_duplicates()
    expected_counts = matrix.sum(axis=1)[matrix.row] * matrix.sum(axis=0)[matrix.col] / matrix.sum()
    matrix.data = np.log(matrix.data / expected_counts).clip(min=0)
    left, singular_values, _ = randomized_svd(
        matrix.tocsr(), min(_EMBED_DIM, *matrix.shape), random_state=seed
    )
    vectors = normalize(left * np.sqrt(singular_values)).round(6)
    class_count = min(class_count, len(np.unique(vectors, axis=0)))
    # Weighting keeps the long tail of rare words from using up the classes.
    weights = np.sqrt([counts[word] for word in words])
    kmeans = KMeans(class_count, n_init=3, random_state=seed)
    labels = kmeans.fit_predict(vectors, sample_weight=weights)
    return {word: f"class{label}" for word, label in zip(words, labels, strict=True)}
