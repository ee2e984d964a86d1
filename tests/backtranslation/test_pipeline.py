import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairseq_ext.backtranslation.options import BacktranslationOptions
from fairseq_ext.backtranslation.pipeline import backtranslate
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.vocabulary import BOS
from fairseq_ext.errors import UserError
from fairseq_ext.tasks.translation import TranslationConfig, TranslationTask
from tests.backtranslation.conftest import UppercaseTranslator, read_files

MONO = [f"Tom malt {number} Hunde." for number in range(7)]


@pytest.fixture
def destdir(tmp_path):
    return tmp_path / "out"


def read_synthetic_pairs(destdir, split="train1"):
    directory = DataFolder.open(destdir)
    langs = directory.source_lang, directory.target_lang
    return list(zip(*(directory.text(split, lang) for lang in langs), strict=True))


def load_training_set(destdir, **options):
    task = TranslationTask.setup_task(TranslationConfig(data=str(destdir), **options))
    task.cfg.dataset_impl, task.cfg.required_seq_len_multiple = None, 1
    task.load_dataset("train", combine=True)
    data = task.dataset("train")
    return [(data[i]["source"].tolist(), data[i]["target"].tolist()) for i in range(len(data))]


def test_training_reads_upsampled_then_synthetic_pairs(
    parallel, run_backtranslation, destdir, pairs
):
    before = read_files(parallel.path)
    summary = run_backtranslation(parallel, MONO[:2], nbest=3, upsample_primary=2)
    synthetic_pairs = [(f"{text.upper()} {rank}", text) for text in MONO[:2] for rank in range(3)]
    decoded = [
        (parallel.source.decode(s), parallel.target.decode(t))
        for s, t in load_training_set(destdir)
    ]
    assert decoded == pairs[:60] * 2 + synthetic_pairs
    assert "6 synthetic pairs from 2 of 2 de sentences" in summary
    assert len(load_training_set(destdir, upsample_primary=1)) == 66
    assert read_files(parallel.path) == before
    assert DataFolder.open(destdir).compute_fingerprint() == parallel.compute_fingerprint()
    assert DataFolder.open(destdir).text("test", "de") == parallel.text("test", "de")


def test_held_out_known_repeated_and_long_lines_are_dropped(
    parallel, run_backtranslation, destdir, pairs, write
):
    lines = [
        pairs[61][1].upper(),
        pairs[75][1].rstrip(".") + " !",
        "Geheim.",
        pairs[3][1],
        MONO[0],
        "",
        MONO[0].lower(),
        "中" * 400,
        MONO[1],
    ]
    summary = run_backtranslation(parallel, lines, exclude=[str(write("other-test", ["geheim"]))])
    assert [target for _, target in read_synthetic_pairs(destdir)] == MONO[:2]
    for note in (
        "3 dropped: held out",
        "1 dropped: already in the training data",
        "1 dropped: repeating an earlier line",
        "1 dropped: over 1,024 tokens",
    ):
        assert note in summary


def test_selection_matches_naive_filter(parallel, run_backtranslation, tmp_path, pairs):
    rng = random.Random(0)
    pool = [target for _, target in pairs] + [f"Satz {number}." for number in range(40)]
    for trial in range(3):
        lines = rng.choices(pool, k=150)
        run_backtranslation(
            parallel, lines, destdir=tmp_path / str(trial), part_size=rng.randint(5, 30)
        )
        expected = [line for line in dict.fromkeys(lines) if line.startswith("Satz")]
        assert [target for _, target in read_synthetic_pairs(tmp_path / str(trial))] == expected


def test_blank_or_held_out_source_is_dropped(parallel, run_backtranslation, destdir, pairs):
    model = UppercaseTranslator(parallel, {MONO[0]: pairs[72][0], MONO[1]: ""})
    summary = run_backtranslation(parallel, MONO[:3], model)
    assert read_synthetic_pairs(destdir) == [(f"{MONO[2].upper()} 0", MONO[2])]
    assert "1 sources dropped: blank" in summary and "1 sources dropped: held out" in summary


def test_held_out_lines_match_despite_unknown_words(
    prepare_pairs, write_aligned, pairs, run_backtranslation, destdir
):
    test = [("Tom sees zebras.", "Tom sieht Zebras.")]
    parallel = prepare_pairs(pairs, unit="word", test=[[write_aligned("test", test)]])
    for path in [parallel.path / "manifest.json", *parallel.path.glob("t*.[ed][ne]")]:
        path.unlink()
    bare = DataFolder.open(parallel.path)
    # Without a manifest, text is split at spaces into the dictionary's symbols.
    run_backtranslation(bare, ["▁Tom ▁sieht ▁Zebras .", "▁Tom ▁sieht ▁Tom ."])
    assert DataFolder.open(destdir).text("train1", "de") == ["▁Tom ▁sieht ▁Tom ."]
    assert len(load_training_set(destdir)) == 81


def test_factors_are_derived_and_tag_is_reserved_id(
    prepare_pairs, pairs, run_backtranslation, destdir
):
    parallel = prepare_pairs(pairs, factors=["case", "subword"], vocab_size=330)
    model = UppercaseTranslator(parallel, {MONO[0]: "<s> Tom loves NASA."})
    run_backtranslation(parallel, MONO[:2], model, tag=True)
    sources = [source for source, _ in load_training_set(destdir)]
    plain = parallel.encode_source(["<s> Tom loves NASA.", f"{MONO[1].upper()} 0"])
    assert max(plain[0]) > len(parallel.source) and BOS not in plain[0]
    assert sources[80:] == [[BOS, *codes] for codes in plain]
    assert sources[:80] == parallel.encode_source([source for source, _ in pairs])


def test_user_tags_are_unknown_on_synthetic_side(
    prepare_pairs, pairs, write, run_backtranslation, destdir
):
    tags = write("roles", [" ".join("x" for _ in source.split()) for source, _ in pairs])
    parallel = prepare_pairs(pairs, factor=[("role", str(tags))], vocab_size=330)
    run_backtranslation(parallel, ["Ein Hund"])
    assert (
        load_training_set(destdir)[-1][0]
        == parallel.encode_source(["EIN HUND 0"], {"role": ["? ? ?"]})[0]
    )


def test_reverse_direction_of_directory(parallel, run_backtranslation, destdir, pairs):
    backward = DataFolder.open(parallel.path, "de", "en")
    run_backtranslation(backward, ["A dog.", pairs[75][0]])
    assert read_synthetic_pairs(destdir) == [("A DOG. 0", "A dog.")]
    assert parallel.target.decode(load_training_set(destdir)[0][0]) == pairs[0][1]


def test_second_round_adds_split(parallel, run_backtranslation, destdir, tmp_path):
    run_backtranslation(parallel, MONO[:3])
    run_backtranslation(DataFolder.open(destdir), MONO, destdir=tmp_path / "again")
    assert [target for _, target in read_synthetic_pairs(tmp_path / "again", "train2")] == MONO[3:]
    assert len(load_training_set(tmp_path / "again")) == 67


def test_resume_skips_finished_parts(parallel, run_backtranslation, destdir, tmp_path):
    run_backtranslation(parallel, MONO, destdir=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        run_backtranslation(
            parallel, MONO, UppercaseTranslator(parallel, stop_after=4), part_size=2
        )
    assert not destdir.exists()
    with pytest.raises(UserError, match="another --input"):
        run_backtranslation(parallel, MONO[::-1], part_size=2)
    with pytest.raises(UserError, match="another --nbest"):
        run_backtranslation(parallel, MONO, nbest=2, part_size=2)
    model = UppercaseTranslator(parallel)
    run_backtranslation(parallel, MONO, model, part_size=2)
    run_backtranslation(parallel, MONO, model)
    assert model.inputs == MONO[4:]
    assert read_files(destdir) == read_files(tmp_path / "whole")
    assert not (tmp_path / "out.backtranslating").exists()


def test_last_shard_writes_directory(parallel, run_backtranslation, destdir):
    models = [UppercaseTranslator(parallel), UppercaseTranslator(parallel)]
    assert "2 of 4 parts remain" in run_backtranslation(
        parallel, MONO, models[1], part_size=2, num_shards=2, shard_id=1
    )
    assert not destdir.exists()
    run_backtranslation(parallel, MONO, models[0], part_size=2, num_shards=2)
    assert models[1].inputs == [MONO[2], MONO[3], MONO[6]]
    assert sorted(models[0].inputs + models[1].inputs) == MONO
    assert [target for _, target in read_synthetic_pairs(destdir)] == MONO


def test_concurrent_shards(parallel, write, destdir):
    files = [str(write("mono", MONO))]
    common = {
        "data": parallel.path,
        "input": files,
        "destdir": destdir,
        "part_size": 2,
        "num_shards": 5,
    }
    shards = [BacktranslationOptions(**common, shard_id=index) for index in range(5)]
    with ThreadPoolExecutor(5) as pool:
        list(
            pool.map(lambda options: backtranslate(UppercaseTranslator(parallel), options), shards)
        )
    assert [target for _, target in read_synthetic_pairs(destdir)] == MONO


def test_overwrite_replaces_only_earlier_result(parallel, run_backtranslation, destdir, tmp_path):
    other = shutil.copytree(parallel.path, tmp_path / "other")
    before = read_files(parallel.path)
    for path, message in (parallel.path, "holds the input"), (other, "did not write"):
        with pytest.raises(UserError, match=message):
            run_backtranslation(parallel, MONO, destdir=path, overwrite=True)
    assert read_files(parallel.path) == read_files(other) == before

    run_backtranslation(parallel, MONO)
    (destdir / "checkpoint.pt").write_text("kept")
    with pytest.raises(UserError, match="another --tag"):
        run_backtranslation(parallel, MONO, tag=True)
    run_backtranslation(parallel, MONO[:1], overwrite=True)
    assert (
        len(read_synthetic_pairs(destdir)) == 1
        and (destdir / "checkpoint.pt").read_text() == "kept"
    )


def test_input_without_new_lines_is_rejected(parallel, run_backtranslation, destdir, pairs):
    with pytest.raises(UserError, match="1 held out, 1 already in the training data"):
        run_backtranslation(parallel, [pairs[0][1], pairs[79][1]])
    with pytest.raises(UserError, match="empty"):
        run_backtranslation(parallel, [""])
    assert not destdir.exists()


def test_source_language_input_is_rejected(parallel, run_backtranslation):
    with pytest.raises(UserError, match="reads as en; to improve en to de, backtranslate takes de"):
        run_backtranslation(parallel, [f"My aunt sees {number} birds." for number in range(5)])


@pytest.mark.parametrize("options", [{"shard_id": 1}, {"part_size": 0}, {"upsample_primary": 0}])
def test_out_of_range_options_are_rejected(options, destdir):
    with pytest.raises(UserError, match=next(iter(options)).replace("_", "-")):
        BacktranslationOptions(data=destdir, destdir=destdir, **options)


def test_held_out_sentences_of_either_side_are_dropped(
    prepare_pairs, write_aligned, run_backtranslation, destdir
):
    langs = ("post", "response")
    test = [[write_aligned("test", [("Held-out post", "Held-out response")], langs)]]
    parallel = prepare_pairs([("Hello", "Hi")], langs, test=test)
    model = UppercaseTranslator(parallel, {"Leaks": "held out response।"})
    run_backtranslation(parallel, ["held out post؟", "Leaks", "Safe"], model)
    assert read_synthetic_pairs(destdir) == [("SAFE 0", "Safe")]


def test_paragraph_with_held_out_sentence_is_dropped(parallel, run_backtranslation, destdir, pairs):
    source, target = pairs[73][0], pairs[73][1]
    long_source, long_target = "She paints the street again.", "Sie malt die Straße noch einmal."
    excluded = destdir.with_name("excluded")
    excluded.write_text(f"{source} {long_source}\n{target} {long_target}\n")
    model = UppercaseTranslator(parallel, {MONO[0]: f"It rains. {long_source}"})
    run_backtranslation(
        parallel, [f"Es regnet. {long_target}", *MONO[:2]], model, exclude=[str(excluded)]
    )
    assert [target for _, target in read_synthetic_pairs(destdir)] == MONO[1:2]
