import random

import pytest

WORDS = [
    "a",
    "A",
    "b",
    "the",
    "The",
    "dog",
    "dog,",
    "runs.",
    "3.5",
    "2-1",
    "größer",
    "(x)",
    "&amp;",
    ".",
]


@pytest.fixture
def sentences():
    """Seeded lines from a few words, so that n-grams repeat, match and tie. Some are empty."""
    rng = random.Random(0)

    def generate_sentences(count, max_length=12, min_length=0):
        return [
            " ".join(rng.choices(WORDS, k=rng.randint(min_length, max_length)))
            for _ in range(count)
        ]

    return generate_sentences
