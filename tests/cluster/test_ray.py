"""Work on a real Ray cluster gives what a local run gives, also when a node is lost midway.

The tests share one cluster: a head without CPUs and two nodes. The last ones remove the nodes.
"""

import collections
import contextlib
import dataclasses
import json
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import typer
from typer.testing import CliRunner

import xla_data as xd
from tests.datasets.cached.sources import Rows, assert_same, everything
from tests.formats import files
from tests.streams import corpus
from tests.support import gcs
from tests.support.ray_cluster import add_node, ray_cluster
from xla_data._blocks import indexes
from xla_data._cache import remote
from xla_data._cli.index import command
from xla_data._executors import ray_tasks as _ray
from xla_data._executors.parallel_map import parallel_map

ANONYMOUS = {"token": "anon"}


@pytest.fixture(scope="module")
def bucket():
    with gcs.server() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(bucket, tmp_path_factory):
    with ray_cluster() as running:
        running.named = {}
        for name in "ab":
            add_named_node(running, name, tmp_path_factory.mktemp("node"))
        yield running


def add_named_node(cluster, name, cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_DATA_CACHE", str(cache))
        patch.setenv("TEST_NODE", name)
        cluster.named[name] = add_node(cluster, 1)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(4):
        with xd.TFRecordWriter(folder / f"{shard}.tfrecord") as writer:
            for value in range(10 * shard, 10 * shard + 10):
                writer.write({"x": value, "name": b"n" * value})
    return folder


def epochs(dataset, count=1, **options):
    torch.manual_seed(0)
    with contextlib.closing(xd.DataLoader(dataset, **options)) as loader:
        return [list(loader) for _ in range(count)]


def test_a_packed_stream_gives_the_local_batches(cluster):
    rows = corpus.packed(corpus.texts(200))
    remote_batches = corpus.job(rows, 1, 4, executor="ray", num_workers=None)[0]
    assert remote_batches == corpus.job(rows, 1, 4)[0]


def test_batches_equal_local_ones(cluster, shards):
    Sample = collections.namedtuple("Sample", "x name noise")
    records = xd.TFRecordDataset(shards, {"x": xd.Int64(), "name": xd.Bytes()})
    dataset = records.map(lambda s, rng: Sample(s["x"], s["name"], rng.random()), random=True)
    options = {"global_batch_size": 12, "rank": 1, "world_size": 2, "pad_last": True}
    options |= {"shuffle": True, "seed": 5}
    there = epochs(dataset, 2, executor="ray", **options)
    assert_same(there, epochs(dataset, 2, executor="thread", **options))
    there[0][0][0].x.add_(1)  # Batches are the user's to edit.

    stream = xd.TFRecordStream(shards, {"x": xd.Int64()})
    assert_same(epochs(stream, batch_size=8, executor="ray"), epochs(stream, batch_size=8))


def test_a_filter_is_evaluated_on_the_nodes(cluster, shards):
    def is_odd_on_a_node(sample):
        return sample["x"] % 2 and "TEST_NODE" in os.environ

    odd = xd.TFRecordDataset(shards, {"x": xd.Int64()}).filter(is_odd_on_a_node, executor="ray")
    assert odd.read(range(len(odd)))["x"].tolist() == list(range(1, 40, 2))


def test_formats_are_read_and_written_on_the_nodes(cluster, tmp_path):
    kinds = ("parquet", "json.gz", "tar")
    parts = [
        files.KINDS[kind][2](files.write_numbered(kind, tmp_path / kind, [9, 3])) for kind in kinds
    ]
    dataset = xd.concat(parts).map(lambda s: {"id": int(s.get("id", s.get("cls")))})
    options = {"batch_size": 6, "shuffle": True, "seed": 1}
    assert_same(epochs(dataset, executor="ray", **options), epochs(dataset, **options))
    shards = xd.write(dataset, tmp_path / "out/train@3", shuffle=True, executor="ray")
    ids = xd.TFRecordDataset(shards, {"id": xd.Int64()}).read(range(36))["id"].tolist()
    assert sorted(ids) == sorted([*range(12)] * 3)
    assert ids != [*range(12)] * 3


class Noisy(Rows):
    def sample(self, index):
        return index, torch.rand(2), random.random(), torch.utils.data.get_worker_info().id


def test_a_foreign_dataset_gives_the_batches_of_torchs_workers(cluster):
    torch.manual_seed(0)
    expected = list(torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=2))
    got = epochs(Noisy(), batch_size=4, shuffle=True, num_workers=2, executor="ray")
    assert_same(got, [expected])


def test_a_dead_actor_is_replaced_unless_it_held_an_iterable(cluster, tmp_path):
    class DiesOnce(Rows):
        def sample(self, index):
            if index == 20 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return index

    class Dies(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from range(20)
            os._exit(1)

    options = {"batch_size": 4, "num_workers": 1, "executor": "ray"}
    assert torch.cat(epochs(DiesOnce(), **options)[0]).tolist() == list(range(40))
    assert (tmp_path / "died").exists()
    with pytest.raises(xd.XlaDataError, match="worker was lost"):
        epochs(Dies(), **options)


def test_an_error_on_a_node_keeps_its_type(cluster, tmp_path):
    class Refusal(Exception):
        def __init__(self, *words):  # So that plain pickling would garble it.
            super().__init__("not " + " ".join(words))

    class Refusing(Rows):
        def sample(self, index):
            if index == 30:
                raise Refusal("this", "one")
            return index

    with pytest.raises(Refusal, match=r"^not this one"):
        xd.CachedDataset(Refusing(), tmp_path).warmup(executor="ray")
    seen = []
    with pytest.raises(Refusal, match=r"^not this one"):
        seen.extend(xd.DataLoader(Refusing(), 10, seed=0, executor="ray"))
    assert torch.cat(seen).tolist() == list(range(30))
    with pytest.raises(xd.XlaDataError, match="does not pickle"):
        list(parallel_map(threading.Lock().acquire, [], "ray"))


def test_samples_from_a_node_keep_their_class(cluster, tmp_path):
    @dataclasses.dataclass
    class Sample:
        index: int

    class Samples(Rows):
        def sample(self, index):
            return Sample(index)

    xd.CachedDataset(Samples(8), tmp_path).warmup(executor="ray")
    assert_same(everything(xd.CachedDataset(Samples(8), tmp_path)), Samples(8).expected())


def test_nodes_fill_a_bucket_themselves(cluster, bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "SHARD_BYTES", 5000)
    source = Rows(150, log=tmp_path / "log")
    cached = xd.CachedDataset(source, "gs://bucket/cache", storage_options=ANONYMOUS)
    source.take_calls()
    cached.warmup(executor="ray")
    assert sorted(source.take_calls()) == list(range(150))
    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path))
    alone = xd.CachedDataset(None, "gs://bucket/cache", storage_options=ANONYMOUS)
    assert_same(everything(alone), source.expected())


class Trap:
    """On one node, says that work has begun there and never returns."""

    def __init__(self, node, fifo):
        self.node, self.fifo = node, fifo
        os.mkfifo(fifo)

    def __call__(self):
        if os.environ.get("TEST_NODE") == self.node:
            with open(self.fifo, "w"):
                pass
            threading.Event().wait()
        # The other nodes wait too, or they could finish everything before this one got a task.
        while "TEST_NODE" in os.environ and os.path.exists(self.fifo):
            threading.Event().wait(0.05)


class Trapping(Rows):
    def __init__(self, trap):
        super().__init__(120)
        self.trap = trap

    def sample(self, index):
        self.trap()
        return super().sample(index)


def while_losing(cluster, trap, work):
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        # If the work fails before it reaches the node, this ends the wait.
        working.add_done_callback(lambda done: done.exception() and trap.fifo.write_text(""))
        with open(trap.fifo):
            cluster.remove_node(cluster.named.pop(trap.node), allow_graceful=False)
        os.unlink(trap.fifo)
        return working.result()


@pytest.fixture
def trap(cluster, tmp_path):
    """For a node beside "a", which outlives them all."""
    if "b" not in cluster.named:
        add_named_node(cluster, "b", tmp_path / "node")
    return Trap("b", tmp_path / "begun")


def test_a_loader_outlives_a_node(cluster, trap):
    options = {"batch_size": 8, "shuffle": True, "seed": 1}
    got = while_losing(cluster, trap, lambda: epochs(Trapping(trap), executor="ray", **options))
    assert_same(got, epochs(Rows(120), **options))


def test_a_warmup_outlives_a_node(cluster, trap, tmp_path):
    cached = xd.CachedDataset(Trapping(trap), tmp_path / "cache")
    while_losing(cluster, trap, lambda: cached.warmup(executor="ray", num_workers=4))
    assert_same(everything(xd.CachedDataset(None, tmp_path / "cache")), Rows(120).expected())


def test_indexing_outlives_a_node_and_equals_a_local_run(
    cluster, trap, shards, tmp_path, monkeypatch
):
    app = typer.Typer()
    app.command()(command)

    def index(folder, *options):
        arguments = [str(shards), *options, "--index-dir", str(tmp_path / folder)]
        result = CliRunner().invoke(app, [*arguments, "--force", "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        stored = {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}
        return json.loads(result.stdout)["files"], stored

    def trapped(task, *args):
        return parallel_map(lambda file: (trap(), task(file))[1], *args)

    expected = index("local")
    monkeypatch.setattr(indexes, "parallel_map", trapped)
    files, stored = while_losing(cluster, trap, lambda: index("ray", "--executor", "ray"))
    assert (files, stored) == expected
    assert [file["records"] for file in files] == [10] * 4 == [10] * len(stored)


def test_a_cluster_without_cpus_is_an_error_not_a_hang(cluster, monkeypatch):
    for node in list(cluster.worker_nodes):
        cluster.remove_node(node, allow_graceful=False)
    monkeypatch.setattr(_ray, "NO_CPU_SECONDS", 0)
    with pytest.raises(xd.XlaDataError, match="no CPUs"):
        list(parallel_map(abs, [1], "ray"))


def test_we_never_start_a_cluster(cluster, monkeypatch):
    import ray

    function = _ray.RayFunction(abs)
    ray.shutdown()
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("That would start a cluster."))
    with pytest.raises(xd.XlaDataError, match="shut down"):
        function.submit(1)
    function.close([])
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(xd.XlaDataError, match="starts none"):
        _ray.RayFunction(abs)


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(xd.XlaDataError, match="`ray` extra"):
        epochs([1, 2], executor="ray")
