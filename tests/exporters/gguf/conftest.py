import pytest

from oracles.ollama import serving


@pytest.fixture(scope="module")
def ollama():
    with serving() as server:
        yield server
