"""fairseq-generate and fairseq-interactive, on a stored model that translates digits' names."""

import re
import shutil
from pathlib import Path

import pytest
import sacrebleu
from fairseq import models
from fairseq.data import data_utils

from fairseq_ext import Translator
from fairseq_ext.cli.main import main
from fairseq_ext.patches import decoding
from fairseq_ext.patches.patching import unpatched
from tests.stored.make import TRAINING, TRANSFORMER

STORED = Path(__file__).parent.parent / "stored" / "v1"
PLAIN, MODEL = STORED / "plain", STORED / "transformer.pt"


def parse_lines(process, kind="D"):
    """Return each sentence's output lines of `kind`, in the order of the input."""
    actual = {}
    for index, text in re.findall(
        rf"^{kind}-(\d+)\t(?:\S+\t)?(.*)$", process.assert_success().output, re.M
    ):
        actual.setdefault(int(index), []).append(text)
    return [actual[index] for index in sorted(actual)]


def read_lines(path):
    return path.read_text("utf-8").splitlines()


@pytest.fixture(scope="module")
def translator():
    translator = Translator.load(PLAIN, MODEL)
    translator.translate("One.", sampling_heads=True)  # load the kernels once, for every fork
    return translator


@pytest.fixture
def interactive(command, translator, tmp_path):
    def interactive(text, *flags, directory=PLAIN, model=MODEL, **options):
        (tmp_path / "input").write_bytes(text.encode())
        flags = f"--path={model}", f"--input={tmp_path / 'input'}", *flags
        return command("interactive", directory, *flags, **options)

    return interactive


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--sampling-heads --nbest 7", {"sampling_heads": True, "nbest": 7}),
        ("--sampling --nbest 3 --seed 4 --batch-size 5", {"sampling": True, "nbest": 3, "seed": 4}),
        (
            "--nbest 2 --generation-config sampling",
            {"sampling": True, "temperature": 0.7, "nbest": 2},
        ),
    ],
)
def test_generate_matches_translator(command, translator, flags, options):
    process = command("generate", PLAIN, f"--path={MODEL}", *flags.split())
    assert parse_lines(process) == translator.translate(read_lines(PLAIN / "test.en"), **options)
    assert parse_lines(process, "S") == [[line] for line in read_lines(PLAIN / "test.en")]


def test_generate_scores_against_raw_references(command, translator, tmp_path):
    references = [f"{line} Größe" for line in read_lines(PLAIN / "test.de")]
    directory = shutil.copytree(PLAIN, tmp_path / "data")
    (directory / "test.de").write_text("\n".join(references) + "\n", "utf-8")
    expected = sacrebleu.corpus_bleu(
        translator.translate(read_lines(PLAIN / "test.en")), [references]
    )
    arguments = "generate", directory, f"--path={MODEL}", "--batch-size=5"
    assert str(expected) in command(*arguments).assert_success().output
    assert (
        str(expected) in command(*arguments, "--remove-bpe=sentencepiece").assert_success().output
    )
    assert (
        f"{expected.score:.2f}"
        not in command(*arguments, without=[decoding.score_plain_text]).output
    )


def test_byte_pieces_are_decoded():
    pieces = "▁a ▁ <0xE4> <0xB8> <0xAD> b <0xE2> <0x96> <0x81> ▁<0x41"
    assert data_utils.post_process(pieces, "sentencepiece") == "a 中b▁ <0x41"
    with unpatched(decoding.remove_byte_pieces):
        assert "<0xE4>" in data_utils.post_process(pieces, "sentencepiece")


def test_interactive_outputs_one_result_per_line(interactive):
    text = "\ufeffOne\rtwo.\r\n\nSix five.\n"
    assert parse_lines(interactive(text)) == [["Eins zwei."], [""], ["Sechs fünf."]]
    assert len(parse_lines(interactive(text, without=[decoding.read_whole_lines]))) == 4


def test_interactive_splits_overlong_line(interactive):
    process = interactive("One two. Six five. " * 200 + "\n", "--print-alignment")
    assert parse_lines(process) == [[("Eins zwei. Sechs fünf. " * 200).strip()]]


def test_interactive_joins_sentences_with_nbest_scores_and_alignments(interactive, translator):
    text = "One two.\nSix five.\nOne two. Six five.\n"
    process = interactive(
        text, "--print-alignment", "--nbest=2", "--buffer-size=3", "--batch-size=3"
    )
    assert parse_lines(process) == translator.translate(text.splitlines(), nbest=2)

    sources, outputs, scores, alignments = (
        [row[0].split() for row in parse_lines(process, kind)] for kind in "SHPA"
    )
    assert sources[2] == sources[0] + sources[1]
    assert len(scores[2]) == len(outputs[2]) + 1
    pairs = [map(int, pair.split("-")) for pair in alignments[1]]
    shifted = [f"{source + len(sources[0])}-{target + len(outputs[0])}" for source, target in pairs]
    assert alignments[2] == alignments[0] + shifted

    whole_lines = parse_lines(interactive(text, "--no-split-sentences"))
    assert whole_lines == translator.translate(text.splitlines(), split_sentences=False, nbest=1)


def test_interactive_rejects_soft_alignment(interactive):
    assert (
        "only in fairseq-generate" in interactive("One.", "--print-alignment=soft").get_error_line()
    )


def test_rnn_splits_overlong_line(interactive):
    directory, model = STORED / "words", STORED / "gru_attention.pt"
    translator, line = Translator.load(directory, model), "Six five. " * 400
    assert translator.translate(line) == ("Sechs fünf. " * 400).strip()
    assert parse_lines(interactive(line, directory=directory, model=model)) == [
        [translator.translate(line)]
    ]


def test_fconv_trains_and_decodes_with_factors(command, tmp_path):
    directory, flags = STORED / "factored", "--optimizer=adam --batch-size=8 --max-update=1"
    sizes = [
        f"--{side}-{size}"
        for side in ("encoder", "decoder")
        for size in ("embed-dim=16", "layers=[(16,3)]")
    ]
    flags = "--arch=fconv", *sizes, *flags.split(), f"--save-dir={tmp_path}"
    command("train", directory, *flags).assert_success()
    model = tmp_path / "checkpoint_last.pt"
    translator = Translator.load(directory, model)
    assert len(translator.models[0].encoder.embed_tokens.tags) == 4
    expected = translator.translate(
        read_lines(directory / "test.en"),
        factors={"parity": read_lines(directory / "test.parity")},
        max_len_b=3,
        nbest=2,
    )
    process = command("generate", directory, f"--path={model}", "--max-len-b=3", "--nbest=2")
    assert parse_lines(process) == expected


def test_interactive_applies_bpe_flags(interactive):
    flags = "--bpe=sentencepiece", f"--sentencepiece-model={PLAIN / 'sentencepiece.bpe.model'}"
    assert parse_lines(interactive("Six five. One two.\n", *flags)) == [["Sechs fünf. Eins zwei."]]

    flags = *flags, "--remove-bpe=sentencepiece"
    assert parse_lines(interactive("Six five.\n", *flags)) == [["Sechs fünf."]]
    process = interactive("Six five.\n", *flags, without=[decoding.decode_byte_pieces])
    assert parse_lines(process) == [["Sechsfünf."]]


def test_interactive_reads_user_tags(interactive):
    directory, model = STORED / "factored", STORED / "factored_transformer.pt"
    sources, tags = read_lines(directory / "test.en"), read_lines(directory / "test.parity")
    flags = f"--factor=parity={directory / 'test.parity'}", "--buffer-size=5", "--batch-size=5"
    process = interactive("\n".join(sources), *flags, directory=directory, model=model)
    assert parse_lines(process) == Translator.load(directory, model).translate(
        sources, factors={"parity": tags}, nbest=1
    )
    assert (
        "--factor parity=FILE"
        in interactive("One.\n", directory=directory, model=model).get_error_line()
    )
    process = interactive(sources[0], *flags, directory=directory, model=model)
    assert "has 12 lines, but the text has 1" in process.get_error_line()


def test_constraints_use_fairseq_search(interactive):
    flags = (
        "--constraints",
        "--bpe=sentencepiece",
        f"--sentencepiece-model={PLAIN / 'sentencepiece.bpe.model'}",
    )
    process = interactive("One two.\tdrei\n", *flags)
    assert "drei" in parse_lines(process)[0][0] and "fairseq's own search" in process.output
    assert (
        "--sampling-heads does not work"
        in interactive("One.\n", *flags, "--sampling-heads").get_error_line()
    )


def test_constraints_are_segmented_and_assigned_to_their_sentence(interactive):
    process = interactive("One two.\tdrei\nOne two. Six five.\tfünf\tzwei\n", "--constraints")
    [forced], [unchanged] = parse_lines(process)
    assert "drei" in forced and "<unk>" not in process.output
    assert unchanged == "Eins zwei. Sechs fünf."
    assert (
        "--sampling does not work"
        in interactive("", "--constraints", "--sampling").get_error_line()
    )


def test_constraints_combine_with_ngram_blocking(interactive):
    flags = "--constraints", "--min-len=8"
    [[repeated]] = parse_lines(interactive("Two two two two.\tdrei\n", *flags))
    process = interactive("Two two two two.\tdrei\n", *flags, "--no-repeat-ngram-size=1")
    [[blocked]] = parse_lines(process)
    assert repeated.split().count("zwei") > 1 >= blocked.split().count("zwei")
    assert "drei" in blocked


def test_generate_rejects_flags_that_need_raw_text(command, data, trained):
    for flag in "--constraints", "--split-sentences":
        process = command("generate", data, f"--path={trained}", flag)
        assert "fairseq-interactive" in process.get_error_line()


@pytest.fixture(scope="module")
def paragraph_directory(tmp_path_factory):
    """A factored directory with paragraphs for validation, and a test set without references."""
    path = tmp_path_factory.mktemp("paragraphs")
    (path / "valid.en").write_text("Six five four. One two one.\nTwo six.\n")
    (path / "valid.de").write_text("Sechs fünf vier. Eins zwei eins.\nZwei sechs.\n", "utf-8")
    (path / "valid.parity").write_text("even odd even odd even odd\neven even\n")
    (path / "test.en").write_text("One two.\n")
    (path / "test.parity").write_text("odd even\n")
    flags = [f"--{split}={path / split}" for split in ("valid", "test")]
    flags += [f"--train={STORED}/factored/train", f"--vocab-from={STORED}/factored"]
    assert not main(["prepare", "-s=en", "-t=de", *flags, f"--destdir={path / 'data'}"])
    return path / "data"


def test_generate_translates_every_sentence(command, paragraph_directory):
    model = f"--path={STORED}/factored_transformer.pt"
    arguments = "generate", paragraph_directory, model, "--gen-subset=valid"
    expected = [[line] for line in read_lines(paragraph_directory / "valid.de")]
    process = command(*arguments)
    assert parse_lines(process) == expected and "BLEU = 100.00" in process.output
    assert parse_lines(command(*arguments, "--no-split-sentences")) != expected
    assert parse_lines(command(*arguments, "--score-reference")) == expected
    assert (
        "translated whole" in command(*arguments, "--print-alignment=soft").assert_success().output
    )


def test_validation_translates_every_sentence_and_needs_references(command, paragraph_directory):
    overrides = {"data": str(paragraph_directory), "eval_bleu": True}
    arguments = "validate", paragraph_directory, f"--path={STORED}/factored_transformer.pt"
    arguments += f"--model-overrides={overrides}", "--log-format=simple", "--batch-size=2"
    assert re.search(r"bleu.{1,4}100", command(*arguments).assert_success().output)
    assert "has no de side" in command(*arguments, "--valid-subset=test").get_error_line()


def test_generate_names_unregistered_architecture(command):
    process = command("generate", PLAIN, f"--path={MODEL}", before=unregister_transformer)
    assert re.search("architecture transformer.*--user-dir", process.get_error_line())


def unregister_transformer():
    del models.ARCH_MODEL_REGISTRY["transformer"], models.MODEL_REGISTRY["transformer"]


def test_generate_skips_blank_references(command, translator, tmp_path):
    references = read_lines(PLAIN / "test.de")
    references[1] = references[5] = ""
    directory = shutil.copytree(PLAIN, tmp_path / "data")
    (directory / "test.de").write_text("\n".join(references) + "\n", "utf-8")
    outputs = translator.translate(read_lines(PLAIN / "test.en"))
    pairs = [pair for pair in zip(outputs, references, strict=True) if pair[1]]
    outputs, references = zip(*pairs, strict=True)
    # Without a value, --remove-bpe names another style of subwords than this directory's.
    process = command("generate", directory, f"--path={MODEL}", "--remove-bpe")
    assert str(sacrebleu.corpus_bleu(outputs, [references])) in process.assert_success().output


def test_validation_bleu_uses_zh_tokenizer_and_current_weights(command, translator, tmp_path):
    digits = str.maketrans("123456", "一二三四五六")
    numbers = [f"{n}" for n in range(1111, 6667, 7) if set(f"{n}") <= set("123456")]
    (tmp_path / "all.en").write_text("".join(" ".join(n) + "\n" for n in numbers))
    (tmp_path / "all.zh").write_text("".join(n.translate(digits) + "\n" for n in numbers), "utf-8")
    directory, saved = tmp_path / "data", tmp_path / "run"
    flags = (
        f"--train={tmp_path / 'all'}",
        "--valid-size=20",
        "--unit=char",
        f"--destdir={directory}",
    )
    assert not main(["prepare", "-s=en", "-t=zh", *flags])

    flags = *f"{TRANSFORMER} {TRAINING}".split(), "--validate-interval=20", "--max-epoch=40"
    log = command(
        "train", directory, *flags, "--save-interval=20", "--eval-bleu", f"--save-dir={saved}"
    )
    first, last = map(float, re.findall(r"\| bleu ([\d.]+)", log.assert_success().output))
    outputs = Translator.load(directory, saved / "checkpoint_last.pt").translate(
        read_lines(directory / "valid.en")
    )
    expected = sacrebleu.corpus_bleu(
        outputs, [read_lines(directory / "valid.zh")], tokenize="zh"
    ).score
    assert last == pytest.approx(expected, abs=0.01) and last > first
