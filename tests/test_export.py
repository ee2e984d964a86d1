import json
import shutil
import subprocess
import sys
from argparse import Namespace
from unittest import mock

import pytest
import torch
from fairseq_cli import train

import fairseq_ext.plugin  # noqa: F401
from fairseq_ext import Translator
from fairseq_ext.checkpoints import read_checkpoint, write_checkpoint
from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.export.averaging import select_checkpoints
from tests.corpus.conftest import OBJECTS, SUBJECTS, VERBS

PAIRS = [
    [" ".join(words) + "." for words in zip(subject, verb, direct_object, strict=True)]
    for subject in SUBJECTS
    for verb in VERBS
    for direct_object in OBJECTS
]
SENTENCES = [source for source, _ in PAIRS[::7]]
TRANSFORMER = (
    "--arch transformer --encoder-layers 1 --decoder-layers 2 --encoder-embed-dim 32 "
    "--encoder-ffn-embed-dim 40 --encoder-attention-heads 2 --decoder-attention-heads 2 "
    "--share-all-embeddings"
)
RECURRENT = (
    "--encoder-embed-dim 32 --decoder-embed-dim 16 --encoder-hidden-size 16 "
    "--decoder-hidden-size 16 --decoder-out-embed-dim 16 --encoder-layers 1 --decoder-layers 1"
)


def prepare(directory, *flags, unit=("--unit", "word")):
    directory.mkdir(exist_ok=True)
    for side, lang in enumerate(("en", "de")):
        (directory / f"text.{lang}").write_text("".join(f"{pair[side]}\n" for pair in PAIRS))
    common = ["-s", "en", "-t", "de", *unit, "--valid-size", "4", "--workers", "1"]
    paths = ["--train", str(directory / "text"), "--destdir", str(directory / "data")]
    assert main(["prepare", *common, *paths, *flags]) == 0
    return directory / "data"


def train_run(data, save_dir, flags, epochs=1):
    common = f"--optimizer adam --lr 0.005 --batch-size 20 --dropout 0 --max-epoch {epochs}"
    argv = ["train", str(data), f"--save-dir={save_dir}", *f"{common} {flags}".split()]
    with mock.patch.object(sys, "argv", argv):
        train.cli_main()
    return save_dir


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("tagged"), "--factors", "case")


@pytest.fixture(scope="module")
def run(data):
    return train_run(data, data.parent / "run", f"{TRANSFORMER} --keep-last-epochs 3", epochs=12)


@pytest.fixture
def destdir(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def export(data, destdir):
    def export(path, *flags, data=data, destdir=destdir):
        arguments = ["export", data, "--path", path, "--destdir", destdir, *flags]
        assert main(list(map(str, arguments))) == 0
        return destdir

    return export


@pytest.fixture
def export_error(export, capsys):
    def export_error(*args, **options):
        with pytest.raises(AssertionError, match="1 == 0"):
            export(*args, **options)
        return capsys.readouterr().err.splitlines()[-1]

    return export_error


@pytest.fixture
def alter_checkpoint(run, tmp_path):
    def alter_checkpoint(change):
        state = read_checkpoint(run / "checkpoint_last.pt")
        change(state)
        write_checkpoint(state, tmp_path / "altered.pt")
        return tmp_path / "altered.pt"

    return alter_checkpoint


def read_weights(path):
    return read_checkpoint(path)["model"]


def test_best_checkpoint_exports_to_relocatable_directory(export, data, run, tmp_path):
    moved = export(run).rename(tmp_path / "moved")
    expected = Translator.load(data, run / "checkpoint_best.pt").translate(SENTENCES)
    assert Translator.load(moved).translate(SENTENCES) == expected
    torch.testing.assert_close(
        read_weights(moved / "model.pt"), read_weights(run / "checkpoint_best.pt")
    )
    assert not list(moved.glob("train*"))


def test_optimizer_state_and_paths_are_stripped(export, data, run):
    model = export(run) / "model.pt"
    assert str(data.parent).encode() in (run / "checkpoint_best.pt").read_bytes()
    assert str(data.parent).encode() not in model.read_bytes()
    assert "last_optimizer_state" not in read_checkpoint(model)


@pytest.mark.parametrize("by_name", [True, False])
def test_averaging_keeps_tied_weights(export, run, by_name):
    paths = [run / f"checkpoint{epoch}.pt" for epoch in (10, 11, 12)]
    arguments = [":".join(map(str, paths))] if by_name else [run, "--average-last", 3]
    actual = read_weights(export(*arguments) / "model.pt")
    parts = list(map(read_weights, paths))
    torch.testing.assert_close(actual, {name: sum(p[name] for p in parts) / 3 for name in parts[0]})
    tables = actual["encoder.embed_tokens.weight"], actual["decoder.output_projection.weight"]
    assert tables[0].data_ptr() == tables[1].data_ptr()


def test_last_checkpoints_are_sorted_by_progress(tmp_path):
    order = ["2", "_3_90", "_3_100", "3", "9", "_10_400", "10"]
    for name in (*order, "_best", "_last", ".best_bleu_9.000"):
        (tmp_path / f"checkpoint{name}.pt").touch()
    expected = [tmp_path / f"checkpoint{name}.pt" for name in order[1:]]
    assert select_checkpoints([tmp_path], 6) == expected


def test_run_without_validation_exports_last_checkpoint(tmp_path):
    (tmp_path / "checkpoint_last.pt").touch()
    assert select_checkpoints([tmp_path]) == [tmp_path / "checkpoint_last.pt"]


def test_plain_fairseq_loads_export(export, run):
    directory = export(run, "--average-last", 2)
    script = """
import argparse, sys, torch
from fairseq.models.transformer import TransformerModel
torch.serialization.add_safe_globals([argparse.Namespace])
print(TransformerModel.from_pretrained(sys.argv[1]).translate("▁Tom ▁sees ▁apples .", beam=5))
assert "fairseq_ext" not in sys.modules
"""
    process = subprocess.run(
        [sys.executable, "-c", script, directory], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    translator = Translator.load(directory)
    assert translator.data_directory.target.join(
        process.stdout.splitlines()[-1]
    ) == translator.translate("Tom sees apples.")


def test_export_can_be_fine_tuned(export, data, run, tmp_path):
    model = export(run) / "model.pt"
    tuned = train_run(
        data,
        tmp_path / "tuned",
        f"{TRANSFORMER} --lr 0 --finetune-from-model {model} --stop-min-lr -1",
    )
    torch.testing.assert_close(read_weights(tuned / "checkpoint_last.pt"), read_weights(model))


@pytest.mark.parametrize(
    "arch", ["transformer", "gru_attention", "lstm_seq2seq", "lstm_reconstructor", "lstm"]
)
def test_architectures_export_with_factors(export, export_error, data, tagged, tmp_path, arch):
    directory = (
        data if arch == "lstm" else tagged
    )  # fairseq's input_directory LSTM reads no factors
    flags = TRANSFORMER if arch == "transformer" else f"--arch {arch} {RECURRENT}"
    run = train_run(directory, tmp_path / "run", flags, epochs=2)
    expected = Translator.load(directory, run / "checkpoint2.pt").translate(SENTENCES, max_len_b=5)
    model = export(run, "--average-last", 1, data=directory)
    assert Translator.load(model).translate(SENTENCES, max_len_b=5) == expected
    export(run, "--average-last", 2, "--overwrite", data=directory)

    cause = "source factors (case)" if arch == "transformer" else "only --arch transformer"
    served = tmp_path / "served"
    assert cause in export_error(run, "--format", "ctranslate2", data=directory, destdir=served)
    assert not list(tmp_path.glob("*served*"))


def translate_with_ctranslate2(path, sentences, beam):
    engine = pytest.importorskip("ctranslate2").Translator(str(path), intra_threads=1)
    directory = DataFolder.open(path)
    tokens = [
        [directory.source.symbols[i] for i in ids[:-1]]
        for ids in directory.source.encode(sentences)
    ]
    actual = engine.translate_batch(tokens, beam_size=beam)
    return [directory.target.join(" ".join(item.hypotheses[0])) for item in actual]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--encoder-normalize-before --decoder-normalize-before --activation-fn gelu "
        "--encoder-learned-pos --layernorm-embedding --no-scale-embedding --decoder-layerdrop 0.01",
    ],
)
def test_ctranslate2_matches_translator(export, data, run, tmp_path, flags):
    pytest.importorskip("ctranslate2")
    if flags:
        run = train_run(data, tmp_path / "run", f"{TRANSFORMER} {flags}", epochs=12)
    served = export(run, "--format", "ctranslate2")
    translator = Translator.load(data, run / "checkpoint_best.pt")
    for beam in (1, 5):
        expected = translator.translate(SENTENCES, beam=beam)
        assert len(set(expected)) > 3, "the model must have learnt to read its source"
        assert translate_with_ctranslate2(served, SENTENCES, beam) == expected


def test_int8_is_smaller_and_translates(export, run, tmp_path):
    pytest.importorskip("ctranslate2")
    full = export(run, "--format", "ctranslate2", destdir=tmp_path / "full")
    small = export(run, "--format", "ctranslate2", "--quantization", "int8")
    assert (small / "model.bin").stat().st_size < (full / "model.bin").stat().st_size - 50_000
    outputs = [translate_with_ctranslate2(item, SENTENCES, 1) for item in (full, small)]
    assert sum(a == b for a, b in zip(*outputs, strict=True)) > len(SENTENCES) / 2


def test_missing_ctranslate2_extra_is_named(export_error, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    assert "fairseq-ext[export]" in export_error(run, "--format", "ctranslate2")


def test_overwrite_replaces_only_earlier_export(export, export_error, data, run, destdir):
    export(run, "--average-last", 1)
    (destdir / "notes.txt").write_text("mine")
    before = (destdir / "model.pt").read_bytes()
    assert "add --overwrite" in export_error(run)
    assert "only 3 numbered" in export_error(run, "--average-last", 4, "--overwrite")
    assert "holds the input" in export_error(destdir / "model.pt", "--overwrite")
    assert (destdir / "model.pt").read_bytes() == before
    export(run, "--average-last", 3, "--overwrite")
    assert (destdir / "model.pt").read_bytes() != before
    assert (destdir / "notes.txt").read_text() == "mine"

    for input_directory in (data, run, data.parent):
        assert "holds the input" in export_error(run, "--overwrite", destdir=input_directory)
    other = shutil.copytree(data, destdir.with_name("other"))
    assert "export did not write" in export_error(run, "--overwrite", destdir=other)


def set_flags(**flags):
    def change(state):
        state["cfg"].model = Namespace(**vars(state["cfg"].model) | flags)

    return change


def randomize_weights(state):
    state["model"] = {name: torch.randn_like(item) for name, item in state["model"].items()}


FC = "encoder.layers.0.fc1.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (set_flags(encoder_attention_heads=4), "--encoder-attention-heads is 4 in one and 2"),
        (lambda state: state["model"].pop(FC), f"only one has {FC}"),
        (lambda state: state["model"].update({FC: torch.ones(3, 5)}), "[3, 5] and [40, 32]"),
        (lambda state: state["model"][FC].fill_(torch.nan), "has diverged"),
        (lambda state: state["data_fingerprint"].update(factors="pos"), "different factors"),
        (randomize_weights, "separate runs"),
    ],
)
def test_mismatched_checkpoints_are_rejected(
    export_error, alter_checkpoint, run, destdir, change, cause
):
    assert cause in export_error(f"{alter_checkpoint(change)}:{run / 'checkpoint_last.pt'}")
    assert not destdir.exists()


def test_training_flags_may_differ_in_average(export, alter_checkpoint, run):
    resumed = alter_checkpoint(set_flags(lr=[0.1], max_epoch=99, dropout=0.5, save_dir="elsewhere"))
    assert (export(f"{resumed}:{run / 'checkpoint_last.pt'}") / "model.pt").exists()


def test_invalid_flags_are_rejected(export_error, data, run):
    assert "needs --format ctranslate2" in export_error(run, "--quantization", "int8")
    assert "--save-dir" in export_error(run / "checkpoint_last.pt", "--average-last", 2)
    assert "1 or more" in export_error(run, "--average-last", 0)
    assert "has no checkpoint_best.pt" in export_error(data)
    assert "no such checkpoint" in export_error(run / "missing.pt")
    assert "with --path" in export_error("")


def test_quantization_noise_model_exports(export, data, tmp_path):
    run = train_run(data, tmp_path / "run", f"{TRANSFORMER} --quant-noise-pq 0.1")
    original = Translator.load(data, run / "checkpoint_best.pt")
    exported = Translator.load(export(run))
    tokens = torch.tensor([[5, 6, 7, 2]])
    inputs = tokens, torch.tensor([4]), tokens
    torch.testing.assert_close(exported.models[0](*inputs)[0], original.models[0](*inputs)[0])


def test_checkpoint_suffix_is_inferred_or_given(export, export_error, run, tmp_path):
    renamed = tmp_path / "renamed"
    renamed.mkdir()
    for path in run.glob("*.pt"):
        shutil.copy(path, renamed / f"{path.stem}_v1.pt")
    expected = read_weights(run / "checkpoint_best.pt")
    torch.testing.assert_close(read_weights(export(renamed) / "model.pt"), expected)
    last_two = [renamed / "checkpoint11_v1.pt", renamed / "checkpoint12_v1.pt"]
    assert select_checkpoints([renamed], 2) == last_two

    (renamed / "checkpoint_last-b.pt").touch()
    assert "suffixes -b, _v1; name a file" in export_error(renamed, "--overwrite")
    export(renamed, "--overwrite", "--checkpoint-suffix=_v1", "--average-last", 2)


def test_ctranslate2_attention_is_mean_of_heads(export, data, run):
    ctranslate2 = pytest.importorskip("ctranslate2")
    engine = ctranslate2.Translator(str(export(run, "--format", "ctranslate2")), intra_threads=1)
    translator = Translator.load(data, run / "checkpoint_best.pt")
    source, target = translator.data_directory.source, translator.data_directory.target
    (ids,) = source.encode(SENTENCES[:1])
    symbols = [source.symbols[index] for index in ids[:-1]]
    (result,) = engine.translate_batch([symbols], beam_size=1, return_attention=True)
    prefix = torch.tensor([[2, *map(target.symbols.index, result.hypotheses[0][:-1])]])
    _, extra = translator.models[0](torch.tensor([ids]), torch.tensor([len(ids)]), prefix)
    actual = torch.tensor(result.attention[0])
    expected = extra["attn"][0][0, : len(actual), : actual.shape[1]]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("has_absolute_path", [False, True])
def test_spacy_pipeline_is_bundled(export, tmp_path, has_absolute_path):
    pipeline = pytest.importorskip("spacy").blank("xx")
    pipeline.add_pipe("attribute_ruler").add([[{"IS_TITLE": True}]], {"POS": "PROPN"})
    pipeline.to_disk(tmp_path / "pipeline")
    data = prepare(tmp_path / "corpus", f"--tagger=pos=spacy:{tmp_path}/pipeline")
    if has_absolute_path:  # as earlier releases recorded it
        (factor,) = json.loads((data / "factors.json").read_bytes())
        factor["method"] = f"spacy:{tmp_path}/pipeline"
        (data / "factors.json").write_text(json.dumps([factor]))
    expected = DataFolder.open(data).encode_source(SENTENCES)
    model = export(train_run(data, tmp_path / "run", TRANSFORMER), data=data)
    model = model.rename(tmp_path / "moved")
    for name in "pipeline", "corpus":
        shutil.rmtree(tmp_path / name)

    exported = Translator.load(model).data_directory
    assert exported.encode_source(SENTENCES) == expected
    assert str(tmp_path) not in (model / "factors.json").read_text()
    reused = prepare(tmp_path / "reused", f"--vocab-from={model}", unit=())
    shutil.rmtree(model)
    assert DataFolder.open(reused).compute_fingerprint() == exported.compute_fingerprint()
    assert DataFolder.open(reused).encode_source(SENTENCES) == expected


def test_paths_may_contain_colon_and_comma(export, data, run, tmp_path):
    directory = tmp_path / "12:30,a"
    data = shutil.copytree(data, directory / "data")
    run = shutil.copytree(run, directory / "run")
    checkpoints = f"{run}/checkpoint11.pt:{run}/checkpoint12.pt"
    actual = export(checkpoints, data=data, destdir=directory / "listed") / "model.pt"
    expected = export(run, "--average-last", 2, data=data) / "model.pt"
    torch.testing.assert_close(read_weights(actual), read_weights(expected))
