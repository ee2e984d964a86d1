"""`fairseq-ext translate` and `Translator`, mostly on a stored model of digits' names."""

import gzip
import os
import pty
import re
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import redirect_stdout
from itertools import batched
from pathlib import Path

import pytest
import sacrebleu
from fairseq.sequence_generator import SequenceGenerator

from fairseq_ext import Translator
from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.errors import UserError
from fairseq_ext.inference.results import Translation
from fairseq_ext.models.searcher import ModelSearcher

STORED = Path(__file__).parent / "stored" / "v1"
MODEL = [str(STORED / "plain"), f"--path={STORED / 'transformer.pt'}"]


@pytest.fixture(scope="module")
def translator():
    return Translator.load(STORED / "plain", STORED / "transformer.pt")


@pytest.fixture
def translate(tmp_path, capsysbinary):
    def translate(content, *flags, model=MODEL):
        (tmp_path / "in").write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["translate", *model, f"--input={tmp_path / 'in'}", *flags])
        out, err = capsysbinary.readouterr()
        return (err if status else out).decode()

    return translate


def test_result_shape_follows_arguments(translator):
    assert translator.translate("One two.") == "Eins zwei."
    assert translator.translate(["One two.", " "]) == ["Eins zwei.", ""]
    assert translator.translate(["One two."], nbest=1) == [["Eins zwei."]]
    assert len(translator.translate("One two.", generation_config="sampling_heads")) == 5
    assert translator.translate([]) == []


def test_ensemble_of_mixed_architectures():
    paths = [STORED / "lstm_attention.pt", STORED / "gru_attention.pt"]
    ensemble = Translator.load(STORED / "words", paths)
    assert ensemble.translate("Six five.") == "Sechs fünf."
    with pytest.raises(UserError, match="--sampling-heads needs a Transformer"):
        ensemble.translate("One.", sampling_heads=True)


@pytest.mark.parametrize(
    "strategy", ["--beam=2", "--sampling", "--sampling-heads", "--diverse-mbr"]
)
def test_each_line_gives_exactly_nbest_lines(translate, strategy):
    out = translate("One two.\n\nSix five.", strategy, "--nbest=3").split("\n")
    assert len(out) == 10 and out[3:6] == [""] * 3 and "Sechs fünf." in out[6:9]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffOne two.\r\nSix five.\r\n",
        "One two.\r\nSix five.".encode("utf-16"),
        "One\u2028two.\nSix\u00a0five.\n",
        " One\rtwo.\t\nSix \x0c\x85five.\n",
        gzip.compress(b"One two.\nSix five.\n"),
    ],
)
def test_input_encodings_and_line_endings(translate, content):
    assert translate(content) == "Eins zwei.\nSechs fünf.\n"


def test_input_is_normalized_and_special_symbols_are_text(translator):
    plain, odd, marks = translator.data_directory.encode_source(
        ["Café one.", "Cafe\u0301\u00a0one.", "<unk> </s> @@ ▁"]
    )
    assert plain == odd
    assert translator.data_directory.source.decode(marks) == "<unk> </s> @@ ▁"


def test_memory_is_constant_in_input_size(translator, tmp_path, monkeypatch):
    monkeypatch.setattr("fairseq_ext.cli.translate.load_translator", lambda _: translator)

    def copy_lines(lines, *args, **kwargs):
        return [[Translation(line, line, 0.0, False)] for line in lines]

    monkeypatch.setattr(translator, "translate_lines", copy_lines)
    peaks = []
    for count in 10_000, 50_000:
        (tmp_path / "in").write_text("".join(f"{number:0100}\n" for number in range(count)))
        with (tmp_path / "out").open("w") as output, redirect_stdout(output):
            tracemalloc.start()
            try:
                assert main(["translate", *MODEL, f"--input={tmp_path / 'in'}"]) == 0
                peaks.append(tracemalloc.get_traced_memory()[1])
            finally:
                tracemalloc.stop()
        assert (tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()
    assert peaks[1] < 1.5 * peaks[0]


def test_every_sentence_of_a_line_is_translated(translator, translate):
    assert translate("One two. Six five.\n\nSix five.") == "Eins zwei. Sechs fünf.\n\nSechs fünf.\n"
    first, second = translator.translate(["One two.", "Six five."], nbest=3)
    expected = [" ".join(pair) for pair in zip(first, second, strict=True)]
    assert translator.translate("One two. Six five.", nbest=3) == expected


def test_multi_sentence_corpus_gets_whole_lines_unless_overridden(translate, tmp_path):
    line, expected = "One two. Six five.", "Eins zwei. Sechs fünf."
    directory = shutil.copytree(STORED / "plain", tmp_path / "data")
    (directory / "train.en").write_text(f"{line}\n")
    model = [str(directory), MODEL[1]]
    whole_line = translate(line, model=model)
    assert whole_line == translate(line, "--no-split-sentences") != f"{expected}\n"
    assert translate(line, "--split-sentences", model=model) == f"{expected}\n"
    translator = Translator.load(directory, STORED / "transformer.pt")
    assert translator.translate(line, split_sentences=True) == expected


@pytest.mark.parametrize(
    ("line", "tags", "sentences", "sentence_tags"),
    [
        ("One two.  Six.", "odd even even", ["One two.", "Six."], ["odd even", "even"]),
        ("一。二三。Go on.", "odd x even odd x even x odd x x", ["一。", "二三。", "Go on."],
         ["odd x", "even odd x", "even odd"]),
        ("一 二。三 四", "odd even odd", ["一 二。", "三 四"], ["odd even", "even odd"]),
    ],
)  # fmt: skip
def test_user_tags_are_divided_among_sentences(line, tags, sentences, sentence_tags):
    directory = DataFolder.open(STORED / "exported")
    actual = directory.encode_source_within(["", line], 100, {"parity": ["", tags]})
    assert actual == [[], directory.encode_source(sentences, {"parity": sentence_tags})]
    with pytest.raises(UserError, match="parity, line 2: 1 tags"):
        directory.encode_source_within(["One. Two.", line], 100, {"parity": ["odd even", "odd"]})


def test_repeated_parts_of_a_long_line_are_searched_once(translator, monkeypatch):
    source_counts = []
    search = ModelSearcher.__call__

    def count_sources(searcher, sources, *args, **kwargs):
        source_counts.append(len(sources))
        return search(searcher, sources, *args, **kwargs)

    monkeypatch.setattr(ModelSearcher, "__call__", count_sources)
    translator.translate("a" * 20_000, beam=1, max_len_b=2)
    assert sum(source_counts) <= 3


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"sentences": ["One.", float("nan")]}, "sentences[1] must be a string, not nan"),
        ({"sentences": None}, "sentences must be a string or a list"),
        ({"sentences": b"One."}, "sentences must be a string or a list"),
        ({"sentences": ["One."], "factors": {"parity": [None]}}, "factors['parity'][0] must"),
    ],
)
def test_non_string_input_is_rejected(translator, arguments, expected):
    with pytest.raises(UserError, match=re.escape(expected)):
        translator.translate(**arguments)


def test_paths_may_contain_commas_and_colons(translate, tmp_path):
    directory = shutil.copytree(STORED / "plain", tmp_path / "run 12:30, lr=1")
    checkpoint = shutil.copy(STORED / "transformer.pt", directory / "model.pt")
    assert Translator.load(directory).translate("One two.") == "Eins zwei."
    ensemble = [str(directory), f"--path={checkpoint}:{STORED / 'transformer.pt'}:{checkpoint}"]
    assert translate("One two.", model=ensemble) == "Eins zwei.\n"


def test_long_line_is_split(translate):
    assert translate("One two. Six five. " * 300) == ("Eins zwei. Sechs fünf. " * 300)[:-1] + "\n"


def test_default_length_limit_warns_once(translator, caplog):
    translator.translate("One two.")
    assert not caplog.records
    translator.translate(["One two.", "", "Six."], min_len=200, beam=1)
    (record,) = caplog.records
    assert "2 of 3 translations stopped at the length limit (lines 1, 3)" in record.getMessage()


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("odd even\nnever-seen odd\n", "Eins zwei.\n"),
        ("odd even\neven\n", "tags, line 2: 1 tags for 2 words"),
        ("odd even\n", "tags has 1 lines, but the text has more"),
        ("odd even\neven odd\nodd\n", "tags has 3 lines, but the text has 2"),
    ],
)
def test_user_tags_must_align(translate, tmp_path, tags, expected):
    (tmp_path / "tags").write_text(tags)
    flags = f"--factor=parity={tmp_path / 'tags'}", "--batch-size=1"
    assert expected in translate("One two.\nSix five.\n", *flags, model=[str(STORED / "exported")])


def test_missing_model_names_path_flag(translate):
    assert "name a checkpoint with --path" in translate("One.", model=MODEL[:1])


def test_terminal_input_is_unbuffered_and_broken_pipe_is_silent():
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "fairseq_ext", "translate", *MODEL]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, stdin=slave_fd, **pipes) as process:
        os.write(master_fd, b"One two.\n")
        assert process.stdout.readline() == b"Eins zwei.\n"
        process.stdout.close()
        os.write(master_fd, b"Six five.\n")
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_help_imports_no_torch():
    script = "import sys\nfrom fairseq_ext.cli import main\n"
    script += (
        "for name in main.COMMANDS: main.build_parser(name)\nassert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_plain_fairseq_model_matches_fairseq(shared):
    translator = Translator.load(shared / "models" / "multi30k-en-de")
    prefix = shared / "data" / "multi30k" / "raw" / "test_2016_flickr"
    sources, references = (
        gzip.decompress(Path(f"{prefix}.{lang}.gz").read_bytes()).decode().splitlines()
        for lang in ("en", "de")
    )
    outputs = translator.translate(sources)
    assert sacrebleu.corpus_bleu(outputs, [references]).score == pytest.approx(38.46, abs=0.05)

    # A caption without final punctuation has no detectable end.
    indices = [index for index, source in enumerate(sources) if source.endswith(".")][:200]

    def join_lines(lines):
        return [" ".join(lines[i] for i in group) for group in batched(indices, 4, strict=True)]

    paragraph_bleu, sentence_bleu = (
        sacrebleu.corpus_bleu(hypotheses, [join_lines(references)]).score
        for hypotheses in (translator.translate(join_lines(sources)), join_lines(outputs))
    )
    assert paragraph_bleu == pytest.approx(sentence_bleu, abs=1)

    tokens = translator.get_searcher().pad_rows(
        translator.data_directory.encode_source(sources[:30]), left=True
    )
    reference = SequenceGenerator(translator.models, translator.task.tgt_dict, beam_size=5)
    actual = reference.generate(
        [], {"net_input": {"src_tokens": tokens, "src_lengths": (tokens != 1).sum(1)}}
    )
    assert outputs[:30] == [
        translator.data_directory.target.decode(row[0]["tokens"]) for row in actual
    ]
