import json

import pytest
import typer
from typer.testing import CliRunner

from tests.support import gcs
from xla_data._cli import doctor as cli
from xla_data._devices import probe
from xla_data._doctor.checks import bucket_access


def doctor(*arguments):
    app = typer.Typer()
    app.command()(cli.command)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.xla
def test_a_working_machine_passes(monkeypatch):
    monkeypatch.setattr(probe, "tpu_chips", lambda: 0)
    with gcs.server() as server:
        gcs.Bucket(server.endpoint).put("train/part-0", b"data")
        result = doctor("gs://bucket", "--json", "--timeout", "250")
    data = json.loads(result.stdout)
    statuses = {check["name"]: check["status"] for check in data["checks"]}
    assert (result.exit_code, data["ok"]) == (0, True)
    tried = ("versions", "devices", "computation", "samples", "resume", "rate", "bucket")
    assert {statuses[name] for name in tried} == {"ok"}
    assert len(statuses) == 14


def test_a_failure_prints_its_fix_and_sets_the_exit_code(monkeypatch):
    monkeypatch.setattr(probe, "tpu_chips", lambda: 4)
    result = doctor("--runtime", "xla")
    assert result.exit_code == 1
    assert "Fix: Run `export PJRT_DEVICE=TPU`." in result.stdout


def test_a_bucket_that_cannot_be_read_does_not_pass():
    with gcs.server():
        for url, status in (("gs://another-bucket", "failed"), ("gs://bucket/nothing", "warning")):
            check = bucket_access(url)
            assert check.status == status
            assert "Check the name" in check.fix


def test_a_bucket_may_be_named_by_folder_file_or_pattern():
    with gcs.server() as server:
        gcs.Bucket(server.endpoint).put("train/part-0", b"data")
        for url in ("bucket", "gs://bucket/train/", "gs://bucket/train/part-0", "gs://bucket/*/p*"):
            assert bucket_access(url).detail == "listed, and read from gs://bucket/train/part-0"
