from tests.upstream.conftest import command, data, trained  # noqa: F401
