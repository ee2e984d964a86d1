"""Each family against `transformers`: token ids, logits, greedy output, and export."""

import pytest
import torch

from fairseq_ext import Translator
from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import EOS, UNK
from fairseq_ext.importing.corpora import TARGET
from fairseq_ext.importing.vocabulary_editing import extend_vocabularies
from fairseq_ext.search.options import SearchOptions
from tests.importing.assertions import (
    assert_same_greedy_output,
    assert_same_logits,
    assert_same_model,
    assert_same_tokens,
    compute_logits,
)
from tests.importing.conftest import run_command
from tests.importing.published import (
    HARD_LINES,
    NEW_LINES,
    SOURCE_LINES,
    TARGET_LINES,
    VARIANTS,
    Reference,
)


@pytest.mark.parametrize("name", VARIANTS)
def test_imported_model_matches_transformers(name, get_published, get_imported):
    reference = Reference(get_published(name), name)
    translator = Translator.load(get_imported(name))
    directory = translator.data_directory
    assert translator.models[0].find_unsupported_feature() is None
    assert_same_tokens(directory, reference, [*SOURCE_LINES[:5], *TARGET_LINES[:5], *HARD_LINES])
    assert_same_logits(translator, reference)

    assert_same_greedy_output(translator, reference, SOURCE_LINES[:3])


@pytest.mark.parametrize("name", sorted(VARIANTS.keys() - {"marian"}))  # as marian_multilingual
def test_export_and_import_change_nothing(name, get_published, get_imported, tmp_path):
    imported = get_imported(name)
    exported, reimported = tmp_path / "exported", tmp_path / "reimported"
    run_command("export", imported, "--format", "huggingface", "--destdir", exported)
    original, copy = Reference(get_published(name), name), Reference(exported, name)
    for line in [SOURCE_LINES[0], *HARD_LINES]:
        assert copy.encode_source(line) == original.encode_source(line)
    if name == "mbart":
        assert '"tgt_lang": "de_DE"' in (exported / "tokenizer_config.json").read_text()
    assert torch.equal(*(model.compute_logits(*HARD_LINES[:2]) for model in (copy, original)))

    run_command("import", exported, "-s", "en", "-t", "de", "--destdir", reimported)
    assert_same_model(imported, reimported)


@pytest.mark.parametrize("name", ["marian_multilingual", "nllb", "mbart"])
def test_ctranslate2_matches_translator(name, get_imported, tmp_path):
    ctranslate2 = pytest.importorskip("ctranslate2")
    run_command("export", get_imported(name), "--format", "ctranslate2", "--destdir", tmp_path)
    assert (tmp_path / "generation.yaml").is_file()
    directory = DataFolder.open(tmp_path)
    (source_ids,) = directory.encode_source(SOURCE_LINES[:1])
    source = [
        directory.source.symbols[i] for i in source_ids[: -1 if source_ids[-1] == EOS else None]
    ]
    (target_ids,) = directory.target.encode(TARGET_LINES[:1])
    target_ids = directory.target_prefix + target_ids
    target = [directory.target.symbols[index] for index in target_ids[:-1]]
    (result,) = ctranslate2.Translator(str(tmp_path), intra_threads=1).score_batch(
        [source], [target]
    )
    logits = compute_logits(Translator.load(get_imported(name)), SOURCE_LINES[0], TARGET_LINES[0])
    expected = logits.log_softmax(1)[range(len(target_ids)), target_ids]
    assert result.log_probs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("name", ["marian", "nllb", "mbart50", "bart"])
def test_trimmed_model_keeps_logits(name, get_published, get_imported, corpora, tmp_path):
    flags = ["-s", "en", "-t", "de", "--trim-vocab", corpora / "short", "--destdir", tmp_path]
    run_command("import", get_published(name), *flags)
    translator = Translator.load(tmp_path)
    vocabulary = translator.data_directory.target
    assert len(vocabulary) < len(DataFolder.open(get_imported(name)).target) - 10
    assert_same_logits(translator, Reference(get_published(name), name))
    assert list(map(vocabulary.decode, vocabulary.encode(TARGET_LINES))) == TARGET_LINES


@pytest.mark.parametrize("name", ["marian_separate", "m2m_100", "nllb", "mbart50"])
def test_extended_and_trimmed_model_exports(name, get_published, corpora, tmp_path):
    imported, exported = tmp_path / "imported", tmp_path / "exported"
    flags = ["--extend-vocab", corpora / "full", "--trim-vocab", corpora / "short"]
    target_langs = ["bzd"] if name == "marian_separate" else ["bzd", "de"]
    flags += ["-s", "en", "-t", ",".join(target_langs)]
    run_command("import", get_published(name), *flags, "--destdir", imported)
    directory = DataFolder.open(imported)
    rows = directory.target.encode(NEW_LINES)
    assert list(map(directory.target.decode, rows)) == NEW_LINES
    assert sum(map(len, rows)) < sum(map(len, NEW_LINES)) / 2, "subwords must have been added"

    run_command("export", imported, "--format", "huggingface", "--destdir", exported)
    reference = Reference(exported, name)
    translator = Translator.load(
        imported,
        source_lang="en",
        target_lang=target_langs[-1],
    )
    assert_same_tokens(translator.data_directory, reference, [*NEW_LINES[:3], *TARGET_LINES[:3]])
    assert_same_logits(translator, reference, target=NEW_LINES[0])


@pytest.mark.parametrize("name", ["marian", "nllb", "mbart50"])
def test_extension_adds_characters_as_tokenizer_normalizes_them(name, get_imported):
    directory = DataFolder.open(get_imported(name))
    # NFKC turns the superscript into ŋ. Marian has f and o only in its source tokenizer.
    lines = ["ᵑka fo"]
    vocabularies = directory.source, directory.target
    assert UNK in directory.target.encode(lines)[0]
    _, extended = extend_vocabularies(vocabularies, [(TARGET, lines)], [], 0)
    assert extended.decode(extended.encode(lines)[0]) == "ŋka fo"


@pytest.mark.parametrize("name", ["nllb", "mbart"])
def test_length_limits_exclude_source_template(name, get_imported):
    translator = Translator.load(get_imported(name))
    directory = translator.data_directory
    sources = directory.encode_source(SOURCE_LINES[:1])
    text_length = len(directory.source.encode(SOURCE_LINES[:1])[0]) - 1
    options = SearchOptions(match_source_len=True)
    ((result,),) = translator.engine.search(directory, sources, options, with_details=False)
    assert len(result.tokens) == text_length


def test_summarizer_takes_line_longer_than_third_of_its_positions(get_published, get_imported):
    translator = Translator.load(get_imported("bart"))
    line = " ".join(SOURCE_LINES[:6])
    assert 64 / 3 < len(translator.data_directory.encode_source([line])[0]) <= 64
    assert_same_greedy_output(translator, Reference(get_published("bart"), "bart"), [line])


def test_new_language_token_copies_related_language(get_published, corpora, tmp_path):
    flags = ["--extend-vocab", corpora / "full", "--related-lang", "es", "--destdir", tmp_path]
    run_command("import", get_published("nllb"), "-s", "en", "-t", "bzd", *flags)
    directory = DataFolder.open(tmp_path)
    symbols = directory.target.symbols
    assert directory.target_prefix == [symbols.index("bzd_Latn")]
    table = read_checkpoint(tmp_path / "model.pt")["model"]["decoder.embed_tokens.weight"]
    assert torch.equal(table[symbols.index("bzd_Latn")], table[symbols.index("spa_Latn")])


@pytest.mark.parametrize(("name", "token"), [("mbart50", "fr_XX"), ("bart", "</s>")])
def test_text_cannot_encode_to_reserved_symbol(name, token, get_imported):
    vocabulary = DataFolder.open(get_imported(name)).source
    (ids,) = vocabulary.encode([f"the {token}"])
    assert token not in [vocabulary.symbols[index] for index in ids[:-1]]
