"""Reading runs, grouping seeds into systems, and the training table."""

import json

import pytest

from fairseq_ext.cli.main import main
from fairseq_ext.errors import UserError
from fairseq_ext.report import tables
from fairseq_ext.report.comparison import Comparison
from fairseq_ext.report.names import find_common_name, shorten_names
from fairseq_ext.report.options import ReportOptions
from fairseq_ext.report.runs import History
from fairseq_ext.report.sweep_table import format_sweep_summary
from fairseq_ext.report.systems import find_config_differences, find_system, find_trials
from tests.report.conftest import write_run


def build_comparison(*paths, **flags):
    options = ReportOptions(paths, **flags)
    (trials,) = find_trials(options)
    return Comparison(options, trials)


def test_history_drops_values_lost_to_restart(tmp_path):
    def build_event(update, seconds, loss=None):
        values = {"event": "values", "tag": "valid", "values": {"loss": loss}}
        return {"update": update, "seconds": seconds} | (values if loss else {"event": "start"})

    abandoned = [build_event(0, 0.0), build_event(0, 1.0, 9), build_event(5, 2.0, 9)]
    fine_tuned = [
        build_event(0, 100.0),
        build_event(10, 110.0, 5),
        build_event(20, 120.0, 4),
        {"event": "end"},
    ]
    killed, resumed = (
        [build_event(20, 120.0), build_event(30, 130.0, 9)],
        [build_event(20, 120.0), build_event(25, 126.0, 3)],
    )
    path = tmp_path / "train.jsonl"
    path.write_text("\n".join(map(json.dumps, abandoned + fine_tuned + killed + resumed)))
    history = History.read(path)
    assert history.get_curves("valid") == {"loss": [(10, 10, 5), (20, 20, 4), (25, 26, 3)]}
    assert (history.ended, history.updates, history.seconds) == (False, 25, 26)

    path.write_text(json.dumps(build_event(0, 0.0) | {"format": 2}))
    with pytest.raises(UserError, match="upgrade fairseq-ext"):
        History.read(path)


@pytest.mark.parametrize(
    ("run_names", "names"),
    [
        (["a/seed1", "a/seed2", "b/seed1", "b/seed2"], ["a", "b"]),
        (["a-1/checkpoints", "a-2/checkpoints", "b_seed1", "b_seed2"], ["a", "b"]),
        ([f"common.seed={seed},lr={lr}" for lr in (1, 2) for seed in (1, 2)], ["lr=1", "lr=2"]),
        ([f"{x}/common.seed={seed},lr=1" for x in "ab" for seed in (1, 2)], ["a", "b"]),
        (["sweep/common.seed=1", "sweep/common.seed=2"], ["sweep"]),
        (["sweep", "sweep/common.seed=2"], ["sweep"]),
        (["a-1", "a-2", "a-3", "a-4"], ["a-1 + a-2", "a-3 + a-4"]),
    ],
)
def test_seeds_are_grouped_into_systems(tmp_path, run_names, names):
    for index, run_name in enumerate(run_names):
        seed = index % 2 + 1
        write_run(tmp_path / run_name, seed=seed, lr=index // 2, start=f"old/seed{seed}/best.pt")
    systems = build_comparison(tmp_path).systems
    assert [(system.name, len(system.trials)) for system in systems] == [
        (name, 2) for name in names
    ]
    assert find_config_differences(systems) == ({"model.lr": [0, 1]} if len(names) > 1 else {})


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["stop", "a/common.seed=1,rate=0.0", "a/common.seed=2,rate=0.0"], "a/rate=0.0"),
        (["a/common.seed=1,rate=0.0", "stop"], "a/rate=0.0"),
        (["stop", "a-1", "a-2"], "a"),
        (["seed1", "seed2"], "seed1 + seed2"),
    ],
)
def test_common_name_omits_seed(names, expected):
    assert find_common_name(names) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            ["model.dropout=0.1,task.x=1", "model.dropout=0.3,task.x=1"],
            ["dropout=0.1", "dropout=0.3"],
        ),
        (
            ["model.p=1,task.p=1", "model.p=2,task.p=2"],
            ["model.p=1,task.p=1", "model.p=2,task.p=2"],
        ),
        (["a/x=0.9,0.98", "b/x=0.8,0.98"], ["a/x=0.9,0.98", "b/x=0.8,0.98"]),
        ([f"wmt_transformer_big_lr_{x}_final" for x in (1, 2)], ["lr_1", "lr_2"]),
        (["dual", "dual-gan"], ["dual", "dual-gan"]),
        (["a", "a/b"], ["a", "a/b"]),
    ],
)
def test_names_are_shortened_to_their_differences(names, expected):
    assert shorten_names(names) == expected


def test_first_value_of_sweep_is_baseline(tmp_path):
    for index, name in enumerate(["0.1", "0.15", "0.3", "0.0"]):
        write_run(tmp_path / f"model.dropout={name}", dropout=index)
    record = {"hydra": {"overrides": {"task": ["task.data=x", "model.dropout=0.3,0.15,0.1"]}}}
    (tmp_path / "multirun.yaml").write_text(json.dumps(record))
    systems = build_comparison(tmp_path).systems
    names = [system.name for system in systems]
    assert names == ["dropout=0.3", "dropout=0.15", "dropout=0.1", "dropout=0.0"]
    for baseline in "dropout=0.1", "model.dropout=0.1":
        assert find_system(systems, baseline).name == "dropout=0.1"


def test_printed_report_includes_convergence(tmp_path, capsys):
    write_run(tmp_path / "run", [5, 4])
    assert main(["report", str(tmp_path / "run"), f"--destdir={tmp_path / 'report'}"]) == 0
    assert "updates to converge" in capsys.readouterr().out


def test_other_data_or_repeated_seed_is_another_system(tmp_path):
    write_run(tmp_path / "a", seed=1)
    write_run(tmp_path / "again", seed=1)
    write_run(tmp_path / "words", seed=2, data="words")
    systems = build_comparison(tmp_path).systems
    assert [system.name for system in systems] == ["a", "again", "words"]
    assert list(find_config_differences(systems)) == ["task.data"]


def test_training_table_worked_example(tmp_path):
    write_run(tmp_path / "a/seed1", [5, 4, 3.5, 3.6], [10, 19.5, 20, 18])
    write_run(tmp_path / "a/seed2", [5, 4.5, 4, 3.7], [10, 15, 19, 22], seed=2)
    write_run(tmp_path / "a/seed3", [9], [1], seed=3, ended=False)
    write_run(tmp_path / "b", [3.7, None, 3], [30, 0, 30], size=2)
    write_run(tmp_path / "c", [8], size=3, ended=False)
    comparison = build_comparison(tmp_path)
    table = tables.build_training_table(comparison)
    assert table.headers[-5:] == [
        "best NLL",
        "best BLEU",
        "updates to converge",
        *(f"{x} to NLL 3.7" for x in ("updates", "minutes")),
    ]
    assert [" | ".join(row) for row in table.rows] == [
        "a | 2 of 3 | 400 ± 0 | 4.0 ± 0.0 | 3.600 ± 0.141 | 21.00 ± 1.41 | 300 ± 141 | 350 ± 71"
        " | 3.5 ± 0.7",
        "b | 1 | 300 | 3.0 | 3.000 | 30.00 | 100 | 100 | 1.0",
        "c (unfinished) | 1 | 100 | 1.0 | 8.000 | – | 100 | not reached | –",
    ]
    assert "a/seed3 is unfinished at update 100, and is left out of the means." in comparison.notes
    assert (
        tables.build_training_table(build_comparison(tmp_path, target_loss=[3.5])).rows[0][-2]
        == "300 (1 of 2)"
    )


@pytest.mark.parametrize(
    ("stop_time_hours", "max_update", "expected_status"),
    [
        (0.03, 1000, "time limit"),
        (0.03, 200, "finished"),
        (1, 1000, "finished"),
        (0, 1000, "finished"),
    ],
)
def test_time_limit_is_reported(tmp_path, stop_time_hours, max_update, expected_status):
    write_run(tmp_path / "run", [4, 3])  # 200 updates in 120 s
    with (tmp_path / "run/train.yaml").open("a") as file:
        file.write(
            f"optimization: {{stop_time_hours: {stop_time_hours}, max_update: {max_update}}}"
        )
    comparison = build_comparison(tmp_path)
    assert tables.build_runs_table(comparison).rows[0][1] == expected_status
    assert expected_status in format_sweep_summary(tmp_path)
    has_note = any("time limit at update 200 of 1,000" in note for note in comparison.notes)
    assert has_note == (expected_status == "time limit")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nowhere"], "is not a directory"),
        (["empty"], "holds no run"),
        (["run", "--baseline", "other"], "choose from: run"),
        (["run", "--baseline", "run"], "cannot be scored: it has no checkpoint"),
        (["run", "--split", "dev"], "no such split with text"),
        (["run", "--sentence", "13"], "from 1 to 12"),
        (["run", "--input", "run/train.yaml"], "add --ref"),
        (["run", "--input", "run/train.jsonl", "--ref", "mine/tables.md"], "one line for each"),
        (["run", "--figure", "../valid-loss.png"], "a plot's name"),
        (["run", "--figure", "valid-bleu.png"], "choose from: valid-loss"),
        (["run", "--destdir", "mine"], "tables.md, which it did not write"),
    ],
)
def test_user_error_is_one_line_and_writes_nothing(report, tmp_path, args, message):
    write_run(tmp_path / "run", [1])
    for name in "empty", "mine":
        (tmp_path / name).mkdir()
    (tmp_path / "mine/tables.md").write_text("my notes")
    assert message in report(*args)
    assert not (tmp_path / "report").exists()
    assert (tmp_path / "mine/tables.md").read_text() == "my notes"
