import pytest

from tests.support import gcs
from xla_data import _parallel
from xla_data._storage import store


@pytest.fixture
def server():
    with gcs.server() as instance:
        yield instance


@pytest.fixture
def small_ranges(monkeypatch):
    """Makes a small object take many requests."""
    monkeypatch.setattr(store, "RANGE_BYTES", 1 << 16)
    monkeypatch.setattr(_parallel, "BUDGET_BYTES", 8 << 16)
    return store.RANGE_BYTES
