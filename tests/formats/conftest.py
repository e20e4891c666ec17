import pytest

from tests.support import gcs


@pytest.fixture
def bucket():
    with gcs.server() as server:
        yield server


@pytest.fixture
def save(tmp_path):
    def save(name, data):
        (path := tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    return save
