"""Caches on GCS, against loopback servers. A "host" is a process with a cache folder of its own."""

import contextlib
import itertools
import pickle
import re
from unittest import mock

import pytest
import torch

import xla_data as xd
from tests.datasets.cached.sources import Drifting, Rows, assert_same, batch_of, everything
from tests.datasets.cached.test_folders import write_legacy
from tests.support import gcs
from xla_data._cache import local, manage, remote, spool
from xla_data._errors import XlaDataWarning

URL = "gs://bucket/decoded"
ANONYMOUS = {"token": "anon"}
SHARD = 32
"""Samples of `rows()` in a shard."""
SHARD_BYTES = 36_000


def rows(length=10 * SHARD + 5, **options):
    return Rows(length, width=256, **options)


@pytest.fixture
def server():
    with gcs.server() as running:
        yield running


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Opens the cache as a host that has never seen it would."""
    monkeypatch.setattr(remote, "SHARD_BYTES", SHARD_BYTES)
    numbers = itertools.count()

    def open_there(source, limit="1GB", **options):
        home = tmp_path / f"host-{next(numbers)}"
        monkeypatch.setenv("XLA_DATA_CACHE", str(home))
        files = xd.FileCache(home / "files", limit)
        cached = xd.CachedDataset(source, URL, cache=files, storage_options=ANONYMOUS, **options)
        if isinstance(source, Rows):
            source.take_calls()
        return cached

    return open_there


def named(server, suffix):
    return [name for name in server.names() if name.endswith(suffix)]


def labels(dataset, seed=1, **options):
    with contextlib.closing(xd.DataLoader(dataset, shuffle=True, seed=seed, **options)) as loader:
        return [y for batch in loader for y in batch["y"].tolist()]


@pytest.mark.parametrize(("executor", "compress"), [("thread", False), ("process", True)])
def test_one_host_warms_a_cache_of_few_objects_for_all(server, host, tmp_path, executor, compress):
    source = rows(log=tmp_path / "log")
    host(source, compress=compress).warmup(executor=executor, num_workers=2)
    assert sorted(source.take_calls()) == list(range(len(source)))
    assert len(server.names()) <= 1 + 2 * 24
    assert not list(tmp_path.glob("host-*/filling/*/*"))
    for cached in host(None), pickle.loads(pickle.dumps(host(source))):
        for _ in range(2):
            assert batch_of(cached, [324, 0, 33])["y"].tolist() == [324, 0, 33]
        assert_same(everything(cached), source.expected())
    assert source.take_calls() == []


def test_it_fills_on_the_real_emulator_too(host):
    with gcs.emulator():
        everything(host(rows(40)))
        assert_same(everything(host(None)), rows(40).expected())


def test_reading_in_any_order_computes_each_sample_once(server, host):
    source = rows()
    cached = host(source)
    for indices in torch.randperm(len(source)).split(50) * 2:
        assert batch_of(cached, indices.tolist())["y"].tolist() == indices.tolist()
    assert sorted(source.take_calls()) == list(range(len(source)))
    assert_same(everything(host(None)), source.expected())


@pytest.mark.parametrize("length", [16, 5 * SHARD + 16])
def test_hosts_fill_one_cache_in_their_first_epoch(server, host, length):
    source = rows(length)
    hosts = [host(source) for _ in range(2)]
    for rank, cached in enumerate(hosts):
        with pytest.raises(xd.XlaDataError, match="cannot be opened with data_set=None"):
            host(None)
        labels(cached, global_batch_size=16, rank=rank, world_size=2, executor="thread")
    assert sorted(source.take_calls()) == list(range(length))
    assert_same(everything(host(None)), source.expected())


@pytest.mark.parametrize("copied", [False, True])
def test_each_host_downloads_its_own_share(server, host, tmp_path, monkeypatch, copied):
    source = rows(8 * SHARD)
    if copied:
        monkeypatch.setattr(local, "SEGMENT_BYTES", 30_000)
        cached = xd.CachedDataset(source, tmp_path / "disk")
        for indices in torch.randperm(len(source)).split(SHARD):
            batch_of(cached, indices.tolist())
        for path in (tmp_path / "disk").glob("*/*"):
            server.put(f"decoded/{path.parent.name}/{path.name}", path.read_bytes())
    else:  # In the order of a first epoch, by other hosts than will read it.
        for rank in range(2):
            labels(host(source), global_batch_size=32, rank=rank, world_size=2, seed=2)
    stored = sum(len(server.get(name)) for name in named(server, ".seg"))
    before, seen = server.bytes_sent, []
    for rank in range(2):
        cached = host(None)
        seen += labels(cached, global_batch_size=16, rank=rank, world_size=2)
    assert sorted(seen) == list(range(len(source)))
    assert seen != sorted(seen)
    assert stored <= server.bytes_sent - before <= 1.1 * stored


def test_a_run_resumes_in_the_same_order_once_the_cache_is_full(server, host):
    def loader(cached):
        return contextlib.closing(xd.DataLoader(cached, 8, shuffle=True, seed=3, executor="thread"))

    source = rows(2 * SHARD)
    with loader(host(source)) as first:
        batches = iter(first)
        next(batches)
        state = first.state_dict()
        rest = [batch["y"].tolist() for batch in batches]
    with loader(host(None, limit=4 * SHARD_BYTES)) as second:
        second.load_state_dict(state)
        assert [batch["y"].tolist() for batch in second] == rest


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_host_uploads_as_it_goes_and_computes_nothing_twice(
    server, host, tmp_path, monkeypatch, executor
):
    monkeypatch.setattr(spool, "MOST_BYTES", SHARD_BYTES)
    source = rows(6 * SHARD, log=tmp_path / "log")
    cached = host(source)
    with xd.DataLoader(cached, 8, shuffle=True, executor=executor, num_workers=2) as loader:
        for _ in range(2):
            seen = []
            for batch in loader:
                seen += batch["y"].tolist()
                if len(seen) == 5 * SHARD:
                    assert named(server, ".seg")
            assert sorted(seen) == list(range(len(source)))
    assert sorted(source.take_calls()) == list(range(len(source)))
    assert_same(everything(host(None)), source.expected())


def test_torchs_loader_fills_it_and_a_split_of_it_is_downloaded_once(server, host):
    source = rows(4 * SHARD)
    list(torch.utils.data.DataLoader(host(source), 8, shuffle=True))
    stored, before = sum(len(server.get(name)) for name in named(server, ".seg")), server.bytes_sent
    seen = []
    for rank in range(2):
        part = host(None).split([0.75, 0.25])[0]
        seen += labels(part, global_batch_size=16, rank=rank, world_size=2)
    assert len(set(seen)) == len(seen) == 3 * SHARD
    assert server.bytes_sent - before <= 1.1 * stored


def test_a_lost_or_damaged_table_of_contents_loses_no_sample(server, host):
    host(source := rows(3 * SHARD)).warmup(num_workers=0)
    first, second, *_ = named(server, ".ztoc")
    server.put(first, server.get(first)[:-1])
    del server.objects[second]
    assert_same(everything(host(None)), source.expected())


def test_the_check_on_opening_downloads_no_shard(server, host):
    source = Drifting(len(rows()), width=256)
    host(source).warmup()
    before = server.bytes_sent
    host(source)
    assert server.bytes_sent - before < SHARD_BYTES / 2
    with Drifting.drifted(), pytest.raises(xd.XlaDataError, match="stale"):
        host(source)


def test_a_segment_that_is_cut_short_is_filled_again(server, host):
    host(source := rows(3 * SHARD)).warmup()
    name = named(server, ".seg")[0]
    server.put(name, server.get(name)[:-50])
    with pytest.raises(xd.XlaDataError, match="holds 95 of its 96"):
        host(None)
    host(source).warmup()
    assert len(source.take_calls()) == 1
    assert_same(everything(host(None)), source.expected())


def test_a_damaged_sample_is_an_error_until_a_host_repairs_it(server, host):
    host(source := rows(3 * SHARD)).warmup()
    name = named(server, ".seg")[1]
    data = server.get(name)
    server.put(name, data[:1200] + b"\xff" + data[1201:])
    alone = host(None)
    with pytest.raises(xd.XlaDataError, match=f"damaged: gs://bucket/{re.escape(name)}"):
        everything(alone)
    assert len(manage.verify(URL, ANONYMOUS)[0]["damaged"]) == 1
    with pytest.warns(XlaDataWarning, match="damaged"):
        assert_same(everything(host(source)), source.expected())
    for cached in alone, host(None):
        assert_same(everything(cached), source.expected())


def test_a_bucket_that_refuses_writes_draws_one_warning(server, host):
    source = rows()
    cached = host(source)
    server.fail(403, times=1000, on="upload")
    with pytest.warns(XlaDataWarning, match="Cannot write") as caught:
        assert sorted(labels(cached, batch_size=8, executor="thread")) == list(range(len(source)))
    assert len(caught) == 1
    server.heal()
    cached.warmup()
    assert_same(everything(host(None)), source.expected())


def test_a_cache_from_a_bucket_opens_on_a_disk(server, host, tmp_path):
    host(rows()).warmup()
    for name in server.names():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(server.get(name))
    assert_same(everything(xd.CachedDataset(None, tmp_path / "decoded")), rows().expected())


def test_a_torch_xla_folder_in_a_bucket_opens_and_converts(server, host, tmp_path):
    source = rows(5)
    for path in write_legacy(tmp_path / "old", source).rglob("*"):
        if path.is_file():
            server.put(f"decoded/{path.relative_to(tmp_path / 'old')}", path.read_bytes())
    assert_same(everything(host(None)), source.expected())
    assert manage.convert(URL, storage_options=ANONYMOUS)["stored"] == 5
    assert len(named(server, ".seg")) == 1
    assert_same(everything(host(None)), source.expected())


def test_a_source_in_a_bucket_keeps_its_own_locality_while_the_cache_fills(server, host, tmp_path):
    for shard in range(6):
        with xd.TFRecordWriter(path := tmp_path / "shard") as writer:
            for y in range(shard * SHARD, (shard + 1) * SHARD):
                writer.write({"y": y, "raw": bytes(1000)})
        server.put(f"raw/{shard:02d}.tfrecord", path.read_bytes())

    def on_a_host(number):
        files = xd.FileCache(tmp_path / f"raw-{number}", 12 * SHARD_BYTES)
        options = {"cache": files, "index_dir": tmp_path / "index", "storage_options": ANONYMOUS}
        return xd.TFRecordDataset(
            "gs://bucket/raw", {"y": xd.Int64(), "raw": xd.Bytes()}, **options
        )

    def raw_bytes():
        return sum(size for name, size in server.sent.items() if name.startswith("raw/"))

    options = {"global_batch_size": 16, "world_size": 2}
    expected = [labels(on_a_host(0), rank=rank, **options) for rank in range(2)]
    hosts = [host(on_a_host(number)) for number in (1, 2)]
    before = raw_bytes()
    assert [labels(hosts[rank], rank=rank, **options) for rank in range(2)] == expected
    assert raw_bytes() - before <= 1.25 * 6 * path.stat().st_size
    assert [int(sample["y"]) for sample in everything(host(None))] == list(range(6 * SHARD))

    on_disk = xd.CachedDataset(on_a_host(3), tmp_path / "disk")
    for cached, alone in (
        (hosts[0], lambda: host(None)),
        (on_disk, lambda: xd.CachedDataset(None, tmp_path / "disk")),
    ):
        with contextlib.closing(xd.DataLoader(cached, 8, shuffle=True, seed=3)) as first:
            next(batches := iter(first))
            state = first.state_dict()
            rest = [batch["y"].tolist() for batch in batches]
        with contextlib.closing(xd.DataLoader(alone(), 8, shuffle=True, seed=3)) as second:
            second.load_state_dict(state)
            assert [batch["y"].tolist() for batch in second] == rest


def test_hosts_that_start_a_cache_together_follow_the_first_manifest(server, host):
    rivals = []
    server.fail(lambda _: rivals.append(host(rows())), on="upload", name="cache.json")
    assert host(rows())._manifest == rivals[0]._manifest == host(rows())._manifest


def test_a_manifest_that_is_replaced_while_it_is_opened_is_read_again(server, host):
    host(rows()).warmup(executor="thread")
    server.fail(lambda read: server.put(read.name, server.get(read.name)), name="cache.json")
    assert_same(everything(host(None)), rows().expected())


def test_opening_removes_what_killed_writers_left(server, host, tmp_path):
    cached = host(rows())
    batch_of(cached, [0, 1])
    orphan = named(server, "cache.json")[0].replace("cache.json", "00000001-0.ztoc")
    server.put(orphan, b"")
    xd.CachedDataset(rows(), URL)
    assert orphan in server.names()
    assert list(tmp_path.glob("host-0/filling/*/*"))

    host(rows()).warmup(executor="thread")
    full = [name for name in server.names() if name != orphan]
    with mock.patch.dict("os.environ", XLA_DATA_CACHE=str(tmp_path / "host-0")):
        assert_same(everything(xd.CachedDataset(rows(), URL)), rows().expected())
    assert server.names() == full
    assert not list(tmp_path.glob("host-0/filling/*"))
