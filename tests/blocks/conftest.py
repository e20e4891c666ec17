import itertools

import pytest

from tests.support import gcs


@pytest.fixture
def server():
    with gcs.server() as server:
        yield server


@pytest.fixture(autouse=True)
def new_host(tmp_path, monkeypatch):
    """Moves the test to a host with an empty cache folder."""
    hosts = itertools.count()

    def move():
        monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path / f"host-{next(hosts)}"))

    move()
    return move
