"""The sequential readers and the writer, on loopback GCS servers."""

import gzip
import random
import zlib
from pathlib import Path

import pytest
import torch

import xla_data as xd
from tests.support import gcs
from tests.support.framed import framed, numbered
from xla_data._ops.rng import RngKey
from xla_data._ops.streams.groups import StreamRequest
from xla_data._storage import store
from xla_data.compat import TfRecordReader

FEATURES = {"x": xd.Int64()}
TFDS = Path(__file__).parents[1] / "frozen/tfds/toy/1.0.0"


@pytest.fixture
def server():
    with gcs.server() as running:
        yield running


def put_shards(server, shards, records, filler=0):
    for shard in range(shards):
        numbers = range(shard * records, (shard + 1) * records)
        server.put(f"part-{shard}", framed(numbered(number, filler) for number in numbers))
    return "gs://bucket/part-*"


def test_the_emulator_stores_and_serves_what_the_writer_writes():
    with gcs.emulator() as bucket:
        with xd.TFRecordWriter("gs://bucket/f", "gzip") as writer:
            writer.write({"x": 5})
            assert bucket.names() == []
        assert gzip.decompress(bucket.get("f")) == framed([numbered(5)])
        assert list(xd.read_records("gs://bucket/f")) == [numbered(5)]
        assert TfRecordReader("gs://bucket/f").read_example()["x"].tolist() == [5]


def test_a_failed_writer_uploads_nothing(server):
    def fail():
        with xd.TFRecordWriter("gs://bucket/f") as writer:
            writer.write(bytes(2 << 20))
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert server.names() == []


@pytest.mark.parametrize("layers", [1, 2])
def test_gzip_encoded_objects_stream_and_resume(server, layers):
    data = framed(map(numbered, range(6)))
    for _ in range(layers):
        data = gzip.compress(data)
    stream = xd.TFRecordStream(server.put("f", data, gzip_encoded=True), FEATURES)
    first, *_ = stream._groups(StreamRequest(RngKey(), 2))
    rest = stream._groups(StreamRequest(RngKey(), 2, state=first.state))
    assert [group.batch()["x"].tolist() for group in rest] == [[2, 3], [4, 5]]


def test_ranks_download_their_own_files_alone(server):
    stream = xd.TFRecordStream(put_shards(server, 4, 10, 1000), FEATURES, split="files")
    seen = []
    for rank in range(2):
        options = {"rank": rank, "world_size": 2, "shuffle": True, "seed": 0, "drop_last": True}
        for batch in xd.DataLoader(stream, global_batch_size=8, **options):
            seen += batch["x"].tolist()
    assert sorted(seen) == list(range(40))
    assert server.bytes_sent == sum(len(server.get(name)) for name in server.names())


def test_a_stream_survives_faults_and_works_in_forked_workers_after_use(server):
    stream = xd.TFRecordStream(put_shards(server, 3, 10), FEATURES)
    server.fail(503)
    server.fail("cut")
    server.fail("flip")
    assert [int(sample["x"]) for sample in stream] == list(range(30))
    loader = torch.utils.data.DataLoader(stream, batch_size=None, num_workers=2)
    assert sorted(int(sample["x"]) for sample in loader) == list(range(30))


def test_an_overwritten_object_is_an_error_even_when_skipping_damage(server):
    stream = xd.TFRecordStream(put_shards(server, 2, 10), FEATURES, on_damage="skip")
    server.put("part-1", framed([numbered(99)]))
    with pytest.raises(xd.XlaDataError, match="gs://bucket/part-1"):
        list(stream)


def test_a_tfds_folder_knows_its_length_without_downloading_a_shard(server):
    for file in TFDS.iterdir():
        server.put(f"toy/1.0.0/{file.name}", file.read_bytes())
    dataset = xd.from_tfds("gs://bucket/toy", "train")
    assert len(dataset) == 11
    assert not any(sent for name, sent in server.sent.items() if ".tfrecord" in name)
    assert dataset[10]["image"] == xd.from_tfds(TFDS, "train")[10]["image"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
@pytest.mark.parametrize("request_number", range(3))
def test_damage_in_transit_costs_no_record(server, monkeypatch, pack, request_number):
    monkeypatch.setattr(store, "RANGE_BYTES", 4096)
    draw = random.Random(request_number)
    records = [draw.randbytes(draw.randrange(300)) for _ in range(70)]
    url = server.put("f", pack(framed(records)))
    for place in (0, 3, 11, -1, *draw.sample(range(1000), 4)):
        server.flip_at = lambda length, place=place: place % length
        server.fail("flip", after=request_number)
        assert list(xd.read_records(url)) == records


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)])
def test_stored_damage_is_still_an_error_after_the_records_before_it(server, pack):
    data = framed([b"first", b"second", b"third"]).replace(b"second", b"sekond")
    records = xd.read_records(server.put("f", pack(data)))
    assert next(records) == b"first"
    with pytest.raises(xd.XlaDataError, match="record 1 at byte 21"):
        next(records)
    assert server.bytes_sent <= 4 * len(pack(data))


@pytest.mark.parametrize("count", [2, 20])
def test_named_shards_need_no_right_to_list(server, count):
    names = [f"d/t-{i:05}-of-{count:05}" for i in range(count)]
    urls = [server.put(name, framed([numbered(i)])) for i, name in enumerate(names)]
    server.may_list = False
    braces = f"gs://bucket/d/t-{{00000..{count - 1:05}}}-of-{count:05}"
    for paths in (urls, f"gs://bucket/d/t@{count}", braces):
        for kind in (xd.TFRecordDataset, xd.TFRecordStream):
            (batch,) = xd.DataLoader(kind(paths, FEATURES), batch_size=count)
            assert sorted(batch["x"].tolist()) == list(range(count))
    with pytest.raises(xd.XlaDataError, match=r"objects\.list"):
        xd.read_records("gs://bucket/d/t-*")


def test_a_tfds_folder_needs_no_right_to_list(server):
    for file in TFDS.iterdir():
        server.put(f"toy/{file.name}", file.read_bytes())
    server.may_list = False
    dataset = xd.from_tfds("gs://bucket/toy", "train")
    assert dataset[10]["image"] == xd.from_tfds(TFDS, "train")[10]["image"]
