import pytest

from scripts import synthetic_corpus as grammar


def generate_corpus(directory, seed):
    grammar.write_corpus(directory, seed)
    return {file.name: file.read_text().splitlines() for file in directory.iterdir()}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return generate_corpus(tmp_path_factory.mktemp("synthetic"), seed=1)


def translate_to_english(sentence):
    """Translate a target sentence from its suffixes, in any phrase order."""
    parts = {}
    adjective = ""
    lexicons = [
        (grammar.ADJECTIVES, "", "adjective"),
        (grammar.NOUNS, grammar.SUBJECT, "subject"),
        (grammar.NOUNS, grammar.OBJECT, "object"),
        (grammar.VERBS, grammar.VERB, "verb"),
        (grammar.LOCATIONS, grammar.LOCATIVE, "location"),
        (grammar.TIMES, "", "time"),
    ]
    for word in sentence.lower().rstrip(".").split():
        ((role, english),) = [
            (role, english)
            for lexicon, suffix, role in lexicons
            for english, stems in lexicon.items()
            if word in [stem + suffix for stem in stems]
        ]
        if role == "adjective":
            adjective = english + " "
        else:
            prefix = {"subject": "the ", "object": "the ", "location": "near the "}.get(role, "")
            parts[role] = prefix + adjective + english
            adjective = ""
    order = ["subject", "verb", "object", "location", "time"]
    return " ".join(parts[role] for role in order if role in parts) + "."


def test_references_translate_source(corpus):
    for name in ["test.tgt", "test.ref2", "test.ref3", "test.ref4"]:
        assert list(map(translate_to_english, corpus[name])) == corpus["test.src"]


def test_references_vary_order_and_words(corpus):
    pairs = [
        (a.lower()[:-1].split(), b.lower()[:-1].split())
        for a, b in zip(corpus["test.tgt"], corpus["test.ref2"], strict=True)
    ]
    assert any(a != b and sorted(a) == sorted(b) for a, b in pairs)
    assert any(sorted(a) != sorted(b) for a, b in pairs)


def test_sources_are_unique(corpus):
    sources = corpus["train.src"] + corpus["valid.src"] + corpus["test.src"]
    assert len(set(sources)) == len(sources) == sum(grammar.SPLIT_SIZES.values())


def test_corpus_is_seeded_and_labeled_synthetic(corpus, tmp_path):
    assert generate_corpus(tmp_path, seed=1) == corpus
    assert generate_corpus(tmp_path, seed=2)["test.src"] != corpus["test.src"]
    assert "Synthetic" in corpus["README"][0]
