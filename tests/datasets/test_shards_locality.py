"""Data four times the size of the cache, read through the loader."""

import contextlib
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import xla_data as xd
from tests.support import gcs
from tests.support.shards import FEATURES, ids, loaded_ids, shards, upload, write
from xla_data._errors import XlaDataWarning
from xla_data._formats.tfrecord.shards import agreement

INDEXES = "gs://bucket/indexes"
COUNTS = random.Random(0).choices(range(110, 140), k=64)
TOTAL = sum(COUNTS)
FILES = shards(COUNTS, padding=400)
SIZE = sum(map(len, FILES.values()))

pytestmark = pytest.mark.filterwarnings("ignore::xla_data._errors.XlaDataWarning")


@pytest.fixture(scope="module")
def server():
    with gcs.server() as server:
        xd.TFRecordDataset(upload(server, FILES), index_dir=INDEXES)
        yield server


def dataset_on(host, limit=SIZE // 4):
    cache = xd.FileCache(host, limit)
    return xd.TFRecordDataset("gs://bucket/data", FEATURES, cache=cache, index_dir=INDEXES)


def loader_of(dataset, **options):
    options = {"global_batch_size": 32, "shuffle": True, "seed": 3, "pad_last": True} | options
    return xd.DataLoader(dataset, **options)


def steps(loader, after_each=lambda: None):
    rows = []
    for batch, mask in loader:
        rows.append(batch["id"][mask].tolist())
        after_each()
    return rows


def joined(ranks):
    return [[number for rows in step for number in rows] for step in zip(*ranks, strict=True)]


@contextlib.contextmanager
def downloading_at_most(server, times):
    server.sent.clear()
    yield
    sent = sum(size for name, size in server.sent.items() if name.startswith("data/"))
    assert sent <= times * SIZE


@pytest.fixture(scope="module")
def global_batches(server, tmp_path_factory):
    batches = steps(loader_of(dataset_on(tmp_path_factory.mktemp("host"))))
    assert sorted(number for batch in batches for number in batch) == list(range(TOTAL))
    return batches


def test_hosts_see_the_same_batches_and_download_the_data_about_once(
    server, global_batches, tmp_path
):
    hosts = 2
    with downloading_at_most(server, 1.15):
        ranks = [
            steps(loader_of(dataset_on(tmp_path / str(rank)), rank=rank, world_size=hosts))
            for rank in range(hosts)
        ]
    assert joined(ranks) == global_batches


def test_ranks_with_process_workers_share_one_cache(server, global_batches, tmp_path):
    options = {"world_size": 2, "executor": "process", "num_workers": 2}
    loaders = [loader_of(dataset_on(tmp_path), rank=rank, **options) for rank in range(2)]
    with downloading_at_most(server, 1.15):
        rows = [
            [batch["id"][mask].tolist() for batch, mask in step]
            for step in zip(*loaders, strict=True)
        ]
    for loader in loaders:
        loader.close()
    assert [first + second for first, second in rows] == global_batches


def test_eight_ranks_share_one_cache(server, global_batches, tmp_path):
    together = threading.Barrier(8, timeout=120)
    # So deep a prefetch would outrun the cache, if the lookahead did not hold it back.
    options = {"world_size": 8, "num_workers": 1, "prefetch_factor": 64}
    loaders = [loader_of(dataset_on(tmp_path), rank=rank, **options) for rank in range(8)]
    with downloading_at_most(server, 1.15), ThreadPoolExecutor(8) as pool:
        ranks = list(pool.map(lambda loader: steps(loader, together.wait), loaders))
    assert joined(ranks) == global_batches


def test_the_state_records_the_lanes_so_a_local_copy_resumes_them(global_batches, tmp_path):
    loader = loader_of(dataset_on(tmp_path / "cache"))
    batches = iter(loader)
    for _ in range(100):
        next(batches)
    state = json.loads(json.dumps(loader.state_dict()))
    loader.close()
    assert '"lanes": 8, "window": 2, "slices": 2' in json.dumps(state)

    local = xd.TFRecordDataset(write(tmp_path / "copy", FILES), FEATURES)
    resumed = [loader_of(local, rank=rank, world_size=2) for rank in range(2)]
    for loader in resumed:
        loader.load_state_dict(state)
    assert joined(map(steps, resumed)) == global_batches[100:]


@pytest.mark.parametrize(("shard_count", "hosts"), [(4, 1), (16, 8), (128, 8)])
def test_few_large_shards_or_many_small_are_downloaded_about_once(tmp_path, shard_count, hosts):
    mean = 2560 // shard_count
    counts = random.Random(1).choices(range(mean * 9 // 10, mean * 11 // 10), k=shard_count)
    files = shards(counts, padding=1000)
    size, indexes = sum(map(len, files.values())), tmp_path / "indexes"
    with gcs.server() as server:
        xd.TFRecordDataset(path := upload(server, files), index_dir=indexes)
        server.sent.clear()
        ranks = []
        for rank in range(hosts):
            cache = xd.FileCache(tmp_path / str(rank), size // 4)
            dataset = xd.TFRecordDataset(path, FEATURES, cache=cache, index_dir=indexes)
            ranks.append(steps(loader_of(dataset, rank=rank, world_size=hosts)))
    assert sorted(number for batch in joined(ranks) for number in batch) == list(range(sum(counts)))
    assert size <= sum(server.sent.values()) <= 1.15 * size


def test_a_slice_that_is_damaged_on_its_way_is_fetched_again(server, tmp_path):
    dataset, first = dataset_on(tmp_path), range(COUNTS[0] // 2)
    server.fail("flip", name="data/train-00000")
    server.sent.clear()
    assert ids(dataset, first) == list(first)
    assert server.sent["data/train-00000.tfrecord"] > 0.9 * len(FILES["train-00000.tfrecord"])


def test_a_slice_may_be_damaged_on_its_way_again_after_it_was_evicted(server, tmp_path):
    dataset, first = dataset_on(tmp_path), range(COUNTS[0] // 2)
    for byte in range(3):
        for copy in tmp_path.rglob("*.data"):
            copy.write_bytes(b"")  # As eviction does, for whoever still has it open.
            copy.unlink()
        server.flip_at = lambda length, byte=byte: byte
        server.fail("flip", name="data/train-00000")
        assert ids(dataset, first) == list(first)


def test_limits_that_differ_a_little_give_one_order(server, tmp_path):
    states = [loader_of(dataset_on(tmp_path, SIZE * n // 100)).state_dict() for n in (23, 30, 38)]
    assert states[0] == states[1] == states[2]


def test_a_rank_warns_when_its_limit_gives_another_order(server, tmp_path, monkeypatch, recwarn):
    store = dist.HashStore()
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)

    def start(rank, limit):
        agreement._asked.clear()  # Each rank is a process of its own.
        loader_of(dataset_on(tmp_path, limit), rank=rank, world_size=4)

    start(0, SIZE // 4)
    start(1, SIZE // 3)
    assert not recwarn
    with pytest.warns(XlaDataWarning, match="a full shuffle, but another.*same FileCache limit"):
        start(2, 2 * SIZE)


def test_data_that_fits_is_shuffled_like_local_files(server, tmp_path):
    local = xd.TFRecordDataset(write(tmp_path / "copy", FILES), FEATURES)
    assert steps(loader_of(dataset_on(tmp_path / "cache", 2 * SIZE))) == steps(loader_of(local))


def test_the_next_shards_are_fetched_while_the_consumer_stands_still(server, tmp_path):
    fetched = threading.Event()
    server.fail(lambda _: fetched.set(), name="data/train-00001")
    loader = xd.DataLoader(dataset_on(tmp_path), 4, num_workers=0)
    batches = iter(loader)
    assert next(batches)["id"].tolist() == [0, 1, 2, 3]
    assert fetched.wait(60)
    loader.close()
    for thread in threading.enumerate():
        if thread.name == "xla-data-lookahead":
            thread.join(60)
            assert not thread.is_alive()


def test_a_repeated_scan_keeps_shards_that_lru_would_drop(server, tmp_path):
    loader = xd.DataLoader(dataset_on(tmp_path, SIZE * 3 // 4), 16)
    assert loaded_ids(loader) == list(range(TOTAL))
    with downloading_at_most(server, 0.6):
        assert loaded_ids(loader) == list(range(TOTAL))
