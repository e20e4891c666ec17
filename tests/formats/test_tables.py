"""Parquet and Arrow, against what pyarrow reads from the same files."""

import contextlib
import datetime
import decimal
import io
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import xla_data as xd
from tests.formats.files import arrow, parquet, plain, rows
from xla_data import vision

both = pytest.mark.parametrize(
    ("encode", "reader"),
    [(parquet, xd.ParquetDataset), (arrow, xd.ArrowDataset)],
    ids=["parquet", "arrow"],
)

TYPES = pa.table(
    {
        "int8": pa.array([-1, 2, 3], pa.int8()),
        "uint64": pa.array([2**64 - 1, 0, 1], pa.uint64()),
        "half": pa.array(np.array([0.5, 1, 2], "f2")),
        "bool": [True, False, True],
        "text": ["a\u2028b", None, ""],
        "large": pa.array([b"\0", b"", None], pa.large_binary()),
        "dictionary": pa.array(["x", "y", "x"]).dictionary_encode(),
        "coded": pa.array([7, 7, 9]).dictionary_encode(),
        "decimal": [decimal.Decimal("1.25"), None, decimal.Decimal("-3.00")],
        "time": [datetime.datetime(2020, 1, 2, 3, 4, 5, 6), None, datetime.datetime(1960, 1, 1)],
        "date": [datetime.date(2020, 1, 2)] * 3,
        "ragged": [[1, 2], [], [3]],
        "fixed": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "matrix": [[[1], [2, 3]], [], None],
        "words": [["a"], None, []],
        "struct": [{"a": 1, "b": {"c": ["d"]}}, None, {"a": None, "b": None}],
        "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int32())),
        "a.b": [1.5, 2.5, 3.5],
        "nothing": pa.nulls(3),
    }
)


@both
def test_every_type_comes_through(encode, reader, save):
    dataset = reader(save("table", encode(TYPES)))
    assert rows(dataset) == TYPES.to_pylist()
    assert plain(next(iter(xd.DataLoader(dataset, 3)))) == TYPES.to_pydict()
    dtypes = {name: value.dtype for name, value in dataset[1].items() if torch.is_tensor(value)}
    assert dtypes == {
        "int8": torch.int8, "uint64": torch.uint64, "half": torch.float16, "bool": torch.bool,
        "coded": torch.int64, "ragged": torch.int64, "fixed": torch.float32, "a.b": torch.float64,
    }  # fmt: skip


def holds_null_numbers(column):
    if pa.types.is_list(column.type) or pa.types.is_fixed_size_list(column.type):
        inner = column.combine_chunks().flatten()
        return is_number(inner.type) and bool(column.null_count + inner.null_count)
    if pa.types.is_dictionary(column.type):
        return is_number(column.type.value_type) and None in column.to_pylist()
    return is_number(column.type) and column.null_count > 0


def is_number(kind):
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def test_other_peoples_files_read_as_pyarrow_reads_them(corpus):
    paths = [*corpus.glob("formats/parquet/*"), *corpus.glob("formats/arrow/*")]
    assert len(paths) > 20
    for path in paths:
        if "corrupt" in path.name:
            with pytest.raises(xd.XlaDataError, match=f"{path.name}.*checksum"):
                rows(xd.ParquetDataset(path))
            continue
        if path.suffix == ".parquet":
            reader, table = xd.ParquetDataset, pq.read_table(path)
        else:
            opener = pa.ipc.open_stream if path.suffix == ".stream" else pa.ipc.open_file
            reader, table = xd.ArrowDataset, opener(path).read_all()
        with_nulls = [name for name in table.column_names if holds_null_numbers(table[name])]
        for name in with_nulls:
            with pytest.raises(xd.XlaDataError, match=rf"{path.name}, row \d+.*{name}.*default"):
                rows(reader(path, [name]))
        if names := [name for name in table.column_names if name not in with_nulls]:
            assert repr(rows(reader(path, names))) == repr(table.select(names).to_pylist()), path


@both
def test_specs_pad_convert_and_stand_in_for_nulls(encode, reader, save):
    table = pa.table(
        {"n": [1, None], "ids": [[1, 2, 3], None], "box": [[[1.0, 2]], []], "t": ["é", None]}
    )
    specs = {
        "n": xd.Int64(default=-1, dtype=torch.int8),
        "ids": xd.Int64((None,), default=[], pad_to=2, truncate=True),
        "box": xd.Float((None, 2), pad_to=2, pad_value=-1),
        "t": xd.Bytes(default=b"?"),
        "absent": xd.Float(default=0.5),
    }
    (batch,) = xd.DataLoader(reader(save("table", encode(table)), specs), 2)
    assert plain(batch) == {
        "n": [1, -1],
        "ids": [[1, 2], [0, 0]],
        "box": [[[1, 2], [-1, -1]], [[-1, -1], [-1, -1]]],
        "t": ["é".encode(), b"?"],
        "absent": [0.5, 0.5],
    }
    assert (batch["n"].dtype, batch["box"].dtype) == (torch.int8, torch.float32)


@pytest.mark.parametrize(
    ("values", "spec", "cause"),
    [
        ([1, None], None, "null.*default"),
        ([[1], [None]], None, "null.*default"),
        ([1, 300], xd.Int64(dtype=torch.uint8), "300, which overflows"),
        ([1.0, 1e300], xd.Float(), "overflows"),
        ([[1], [1, 2, 3]], xd.Int64((None,), pad_to=2), "3 values.*pad_to"),
        ([[1, 2], [1]], xd.Int64((2,)), "1 values"),
    ],
)
def test_a_value_that_does_not_fit_names_its_file_row_and_column(values, spec, cause, save):
    dataset = xd.ParquetDataset(save("t.parquet", parquet(pa.table({"x": values}))), {"x": spec})
    with pytest.raises(xd.XlaDataError, match=f"t.parquet, row 1.*'x'.*{cause}"):
        list(xd.DataLoader(dataset, 2))


@both
def test_shards_may_order_and_size_their_columns_differently(encode, reader, save):
    save(
        "a",
        encode(
            pa.table({"n": pa.array([1], pa.int16()), "s": ["x"], "f": pa.nulls(1, pa.string())})
        ),
    )
    folder = save(
        "b", encode(pa.table({"f": ["y"], "s": pa.array(["z"], pa.large_string()), "n": [2**40]}))
    ).parent
    dataset = reader(folder)
    assert rows(dataset) == [{"n": 1, "s": "x", "f": None}, {"n": 2**40, "s": "z", "f": "y"}]
    assert {batch["n"].dtype for batch in xd.DataLoader(dataset, 1)} == {torch.int64}


@both
def test_shards_that_conflict_are_both_named(encode, reader, save):
    save("first", encode(pa.table({"x": [1], "y": [1]})))
    folder = save("second", encode(pa.table({"x": ["1"], "y": [2]}))).parent
    with pytest.raises(
        xd.XlaDataError, match=r"'x' conflict.*int64 in .*first.*string in .*second"
    ):
        len(reader(folder))
    assert rows(reader(folder, ["y"])) == [{"y": 1}, {"y": 2}]


def test_a_misspelt_column_gets_the_nearest_name(save):
    with pytest.raises(xd.XlaDataError, match=r"no column 'lable'.*'label'"):
        len(xd.ParquetDataset(save("t.parquet", parquet(pa.table({"label": [1]}))), ["lable"]))


def test_only_the_chosen_columns_are_downloaded(bucket, tmp_path):
    blobs = [np.random.default_rng(n).bytes(4000) for n in range(2000)]
    data = parquet(pa.table({"id": range(2000), "blob": blobs}), row_group_size=200)
    bucket.put("t.parquet", data)
    dataset = xd.ParquetDataset("gs://bucket/t.parquet", ["id"], cache=xd.FileCache(tmp_path))
    loader = xd.DataLoader(dataset, 100, shuffle=True)
    assert sorted(n for batch in loader for n in batch["id"].tolist()) == list(range(2000))
    assert bucket.bytes_sent < len(data) / 20


def test_hugging_face_folders_and_their_images(tmp_path):
    import datasets

    images = [Image.new("RGB", (40, 30), (n, 0, 0)) for n in (10, 20, 30)]
    source = datasets.Dataset.from_dict({"image": images, "label": [0, 1, 2]})
    datasets.DatasetDict(train=source).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    datasets.load_from_disk(tmp_path / "saved/train").map(
        lambda row: {"label": 9}
    )  # Leaves a cache.
    source.to_parquet(tmp_path / "images.parquet")
    for dataset in (
        xd.ArrowDataset(tmp_path / "saved/train"),
        xd.ParquetDataset(tmp_path / "images.parquet"),
    ):
        assert Image.open(io.BytesIO(dataset[1]["image"]["bytes"])).getpixel((0, 0)) == (20, 0, 0)
        (batch,) = xd.DataLoader(dataset.map(vision.CenterCrop(8)), 4)
        assert batch["image"][:, 0, 0, 0].tolist() == [10, 20, 30]
        assert batch["label"].tolist() == [0, 1, 2]
    with pytest.raises(xd.XlaDataError, match="splits train"):
        xd.ArrowDataset(tmp_path / "saved")


def test_a_hive_layout_is_read_without_sparks_leftovers(save):
    for name in "day=1/part-0.parquet", "day=2/part-0.parquet", "_temporary/0/part-0.parquet":
        path = save(name, parquet(pa.table({"n": [len(name)]})))
    assert len(xd.ParquetDataset(save("_SUCCESS", b"").parent)) == 2 < len(path.parts)


@both
def test_ragged_gives_values_and_offsets(encode, reader, save):
    table = pa.table({"ids": [[1, 2], [], [3]]})
    dataset = reader(save("table", encode(table)), {"ids": xd.Ragged(xd.Int64(), pad_to=4)})
    for each in dataset, dataset.map(dict):
        (batch,) = xd.DataLoader(each, 3, num_workers=0)
        assert batch["ids"].values.tolist() == [1, 2, 3, 0]
        assert batch["ids"].offsets.tolist() == [0, 2, 2, 3]


def test_encoded_numbers_keep_their_nulls(save):
    runs = pc.run_end_encode(pa.array([5, 5, None, 7]))
    coded = pa.DictionaryArray.from_arrays([0, 0, 1, 2], pa.array([5, None, 7]))
    path = save("table", arrow(pa.table({"runs": runs, "coded": coded})))
    specs = dict.fromkeys(["runs", "coded"], xd.Int64(default=-1))
    assert plain(xd.ArrowDataset(path, specs).read(range(4))) == {
        name: [5, 5, -1, 7] for name in specs
    }


def test_arrow_files_of_polars():
    """Their schema has no size before it, so they hold no stream. This one is by Polars 2.2."""
    dataset = xd.ArrowDataset(Path(__file__).with_name("polars.arrow"))
    assert rows(dataset) == [
        {"a": 1, "s": "x", "l": [1], "c": "u"},
        {"a": 2, "s": "y" * 30, "l": [2, 3], "c": "v"},
        {"a": 3, "s": None, "l": [], "c": "u"},
    ]


@pytest.mark.parametrize("deltas", [False, True])
def test_a_batch_needs_only_the_dictionaries_that_hold_for_it(deltas, save):
    words = [str(n) for n in range(20)]
    table = pa.concat_tables(
        pa.table(
            {
                "same": pa.array(["a"]).dictionary_encode(),
                "growing": pa.DictionaryArray.from_arrays([n], words[: n + 1]),
            }
        )
        for n in range(20)
    )
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    dataset = xd.ArrowDataset(save("a.arrow", arrow(table, options=options)))
    assert rows(dataset) == table.to_pylist()
    assert len(dataset._indexes.facts[0].blocks[-1].ranges) == (23 if deltas else 4)


def test_an_arrow_stream_cut_between_batches_is_an_error(save):
    data = arrow(pa.table({"a": [1, 2]}))[:-8]
    with pytest.raises(xd.XlaDataError, match=r"a\.arrow is cut short"):
        xd.ArrowDataset(save("a.arrow", data))


def test_arrow_streams_joined_with_cat_are_an_error(save):
    with pytest.raises(xd.XlaDataError, match="goes on after"):
        xd.ArrowDataset(save("a.arrow", arrow(pa.table({"a": [1, 2]})) * 2))


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_mutated_arrow_file_gives_rows_or_our_error(new, save):
    data = arrow(pa.table({"c": pa.array(["a", "b"]).dictionary_encode()}), 1, new)
    rng = np.random.default_rng(0)
    for number in range(60):
        mutated = bytearray(data)
        mutated[rng.integers(len(data))] = rng.integers(256)
        with contextlib.suppress(xd.XlaDataError):
            rows(xd.ArrowDataset(save(f"{number}.arrow", mutated)))


def test_a_repeated_text_is_decoded_in_small_pieces(save, tmp_path, monkeypatch):
    monkeypatch.setattr("xla_data._formats.tables.parquet._PIECE_BYTES", 100_000)
    dataset = xd.ParquetDataset(save("a.parquet", parquet(pa.table({"s": ["x" * 1000] * 1000}))))
    assert dataset[999] == {"s": "x" * 1000}
    assert max(map(len, dataset._reader._loaded[0].others["s"].array.chunks)) <= 100


@pytest.mark.filterwarnings("ignore:The cache at")
def test_without_room_in_the_cache_a_row_group_is_still_downloaded_once(bucket, tmp_path):
    table = pa.table({"id": range(4000), "pad": [os.urandom(200) for _ in range(4000)]})
    bucket.put("a.parquet", data := parquet(table, row_group_size=500))
    dataset = xd.ParquetDataset("gs://bucket/a.parquet", cache=xd.FileCache(tmp_path, 100))
    loader = xd.DataLoader(dataset, 100, shuffle=True, num_workers=4, executor="thread")
    assert sorted(n for batch in loader for n in batch["id"].tolist()) == list(range(4000))
    assert bucket.bytes_sent < 1.3 * len(data)


def test_unsigned_columns_mix(save):
    table = pa.table({"n": pa.array([1, 2], pa.uint16())})
    parts = [xd.ParquetDataset(save(f"{name}.parquet", parquet(table))) for name in "ab"]
    assert sorted(next(iter(xd.DataLoader(xd.mix(parts, [1, 1]), 4)))["n"].tolist()) == [1, 1, 2, 2]


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_an_arrow_file_is_downloaded_once_for_its_index_and_an_epoch(new, bucket, tmp_path):
    bucket.put("a.arrow", data := arrow(pa.table({"n": np.arange(60_000)}), 20_000, new))
    dataset = xd.ArrowDataset("gs://bucket/a.arrow", cache=xd.FileCache(tmp_path))
    assert sum(len(batch["n"]) for batch in xd.DataLoader(dataset, 10_000)) == 60_000
    assert bucket.bytes_sent < 1.1 * len(data)
