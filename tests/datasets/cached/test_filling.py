"""Filling from many sides at once, and what is left after a kill, a full disk or damage."""

import contextlib
import errno
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import xla_data as xd
from tests.datasets.cached.sources import (
    Drifting,
    Rows,
    assert_same,
    batch_of,
    everything,
    flip,
    segments,
)
from xla_data._cache import local, segment, warmup
from xla_data._errors import XlaDataWarning
from xla_data._timing import Trace

FORK = multiprocessing.get_context("fork")


def opened(source, path, **options):
    cached = xd.CachedDataset(source, path, **options)
    source.take_calls()
    return cached


def filled(path, length=40):
    source = Rows(length)
    everything(xd.CachedDataset(source, path))
    return source


def test_each_sample_is_computed_once_in_any_order(tmp_path):
    source = Rows()
    cached = opened(source, tmp_path)
    with Trace() as trace:
        for indices in [9, 2, 9], [2, 30], range(39, -1, -1), range(40):
            batch_of(cached, list(indices))
    assert sorted(source.take_calls()) == list(range(40))
    assert (trace.counts["cache_misses"], trace.counts["cache_hits"]) == (40, 45)
    assert_same(cached[-1], source.sample(39))
    with pytest.raises(IndexError):
        cached[40]


def test_threads_fill_together_across_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "SEGMENT_BYTES", 4000)
    source = Rows(400)
    cached = opened(source, tmp_path)
    batches = np.random.default_rng(0).integers(0, 400, (300, 8))
    with ThreadPoolExecutor(6) as pool:
        got = list(pool.map(lambda indices: batch_of(cached, indices)["y"].tolist(), batches))
    assert got == batches.tolist()
    cached.warmup()
    assert len(segments(tmp_path)) > 5
    assert_same(everything(xd.CachedDataset(None, tmp_path)), source.expected())


def test_workers_see_what_the_others_stored(tmp_path):
    source = Rows(60, log=tmp_path / "log")
    cached = opened(source, tmp_path / "cache")
    cached[0]  # The workers inherit an open segment, and must leave it alone.
    loader = torch.utils.data.DataLoader(
        cached, 4, shuffle=True, num_workers=2, persistent_workers=True
    )
    for _ in range(2):
        assert sorted(torch.cat([batch["y"] for batch in loader]).tolist()) == list(range(60))
    assert_same(everything(cached), source.expected())
    assert sorted(source.take_calls()) == list(range(60))


def test_ranks_that_start_together_share_one_warmup(tmp_path):
    source = Rows(200, log=tmp_path / "log")
    barrier = FORK.Barrier(3)

    def rank():
        barrier.wait()
        xd.CachedDataset(source, tmp_path / "cache", spot_check=False).warmup()

    ranks = [FORK.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    assert sorted(source.take_calls()) == list(range(200))
    assert_same(everything(xd.CachedDataset(None, tmp_path / "cache")), source.expected())


def test_a_pickle_is_small_and_shares_the_folder(tmp_path):
    cached = xd.CachedDataset(range(1_000_000), tmp_path)
    assert len(pickle.dumps(cached)) < 2000
    assert pickle.loads(pickle.dumps(cached))[5] == 5
    assert np.flatnonzero(cached._store.stored()).tolist() == [5]


@pytest.mark.parametrize("executor", ["auto", "thread", "process"])
def test_warmup_computes_only_what_is_missing(tmp_path, executor):
    source = Rows(150, log=tmp_path / "log")
    cached = opened(source, tmp_path / "cache")
    cached.__getitems__(range(0, 150, 3))
    assert cached._runs_python
    cached.warmup(executor=executor, num_workers=2)
    cached.warmup()
    assert not cached._runs_python
    pids = {line.split()[1] for line in source.log.read_text().splitlines()}
    assert (len(pids) == 1) == (executor == "thread")
    assert sorted(source.take_calls()) == list(range(150))
    assert_same(everything(xd.CachedDataset(None, tmp_path / "cache")), source.expected())


def test_warmup_reports_its_progress(tmp_path, monkeypatch):
    steps = []
    monkeypatch.setattr(warmup, "progress", lambda _, total: contextlib.nullcontext(steps.append))
    cached = xd.CachedDataset(Rows(100), tmp_path)
    cached.__getitems__(range(30))
    cached.warmup()
    assert (steps[0], sum(steps)) == (30, 100)


class Failing(Rows):
    def __init__(self, fail):
        super().__init__(100)
        self.fail, self.mended = fail, threading.Event()

    def sample(self, index):
        if index == 70 and not self.mended.is_set():
            self.fail()
        return super().sample(index)


@pytest.mark.parametrize(
    ("fail", "raised", "says"),
    [(lambda: {}["nope"], KeyError, "nope"), (lambda: os._exit(9), xd.XlaDataError, "worker died")],
)
def test_warmup_swallows_no_error_and_keeps_its_work(tmp_path, fail, raised, says):
    source = Failing(fail)
    with pytest.raises(raised, match=says):
        xd.CachedDataset(source, tmp_path).warmup(executor="process", num_workers=2)
    source.mended.set()
    opened(source, tmp_path).warmup()
    assert 70 in (calls := source.take_calls())
    assert len(calls) < 95


def test_an_error_that_does_not_pickle_keeps_its_type(tmp_path):
    class Refusal(Exception):
        def __init__(self, what, why):
            super().__init__(f"{what} is {why}")

    def fail():
        raise Refusal("this one", "bad")

    source = Failing(fail)
    with pytest.raises(Refusal, match="this one is bad") as caught:
        xd.CachedDataset(source, tmp_path).warmup(executor="process", num_workers=2)
    assert "in fail" in str(caught.value.__cause__)


def test_a_cache_in_memory_is_not_filled_by_forks(tmp_path):
    xd.CachedDataset(Rows(), f"memory://{tmp_path.name}").warmup(executor="process")
    assert_same(everything(xd.CachedDataset(None, f"memory://{tmp_path.name}")), Rows().expected())


def test_bad_arguments_are_named(tmp_path):
    (tmp_path / "file").touch()
    for says, call in {
        "executor": lambda: xd.CachedDataset([1], tmp_path).warmup(executor="gpu"),
        "num_workers": lambda: xd.CachedDataset([1], tmp_path).warmup(num_workers=-1),
        "compress": lambda: xd.CachedDataset([1], tmp_path, compress="zstd"),
        "version": lambda: xd.CachedDataset([1], tmp_path, version=object()),
        "is a file": lambda: xd.CachedDataset([1], tmp_path / "file"),
        "no random access": lambda: xd.CachedDataset(iter([1]), tmp_path),
        "holds no cache": lambda: xd.CachedDataset(None, tmp_path / "absent"),
        "holds 0 of its 1": lambda: xd.CachedDataset(None, tmp_path),
    }.items():
        with pytest.raises(xd.XlaDataError, match=says):
            call()


def test_an_empty_dataset_is_full_at_once(tmp_path):
    xd.CachedDataset([], tmp_path).warmup()
    assert everything(xd.CachedDataset(None, tmp_path)) == []


def test_kill_9_keeps_what_was_complete_and_leaves_no_worker(tmp_path):
    reader, writer = FORK.Pipe(duplex=False)
    source = Failing(lambda: (writer.send("there"), threading.Event().wait()))
    job = FORK.Process(
        target=lambda: xd.CachedDataset(source, tmp_path).warmup(executor="process", num_workers=1)
    )
    job.start()
    writer.close()
    assert reader.recv() == "there"
    assert psutil.Process(job.pid).children()
    os.kill(job.pid, signal.SIGKILL)
    with pytest.raises(EOFError):
        reader.recv()  # Which ends when the last process that holds the other end does.
    job.join()
    source.mended.set()
    cached = opened(source, tmp_path)
    cached.warmup()
    assert 60 < min(source.take_calls()) <= 70
    assert_same(everything(cached), source.expected())


def test_a_write_torn_at_any_byte_loses_only_that_sample(tmp_path):
    source = filled(tmp_path, 3)
    (samples,), (contents,) = segments(tmp_path), segments(tmp_path, ".toc")
    data, listed = samples.read_bytes(), contents.read_bytes()
    size = len(data) // 3
    states = [(cut, 0) for cut in range(len(data))] + [(3 * size, n) for n in range(len(listed))]
    for data_cut, listed_cut in [*states, (2 * size + 5, len(listed))]:
        samples.write_bytes(data[:data_cut])
        contents.write_bytes(listed[:listed_cut])
        held = xd.CachedDataset(source, tmp_path, spot_check=False)._store.stored()
        assert held.tolist() == [(index + 1) * size <= data_cut for index in range(3)]


def test_with_the_disk_full_training_goes_on_with_one_warning(tmp_path):
    source = Rows(120, width=200)
    said = FORK.SimpleQueue()

    def train():
        # A real failure in the middle of a record, which every worker meets for itself.
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, category, *_: said.put((category, str(message)))
        cached = xd.CachedDataset(source, tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        loader = torch.utils.data.DataLoader(cached, 4, num_workers=2, collate_fn=labels)
        said.put([[y for batch in loader for y in batch] for _ in range(2)])

    def labels(samples):
        return [int(sample["x"][0]) for sample in samples]

    job = FORK.Process(target=train)
    job.start()
    ours = []
    while isinstance(message := said.get(), tuple):
        ours += [message[1]] * (message[0] is XlaDataWarning)
    job.join()
    assert message == [list(range(120))] * 2
    assert len(ours) == 1
    assert "Cannot write to the cache" in ours[0]
    assert_same(everything(opened(source, tmp_path)), source.expected())
    assert 0 < len(source.take_calls()) < 120


def test_copies_warn_once_between_them_and_warmup_raises(tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(segment.SegmentWriter, "append", no_space)
    pickled = pickle.dumps(xd.CachedDataset(Rows(), tmp_path))
    copies = [pickle.loads(pickled) for _ in range(3)]
    with pytest.warns(XlaDataWarning, match="No space") as caught:
        assert [copy[7]["y"] for copy in copies] == [7, 7, 7]
    assert len(caught) == 1
    with pytest.raises(xd.XlaDataError, match="No space"):
        copies[0].warmup()


def test_a_path_that_cannot_be_made_only_warns_and_can_be_filled_later(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(XlaDataWarning, match="Cannot write") as caught:
        samples = everything(cached := xd.CachedDataset(Rows(), tmp_path / "file/c"))
    assert_same(samples, Rows().expected())
    assert len(caught) == 1
    with pytest.raises(xd.XlaDataError, match="Cannot write"):
        cached.warmup()
    (tmp_path / "file").unlink()
    cached.warmup()
    assert_same(everything(xd.CachedDataset(None, tmp_path / "file/c")), Rows().expected())


@pytest.mark.parametrize("byte", [3, 9, 14, 40, -30, -1])
def test_a_damaged_sample_is_recomputed_or_an_error(tmp_path, byte):
    source = filled(tmp_path)
    (path,) = segments(tmp_path)
    size = path.stat().st_size // 40
    flip(path, 17 * size + byte % size)
    alone = xd.CachedDataset(None, tmp_path)
    batch_of(alone, [16, 18])
    with pytest.raises(xd.XlaDataError, match=rf"sample 17 is damaged: {path} at byte {17 * size}"):
        batch_of(alone, [16, 17, 18])
    cached = opened(source, tmp_path)
    batch_of(cached, [1])
    with pytest.warns(XlaDataWarning, match="sample 17 is damaged"):
        assert batch_of(cached, [16, 17, 18])["y"].tolist() == [16, 17, 18]
    assert_same(everything(cached), source.expected())
    assert source.take_calls() == [17]
    assert_same(everything(xd.CachedDataset(None, tmp_path)), source.expected())


@pytest.mark.filterwarnings("ignore::xla_data._errors.XlaDataWarning")
@pytest.mark.parametrize("harm", ["truncate", "swap", "delete"])
def test_harm_to_an_open_cache_never_gives_a_wrong_sample(tmp_path, harm):
    source = Rows()
    cached = opened(source, tmp_path / "cache")
    batch_of(cached, range(40))
    (path,) = segments(tmp_path)
    data = path.read_bytes()
    if harm == "delete":
        shutil.rmtree(tmp_path / "cache")
    else:
        half = len(data) // 2
        path.write_bytes(data[:half] if harm == "truncate" else data[half:] + data[:half])
    for _ in range(2):
        assert batch_of(cached, range(40))["y"].tolist() == list(range(40))


@pytest.mark.parametrize("harm", [os.remove, lambda path: flip(path, 50)])
def test_a_lost_table_of_contents_loses_no_sample(tmp_path, harm):
    source = filled(tmp_path)
    harm(segments(tmp_path, ".toc")[0])
    assert_same(everything(xd.CachedDataset(None, tmp_path)), source.expected())
    flip(segments(tmp_path)[0], 2)
    opened(source, tmp_path).warmup()
    assert source.take_calls() == [0]


@pytest.mark.parametrize("harm", [('"length": 40', '"length": 30'), ('"format": 1', '"format": 3')])
def test_a_damaged_manifest_is_written_again(tmp_path, harm):
    everything(xd.CachedDataset(source := Drifting(), tmp_path))
    (manifest,) = segments(tmp_path, ".json")
    manifest.write_text(manifest.read_text().replace(*harm))
    with pytest.raises(xd.XlaDataError, match=r"cache\.json is damaged"):
        xd.CachedDataset(None, tmp_path)
    with Drifting.drifted(), pytest.raises(xd.XlaDataError, match="stale"):
        xd.CachedDataset(source, tmp_path)
    opened(source, tmp_path).warmup()
    assert source.take_calls() == []
    assert len(xd.CachedDataset(None, tmp_path)) == 40


def test_a_full_cache_can_be_archived_and_is_then_never_written(tmp_path):
    source = filled(tmp_path / "made")
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "made")
    shutil.rmtree(tmp_path / "made")
    shutil.unpack_archive(archive, moved := tmp_path / "moved [1]")

    def state():  # Permissions do not stop root, so look for writes too.
        return {path: path.stat().st_mtime_ns for path in [moved, *moved.rglob("*")]}

    before = state()
    for path in before:
        path.chmod(0o555)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for data_set, path in (None, moved), (source, moved), (None, next(moved.iterdir())):
                cached = xd.CachedDataset(data_set, path)
                cached.warmup()
                assert_same(everything(cached), source.expected())
        assert state() == before
    finally:
        for path in before:
            path.chmod(0o755)
