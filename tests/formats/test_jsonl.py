"""JSON Lines, against the json module."""

import codecs
import gzip
import json

import pytest
import torch
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import xla_data as xd
from tests.formats.files import jsonl, plain, rows

ROWS = [{"text": "a\u2028b\x85é", "n": 1.0}, {"text": "", "n": 2.5}, {"text": "\n", "n": 3.0}]
LINES = [
    '{"text": "a\u2028b\x85é", "n": 1}',
    '{"n": 2.5, "text": ""}',
    ' {"text": "\\n", "n": 3}\t',
]
CLEAN = "\n".join([*LINES, ""]).encode()


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.rstrip(),
        b"\n" + CLEAN.replace(b"\n", b"\n \r\n\n"),
        b"".join(codecs.BOM_UTF8 + line for line in CLEAN.splitlines(True)),
        b"".join(map(gzip.compress, CLEAN.splitlines(True))),
        b"".join(map(zstandard.compress, CLEAN.splitlines(True))),
    ],
    ids=[
        "clean",
        "BOM",
        "CRLF",
        "no newline",
        "blank",
        "joined BOMs",
        "gzip members",
        "zstd frames",
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(data, save):
    dataset = xd.JsonlDataset(save("rows.jsonl", data))
    assert rows(dataset) == ROWS
    assert plain(dataset.__getitems__([2, 0, 2])) == [ROWS[2], ROWS[0], ROWS[2]]
    assert {batch["n"].dtype for batch in xd.DataLoader(dataset, 1)} == {torch.float64}


def test_other_peoples_files(corpus):
    expected = list(map(json.loads, (corpus / "formats/jsonl/test.jsonl").read_text().splitlines()))
    for ending in "", ".gz", ".zst":
        assert rows(xd.JsonlDataset(corpus / f"formats/jsonl/test.jsonl{ending}")) == expected


_anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=5,
)
_row = st.fixed_dictionaries(
    {
        "text": st.none() | st.text(st.characters(codec=None, exclude_categories=())),
        "int": st.integers(),
        "float": st.floats(allow_nan=False) | st.integers(-(2**53), 2**53),
        "ids": st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3),
    }
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(_row, min_size=1, max_size=4), st.none() | _anything)
def test_any_values_are_those_of_json(tmp_path_factory, some, meta):
    some = some if meta is None else [{**row, "meta": {"of": meta}} for row in some]
    (path := tmp_path_factory.mktemp("rows") / "rows.jsonl").write_bytes(data := jsonl(some))
    assert rows(xd.JsonlDataset(path)) == list(map(json.loads, data.splitlines()))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"a": 1}\n\n{"a": \n{"a": 3}\n', "line 3: it is not valid JSON"),
        (b'{"a": 1}{"a": 2}\n', "line 1: it is not valid JSON"),
        (b'{"a": 1}\r{"a": 2}\r', "line 1.*carriage returns"),
        (b'{"a": 1}\n[1]\n', "line 2.*one JSON object"),
        (b'[\n{"a": 1},\n{"a": 2}\n]', "JSON array.*jq"),
        (b'{\n  "a": 1\n}\n', "line 1.*one whole object"),
        (b'{"a": "caf\xe9"}\n', "line 1: it is not UTF-8"),
        ('{"a": 1}\n'.encode("utf-16"), "UTF-16"),
        (b'{"a": 1}\n{"a": "1"}\n', "'a' conflict.*line 1.*line 2"),
        (b'{"a": 1}\n\n{"b": "x"}\n', "line 3.*'a' is null or missing"),
        (b'{"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "line 1.*limit of 200"),
    ],
    ids=range(11),
)
def test_bad_input_is_refused_with_its_line(data, message, save):
    with pytest.raises(xd.XlaDataError, match=f"(?=.*bad.jsonl).*{message}"):
        rows(xd.JsonlDataset(save("bad.jsonl", data)))


def test_an_endless_line_is_refused(save, monkeypatch):
    monkeypatch.setattr("xla_data._formats.tables.jsonl.MAX_LINE_BYTES", 1000)
    with pytest.raises(xd.XlaDataError, match=r"line 2.*limit of 1,000 bytes"):
        len(xd.JsonlDataset(save("long.jsonl", b'{}\n{"a": "' + b"x" * 5000)))


def test_a_default_stands_in_for_a_missing_key(save):
    path = save("rows.jsonl", jsonl([{"n": 1, "s": "x"}, {}]))
    assert rows(xd.JsonlDataset(path, {"n": xd.Int64(default=-1), "s": None})) == [
        {"n": 1, "s": "x"},
        {"n": -1, "s": None},
    ]


def test_megabytes_of_blank_lines_are_counted(save):
    data = b'{"a": [{}]}\n\f' + b"\n" * 2_000_000 + b' {"a": []}\n'
    assert rows(xd.JsonlDataset(save("a.jsonl", data))) == [{"a": [{}]}, {"a": []}]
    with pytest.raises(xd.XlaDataError, match="line 2000003"):
        xd.JsonlDataset(save("b.jsonl", data + b"{"))
