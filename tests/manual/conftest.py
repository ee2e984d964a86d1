from tests.fixtures import command, data, trained  # noqa: F401
