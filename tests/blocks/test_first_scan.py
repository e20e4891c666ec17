"""Hosts that open the same files together divide the scan."""

import multiprocessing
import os
import signal
import socket
import threading

import pytest
import torch.distributed as dist

import xla_data as xd
from tests.support.shards import FEATURES, ids, shards, upload
from xla_data._blocks import division
from xla_data._storage.store import Storage

FILES = shards([20] * 48, padding=100)
SIZE = sum(map(len, FILES.values()))
FORK = multiprocessing.get_context("fork")


def data_sent(server):
    return sum(size for name, size in server.sent.items() if name.startswith("data/"))


@pytest.mark.parametrize("through", ["bucket", "folder", "process group"])
def test_hosts_together_read_the_data_about_once(server, tmp_path, through):
    path, together = upload(server, FILES), FORK.Barrier(3)
    index_dir = {"bucket": "gs://bucket/indexes", "folder": tmp_path / "shared"}.get(through)
    server.latency = 0.02

    def host(rank):
        os.environ["XLA_DATA_CACHE"] = str(tmp_path / f"rank-{rank}")
        if through == "process group":
            dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
        together.wait(60)
        assert len(xd.TFRecordDataset(path, index_dir=index_dir)) == 960
        together.wait(60)
        if through == "process group":
            if not (worker := os.fork()):
                os._exit(division.JobBoard.exists())
            assert os.waitpid(worker, 0)[1] == 0

    hosts = [FORK.Process(target=host, args=(rank,)) for rank in range(3)]
    for each in hosts:
        each.start()
    for each in hosts:
        each.join()
    assert [each.exitcode for each in hosts] == [0, 0, 0]
    assert data_sent(server) <= 1.1 * SIZE
    assert not [name for name in server.names() if ".scan-" in name]


def test_the_files_of_a_host_that_died_are_scanned_by_another(server, new_host, monkeypatch):
    path, scanning, release = upload(server, FILES), threading.Event(), threading.Event()
    server.fail(lambda _: scanning.set() or release.wait(60), None, name="data/")
    options = {"index_dir": "gs://bucket/indexes"}
    doomed = FORK.Process(target=xd.TFRecordDataset, args=(path,), kwargs=options)
    doomed.start()
    assert scanning.wait(60)
    os.kill(doomed.pid, signal.SIGKILL)
    doomed.join()
    release.set()
    assert [name for name in server.names() if ".scan-" in name]

    new_host()
    monkeypatch.setattr(division, "SILENCE_SECONDS", 0.3)
    assert ids(xd.TFRecordDataset(path, FEATURES, **options)) == list(range(960))


def test_a_host_that_finds_the_results_claims_nothing(server):
    board, ran = division.FolderBoard(Storage(), "gs://bucket/indexes"), []
    division.divide(board, ["a", "b"], ran.append, lambda name: name == "a", 2)
    assert sorted(ran) == ["a", "b"]
    assert {each.name for each in server.requests if each.kind == "begin"} == {"indexes/.scan-b.0"}


def test_the_jobs_store_takes_an_index_beyond_its_limit_for_a_message(monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(*listener.getsockname(), 1, True, master_listen_fd=listener.detach())
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)
    board, index = division.JobBoard(), os.urandom(9 << 20)
    board.put("index", index)
    assert board.get("index") == index


def test_an_index_dir_that_cannot_be_written_costs_only_a_warning(server):
    server.fail(403, None, on="begin")
    with pytest.warns(xd.XlaDataWarning, match="Indexes cannot be stored"):
        dataset = xd.TFRecordDataset(
            upload(server, shards([5, 5])), index_dir="gs://bucket/indexes"
        )
    assert len(dataset) == 10


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_claim_in_a_folder_stays_with_the_first_host(tmp_path, monkeypatch, has_unnamed_files):
    if not has_unnamed_files:  # as on NFS
        monkeypatch.delattr(os, "O_TMPFILE")
    board = division.FolderBoard(Storage(), str(tmp_path))
    for host in b"first", b"second":
        board.put("task", host, replace=False)
    assert board.get("task") == b"first"
    assert len(list(tmp_path.iterdir())) == 1
