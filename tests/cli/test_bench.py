import io
import json
import sys

import numpy as np
import pyarrow as pa
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

import xla_data as xd
from tests.formats import files
from tests.support import gcs
from tests.support.fresh import run_python
from xla_data._cli import bench as cli
from xla_data._errors import XlaDataError

SLOW_READER = "tests.bench.planted:slow_reader"
VERDICTS = {"read", "transform", "collate", "upload", "compile", "host", "device"}


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def bench(*arguments, code=0):
    app = typer.Typer()
    app.command()(cli.command)
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


@pytest.fixture
def shard(tmp_path):
    with xd.TFRecordWriter(tmp_path / "data.tfrecord") as writer:
        for number in range(40):
            writer.write({"id": number, "tokens": list(range(1 + number % 7)), "text": b"abc"})
    return tmp_path / "data.tfrecord"


@pytest.mark.xla
def test_the_main_job_trains_on_an_xla_device_with_no_settings():
    script = (
        "import os, sys; del os.environ['PJRT_DEVICE']; sys.argv = ['xla-data', 'bench']\n"
        "from xla_data._cli.main import main; main()"
    )
    summary = run_python("-c", script).stdout
    for words in ("xla:0", "samples/s", "device idle", "upload", "cache hits 100%"):
        assert words in summary
    assert len(summary.splitlines()) <= 40


def test_without_torch_xla_it_runs_on_a_plain_device_and_says_so(shard):
    script = (
        "import sys; sys.modules['torch_xla'] = None\nfrom xla_data._cli.main import main; main()"
    )
    data = json.loads(run_python("-c", script, "bench", shard, "--steps", 4, "--json").stdout)
    assert not data["device"].startswith("xla")
    assert any("torch_xla is not installed" in note for note in data["notes"])


@pytest.mark.xla
@pytest.mark.parametrize("name", ["tfx-taxi", "ibm-anki", "tfx-penguin"])
def test_real_files_train_with_inferred_features_and_one_shape(corpus, name):
    data = bench(*(corpus / "public" / name).iterdir(), "--steps", 4)
    assert data["device"].startswith("xla")
    assert data["samples_per_second"] > 0
    assert 0 <= data["device_idle_fraction"] <= 1
    assert data["bottleneck"] in VERDICTS
    assert data["recompiles"] == 0
    assert data["changing_fields"] == {}


@pytest.mark.xla
def test_sequence_examples_are_padded_to_one_shape(corpus):
    data = bench(corpus / "public" / "gdmix", "--steps", 4, "--batch-size", 4)
    assert data["changing_fields"] == {}
    assert any("Padded" in note for note in data["notes"])


def test_files_in_a_bucket_against_a_simulated_step(shard, tmp_path):
    page, trace = tmp_path / "report.html", tmp_path / "trace.json"
    with gcs.server() as server:
        gcs.Bucket(server.endpoint).put("train/part-0", shard.read_bytes())
        data = bench(
            *("gs://bucket/train", "--device", "cpu", "--step-ms", 2, "--steps", 4),
            *("--batch-size", 8, "--no-cache", "--html", page, "--trace", trace),
        )
    assert (data["simulated"], data["batch_size"]) == (True, 8)
    assert data["host_needs"]["read_megabytes_per_second"] > 0
    assert "40 records of 3 features" in page.read_text()
    assert json.loads(trace.read_text())["traceEvents"]


def on_cpu(path, *arguments):
    return bench(path, "--device", "cpu", "--steps", 2, *arguments)


@pytest.mark.parametrize("kind", files.KINDS)
def test_every_format_is_read_in_place(kind, tmp_path):
    data = on_cpu(files.write_numbered(kind, tmp_path / "data"), "--num-workers", 0)
    assert data["data"].startswith("96 records")
    assert data["data"].endswith(files.KINDS[kind][2].__name__)
    assert data["batch_size"] == 96


AWKWARD_ROWS = [
    {"n": 1, "x": 0.5, "flag": True, "ids": [1, 2], "text": "a", "more": {"k": [1]}},
    {"n": None, "x": None, "flag": None, "ids": None, "text": None, "more": None},
    {"n": 3, "x": 1e300, "flag": False, "ids": [1, None, 3], "text": "c", "more": {"k": []}},
] * 100 + [{"ids": [7] * 50}]


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_nulls_and_ragged_columns_get_one_shape(ending, tmp_path):
    table = files.parquet(pa.Table.from_pylist(AWKWARD_ROWS))
    (path := tmp_path / f"a.{ending}").write_bytes(
        table if ending == "parquet" else files.jsonl(AWKWARD_ROWS)
    )
    data = on_cpu(path, "--batch-size", 301, "--num-workers", 0)
    assert "of 6 columns" in data["data"]
    assert "Padded or cut to one shape: 1 feature." in data["notes"]
    assert "of 1 column " in on_cpu(path, "--column", "text", "--num-workers", 0)["data"]


def test_token_files_need_no_length(tmp_path):
    np.arange(2560, dtype="u2").tofile(bare := tmp_path / "bare.bin")
    assert any("10 tokens" in note for note in on_cpu(bare, "--dtype", "uint16")["notes"])
    assert on_cpu(bare, "--dtype", "uint16", "--length", 64)["data"].startswith("40 records")
    with pytest.raises(XlaDataError, match="dtype"):
        on_cpu(bare)
    for ending, data in zip(("bin", "idx"), files.megatron([[[1] * 9], [[2] * 5]]), strict=True):
        (tmp_path / f"documents.{ending}").write_bytes(data)
    assert "pack(2048)" in on_cpu(tmp_path / "documents")["data"]


@pytest.mark.parametrize("kind", ["tfrecord", "parquet", "tar", "folder"])
def test_images_are_decoded_even_if_some_rows_have_none(kind, tmp_path):
    Image.radial_gradient("L").resize((40, 50)).save(file := io.BytesIO(), "JPEG")
    jpeg, path = file.getvalue(), tmp_path / f"data.{kind}"
    if kind == "tfrecord":
        with xd.TFRecordWriter(path) as writer:
            for record in ({"a/b": jpeg, "name": b"x"}, {"name": b"y"}):
                writer.write(record)
    elif kind == "parquet":
        path.write_bytes(files.parquet(pa.table({"img": [{"bytes": jpeg, "path": "a"}, None]})))
    elif kind == "tar":
        path.write_bytes(files.tar([("0.jpg", jpeg), ("0.cls", b"1"), ("1.cls", b"2")]))
    else:
        (path / "cat").mkdir(parents=True)
        (path / "cat" / "0.jpg").write_bytes(jpeg)
    data = on_cpu(path, "--batch-size", 1 if kind == "tar" else 2)
    assert round(data["megabytes_per_second"] * 1e6 / data["samples_per_second"]) >= 3 * 40 * 40
    assert data["stages"]["transform"]["ms_per_batch"] > 0
    assert on_cpu(path, "--no-decode")["stages"]["transform"]["ms_per_batch"] == 0


def test_a_saved_report_decides_the_exit_code(tmp_path):
    saved = tmp_path / "saved.json"
    for rate, code in ((1e-3, 0), (1e9, cli.SLOWER)):
        saved.write_text(json.dumps({"format": 1, "samples_per_second": rate, "batch_size": 9}))
        data = bench(SLOW_READER, "--steps", 3, "--compare", saved, code=code)
        assert data["comparison"]["passed"] == (code == 0)
        assert data["comparison"]["differs_in"] == ["batch_size"]
    assert data["bottleneck"] == "read"


@pytest.mark.xla
def test_the_stock_pair_is_measured_on_the_same_data(shard):
    options = ("--steps", 8, "--batch-size", 2, "--num-workers", 0, "--tolerance", 1)
    versus = bench(shard, "--compare", "stock", *options)["comparison"]
    assert versus["loader"]["name"] == "torch_xla MpDeviceLoader on torch.utils.data.DataLoader"
    assert versus["differs_in"] == []


def test_tune_gives_a_slow_reader_workers(monkeypatch):
    monkeypatch.setattr("xla_data._bench.tune.host_cores", lambda: 1)  # up to four workers
    tuning = bench(SLOW_READER, "--steps", 4, "--tune")["tuning"]
    assert tuning["best"]["num_workers"] >= 2


def test_a_function_in_a_file_may_return_only_a_loader(tmp_path):
    (tmp_path / "only_a_loader.py").write_text("def make():\n    return [[b'a', b'b']] * 9\n")
    data = bench(f"{tmp_path}/only_a_loader.py:make", "--steps", 3)
    assert (data["batch_size"], data["runs"]["together"]) == (2, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent_module:make"], "no module absent_module"),
        (["tests.bench.planted:absent"], "no function absent"),
        ([SLOW_READER, "--batch-size", 4], "builds its own loader"),
        ([SLOW_READER, "--compare", "stock"], "no stock counterpart"),
        (["builtins:list", "--tune"], "no worker settings"),
        (["--html", "absent/report.html"], "folder does not exist"),
        (["--length", 8], "apply to files"),
        (["--step-ms", 0], "above zero"),
        (["absent-*.tfrecord"], "absent-"),
    ],
)
def test_a_mistake_gets_an_explanation(arguments, message):
    with pytest.raises(XlaDataError, match=message):
        bench(*arguments)
