"""TFRecordDataset on a loopback bucket, through a FileCache."""

import errno
import gzip
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import xla_data as xd
from tests.support import gcs
from tests.support.shards import (
    FEATURES,
    ids,
    loaded_ids,
    record,
    shards,
    text_index,
    upload,
    write,
)
from xla_data import _parallel
from xla_data._blocks import pieces, records
from xla_data._blocks.warm import warm
from xla_data._errors import XlaDataWarning
from xla_data._storage import store

INDEXES = "gs://bucket/indexes"


def data_sent(server):
    return sum(size for name, size in server.sent.items() if name.endswith(".tfrecord"))


def size_of(files):
    return sum(map(len, files.values()))


def published(server, files, new_host):
    path = upload(server, files)
    xd.TFRecordDataset(path, index_dir=INDEXES)
    new_host()
    server.sent.clear()
    return path


def test_reads_plain_and_compressed_shards_from_the_emulator():
    files = shards([10, 1, 19, 5])
    files["train-00002.tfrecord"] = gzip.compress(files["train-00002.tfrecord"])
    with gcs.emulator() as bucket:
        dataset = xd.TFRecordDataset(upload(bucket, files), FEATURES, index_dir=INDEXES)
        assert sorted(loaded_ids(xd.DataLoader(dataset, 8, shuffle=True))) == list(range(35))
        assert len(bucket.names()) == 8


def test_indexing_fills_the_cache_so_epochs_download_nothing(server):
    files = shards([40] * 5, padding=100)
    dataset = xd.TFRecordDataset(upload(server, files), FEATURES)
    assert data_sent(server) == size_of(files)
    assert sorted(loaded_ids(xd.DataLoader(dataset, 16, shuffle=True))) == list(range(200))
    assert ids(xd.TFRecordDataset("gs://bucket/data", FEATURES)) == list(range(200))
    assert data_sent(server) == size_of(files)
    assert len(server.names()) == 5


def test_processes_of_a_host_share_the_indexing_even_without_room_to_cache(server, tmp_path):
    files = shards([40] * 12, padding=100)
    path, cache = upload(server, files), xd.FileCache(tmp_path / "cache", 1000)
    server.latency = 0.02

    def open_it():
        assert len(xd.TFRecordDataset(path, cache=cache)) == 480

    context = torch.multiprocessing.get_context("fork")
    processes = [context.Process(target=open_it) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert data_sent(server) == size_of(files)


def test_the_first_batch_does_not_wait_for_large_blocks(server, new_host, monkeypatch):
    monkeypatch.setattr(records, "_FIRST_BATCH_BYTES", 0)
    files = shards([100] * 8, padding=100)
    path = published(server, files, new_host)
    finish = threading.Event()

    def hold_downloads(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        if last - first > 5000:
            finish.wait(60)

    server.fail(hold_downloads, None, name="data/")
    dataset = xd.TFRecordDataset(path, FEATURES, index_dir=INDEXES)
    batches = iter(xd.DataLoader(dataset, 16, shuffle=True, seed=0, num_workers=0))
    first = next(batches)["id"].tolist()
    assert data_sent(server) < size_of(files) / 8
    finish.set()
    assert sorted(first + loaded_ids(batches)) == list(range(800))


def test_a_large_object_is_read_where_its_text_index_says_and_never_at_a_wrong_place(server):
    framed = [record(number, 30_000) for number in range(100)]
    path = upload(server, {"a": b"".join(framed), "a.index": text_index(framed).encode()})
    assert ids(xd.TFRecordDataset(path, FEATURES), [50]) == [50]
    assert server.sent["data/a"] < 0.6 * sum(map(len, framed))

    server.put("data/a", b"".join([record(0, 29_999), *framed[1:-1], record(99, 30_001)]))
    with pytest.raises(xd.XlaDataError, match="/a, record 50"):
        xd.TFRecordDataset(path, FEATURES)[50]


def test_text_indexes_give_the_length_and_a_shard_is_fetched_when_it_is_read(server):
    path = upload(server, files := shards([100] * 4))
    for shard, name in enumerate(files):
        records = [record(100 * shard + number) for number in range(100)]
        server.put(f"data/{name}.index", text_index(records).encode())
    dataset = xd.TFRecordDataset(path, FEATURES)
    assert (len(dataset), data_sent(server)) == (400, 0)
    assert ids(dataset, [250]) == [250]
    assert [name for name in server.sent if name.endswith(".tfrecord")] == [
        "data/train-00002.tfrecord"
    ]


def test_a_wrong_remote_text_index_is_found_out(server):
    records = [record(number, 100) for number in range(100)]
    merged = text_index([records[0] + records[1], *records[2:]]).encode()
    path = upload(server, {"a": b"".join(records), "a.index": merged})
    with pytest.raises(xd.XlaDataError, match=r"holds 100 records.*a\.index"):
        xd.TFRecordDataset(path, FEATURES)[50]
    assert ids(xd.TFRecordDataset(path, FEATURES)) == list(range(100))


def test_an_overwritten_object_gets_a_new_index_and_fails_an_open_dataset(server, new_host):
    path = published(server, shards([5, 5]), new_host)
    before = xd.TFRecordDataset(path, FEATURES, index_dir=INDEXES)
    server.put("data/train-00001.tfrecord", record(77) + record(78))
    with pytest.raises(xd.XlaDataError, match=r"train-00001.*overwritten"):
        loaded_ids(xd.DataLoader(before, 5))
    after = xd.TFRecordDataset(path, FEATURES, index_dir=INDEXES)
    assert ids(after) == [0, 1, 2, 3, 4, 77, 78]


def test_gzip_encoded_objects_are_never_read_by_ranges(server, new_host):
    server.put("data/a", gzip.compress(*shards([50], 100).values()), gzip_encoded=True)
    path = published(server, {}, new_host)
    assert ids(xd.TFRecordDataset(path, FEATURES, index_dir=INDEXES), [31]) == [31]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_download_after_use_in_the_parent(server, new_host, context):
    path = published(server, shards([20] * 4), new_host)
    dataset = xd.TFRecordDataset(path, FEATURES, index_dir=INDEXES)
    assert ids(dataset, range(20)) == list(range(20))
    loader = torch.utils.data.DataLoader(dataset, 8, num_workers=1, multiprocessing_context=context)
    assert loaded_ids(loader) == list(range(80))


@pytest.mark.parametrize("harm", ["delete", "truncate", "flip"])
def test_a_copy_that_is_lost_or_spoilt_is_fetched_again(server, tmp_path, harm):
    cache = xd.FileCache(tmp_path / "cache")
    dataset = xd.TFRecordDataset(upload(server, shards([30, 30], 50)), FEATURES, cache=cache)
    assert ids(dataset, [0]) == [0]
    copies = list((tmp_path / "cache").glob("*.data"))
    assert len(copies) == 2
    for copy in copies:
        if harm == "delete":
            copy.unlink()
        elif harm == "truncate":
            os.truncate(copy, 100)
        else:
            with copy.open("r+b") as stream:
                stream.seek(500)
                stream.write(b"\xfe\xfe")
    assert ids(dataset) == list(range(60))


def test_a_download_that_another_loader_gives_up_is_made_again(server, new_host):
    path = published(server, shards([20]), new_host)
    dataset = xd.TFRecordDataset(path, FEATURES, index_dir=INDEXES)
    fetcher, piece, started = dataset._reader.fetcher, dataset._table.whole(0), threading.Event()
    server.fail(503, None, name="data/")
    server.admit = lambda request, admit=server.admit: (admit(request), started.set())[0]
    dataset._reader.offsets(0)
    started.clear()
    task = fetcher.start(piece)
    assert started.wait(60)
    task.cancel()
    server.heal()
    assert fetcher.wait(piece, task).piece == piece


def test_a_cache_too_small_for_one_shard_falls_back_to_ranges(server, tmp_path):
    files = shards([30] * 3, padding=100)
    cache = xd.FileCache(tmp_path / "cache", 1000)
    dataset = xd.TFRecordDataset(upload(server, files), FEATURES, cache=cache)
    server.sent.clear()
    with pytest.warns(XlaDataWarning, match="no room.*without the cache"):
        assert sorted(loaded_ids(xd.DataLoader(dataset, 8, shuffle=True))) == list(range(90))
    assert data_sent(server) == size_of(files)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_full_disk_falls_back_to_uncached_reads(server, monkeypatch, compress):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = upload(server, {name: compress(data) for name, data in shards([20, 20], 60_000).items()})
    monkeypatch.setattr(os, "pwrite", no_space)
    dataset = xd.TFRecordDataset(path, FEATURES)
    with pytest.warns(XlaDataWarning, match="No space left"):
        assert sorted(loaded_ids(xd.DataLoader(dataset, 20, shuffle=True))) == list(range(40))


@pytest.mark.parametrize("memory", [1 << 30, 0], ids=["in memory", "inflated for each batch"])
def test_a_compressed_shard_larger_than_the_cache_costs_only_speed(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(pieces, "MEMORY_BYTES", memory)
    data = write(tmp_path / "data", {"a": gzip.compress(*shards([100], 30_000).values())})
    dataset = xd.TFRecordDataset(data, FEATURES, cache=xd.FileCache(tmp_path / "cache", 5000))
    with pytest.warns(XlaDataWarning, match="This dataset needs 3.8 MB"):
        assert ids(dataset, wanted := [99, 0, 34, 35, 34, 69]) == wanted


@pytest.mark.filterwarnings("ignore::xla_data._errors.XlaDataWarning")
def test_threads_that_evict_each_others_shards_still_read_right(tmp_path):
    files = shards([20] * 12, padding=200)
    data = write(tmp_path / "data", {name: gzip.compress(data) for name, data in files.items()})
    cache = xd.FileCache(tmp_path / "cache", size_of(files) // 4)
    dataset = xd.TFRecordDataset(data, FEATURES, cache=cache)
    batches = [random.Random(seed).choices(range(240), k=seed % 6 + 1) for seed in range(120)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda batch: ids(dataset, batch), batches)) == batches


def test_a_foreign_shuffle_of_data_larger_than_the_cache_does_not_churn_it(
    server, new_host, tmp_path
):
    files = shards([16] * 40, padding=1000)
    path, cache = published(server, files, new_host), xd.FileCache(tmp_path / "c", "100kB")
    dataset = xd.TFRecordDataset(path, FEATURES, cache=cache, index_dir=INDEXES)
    generator = torch.Generator().manual_seed(0)
    loader = torch.utils.data.DataLoader(dataset, 64, shuffle=True, generator=generator)
    assert sorted(loaded_ids(loader)) == list(range(640))
    assert data_sent(server) <= 1.15 * size_of(files)


def test_warm_caches_what_fits_and_says_what_does_not(server, tmp_path):
    files = shards([10] * 6, padding=2000)
    paths = [upload(server, files), write(tmp_path / "local", shards([3]))]
    report = warm(
        xd.TFRecordDataset(paths, cache=xd.FileCache(tmp_path / "small", size_of(files) * 3 // 5))
    )
    assert [report[key] for key in ("records", "in_place", "cached", "no_room")] == [63, 1, 3, 3]

    cache = xd.FileCache(tmp_path / "large")
    assert warm(xd.TFRecordDataset(paths, cache=cache))["bytes"] == size_of(files)
    server.sent.clear()
    assert ids(xd.TFRecordDataset(paths[0], FEATURES, cache=cache)) == list(range(60))
    assert not server.sent


@pytest.mark.parametrize("limit", ["1GB", 100_000], ids=["cached", "ranged"])
@pytest.mark.parametrize("spoilt", range(3))
@pytest.mark.filterwarnings("ignore:The cache at")
def test_a_byte_that_is_flipped_on_its_way_is_not_damage(server, tmp_path, limit, spoilt):
    path = upload(server, shards([200], padding=1000))
    server.fail("flip", after=spoilt)
    dataset = xd.TFRecordDataset(path, FEATURES, cache=xd.FileCache(tmp_path, limit))
    assert [ids(dataset, [index]) for index in (7, 150, 90)] == [[7], [150], [90]]


def test_a_flip_that_breaks_inflating_before_the_checksum_is_known_is_not_damage(
    server, tmp_path, monkeypatch
):
    monkeypatch.setattr(store, "RANGE_BYTES", 2048)
    packed = {name: gzip.compress(data, 0) for name, data in shards([50], padding=200).items()}
    path = upload(server, packed)
    xd.TFRecordDataset(path, FEATURES)
    dataset = xd.TFRecordDataset(path, FEATURES, cache=xd.FileCache(tmp_path / "other"))
    server.flip_at = lambda length: 11  # In the first range, the length of the first block.
    monkeypatch.setattr(_parallel, "_FIRST_WINDOW", 1)
    server.fail("flip")
    assert ids(dataset) == list(range(50))


def test_opening_a_dataset_frees_what_a_killed_download_had_booked(server, tmp_path):
    path = upload(server, shards([5]))
    xd.TFRecordDataset(path, FEATURES, cache=xd.FileCache(tmp_path / "files"))
    (copy,) = tmp_path.glob("files/*.data")
    copy.rename(copy.with_suffix(".part"))
    xd.TFRecordDataset(path, FEATURES, cache=xd.FileCache(tmp_path / "files"))
    assert not list(tmp_path.glob("files/xd-*"))


@pytest.mark.filterwarnings("ignore:The cache at")
def test_only_a_record_that_comes_wrong_twice_is_damaged(server, tmp_path):
    path = upload(server, shards([200], padding=1000))
    dataset = xd.TFRecordDataset(path, FEATURES, cache=xd.FileCache(tmp_path, 100))
    places = iter([0, -1])  # In the first record of the range, and then in its last.
    server.flip_at = lambda length: next(places, 0)
    server.fail("flip", times=2)
    assert ids(dataset, [7, 8]) == [7, 8]
    server.fail("flip", times=2)
    with pytest.raises(xd.XlaDataError, match="record 7"):
        ids(dataset, [7, 8])


def test_a_byte_flipped_on_its_way_does_not_change_what_a_state_knows_of_the_data(server, new_host):
    path = published(server, shards([20, 20]), new_host)
    sound, spoilt = (xd.TFRecordDataset(path, FEATURES, index_dir=INDEXES) for _ in range(2))
    state = xd.DataLoader(sound, 4).state_dict()
    server.fail("flip", name="data/")
    xd.DataLoader(spoilt, 4).load_state_dict(state)
