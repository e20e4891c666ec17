"""What the hosts of a job download, counted at a loopback bucket."""

import contextlib
import json
import random
import re
import threading
import warnings

import pytest

import xla_data as xd
from tests.support import gcs
from tests.support.shards import FEATURES, loaded_ids, shards, upload, write
from xla_data._blocks import copies, table
from xla_data._errors import XlaDataWarning
from xla_data._order import blocks, layout
from xla_data._storage.sizes import parse_size

COUNTS = random.Random(0).choices(range(180, 220), k=16)
TOTAL = sum(COUNTS)
FILES = shards(COUNTS, padding=1000)
SIZE = sum(map(len, FILES.values()))


@pytest.fixture(scope="module", autouse=True)
def few_blocks():
    """About 200 blocks in place of 8,192, with the window in proportion."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_WANTED_BLOCKS", 128)
        patch.setattr(blocks, "_LEAST_WINDOW", 8)
        patch.setattr(table, "_GAP_BYTES", 8192)
        yield


@pytest.fixture(scope="module")
def server():
    with gcs.server() as server:
        xd.TFRecordDataset(upload(server, FILES), index_dir="gs://bucket/indexes")
        yield server


def dataset_on(host, limit="auto"):
    options = {"cache": xd.FileCache(host, limit), "index_dir": "gs://bucket/indexes"}
    return xd.TFRecordDataset("gs://bucket/data", FEATURES, **options)


def loader_of(dataset, **options):
    options = {"global_batch_size": 64, "shuffle": True, "seed": 3, "pad_last": True} | options
    return xd.DataLoader(dataset, **options)


def steps(loader):
    return [batch["id"][mask].tolist() for batch, mask in loader]


def joined(ranks):
    return [[number for rows in step for number in rows] for step in zip(*ranks, strict=True)]


def flat(batches):
    return [number for batch in batches for number in batch]


@contextlib.contextmanager
def downloading_at_most(server, times):
    server.sent.clear()
    yield
    sent = sum(size for name, size in server.sent.items() if name.startswith("data/"))
    assert sent <= times * SIZE


@pytest.fixture(scope="module")
def global_batches(server, tmp_path_factory):
    batches = steps(loader_of(dataset_on(tmp_path_factory.mktemp("host"))))
    assert sorted(flat(batches)) == list(range(TOTAL))
    return batches


@pytest.mark.filterwarnings("error::xla_data._errors.XlaDataWarning")
def test_hosts_with_unequal_caches_agree_and_download_the_data_once(
    server, global_batches, tmp_path
):
    limits = ["auto", SIZE, SIZE // 2, *[SIZE // 10] * 5]
    with downloading_at_most(server, 1.1):
        ranks = [
            steps(loader_of(dataset_on(tmp_path / str(rank), limit), rank=rank, world_size=8))
            for rank, limit in enumerate(limits)
        ]
    assert joined(ranks) == global_batches


def test_ranks_that_are_not_adjacent_share_a_cache_through_process_workers(
    server, global_batches, tmp_path
):
    options = {"world_size": 4, "executor": "process", "num_workers": 1}
    with downloading_at_most(server, 1.1):
        ranks = [
            steps(loader_of(dataset_on(tmp_path / str(rank % 2)), rank=rank, **options))
            for rank in range(4)
        ]
    assert joined(ranks) == global_batches


def test_an_evaluation_in_file_order_downloads_the_data_once(server, tmp_path):
    options = {"shuffle": False, "world_size": 4}
    with downloading_at_most(server, 1.05):
        ranks = [
            steps(loader_of(dataset_on(tmp_path / str(rank)), rank=rank, **options))
            for rank in range(4)
        ]
    assert flat(joined(ranks)) == list(range(TOTAL))


def test_a_cache_too_small_costs_only_speed_and_the_size_it_asks_for_suffices(
    server, global_batches, tmp_path
):
    def first_steps(limit):
        loader = loader_of(dataset_on(tmp_path / str(limit), limit), num_workers=0)
        with contextlib.closing(loader):
            return steps(batch for batch, _ in zip(loader, range(14), strict=False))

    with downloading_at_most(server, 0.4), pytest.warns(XlaDataWarning) as notices:
        assert first_steps(SIZE // 20) == global_batches[:14]
    (notice,) = notices
    needed = parse_size(re.search(r"needs (.*?) of cache", str(notice.message))[1], "size")
    assert needed < SIZE / 3
    with warnings.catch_warnings():
        warnings.simplefilter("error", XlaDataWarning)
        assert first_steps(needed) == global_batches[:14]


def test_the_size_asked_for_suffices_for_a_pass_in_order(server, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_WANTED_BLOCKS", 8192)
    monkeypatch.setattr(blocks, "_MOST_WINDOW", 8)

    def read(limit):
        dataset = dataset_on(tmp_path / str(limit), limit).select(range(600))
        return loaded_ids(xd.DataLoader(dataset, 8, num_workers=0))

    with pytest.warns(XlaDataWarning) as notices:
        read(SIZE // 30)
    needed = parse_size(re.search(r"needs (.*?) of cache", str(notices[0].message))[1], "size")
    with warnings.catch_warnings():
        warnings.simplefilter("error", XlaDataWarning)
        assert read(needed) == list(range(600))


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_later_epochs_beyond_the_cache_cost_no_more_than_the_first(
    server, tmp_path, monkeypatch, executor
):
    monkeypatch.setattr(layout, "_WANTED_BLOCKS", 32)
    options = {"executor": executor, "num_workers": 1, "persistent_workers": True}
    loader = loader_of(dataset_on(tmp_path, SIZE * 6 // 10), **options)
    requests = []
    with contextlib.closing(loader):
        for _ in range(2):
            server.requests.clear()
            with downloading_at_most(server, 1.02):
                assert sorted(flat(steps(loader))) == list(range(TOTAL))
            requests.append(len(server.requests))
    assert requests[1] <= requests[0]


def test_a_local_copy_resumes_the_order_of_the_bucket(global_batches, tmp_path):
    loader = loader_of(dataset_on(tmp_path / "cache"))
    batches = iter(loader)
    for _ in range(10):
        next(batches)
    state = json.loads(json.dumps(loader.state_dict()))
    loader.close()

    local = xd.TFRecordDataset(write(tmp_path / "copy", FILES), FEATURES)
    resumed = [loader_of(local, rank=rank, world_size=2) for rank in range(2)]
    for loader in resumed:
        loader.load_state_dict(state)
    assert joined(map(steps, resumed)) == global_batches[10:]


def test_large_local_data_takes_the_order_of_the_bucket(global_batches, tmp_path, monkeypatch):
    local = xd.TFRecordDataset(write(tmp_path / "copy", FILES), FEATURES)
    assert steps(loader_of(local)) != global_batches
    monkeypatch.setattr(table, "FULL_SHUFFLE_BYTES", SIZE - 1)
    assert steps(loader_of(local)) == global_batches


@pytest.mark.parametrize("kind", ["fuse.gcsfuse", "nfs4"])
def test_a_network_mount_is_read_by_blocks_in_the_order_of_a_disk(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(table, "FULL_SHUFFLE_BYTES", 0)
    path = write(tmp_path / "mount" / "data", FILES)
    options = {"rank": 1, "world_size": 4}
    on_disk = steps(loader_of(xd.TFRecordDataset(path, FEATURES), **options))
    monkeypatch.setattr(copies, "mounts", lambda: [(str(path.parent), kind), ("/", "ext4")])
    mounted = xd.TFRecordDataset(path, FEATURES, cache=xd.FileCache(tmp_path / "cache"))
    assert steps(loader_of(mounted, **options)) == on_disk
    cached = sum(copy.stat().st_size for copy in (tmp_path / "cache").glob("*.data"))
    assert 0.24 * SIZE < cached < 0.3 * SIZE


@pytest.mark.filterwarnings("ignore:The cache at")
def test_a_random_selection_does_not_churn_a_small_cache(server, tmp_path):
    wanted = random.Random(0).sample(range(TOTAL), 400)
    loader = xd.DataLoader(dataset_on(tmp_path, SIZE // 10).select(wanted), 16)
    with downloading_at_most(server, 0.8):
        assert loaded_ids(loader) == wanted


def test_the_next_blocks_are_fetched_while_the_consumer_stands_still(server, tmp_path):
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


def test_rows_that_repeat_do_not_make_a_host_download_everything(server, tmp_path):
    dataset = dataset_on(tmp_path).select([row for row in range(TOTAL) for _ in range(4)])
    with downloading_at_most(server, 0.3):
        assert steps(loader_of(dataset, global_batch_size=256, rank=1, world_size=4))


@pytest.mark.filterwarnings("error::xla_data._errors.XlaDataWarning")
def test_datasets_that_each_fit_a_cache_share_it_without_churn(server, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_WANTED_BLOCKS", 64)
    options = {"cache": xd.FileCache(tmp_path, SIZE * 6 // 10), "index_dir": "gs://bucket/indexes"}
    urls = [f"gs://bucket/data/{name}" for name in FILES]
    halves = [xd.TFRecordDataset(half, FEATURES, **options) for half in (urls[:8], urls[8:])]
    with downloading_at_most(server, 1.1):
        assert len(flat(steps(loader_of(xd.mix(halves, list(map(len, halves))))))) == TOTAL
