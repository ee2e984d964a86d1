"""Write a small synthetic parallel corpus, in which every sentence has many correct translations.

The source is a toy English with a fixed word order. The target is an invented language with two
synonyms for many words, whose suffixes mark each phrase's role, so that phrase order is free:

    the old fox follows the child near the river.
    Grelo vurnak sedrit pimon olvesu.    Olvesu nenon tragit grelo vurnak.

It exercises the tools. Scores on it say nothing about real languages.
"""

import argparse
import random
from pathlib import Path
from typing import NamedTuple

NOUNS = {
    "fox": ["vurn"],
    "child": ["pim", "nen"],
    "farmer": ["bolg", "harv"],
    "horse": ["ekw", "marr"],
    "doctor": ["lemb"],
    "dog": ["kun", "waf"],
    "teacher": ["didal", "skol"],
    "cat": ["mirr"],
    "sailor": ["nav", "jurm"],
    "queen": ["raln"],
    "bird": ["ziv", "tsip"],
    "baker": ["furn"],
}
ADJECTIVES = {
    "old": ["grelo", "seno"],
    "young": ["nuvo"],
    "small": ["piko", "lito"],
    "tall": ["alzo"],
    "happy": ["jolo", "felo"],
    "tired": ["dromo"],
}
VERBS = {
    "follows": ["sedr", "trag"],
    "sees": ["vid", "okl"],
    "helps": ["ajd"],
    "calls": ["klam", "rop"],
    "finds": ["trov"],
    "feeds": ["nurr", "pask"],
    "greets": ["salv"],
    "paints": ["tinz", "mol"],
}
LOCATIONS = {
    "river": ["olv", "flum"],
    "market": ["torg", "baz"],
    "forest": ["silv"],
    "bridge": ["pont", "brov"],
    "tower": ["turm"],
}
TIMES = {"today": ["hodi", "idag"], "again": ["denu"], "often": ["sepi", "ofti"]}
SUBJECT, OBJECT, VERB, LOCATIVE = "ak", "on", "it", "esu"

SPLIT_SIZES = {"train": 6000, "valid": 200, "test": 200}
TEST_REFERENCE_COUNT = 4
# One order is the most frequent, as in real languages with free word order.
CANONICAL_ORDER_PROBABILITY = 0.5


class Meaning(NamedTuple):
    """The English words of a sentence. An empty string omits that word."""

    subject_adjective: str
    subject: str
    verb: str
    object_adjective: str
    object: str
    location: str
    time: str


def sample_meaning(rng: random.Random) -> Meaning:
    def sample_optional(words: dict[str, list[str]]) -> str:
        return rng.choice(list(words)) if rng.random() < 0.6 else ""

    subject, object_ = rng.sample(list(NOUNS), 2)
    verb = rng.choice(list(VERBS))
    return Meaning(
        sample_optional(ADJECTIVES),
        subject,
        verb,
        sample_optional(ADJECTIVES),
        object_,
        sample_optional(LOCATIONS),
        sample_optional(TIMES),
    )


def format_source(meaning: Meaning) -> str:
    words = ["the", meaning.subject_adjective, meaning.subject, meaning.verb]
    words += ["the", meaning.object_adjective, meaning.object]
    words += [meaning.location and f"near the {meaning.location}", meaning.time]
    return " ".join(filter(None, words)) + "."


def sample_target(meaning: Meaning, rng: random.Random) -> str:
    """Sample one of the correct translations of `meaning`."""

    def inflect(lexicon: dict[str, list[str]], word: str, suffix: str = "") -> str:
        return rng.choice(lexicon[word]) + suffix if word else ""

    phrases = [
        [inflect(ADJECTIVES, meaning.subject_adjective), inflect(NOUNS, meaning.subject, SUBJECT)],
        [inflect(VERBS, meaning.verb, VERB)],
        [inflect(ADJECTIVES, meaning.object_adjective), inflect(NOUNS, meaning.object, OBJECT)],
        [inflect(LOCATIONS, meaning.location, LOCATIVE)],
        [inflect(TIMES, meaning.time)],
    ]
    if rng.random() >= CANONICAL_ORDER_PROBABILITY:
        rng.shuffle(phrases)
    return " ".join(word for phrase in phrases for word in phrase if word).capitalize() + "."


def write_corpus(directory: Path, seed: int) -> None:
    """Write SPLIT.src and SPLIT.tgt without duplicates, and extra references as test.ref2 etc."""
    rng = random.Random(seed)
    unused: dict[Meaning, None] = {}
    while len(unused) < sum(SPLIT_SIZES.values()):
        unused[sample_meaning(rng)] = None

    files = {"README": [f"Synthetic text from scripts/synthetic_corpus.py, seed {seed}."]}
    for split, size in SPLIT_SIZES.items():
        meanings = [unused.popitem()[0] for _ in range(size)]
        files[f"{split}.src"] = [format_source(meaning) for meaning in meanings]
        extra = range(2, TEST_REFERENCE_COUNT + 1) if split == "test" else ()
        for suffix in ["tgt", *(f"ref{number}" for number in extra)]:
            files[f"{split}.{suffix}"] = [sample_target(meaning, rng) for meaning in meanings]

    directory.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (directory / name).write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    write_corpus(arguments.directory, arguments.seed)
