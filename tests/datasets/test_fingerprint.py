from types import SimpleNamespace

import pytest

import xla_data as xd
from tests.support import shards
from tests.support.fresh import run_python
from xla_data._fingerprint.digest import fingerprint

PROGRAM = """
import dataclasses, enum, functools, logging, pathlib, re, threading, types
import numpy as np, torch

SCALE, WORDS, TABLE = 2, {"cat", "dog", "bird", "fish"}, np.arange(5000)
PATTERN, LOG, LOCK = re.compile("a+"), logging.getLogger("user"), threading.Lock()
calls, count = [], 0
helpers = types.ModuleType("helpers")
helpers.offset = 11

class Mode(enum.Enum):
    FAST, SLOW = 1, 2

@dataclasses.dataclass
class Crop:
    size: int
    def __call__(self, x):
        return x[: self.size]

@functools.lru_cache
def recurse(n):
    return n and recurse(n - 1) + 13

@torch.no_grad()
def decorated(x):
    return x * 17

def make(shift, crop, weight, mode, path):
    def transform(x, power=3, *, bias=5):
        global count
        count += 1
        calls.append(x)
        with LOCK:
            LOG.debug(path)
        known = [word in WORDS or word in {"x", "y", "z"} for word in PATTERN.findall(x)]
        y = crop(np.sin(x)) * SCALE + shift + TABLE[x] + helpers.offset + recurse(x)
        return decorated(y) ** power * weight + bias, known, mode
    return transform

fn = functools.partial(make(7, Crop(224), torch.ones(3), Mode.FAST, pathlib.Path("a")), bias=19)
"""


def digest(program):
    scope = {"__name__": "__main__"}
    exec(program, scope)
    return fingerprint(scope["fn"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 2, {", "= 3, {"),
        ('"fish"', '"frog"'),
        ("arange(5000)", "arange(5000).clip(0, 4998)"),
        ('"a+"', '"b+"'),
        ("offset = 11", "offset = 12"),
        ("x[: self.size]", "x[self.size :]"),
        ("+ 13", "+ 14"),
        ("* 17", "* 18"),
        ("power=3", "power=4"),
        ("bias=5", "bias=6"),
        ("bias=19", "bias=20"),
        ("np.sin", "np.cos"),
        ("make(7", "make(7.0"),
        ("Crop(224)", "Crop(256)"),
        ("torch.ones(3)", "torch.zeros(3)"),
        ("Mode.FAST,", "Mode.SLOW,"),
        ('Path("a")', 'Path("b")'),
    ],
)
def test_whatever_could_change_a_result_changes_the_digest(old, new):
    assert digest(PROGRAM.replace(old, new)) != digest(PROGRAM)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def make", "\n\n# A comment.\ndef make"),
        ("= [], 0", "= [1], 5"),
        ("def m", "a = 1\ndef m"),
    ],
)
def test_comments_logs_and_other_globals_do_not(old, new):
    assert digest(PROGRAM.replace(old, new)) == digest(PROGRAM)


def test_a_list_that_is_also_read_counts():
    program = "seen = {}\ndef fn(x):\n    seen.append(x)\n    return len(seen)"
    assert digest(program.format([])) != digest(program.format([1]))


def test_another_process_with_other_hashes_agrees():
    tail = "from xla_data._fingerprint.digest import fingerprint; print(fingerprint(fn))"
    child = run_python("-c", PROGRAM + tail, env={"PYTHONHASHSEED": "12345"})
    assert child.stdout.strip() == digest(PROGRAM)


class Counting:
    total = 0

    def __init__(self, shift=0):
        self.shift, self.calls, self.seen, self.each = shift, 0, [], {1: 0}

    def __call__(self, x):
        Counting.total += 1
        self.calls += 1
        self.seen.append(x)
        self.each[x] += 1
        return x + self.shift

    def bump(self):
        self.shift += 1


class Reading(Counting):
    def __call__(self, x):
        return super().__call__(x) + self.so_far

    @property
    def so_far(self):
        return self.calls


def test_counters_count_only_where_they_are_read():
    cell, table, holder = [0], {"n": 0}, SimpleNamespace(n=0)

    def counting(x):
        cell[0] += 1
        table["n"] += x
        holder.n += 1

    def reading():
        cell[0] += 1
        return cell[0]

    tallied, read = Counting(), Reading()
    changes = [
        (counting, lambda: counting(1), False),
        (tallied, lambda: tallied(1), False),
        (reading, reading, True),
        (read, lambda: read(1), True),
        (tallied, tallied.bump, True),
    ]
    for value, change, matters in changes:
        before = fingerprint(value)
        change()
        assert (fingerprint(value) != before) == matters, value


def test_our_own_code_counts_by_nothing_that_a_release_may_change(tmp_path, monkeypatch):
    folder = shards.write(tmp_path, shards.shards([2]))
    records = xd.TFRecordDataset(folder)
    objects = [xd.Int64((2,)), xd.FileCache(tmp_path), xd.TFRecordStream(folder), records]
    objects.append(xd.DataLoader(records))
    held = [xd.Int64, xd.read_records, records.__getitem__, *objects]
    before = fingerprint(held)

    monkeypatch.setattr(xd.Int64, "__module__", "xla_data._moved")
    monkeypatch.setattr(xd.read_records, "__code__", (lambda path: path).__code__)
    for each in objects:
        vars(each)["_added"] = 1
    assert fingerprint(held) == before
    assert fingerprint(xd.Int64((2,))) != fingerprint(xd.Int64((3,)))
    assert fingerprint(xd.Int64) != fingerprint(xd.Float)
