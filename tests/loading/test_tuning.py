"""Threads, read-ahead and groups of batches adapt to the load, and change no batch."""

import itertools
import threading
import time

import pytest
from torch.utils.data import default_collate

import xla_data as xd
from tests.loading.samples import Ours, plain
from xla_data._loader import tuner, workers
from xla_data._sources.protocol import Outcome

FEATURES = {"id": xd.Int64(), "x": xd.Float((3,)), "name": xd.Bytes()}


@pytest.fixture
def records(tmp_path):
    with xd.TFRecordWriter(tmp_path / "records") as writer:
        for number in range(403):
            writer.write({"id": number, "x": [number / 2] * 3, "name": b"%d" % number})
    return tmp_path / "records"


@pytest.mark.parametrize("device", [None, pytest.param("xla", marks=pytest.mark.xla)])
def test_batches_that_are_read_and_uploaded_together_equal_those_read_singly(records, device):
    def loader(**options):
        dataset = xd.TFRecordDataset(records, FEATURES)
        return xd.DataLoader(dataset, 4, shuffle=True, seed=0, pad_last=True, **options)

    singly, together = loader(num_workers=0), loader(device=device)
    for _ in range(2):
        for step, (found, expected) in enumerate(zip(together, singly, strict=True), 1):
            time.sleep(0.002 * (step < 20))
            assert plain(found) == plain(expected)
            assert together.state_dict()["step"] == step
    assert together.stats()["samples"] == 2 * 403
    assert together.stats()["counts"] == pytest.approx(singly.stats()["counts"], rel=0.02)


def test_damage_inside_a_group_of_batches_is_raised_in_its_turn(records):
    dataset = xd.TFRecordDataset(records, FEATURES)
    stored = bytearray(records.read_bytes())
    with records.open("r+b") as file:
        file.seek(stored.index(b"\x0a\x03301") + 2)
        file.write(b"x")
    batches = iter(xd.DataLoader(xd.TFRecordDataset(records, FEATURES), 4))
    assert len(list(itertools.islice(batches, 75))) == 75
    with pytest.raises(xd.XlaDataError, match="record 301"):
        next(batches)
    assert [batch["id"][0] for batch in batches] == list(range(304, len(dataset), 4))


def test_default_collate_takes_the_native_path_and_gives_torchs_batches(records):
    dataset = xd.TFRecordDataset(records, FEATURES)
    loader = xd.DataLoader(dataset, 100, collate_fn=default_collate)
    samples = [dataset[index] for index in range(len(dataset))]
    expected = [default_collate(samples[at : at + 100]) for at in range(0, 403, 100)]
    assert plain(list(loader)) == plain(expected)
    assert (loader.stats()["executor"], loader.stats()["stage_seconds"]["collate"]) == ("thread", 0)


def test_threads_grow_to_the_ranks_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(workers, "host_cores", lambda: 48)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    threads = set()

    def read(_):
        threads.add(threading.current_thread())
        time.sleep(0.03)

    with xd.DataLoader(Ours(3000, on_read=read)) as loader:
        for step, batch in enumerate(loader):
            assert batch["index"].item() == step
            if len(threads) > 16 and loader.stats()["workers"] == 24:
                break
        assert loader.stats()["workers"] == 24


def settle(monkeypatch, tuned, *, load, step, starved=False, batches=4000):
    """Simulates batches that each keep a thread busy for `load`, taken once in every `step`."""
    now = tuner.monotonic()
    monkeypatch.setattr(tuner, "monotonic", lambda: now)
    for _ in range(batches):
        now += max(step, load / tuned.workers)
        waited = starved or load / tuned.workers > step
        tuned.observe(Outcome(nbytes=100, seconds=load), loop_waited=waited)
    return tuned.workers, tuned.prefetch // tuned.workers


def test_the_tuner_settles_on_little_more_than_the_loop_needs(monkeypatch):
    tuned = tuner.Tuner(64, 2, tunes_workers=True, tunes_factor=True)
    assert settle(monkeypatch, tuned, load=0.003, step=0.01) == (1, 2)
    workers, factor = settle(monkeypatch, tuned, load=0.2, step=0.01)
    assert 20 <= workers <= 41
    assert settle(monkeypatch, tuned, load=0.2, step=0.0)[0] == 64
    assert settle(monkeypatch, tuned, load=0.003, step=0.01, starved=True)[1] > factor
    assert settle(monkeypatch, tuned, load=0.003, step=0.01) == (1, 2)


def test_the_tuner_leaves_given_settings_alone(monkeypatch):
    assert settle(monkeypatch, tuner.Tuner(5, 3), load=0.001, step=0.01, starved=True) == (5, 3)
