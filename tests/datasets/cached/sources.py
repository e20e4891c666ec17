"""Sources to cache, and a strict comparison of samples and batches."""

import contextlib
import dataclasses
import os
import threading
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from xla_data._ops.rng import RngKey


class Rows:
    """A foreign dataset that logs the indices it is asked for, from any process if given a file."""

    def __init__(self, length=40, offset=0, width=6, log=None):
        self.length, self.offset, self.width, self.log = length, offset, width, log
        self._calls = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self._calls.append(index)
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{index} {os.getpid()}\n")
        return self.sample(index)

    def sample(self, index):
        value = index + self.offset
        return {"x": torch.arange(self.width, dtype=torch.int32) + value, "y": value}

    def expected(self):
        return [self.sample(index) for index in range(self.length)]

    def take_calls(self):
        """The indices asked for since the last time."""
        calls, self._calls = self._calls, []
        if self.log and Path(self.log).exists():
            calls = [int(line.split()[0]) for line in Path(self.log).read_text().splitlines()]
            Path(self.log).unlink()
        return calls


class Drifting(Rows):
    """Changes where no key can see it, as an upgraded library would change it."""

    changed = threading.Event()

    def sample(self, index):
        return super().sample(index + self.changed.is_set())

    @classmethod
    @contextlib.contextmanager
    def drifted(cls):
        cls.changed.set()
        try:
            yield
        finally:
            cls.changed.clear()


def everything(dataset):
    return dataset.__getitems__(range(len(dataset)))


def batch_of(dataset, indices):
    return dataset._batch(np.array(indices, np.int64), RngKey())


def segments(path, suffix=".seg"):
    return sorted(Path(path).rglob("*" + suffix))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def assert_same(got, want):
    """Equal in type, dtype, shape and every bit."""
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert torch.equal(got, want) if want.is_quantized else _bits(got) == _bits(want)
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())
    elif isinstance(want, Image.Image):
        assert got == want
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        assert len(got) == len(want)
        for one, other in zip(got, want, strict=True):
            assert_same(one, other)
    elif dataclasses.is_dataclass(want):
        for field in dataclasses.fields(want):
            assert_same(getattr(got, field.name), getattr(want, field.name))
    else:
        assert repr(got) == repr(want)


def _bits(tensor):
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    flat = plain.contiguous().as_strided([plain.numel()], [1])
    return flat.view(torch.uint8).numpy().tobytes()
