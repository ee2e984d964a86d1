"""Synthetic runs, so that every value in a report is known."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from fairseq_ext.cli.main import main
from fairseq_ext.corpus.folder import DataFolder

STORED = Path(__file__).parents[1] / "stored/v1"


def write_run(
    path,
    losses=(),
    bleus=(),
    *,
    seed=1,
    ended=True,
    model=None,
    data="plain",
    first_update=100,
    **model_options,
):
    """Write a run that validates every 100 updates and 60 s. `model` names a stored checkpoint."""
    path.mkdir(parents=True)
    settings = {
        "common": {"seed": seed},
        "task": {"data": data},
        "checkpoint": {
            "save_dir": str(path),
            "best_checkpoint_metric": "bleu" if bleus else "loss",
            "maximize_best_checkpoint_metric": bool(bleus),
        },
        "model": model_options,
    }
    (path / "train.yaml").write_text(yaml.safe_dump(settings))
    directory = DataFolder.open(STORED / data)
    data_info = {"path": str(directory.path), "languages": ["en", "de"], "fingerprint": data}
    start = {"event": "start", "update": 0, "seconds": 0.0, "format": 1}
    events = [start | {"data": data_info | {"vocabulary": directory.compute_fingerprint()}}]
    for name, curve in ("loss", losses), ("bleu", bleus):
        for step, value in enumerate(curve, 1):
            if step == len(events):
                progress = {"update": first_update + 100 * (step - 1), "seconds": 60.0 * step}
                events.append({"event": "values", **progress, "tag": "valid", "values": {}})
            events[step]["values"][name] = value
    events += [{"event": "end"}] * ended
    (path / "train.jsonl").write_text("".join(f"{json.dumps(event)}\n" for event in events))
    if model:
        shutil.copy(STORED / f"{model}.pt", path / "checkpoint_best.pt")
    return path


def read_tables(destdir):
    """Parse tables.md into {title: {first cell: {header: cell}}}."""
    tables = {}
    for block in (destdir / "tables.md").read_text().split("\n## ")[1:]:
        title, *lines = block.splitlines()
        headers, _, *rows = (
            [x.strip() for x in line[1:-1].split(" | ")] for line in lines if line[:1] == "|"
        )
        tables[title] = {row[0]: dict(zip(headers, row, strict=True)) for row in rows}
    return tables


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """Run the command in tmp_path, and return its tables or its one-line error."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        capsys.readouterr()
        if main(["report", *map(str, args), "--cpu"]) == 0:
            return read_tables(tmp_path / "report")
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run
