"""Parse a recipe's arguments, and guard its output directory. Called by recipe.sh.

`--help` and usage errors must work before setup.sh has installed anything, so this imports only
the standard library.
"""

import fcntl
import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

RESERVED_OVERRIDES = "task.data", "checkpoint.save_dir"
USAGE = """\
usage: scripts/{recipe}.sh [OPTION ...] [key=value ...]

{description}
The same command resumes an interrupted run.

  --data FOLDER
      the corpora, in the layout of docs/recipes.md (default: download them)
  --out FOLDER
      the output directory (default: runs/{recipe}, or runs/{recipe}-quick)
  --quick
      a subset of the data and the systems, in about two minutes
  --jobs N
      the number of models to train concurrently (default: 1)
{options}  key=value
      Hydra overrides for every training run, such as common.bf16=true
"""


class RecipeError(Exception):
    """A user error, which is reported as one line."""


class Option(NamedTuple):
    """The arguments of recipe.sh's `option`."""

    name: str
    kind: str
    default: str = ""
    quick_default: str = ""
    description: str = ""

    def format_help(self) -> str:
        note = f" (default: {self.default})" if self.default else ""
        if self.default != self.quick_default:
            note = f" (default: {self.default}; quick: {self.quick_default})"
        return f"  --{self.name} {self.kind}\n      {self.description}{note}\n"

    def parse_value(self, value: str, working_directory: str) -> str:
        """Validate `value` against `kind`. A path becomes absolute, as a recipe runs in --out."""
        if not value:
            return value
        if self.kind in ("FOLDER", "FILE"):
            # Symbolic links stay unresolved: the path is compared with steps/options.txt.
            path = os.path.normpath(Path(working_directory, value))
            if self.kind == "FOLDER" and not Path(path).is_dir():
                raise RecipeError(f"--{self.name} {value} is not a directory")
            if self.kind == "FILE" and not Path(path).is_file():
                raise RecipeError(f"--{self.name} {value} is not a file")
            return path
        if self.kind == "N" and not re.fullmatch(r"0|[1-9][0-9]{0,11}", value):
            raise RecipeError(f"--{self.name} takes a non-negative integer, not {value}")
        if "|" in self.kind:
            if value not in self.kind.split("|"):
                raise RecipeError(f"--{self.name} takes {self.kind}, not {value}")
        elif "," in self.kind:
            for item in value.removesuffix(",").split(","):
                if item not in self.kind.split(","):
                    raise RecipeError(f"--{self.name} takes some of {self.kind}, not {item}")
        return value


def split_arguments(arguments: list[str], names: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the values of the options in `names`, and the Hydra overrides.

    argparse is not used because it rejects values that start with a dash, such as `-inf`.
    """
    values, overrides = {}, []
    remaining = iter(arguments)
    for argument in remaining:
        key, separator, value = argument.partition("=")
        if argument == "--quick":
            values["quick"] = "true"
        elif key.startswith("--"):
            if key[2:] not in names:
                raise RecipeError(f"unknown option {key} (see --help)")
            if not separator:
                value = next(remaining, "")
            if not value or value.startswith("--"):
                raise RecipeError(f"{key} needs a value")
            values[key[2:]] = value
        elif not key or not separator or key.startswith("-"):
            raise RecipeError(f"unknown argument {argument} (see --help)")
        elif key in RESERVED_OVERRIDES:
            raise RecipeError(f"{key} is set by the recipe: use --data or --out")
        else:
            overrides.append(argument)
    return values, overrides


def build_assignments(
    recipe: str, working_directory: str, options: list[Option], arguments: list[str]
) -> str:
    """Validate the command line, and return the shell code that sets the recipe's variables."""
    names = ["data", "out", "jobs", *(option.name for option in options)]
    values, overrides = split_arguments(arguments, names)
    quick = values.get("quick", "false")

    variables = {}
    record = [f"recipe {recipe}", f"--quick {quick}", *overrides]
    for option in options:
        default = option.quick_default if quick == "true" else option.default
        value = option.parse_value(values.get(option.name, default), working_directory)
        variables[option.name.replace("-", "_")] = value
        record.append(f"--{option.name.replace('_', '-')} {value}")

    data = Option("data", "FOLDER").parse_value(values.get("data", ""), working_directory)
    jobs = values.get("jobs", "1")
    if not re.fullmatch(r"[1-9][0-9]{0,3}", jobs):
        raise RecipeError(f"--jobs takes an integer from 1 to 9999, not {jobs}")
    default_out = f"runs/{recipe}-quick" if quick == "true" else f"runs/{recipe}"
    output_directory = Path(working_directory, values.get("out", default_out))
    check_output_directory(output_directory)

    variables |= {
        "data": data or str(output_directory / "downloads"),
        "out": str(output_directory),
        "jobs": jobs,
        "quick": quick,
        "_download": "" if data else "yes",
        "_options_record": "\n".join(record),
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return "\n".join([*lines, f"overrides=({shlex.join(overrides)})"])


def check_output_directory(directory: Path) -> None:
    """Reject a `directory` that is neither new, empty, nor a recipe's output."""
    if not directory.exists() or (directory / "steps").is_dir():
        return
    if not directory.is_dir() or any(directory.iterdir()):
        raise RecipeError(f"{directory} contains other files: choose a new --out")


def run_parse(
    recipe: str, working_directory: str, description: str, field_count: str, *words: str
) -> None:
    """Print shell code that either sets the recipe's variables or shows the help and exits.

    Args:
        working_directory: The shell's $PWD, with its symbolic links unresolved.
        field_count: The number of leading `words` that declare options. The rest are the user's.
    """
    end, size = int(field_count), len(Option._fields)
    options = [Option(*words[start : start + size]) for start in range(0, end, size)]
    arguments = list(words[end:])
    if "--help" in arguments or "-h" in arguments:
        option_help = "".join(option.format_help() for option in options)
        usage = USAGE.format(recipe=recipe, description=description, options=option_help)
        code = f"printf %s {shlex.quote(usage)}; exit"
    else:
        code = build_assignments(recipe, working_directory, options, arguments)
    sys.stdout.buffer.write(os.fsencode(code))


def lock_directory(output_directory: str, descriptor: str) -> None:
    """Lock a file `descriptor` of the shell, which then holds the lock until its last job exits."""
    try:
        fcntl.flock(int(descriptor), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RecipeError(f"another run is using {output_directory}") from None


def check_record(output_directory: str, name: str, content: str, difference: str) -> None:
    """Store `content` in steps/NAME.txt, or on a rerun check that it is unchanged.

    Finished steps are valid only for the options and data that they ran with. `difference` names
    a mismatch in the error message.
    """
    path = Path(output_directory, "steps", f"{name}.txt")
    if not path.exists():
        partial_path = path.with_suffix(".partial")
        partial_path.write_bytes(os.fsencode(f"{content}\n"))
        partial_path.replace(path)
    recorded = os.fsdecode(path.read_bytes()).removesuffix("\n")
    if recorded != content:
        changed_lines = [line for line in recorded.split("\n") if line not in content.split("\n")]
        detail = f" ({' '.join(changed_lines)})" if changed_lines else ""
        raise RecipeError(
            f"{output_directory} contains a run with {difference}{detail}: "
            "choose a new --out, or delete that directory"
        )


def main(recipe: str, command: str, *arguments: str) -> None:
    try:
        if command == "parse":
            run_parse(recipe, *arguments)
        elif command == "lock":
            lock_directory(*arguments)
        else:
            check_record(*arguments)
    except (RecipeError, OSError) as error:
        sys.exit(f"{recipe}: error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
