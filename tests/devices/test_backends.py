import collections
import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from tests.support.fresh import run_python
from xla_data._devices.backend import find_rank, open_backend
from xla_data._devices.plain import AcceleratorBackend
from xla_data._devices.single_threaded_copy import SingleThreadedCopy
from xla_data._devices.trees import Flat, field_name
from xla_data._errors import XlaDataError

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor
    name: str


class Plain:
    def __init__(self, x):
        self.x, self.myself = x, self


class Tagged(torch.Tensor):
    pass


def test_containers_keep_their_types(device):
    x = torch.arange(3)
    packed = pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    batch = (
        Pair(x, [x]),
        collections.OrderedDict(a=x),
        collections.defaultdict(list, a=x),
        collections.UserDict(a=x),
        packed,
    )
    got = open_backend(device).upload(batch)
    assert [type(part) for part in (got, *got)] == [type(part) for part in (batch, *batch)]
    moved = [got[0].x, got[0].y[0], got[1]["a"], got[2]["a"], got[3]["a"]]
    assert [(t.device.type, t.tolist()) for t in moved] == [(device, [0, 1, 2])] * 5
    assert isinstance(got[4], PackedSequence)
    assert (got[4].data.device.type, got[4].sorted_indices.device.type) == (device, device)
    assert got[4].batch_sizes.is_cpu
    assert batch[3]["a"] is x


def test_arrays_objects_and_subclasses_reach_the_device(device):
    x = torch.arange(3)
    tagged = x.as_subclass(Tagged)
    tagged.unit = "px"
    arrays = [np.arange(3), np.arange(2, -1, -1)[::-1], np.arange(3, dtype=">i4")]
    arrays.append(np.frombuffer(bytes([0, 1, 2]), np.uint8))
    slotted, plain, sub, *rest = open_backend(device).upload(
        [Slotted(x, "n"), Plain(x), tagged, *arrays]
    )
    for tensor in (slotted.x, plain.x, sub, *rest):
        assert (tensor.device.type, tensor.tolist()) == (device, [0, 1, 2])
    assert (slotted.name, type(sub)) == ("n", Tagged)


def test_ragged_and_text_columns_survive(device):
    rows = [torch.arange(n) for n in (2, 0, 3)]
    batch = {"ids": rows, "jpeg": [b"a\0", b""], "tags": [[b"a"], []], "names": np.array(["x"])}
    got = open_backend(device).upload(batch)
    assert [row.tolist() for row in got["ids"]] == [[0, 1], [], [0, 1, 2]]
    assert {row.device.type for row in got["ids"]} == {device}
    assert (got["jpeg"], got["tags"], list(got["names"])) == ([b"a\0", b""], [[b"a"], []], ["x"])


def test_a_long_column_of_bytes_is_not_walked_in_python():
    batch, calls = {"jpeg": [b"ab"] * 10_000}, []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        flat = Flat(batch)
        rebuilt = flat.rebuild([])
    finally:
        sys.setprofile(None)
    assert (rebuilt, flat.nbytes) == (batch, 20_000)
    assert len(calls) < 200


def test_fields_are_named_as_they_are_reached():
    x = torch.zeros(1)
    paths = Flat({"a": [Pair(x, Slotted(x, ""))]}).paths
    assert list(map(field_name, paths)) == ["batch['a'][0].x", "batch['a'][0].y.x"]


@pytest.mark.parametrize(
    ("dtype", "top"), [("u1", 255), ("u2", 65_535), ("u4", 2**32 - 1), ("u8", 2**63 - 1)]
)
def test_unsigned_values_arrive_intact(device, dtype, top):
    values = np.array([0, top // 2 + 1, top], dtype)
    for got in open_backend(device).upload([values, torch.from_numpy(values)]):
        assert got.cpu().tolist() == values.tolist()


@pytest.mark.xla
@pytest.mark.parametrize(
    ("value", "cause"), [(np.array([2**63], "u8"), "uint64"), (torch.eye(2).to_sparse(), "sparse")]
)
def test_what_xla_cannot_hold_is_refused_by_name(value, cause):
    with pytest.raises(XlaDataError, match=rf"batch\['bad'\].*{cause}"):
        open_backend("xla").upload({"good": torch.zeros(1), "bad": value})


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of torch may lack OpenMP")
def test_a_small_copy_is_kept_to_its_thread_without_limiting_others():
    before = torch.get_num_threads()
    with SingleThreadedCopy(1000), ThreadPoolExecutor(1) as other:
        assert torch.get_num_threads() == 1
        assert other.submit(torch.get_num_threads).result() == before
    with SingleThreadedCopy(2**30):
        assert torch.get_num_threads() == before


def test_any_torch_device_is_served():
    backend = open_backend("meta")
    assert backend.upload({"x": torch.zeros(2, 3)})["x"].is_meta
    backend.end_step()
    backend.wait()


@pytest.mark.parametrize("kind", ["cuda", "tpu"])
def test_a_simulated_accelerator_is_set_on_the_upload_thread_and_waited_for(kind):
    calls = mock.MagicMock()
    calls.Stream().device_index = 3
    tensor = calls.tensor
    tensor.is_cpu, tensor.layout = True, torch.strided
    moved = tensor.pin_memory().to()
    moved.is_cpu, moved.layout = False, torch.strided
    flat, device = Flat(torch.zeros(1)), SimpleNamespace(type=kind)
    with mock.patch.multiple(torch, Stream=calls.Stream, accelerator=calls.accelerator):
        backend = AcceleratorBackend(device)
        calls.reset_mock()
        flat.tensors = [tensor]
        assert backend.upload(flat) is moved
        flat.tensors = [moved]
        backend.record_use(flat)
    names = [name.rpartition(".")[2] for name, _, _ in calls.mock_calls]
    upload = ["set_device_index", "__enter__", "pin_memory", "to", "__exit__", "synchronize"]
    assert names == upload + ["current_stream", "record_stream"] * (kind == "cuda")
    calls.accelerator.set_device_index.assert_called_with(3)
    tensor.pin_memory().to.assert_called_with(device, non_blocking=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gpu",), "not a device"),
        (("tpu",), "TorchTPU adds it"),
        (("cuda:99",), "cannot use device"),
        (("cpu", object()), "input_sharding applies to XLA"),
        pytest.param(("xla:7",), "no device xla:7", marks=pytest.mark.xla),
        pytest.param(("xla", "data"), "Pass a torch_xla ShardingSpec", marks=pytest.mark.xla),
    ],
)
def test_a_device_that_cannot_work_is_refused(arguments, message):
    with pytest.raises(XlaDataError, match=message):
        open_backend(*arguments)


def test_a_lone_process_is_rank_0_of_1(device):
    assert find_rank(device) == (0, 1)


def test_without_torch_xla_the_cpu_works_and_xla_says_what_to_install():
    code = """
import sys
sys.modules["torch_xla"] = None
import torch
from xla_data._devices.backend import find_rank
from xla_data._torch_compat.parallel_loader import MpDeviceLoader
print(list(MpDeviceLoader([torch.tensor(1)], "cpu")), find_rank())
iter(MpDeviceLoader([], "xla"))
"""
    done = run_python("-c", code, check=False)
    assert done.stdout == "[tensor(1)] (0, 1)\n"
    assert "UsageError: An XLA device needs torch_xla" in done.stderr
