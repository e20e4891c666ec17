"""Threads share the core's objects, which in a free-threaded Python have no GIL to guard them."""

import random
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import xla_data as xd
from tests.records.wire import example
from tests.support.framed import framed
from tests.support.fresh import run_python
from xla_data._formats.tfrecord.columns import Column
from xla_data._native import _core

READERS = 6
FILES, ROWS = 4, 100
TOTAL = FILES * ROWS


def row(index):
    """Every 50th is large enough for a read of its own, and for recycled blocks."""
    text = bytes([index % 251]) * (70_000 if index % 50 == 0 else index % 40)
    return {"index": [index], "ids": [index << shift for shift in range(40)], "text": [text]}


ROW = [row(index) for index in range(TOTAL)]
PAYLOAD = [example(**values) for values in ROW]
FEATURES = {"index": xd.Int64(), "ids": xd.Int64(40), "text": xd.Bytes()}


class Shards:
    def __init__(self, folder):
        parts = [PAYLOAD[start : start + ROWS] for start in range(0, TOTAL, ROWS)]
        self.paths = [folder / f"part-{slot}.tfrecord" for slot in range(FILES)]
        self.offsets = [np.cumsum([0] + [len(one) + 16 for one in part]) for part in parts]
        self.contents = [framed(part) for part in parts]
        self.files = _core.Files(np.full(FILES, ROWS))
        for slot, path in enumerate(self.paths):
            path.write_bytes(self.contents[slot])
            self.attach(slot)

    def attach(self, slot):
        # A copy, so that the core's reference alone keeps the offsets alive.
        self.files.attach(slot, bytes(self.paths[slot]), self.offsets[slot].copy())


@pytest.fixture
def shards(tmp_path):
    return Shards(tmp_path)


@pytest.fixture(autouse=True)
def _switch_threads_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def race(read, *meddlers, rounds=150):
    """Calls `read(rng)` that often in each reader, and each meddler until they have finished."""
    start, finished = threading.Barrier(READERS + len(meddlers)), threading.Event()

    def reading(seed):
        rng = np.random.default_rng(seed)
        start.wait()
        for _ in range(rounds):
            read(rng)

    def meddling(meddle, seed):
        rng = random.Random(seed)
        start.wait()
        while not finished.is_set():
            meddle(rng)

    with ThreadPoolExecutor(start.parties) as pool:
        others = [pool.submit(meddling, meddle, seed) for seed, meddle in enumerate(meddlers)]
        try:
            list(pool.map(reading, range(READERS)))
        finally:
            finished.set()
        for other in others:
            other.result()


def assert_parsed(parsed, indices):
    (index, _, _), (ids, _, _), (text, _, _) = parsed
    assert index.view(np.int64).tolist() == indices.tolist()
    assert ids.view(np.int64).reshape(-1, 40).tolist() == [ROW[i]["ids"] for i in indices]
    assert text == [ROW[i]["text"][0] for i in indices]


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="Python has a GIL")
def test_the_gil_stays_off():
    assert not sys._is_gil_enabled()
    # PYTHON_GIL=0 would hide a module that asks for the GIL.
    script = "import sys, xla_data._native._core; print(sys._is_gil_enabled())"
    assert run_python("-c", script, env={"PYTHON_GIL": ""}).stdout == "False\n"


def test_one_parser_and_one_selection_serve_all_threads_at_any_simd_level(shards):
    parser = _core.Parser([Column(name, spec) for name, spec in FEATURES.items()])
    common = np.arange(0, TOTAL, 25)[::-1].copy()
    selection, before = shards.files.records(common), _core.simd_level()

    def read(rng):
        assert_parsed(parser.parse(selection), common)
        own = rng.integers(TOTAL, size=16)
        assert_parsed(parser.parse(shards.files.records(own)), own)
        features, _ = _core.decode(shards.files.records(own[:1]))[0]
        assert features["ids"].tolist() == ROW[own[0]]["ids"]

    try:
        race(read, lambda rng: _core.set_simd_level(rng.choice(_core.simd_levels())))
    finally:
        _core.set_simd_level(before)


def test_files_are_replaced_under_their_readers_and_all_get_closed(shards):
    def read(rng):
        indices = rng.integers((FILES - 1) * ROWS, size=12)
        selection = shards.files.records(indices)
        assert _core.payloads(selection) == [PAYLOAD[i] for i in indices]
        assert len(shards.files.tags(indices)) == len(indices)
        outcomes.add(outcome(shards.files, np.array([TOTAL - 1, TOTAL - 9])))

    def flicker(rng):
        shards.files.detach(FILES - 1)
        shards.attach(FILES - 1)

    outcomes = set()
    race(read, lambda rng: shards.attach(rng.randrange(FILES - 1)), flicker, rounds=400)
    assert outcomes <= {"right", "detached"}
    assert outcome(shards.files, np.array([7, 3])) == "right"
    assert open_or_mapped(shards.paths)
    for slot in range(FILES):
        shards.files.detach(slot)
    assert not open_or_mapped(shards.paths)


def open_or_mapped(paths):
    process = psutil.Process()
    held = {file.path for file in [*process.open_files(), *process.memory_maps()]}
    return held & set(map(str, paths))


def outcome(files, indices):
    try:
        found = _core.payloads(files.records(indices))
    except _core.RecordError as error:
        return error.args[1]
    return "right" if found == [PAYLOAD[i] for i in indices] else "wrong"


def test_a_mapped_file_that_shrinks_under_its_readers_gives_errors_and_never_wrong_bytes(shards):
    def cut_and_restore(rng):
        with open(shards.paths[0], "r+b") as file:
            file.truncate(0)
            file.write(shards.contents[0])
        shards.attach(0)  # A fault zeroes the mapping for good, so make a new one.

    def read(rng):
        outcomes.add(outcome(shards.files, rng.integers(ROWS, size=8)))
        assert outcome(shards.files, rng.integers(ROWS, TOTAL, size=8)) == "right"

    outcomes = set()
    race(read, cut_and_restore, rounds=300)
    # A read that overlaps the cut may see zeros, which a checksum refuses.
    assert outcomes <= {"right", "truncated", "length_crc", "payload_crc"}
    assert outcome(shards.files, np.arange(ROWS)[::-1].copy()) == "right"


def test_a_recycled_block_has_one_owner_whichever_thread_frees_it(shards):
    handed_over = []

    def read(rng):
        index = 50 * rng.integers(TOTAL // 50, size=1)
        (array,) = _core.gather(shards.files.records(index), [])
        handed_over.append((array, PAYLOAD[index[0]]))
        array, expected = handed_over.pop(0)
        assert array.tobytes() == expected

    handed_over += [(np.zeros(0, np.uint8), b"")] * READERS
    race(read, rounds=1000)


def test_arguments_may_change_during_a_call(shards):
    payloads, indices = [b"a" * 50] * 20, np.arange(20)

    def refill(rng):
        payloads[:] = [bytes([rng.randrange(256)]) * 50 for _ in range(rng.randrange(1, 40))]

    def scramble(rng):
        indices[rng.randrange(20)] = 2**40
        indices[:] = np.arange(20)

    def read(rng):
        found = _core.payloads(_core.Selection.of_payloads(payloads))
        assert found
        assert all(payload == payload[:1] * 50 for payload in found)
        try:
            found = _core.payloads(shards.files.records(indices))
        except (IndexError, _core.RecordError):  # The indices are borrowed, and checked twice.
            return
        assert found == PAYLOAD[:20]

    race(read, refill, scramble, rounds=300)


def test_loaders_on_threads_share_a_dataset(shards):
    dataset = xd.TFRecordDataset(shards.paths, FEATURES)

    def read(rng):
        options = {"shuffle": True, "seed": int(rng.integers(99)), "executor": "thread"}
        loader = xd.DataLoader(dataset, 16, num_workers=2, **options)
        batches = list(loader)
        loader.close()
        order = torch.cat([batch["index"] for batch in batches]).tolist()
        assert sorted(order) == list(range(TOTAL))
        ids = torch.cat([batch["ids"] for batch in batches])
        assert ids.tolist() == [ROW[i]["ids"] for i in order]

    race(read, rounds=3)
