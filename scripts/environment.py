"""Succeed if the Python that runs this has the checkout installed with all that it needs.

If so, also let fairseq find `--user-dir fairseq_ext` from any directory. Called by setup.sh.
"""

import json
import sys
import tomllib
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def expand_requirements(lines: list[str]) -> Iterator[Requirement]:
    """What the lines ask for on this platform, with the project's own extras spelt out."""
    for requirement in map(Requirement, lines):
        if requirement.name == PROJECT["name"]:
            for extra in requirement.extras:
                yield from expand_requirements(PROJECT["optional-dependencies"][extra])
        elif requirement.marker is None or requirement.marker.evaluate():
            yield requirement


def is_complete() -> bool:
    try:
        installed = distribution(PROJECT["name"])
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        required = expand_requirements([*PROJECT["dependencies"], f"{PROJECT['name']}[dev]"])
        return (
            origin == {"url": ROOT.as_uri(), "dir_info": {"editable": True}}
            and installed.version == PROJECT["version"]
            and {entry.name: entry.value for entry in installed.entry_points} == PROJECT["scripts"]
            and all(r.specifier.contains(version(r.name), prereleases=True) for r in required)
        )
    except PackageNotFoundError:
        return False


def expose_user_dir() -> None:
    """Create the directory that fairseq requires beside its own before it imports the package.

    An empty directory satisfies it, and Python prefers the real package further along its path.
    A link would work too, but a later `pip install` would write through it into the checkout.
    """
    packages = Path(str(distribution("fairseq-fixed").locate_file("")))
    (packages / "fairseq_ext").mkdir(exist_ok=True)


if __name__ == "__main__":
    if not is_complete():
        sys.exit(1)
    expose_user_dir()
