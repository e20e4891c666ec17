import gzip
import json

import pytest
import typer
from typer.testing import CliRunner

import xla_data as xd
from tests.support.framed import flipped, framed, numbered
from tests.support.fresh import run_python
from xla_data._cli.inspect import command


def inspect(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_counts_sizes_and_samples(tmp_path):
    (tmp_path / "a").write_bytes(framed([numbered(5), numbered(6, filler=100)]))
    (tmp_path / "b").write_bytes(gzip.compress(framed([numbered(7)])))
    report = strict_json(inspect(tmp_path, "--json", "--samples", 3).stdout)
    assert (report["records"], report["examples"], report["damage"]) == (3, 3, [])
    assert [(f["records"], f["compression"]) for f in report["files"]] == [(2, None), (1, "gzip")]
    assert report["stored_bytes"] == sum(path.stat().st_size for path in tmp_path.iterdir())
    largest = len(numbered(6, filler=100))
    assert (report["record_bytes"]["min"], report["record_bytes"]["max"]) == (14, largest)
    assert [sample["x"] for sample in report["samples"]] == [[5], [6], [7]]
    assert report["samples"][1]["pad"][0].endswith("100 bytes in all")


@pytest.mark.parametrize("name", ["tfx-taxi", "ibm-anki", "gdmix"])
def test_the_printed_features_can_be_pasted(corpus, name):
    shards = sorted((corpus / "public" / name).iterdir())  # Some are one shard of a larger set.
    text = inspect(*shards).stdout
    scope = {"xd": xd}
    exec(text[text.index("features = {") : text.index("\n}\n") + 2], scope)
    samples = list(xd.TFRecordStream(shards, scope["features"]))
    assert f"records  {len(samples):,}\n" in text
    assert all(f"\n  {feature}: " in text for feature in scope["features"])


@pytest.mark.parametrize(("name", "records"), [("magenta", 3), ("tf-agents", 1203)])
def test_other_payloads_are_counted_and_are_no_damage(corpus, name, records):
    (path,) = (corpus / "public" / name).iterdir()
    result = inspect(path, "--verify", "--json")
    report = strict_json(result.stdout)
    assert (result.exit_code, report["records"], report["code"]) == (0, records, None)
    assert isinstance(report["samples"][0], str)
    assert "hold no tf.train.Example" in inspect(path).stdout


def test_values_that_json_lacks_and_empty_files_are_reported(tmp_path):
    with xd.TFRecordWriter(tmp_path / "a") as writer:
        writer.write({"v": [float("nan"), 0.1], "long": range(20), "none": None})
    assert strict_json(inspect(tmp_path, "--json").stdout)["samples"] == [
        {"v": ["nan", 0.1], "long": [*range(8), "... 20 in all"], "none": None}
    ]
    (tmp_path / "b").touch()
    assert "records  0" in inspect(tmp_path / "b").stdout


@pytest.fixture
def damaged(tmp_path):
    ten = framed(map(numbered, range(10)))
    (tmp_path / "a").write_bytes(flipped(ten, 45, 92, 200)[:-3])
    (tmp_path / "b").write_text("not records at all\n")
    (tmp_path / "c").write_bytes(gzip.compress(ten)[:-4])
    (tmp_path / "d").write_bytes(framed([numbered(1), b"\x0a\xff", numbered(2)]))
    (tmp_path / "e").write_bytes(ten)
    return tmp_path


def test_verify_lists_all_damage_in_all_files(damaged):
    result = run_python(
        "-m", "xla_data", "inspect", str(damaged), "--verify", "--json", check=False
    )
    assert result.returncode == 1
    report = strict_json(result.stdout)
    assert [(p["url"][-1], p["record"], p["offset"], p["cause"]) for p in report["damage"]] == [
        ("a", 1, 30, "payload_crc"),
        ("a", 3, 90, "length_crc"),
        ("a", 6, 180, "payload_crc"),
        ("a", 9, 270, "truncated"),
        ("b", None, None, "format"),
        ("c", 10, 300, "compression"),
        ("d", 1, 30, "malformed"),
    ]
    assert [file["records"] for file in report["files"]] == [6, 0, 10, 3, 10]
    text = inspect(damaged, "--verify").stdout
    assert all(problem["message"] in text for problem in report["damage"])


def test_without_verify_the_first_damage_is_an_error(damaged):
    with pytest.raises(xd.XlaDataError, match="record 1 at byte 30"):
        inspect(damaged)
    assert "No damage found" in inspect(damaged / "e", "--verify").stdout


def test_verify_lists_a_name_that_is_not_text_before_a_malformed_record(tmp_path):
    records = [numbered(1)] * 3 + [numbered(1).replace(b"x", b"\xff"), b"\x0a\x7f"]
    (tmp_path / "a").write_bytes(framed(records))
    report = strict_json(inspect(tmp_path, "--verify", "--json").stdout)
    assert [problem["record"] for problem in report["damage"]] == [3, 4]
    assert report["examples"] == 3
