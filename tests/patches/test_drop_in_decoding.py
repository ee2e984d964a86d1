"""Decoding a `fairseq-preprocess` directory gives what fairseq's own task and search give."""

import re
import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from fairseq import tasks
from fairseq.data import Dictionary
from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_REGISTRY
from fairseq.tasks import translation

from fairseq_ext import Translator
from fairseq_ext.checkpoints import FINGERPRINT_KEY, read_checkpoint, write_checkpoint
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.patches import decoding
from fairseq_ext.patches.patching import unpatched
from fairseq_ext.tasks.translation import TranslationConfig, TranslationTask
from tests import tiny

STORED = Path(__file__).parent.parent / "stored" / "v1"
MODEL = STORED / "transformer.pt"


@pytest.fixture
def directory(tmp_path):
    """Binarized subwords with their SentencePiece model, and no manifest."""
    ignored = shutil.ignore_patterns("manifest.json")
    return shutil.copytree(STORED / "plain", tmp_path / "data", ignore=ignored)


def use_fairseq_task():
    tasks.TASK_REGISTRY["translation"] = translation.TranslationTask


def parse_output(process):
    """Return the text lines and the score line, sorted and without hypothesis scores."""
    pattern = r"^([STHD]-\d+|Generate)\s(?:-[\d.e-]+\t)?(.*)$"
    return sorted(re.findall(pattern, process.assert_success().output, re.M))


@pytest.mark.parametrize("flags", [[], ["--remove-bpe=sentencepiece"]])
def test_generate_prints_fairseq_lines(command, directory, flags):
    arguments = "generate", directory, f"--path={MODEL}", *flags
    actual = parse_output(command(*arguments))
    assert actual == parse_output(command(*arguments, before=use_fairseq_task))
    assert len(actual) == 4 * 12 + 1 and "BLEU4 = " in dict(actual)["Generate"]


def test_interactive_gives_fairseq_ids_for_segmented_text(command, directory, tmp_path):
    dictionary_path = directory / "dict.en.txt"
    *entries, _ = dictionary_path.read_text("utf-8").splitlines()
    dictionary_path.write_text("\n".join([*entries, "▁e\u0301 1\n"]), "utf-8")
    shutil.copy(dictionary_path, directory / "dict.de.txt")
    checkpoint = read_checkpoint(MODEL)
    del checkpoint[FINGERPRINT_KEY]
    write_checkpoint(checkpoint, tmp_path / "model.pt")
    lines = "▁One ▁e\u0301 .", "▁One </s> ▁two", "▁One ▁two . ▁Six ▁five ."
    (tmp_path / "input").write_text("\n".join(lines), "utf-8")

    flags = f"--path={tmp_path / 'model.pt'}", f"--input={tmp_path / 'input'}"
    actual = parse_output(command("interactive", directory, *flags))
    expected = command("interactive", directory, *flags, before=use_fairseq_task)
    assert actual == parse_output(expected)
    assert dict(actual)["S-0"] == lines[0] and dict(actual)["S-1"] == "▁One ▁two"

    (directory / "sentencepiece.bpe.model").unlink()
    [parts] = DataFolder.open(directory).encode_source_within([f"{lines[0]} {lines[2]}"], 100)
    expected_ids = Dictionary.load(str(dictionary_path)).encode_line(f"{lines[0]} {lines[2]}")
    assert parts == [expected_ids.tolist()]


def test_language_pair_of_raw_dataset_is_inferred(tmp_path):
    for lang in "zh-CN", "en":
        (tmp_path / f"dict.{lang}.txt").write_text("a 1\n")
        (tmp_path / f"train.zh-CN-en.{lang}").write_text("a\n")
    directory = DataFolder.open(tmp_path)
    assert (directory.source_lang, directory.target_lang) == ("zh-CN", "en")


@pytest.mark.parametrize("ngram_size", [1, 2, 3])
def test_fairseq_search_blocks_repeated_ngrams(ngram_size):
    translator = Translator.load(STORED / "plain", MODEL)
    source = torch.tensor(translator.data_directory.encode_source(["One one one one one one."]))
    sample = {"net_input": {"src_tokens": source, "src_lengths": torch.tensor([source.shape[1]])}}

    def generate_tokens(**options):
        args = Namespace(no_repeat_ngram_size=ngram_size, min_len=12, max_len_b=12, **options)
        generator = translator.task.build_generator(translator.models, args)
        return generator.generate(translator.models, sample)[0][0]["tokens"].tolist()

    def has_repetition(tokens):
        ngrams = [tuple(tokens[i : i + ngram_size]) for i in range(len(tokens) - ngram_size + 1)]
        return len(set(ngrams)) < len(ngrams)

    tokens = generate_tokens(retain_dropout=True)
    assert tokens == generate_tokens() and not has_repetition(tokens)
    with unpatched(decoding.block_repeated_ngrams):
        assert has_repetition(generate_tokens(retain_dropout=True))


@pytest.mark.parametrize("full_context", [False, True])
def test_transformer_align_gives_fairseq_alignments(full_context):
    task = TranslationTask.setup_task(
        TranslationConfig(data=str(STORED / "words"), seed=1, bf16=False)
    )
    sizes = {"embed_dim": 16, "ffn_embed_dim": 16, "layers": 2, "attention_heads": 2}
    flags = {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}
    args = Namespace(**flags, alignment_layer=0, full_context_alignment=full_context)
    ARCH_CONFIG_REGISTRY["transformer_align"](args)
    torch.manual_seed(0)
    models = [ARCH_MODEL_REGISTRY["transformer_align"].build_model(args, task).eval()]
    source = torch.stack(tiny.build_sentences([7, 7], size=len(task.src_dict)))
    sample = {"net_input": {"src_tokens": source, "src_lengths": torch.tensor([7, 7])}}

    alignments = []
    for task_class in TranslationTask, translation.TranslationTask:
        options = Namespace(beam=2, min_len=6, max_len_b=6, print_alignment="soft")
        results = task_class.build_generator(task, models, options).generate(models, sample)
        alignments.append([[list(map(float, row)) for row in r[0]["alignment"]] for r in results])
    torch.testing.assert_close(*map(torch.tensor, alignments), atol=1e-4, rtol=0)
