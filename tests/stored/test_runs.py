"""The run directories that each released format version wrote still decode and resume."""

import json
import shutil
from pathlib import Path

import pytest

from fairseq_ext.checkpoints import read_checkpoint
from fairseq_ext.report.runs import Run
from tests.harness import CommandRunner
from tests.stored.make_runs import (
    LAST_CHECKPOINT,
    RESUMED_UPDATES,
    STORED_UPDATES,
    get_run_command,
    translate_test_set,
)

RUNS_DIRECTORIES = sorted(Path(__file__).parent.glob("v[0-9]*/runs"))
pytestmark = pytest.mark.parametrize(
    "runs_directory", RUNS_DIRECTORIES, ids=lambda path: path.parent.name
)


def read_expected(runs_directory, name):
    return json.loads((runs_directory / "expected.json").read_bytes())[name]


def get_adam_steps(state):
    parameter_states = state["last_optimizer_state"]["state"]
    return {index: entry["step"] for index, entry in parameter_states.items() if "step" in entry}


@pytest.mark.parametrize(
    ("name", "direction"),
    [("adversarial", "en-de"), ("dual", "en-de"), ("dual", "de-en"), ("muon", "en-de")],
)
def test_stored_run_decodes_as_released(runs_directory, name, direction):
    checkpoint = runs_directory / name / LAST_CHECKPOINT
    actual = translate_test_set(runs_directory / "data", checkpoint, *direction.split("-"))
    assert actual == read_expected(runs_directory, name)[direction]


@pytest.mark.parametrize("name", STORED_UPDATES)
def test_stored_run_resumes_with_its_original_command(runs_directory, name, tmp_path):
    working_directory = shutil.copytree(runs_directory, tmp_path / "runs")
    max_update = STORED_UPDATES[name] + RESUMED_UPDATES
    CommandRunner(working_directory)(*get_run_command(name, max_update)).assert_success()

    stored = read_checkpoint(runs_directory / name / LAST_CHECKPOINT)
    resumed = read_checkpoint(working_directory / name / LAST_CHECKPOINT)
    assert resumed["optimizer_history"][-1]["num_updates"] == max_update
    expected_loss = read_expected(runs_directory, name)["resumed_loss"]
    assert resumed["extra_state"]["val_loss"] == pytest.approx(expected_loss, abs=0.002)

    # With a discriminator, each parameter is stepped in every second update.
    expected_increment = RESUMED_UPDATES if name == "muon" else RESUMED_UPDATES // 2
    stored_steps = get_adam_steps(stored)
    resumed_steps = get_adam_steps(resumed)
    increments = {resumed_steps[index] - step for index, step in stored_steps.items()}
    assert increments == {expected_increment}

    validation_curve = Run.read(working_directory / name).valid["loss"]
    assert [point.update for point in validation_curve][-2:] == [STORED_UPDATES[name], max_update]
