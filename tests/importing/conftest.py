from functools import cache

import pytest

from fairseq_ext.cli.main import main

pytest.importorskip("transformers")

from tests.importing.published import (
    NEW_LINES,
    SOURCE_LINES,
    TARGET_LINES,
    save_published_model,
)


def run_command(*arguments):
    assert main(list(map(str, arguments))) == 0


@pytest.fixture(scope="session")
def get_published(tmp_path_factory):
    """Return a function from a variant's name to its `transformers` directory."""
    root = tmp_path_factory.mktemp("published")
    return cache(lambda name: save_published_model(name, root / name))


@pytest.fixture(scope="session")
def get_imported(get_published, tmp_path_factory):
    """Return a function from a variant's name to its model directory, for English to German."""
    root = tmp_path_factory.mktemp("imported")

    @cache
    def import_variant(name):
        run_command("import", get_published(name), "-s", "en", "-t", "de", "--destdir", root / name)
        return root / name

    return import_variant


@pytest.fixture(scope="session")
def corpora(tmp_path_factory):
    """Return a directory with the prefixes `full` (en, de, bzd) and `short` (its first lines)."""
    root = tmp_path_factory.mktemp("corpora")
    for lang, lines in ("en", SOURCE_LINES), ("de", TARGET_LINES), ("bzd", NEW_LINES):
        (root / f"full.{lang}").write_text("\n".join(lines) + "\n")
        (root / f"short.{lang}").write_text("\n".join(lines[:3]) + "\n")
    return root


@pytest.fixture
def get_error(capsys):
    """Return a function that runs a command and returns its one-line error."""

    def run_failing_command(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 1
        message = capsys.readouterr().err.splitlines()[-1]
        assert ": error: " in message
        return message

    return run_failing_command
