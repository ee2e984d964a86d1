"""The order of a sweep's jobs, from the command that Hydra records in its directory."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import yaml
lazy from hydra.core.override_parser.overrides_parser import OverridesParser
lazy from hydra.errors import HydraException

SWEEP_FILE = "multirun.yaml"


def sort_sweep_jobs(run_paths: Sequence[Path]) -> list[Path]:
    """Return `run_paths` with the jobs of each sweep in the order of its values."""
    sorted_paths = []
    for directory, paths in groupby(run_paths, lambda path: path.parent):
        sorted_paths += sorted(paths, key=partial(_rank_job, _read_swept_values(directory)))
    return sorted_paths


def _read_swept_values(directory: Path) -> list[list[str]]:
    """Return the KEY=VALUE choices of each swept key, or [] if no sweep is recorded."""
    try:
        record = yaml.safe_load((directory / SWEEP_FILE).read_bytes())
        overrides = OverridesParser.create().parse_overrides(record["hydra"]["overrides"]["task"])
        return [
            [f"{override.key_or_group}={v.strip('[]')}" for v in override.sweep_string_iterator()]
            for override in overrides
            if override.is_discrete_sweep()
        ]
    except OSError:  # This avoids the import of Hydra, which evaluating the next clause needs.
        return []
    except HydraException, KeyError, TypeError, yaml.YAMLError:
        return []


def _rank_job(swept_values: list[list[str]], path: Path) -> list[int]:
    """Return the index of the job's choice for each key. An earlier sweep's choice ranks last."""
    ranks = []
    for choices in swept_values:
        # A job's name replaces special characters, and then ends in a digest.
        patterns = [re.sub(r"\W", ".", choice) for choice in choices]
        matches = [re.search(rf"(^|,){x}(,|(-[0-9a-f]{{8}})?$)", path.name) for x in patterns]
        ranks.append(next((index for index, match in enumerate(matches) if match), len(choices)))
    return ranks
