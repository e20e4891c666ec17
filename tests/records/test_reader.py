import bz2
import gzip
import io
import lzma
import os
import random
import tarfile
import tracemalloc
import zipfile
import zlib

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xla_data as xd
from tests.support.framed import flipped, framed, header, numbered
from xla_data._formats.tfrecord.framing import Block, walk
from xla_data._formats.tfrecord.inference import infer_features
from xla_data._native import _core
from xla_data._storage.inflate import PIECE_BYTES, inflate

COMPRESSORS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


@pytest.fixture
def stored(tmp_path):
    def store(data, name="data"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return store


def chunked(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_records_larger_than_any_buffer_come_back_whole(stored, compression):
    payloads = [b"", b"a", random.Random(0).randbytes(1000) * 9000, b"", b"z" * 70_000]
    path = stored(COMPRESSORS[compression](framed(payloads)), "misleading.gz")
    assert list(xd.read_records(path)) == payloads


@pytest.mark.parametrize("magic", [b"\x1f\x8b\x08", b"\x1f\x8b", b"\x78\x9c", b"\x78\x01", b"PAR"])
def test_a_first_length_that_spells_a_magic_number_is_still_plain(stored, magic):
    payloads = [bytes(int.from_bytes(magic, "little")), b"next"]
    assert framed(payloads).startswith(magic)
    assert list(xd.read_records(stored(framed(payloads)))) == payloads


def test_a_damaged_header_that_spells_zlib_is_reported_as_damage(stored):
    with pytest.raises(xd.XlaDataError, match="record 0 at byte 0: the length's checksum"):
        list(xd.read_records(stored(flipped(framed([bytes(0x0178)]), 9))))


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_an_empty_compressed_file_has_no_records(stored, compression):
    assert list(xd.read_records(stored(COMPRESSORS[compression](b"")))) == []


@given(
    members=st.lists(st.binary(max_size=200), min_size=1, max_size=4),
    kind=st.sampled_from(["gzip", "zlib"]),
    padding=st.integers(0, 20),
    size=st.integers(1, 90),
)
def test_members_inflate_however_they_are_chunked(members, kind, padding, size):
    data = b"".join(map(COMPRESSORS[kind], members)) + bytes(padding)
    assert b"".join(inflate(chunked(data, size), kind, "f")) == b"".join(members)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_gzip_header_with_a_file_name_is_read_in_any_chunks(size):
    buffer = io.BytesIO()
    with gzip.GzipFile("a-long-name.tfrecord", "wb", fileobj=buffer) as file:
        file.write(b"content")
    assert b"".join(inflate(chunked(buffer.getvalue() * 2, size), "gzip", "f")) == b"content" * 2


@pytest.mark.parametrize("kind", ["gzip", "zlib"])
@pytest.mark.parametrize("extra", [0, 1, 300, 40_000])
def test_a_highly_compressed_file_inflates_in_small_pieces(kind, extra):
    size = 4 * PIECE_BYTES + extra
    sizes = [len(piece) for piece in inflate([COMPRESSORS[kind](bytes(size)) * 2], kind, "f")]
    assert sum(sizes) == 2 * size
    assert max(sizes) <= PIECE_BYTES


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_file_cut_anywhere_but_between_plain_records_is_an_error(stored, compression):
    data = COMPRESSORS[compression](framed(map(numbered, range(3))))
    for stop in range(2, len(data)):
        if compression != "plain" or stop % 30:
            with pytest.raises(xd.XlaDataError, match=r"record \d at byte \d+.*cut short"):
                list(xd.read_records(stored(data[:stop])))


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_a_wrong_trailer_or_trailing_junk_is_an_error(stored, compression):
    data = COMPRESSORS[compression](framed([random.Random(0).randbytes(2000)]))
    for damaged in (flipped(data, -1), data + b"junk that follows the stream"):
        with pytest.raises(xd.XlaDataError, match=f"{compression.upper()} data is damaged"):
            list(xd.read_records(stored(damaged)))


def test_the_records_before_damage_are_given_first(stored):
    records = xd.read_records(stored(flipped(framed([b"one", b"two", b"bad"]), 52)))
    assert [next(records), next(records)] == [b"one", b"two"]
    with pytest.raises(xd.XlaDataError, match="data, record 2 at byte 38: the payload's checksum"):
        next(records)


@given(
    payloads=st.lists(st.binary(max_size=40), min_size=1, max_size=8),
    size=st.integers(1, 100),
    data=st.data(),
)
def test_one_damaged_byte_costs_one_record_however_the_file_is_chunked(payloads, size, data):
    whole = framed(payloads)
    where = data.draw(st.integers(0, len(whole) - 1))
    edges = np.cumsum([0] + [len(payload) + 16 for payload in payloads])
    lost = int(np.searchsorted(edges, where, "right")) - 1
    found, damage = {}, []
    for item in walk(chunked(flipped(whole, where), size), "f"):
        if isinstance(item, Block):
            found.update(enumerate(_core.payloads(item.selection()), item.first))
        else:
            damage.append((item.record, item.offset))
    assert damage == [(lost, edges[lost])]
    assert found == {number: item for number, item in enumerate(payloads) if number != lost}


@pytest.mark.parametrize(
    ("length", "cause"), [(_core.MAX_RECORD_BYTES - 16, "cut short"), (1 << 60, "limit")]
)
def test_a_huge_length_allocates_nothing(stored, length, cause):
    records = xd.read_records(stored(header(length) + b"little"))
    tracemalloc.start()
    try:
        with pytest.raises(xd.XlaDataError, match=cause):
            next(records)
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


def test_a_file_truncated_at_a_record_boundary_while_open_is_an_error(stored):
    path = stored(framed([bytes((1 << 20) - 16)] * 12))
    records = xd.read_records(path)
    next(records)
    os.truncate(path, 8 << 20)
    with pytest.raises(xd.XlaDataError, match=f"{path} was cut short.* record . at byte "):
        list(records)


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("shard", framed([b"a"]))
    return buffer.getvalue()


def tarred():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("shard"))
    return buffer.getvalue()


def saved_array():
    buffer = io.BytesIO()
    np.save(buffer, np.arange(3))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (zipped(), "zip archive"),
        (tarred(), "tar archive"),
        (gzip.compress(tarred()), "inside its GZIP compression is a tar archive"),
        (gzip.compress(b"id,label\n1,cat\n"), "inside its GZIP compression is a text file"),
        (bz2.compress(framed([b"a"])), "bzip2"),
        (lzma.compress(framed([b"a"])), "xz"),
        (saved_array(), "NumPy"),
        (b"PAR1\x15\x04\x15\x10\x15\x14L\x15\x02PAR1", "Parquet"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        ('{"größe": 1}\n'.encode() * 200, "JSON text"),
        (b"x^2 starts as ZLIB does\n", "text file"),
        (b"hi\n", "text file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named(stored, data, name):
    message = f"data, record 0 at byte 0: this is not a TFRecord file: .*{name}"
    with pytest.raises(xd.XlaDataError, match=message):
        list(xd.read_records(stored(data)))


def test_a_pattern_is_read_in_order_and_a_missing_file_fails_at_once(stored, tmp_path):
    stored(framed([b"second"]), "part-1")
    stored(gzip.compress(framed([b"first"])), "part-0")
    assert list(xd.read_records(tmp_path / "part-*")) == [b"first", b"second"]
    with pytest.raises(xd.XlaDataError, match="absent"):
        xd.read_records(tmp_path / "absent")


def test_any_fsspec_url_is_read():
    fsspec.filesystem("memory").pipe("/reader/shard", gzip.compress(framed([b"a", b"b"])))
    assert list(xd.read_records("memory://reader/shard")) == [b"a", b"b"]


def test_inference_reads_small_data_whole_and_samples_large_data(stored, tmp_path):
    for number in range(40):
        stored(framed([numbered(number, filler=number == 39)] * 2), f"part-{number:02}")
    assert infer_features(tmp_path).records == 80
    sample = infer_features(tmp_path, sample_bytes=100)
    assert sample.records == 32
    assert sample.features() == {"x": xd.Int64(), "pad": xd.Bytes(default=b"")}


def test_inference_names_the_record_that_is_no_example(stored):
    with pytest.raises(xd.XlaDataError, match=r"data, record 1 at byte 30: .*not a tf\.train"):
        infer_features(stored(framed([numbered(1), b"\x0a\xff"])))
