"""Four real XLA devices of the CPU plugin: as replicas, as processes, and under SPMD."""

import socket

import pytest
import torch

import xla_data as xd
from tests.support.fresh import run_reporting

pytestmark = pytest.mark.xla
LABELS = list(range(8, 16))
NAMES = list(map(str, LABELS))


@pytest.fixture(scope="module")
def launch():
    return run_reporting("-m", "tests.devices.scripts.replica", "launch", devices=4)


@pytest.fixture(scope="module")
def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return run_reporting(
        *("-m", "torch.distributed.run", "--nproc-per-node=4"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
        *("-m", "tests.devices.scripts.replica", "torchrun"),
    )


@pytest.fixture(scope="module")
def spmd():
    return run_reporting("-m", "tests.devices.scripts.spmd", devices=4)


@pytest.mark.parametrize("launcher", ["launch", "torchrun"])
def test_each_replica_gets_its_slice_on_its_device(launcher, request):
    ranks = request.getfixturevalue(launcher)
    alone = xd.DataLoader(torch.arange(24), global_batch_size=8, shuffle=True, seed=3)
    global_batches = [batch.tolist() for batch in alone]
    for rank in range(4):
        seen = ranks[str(rank)]
        devices = [f"xla:{rank if launcher == 'launch' else 0}"]
        mine = [batch[2 * rank : 2 * rank + 2] for batch in global_batches]
        assert seen["direct"] == {"batches": mine, "devices": devices}
        assert seen["on host"] == mine
        strided = torch.arange(rank, 24, 4).view(3, 2).tolist()
        assert seen["wrapped"] == seen["own sampler"] == {"batches": strided, "devices": devices}


def test_replicas_may_share_a_loader_that_was_built_before_them(launch):
    for seen in (launch[str(rank)] for rank in range(4)):
        assert seen["early"] == seen["wrapped early"] == seen["direct"]
        assert seen["epoch"] == 1


def test_gloo_sums_every_sample_once(torchrun):
    assert [torchrun[str(rank)]["total"] for rank in range(4)] == [sum(range(24))] * 4


def test_ranks_are_known_before_the_process_group(torchrun):
    assert all(seen["early"] == seen["on host"] for seen in torchrun.values())


@pytest.mark.parametrize("count", [10, 3])
def test_parallel_loader_deals_every_batch_and_steps_every_device(launch, count):
    hands = [[[f"xla:{d}", n] for n in range(d, count, 4)] for d in range(4)]
    assert launch[f"dealt {count}"] == {"hands": hands, "executed": count}


@pytest.mark.parametrize("loader", ["direct", "wrapped"])
class TestSpmd:
    @pytest.mark.parametrize(
        ("sharding", "image", "label"),
        [
            ("one", [2, 2, 4, 4], [2]),
            ("minibatch", [2, 2, 4, 4], [2]),
            ("both axes", [2, 2, 4, 4], [2]),
            ("grid", [4, 2, 2, 4], [4]),
            ("dict", [2, 2, 4, 4], "whole"),
        ],
    )
    def test_tensors_of_every_rank_are_sharded(self, spmd, loader, sharding, image, label):
        assert spmd[loader][sharding] == [image, label, LABELS, NAMES]

    def test_padded_batches_are_sharded(self, spmd, loader):
        mask = [True] * 3 + [False] * 5
        assert spmd[loader]["padded one"] == [[2, 2, 4, 4], [2], mask]
        assert spmd[loader]["padded dict"] == [[2, 2, 4, 4], "whole", mask]

    def test_training_matches_the_cpu(self, spmd, loader):
        assert spmd[loader]["weights"] == pytest.approx(spmd["cpu_weights"], abs=1e-5)

    def test_mistakes_are_named(self, spmd, loader):
        assert "batch['image'] has 3 rows" in spmd[loader]["uneven"]
        assert "for batch['image']. The nearest name is 'imgae'" in spmd[loader]["misspelt"]

    def test_a_permuted_mesh_keeps_inputs_with_labels(self, spmd, loader):
        assert spmd[loader]["permuted"] == [11 * n for n in range(8)]


def test_mistaken_shardings_raise_what_torch_xla_raises(spmd):
    stock, ours = spmd["errors"]
    assert ours == stock == ["KeyError", "ValueError", "RuntimeError"]


@pytest.mark.parametrize(
    ("mesh", "rows"),
    [
        ("reversed", [0, 1, 2, 3]),
        ("scattered", [0, 1, 4, 5]),
        ("grid", [4, 5, 6, 7]),
        ("second axis", list(range(8))),
        ("swapped axes", [2, 3, 6, 7]),
        ("dict", [4, 5, 6, 7]),
    ],
)
def test_a_simulated_second_host_fills_its_devices_from_its_rows_alone(spmd, mesh, rows):
    read, one_process, direct, wrapped = spmd[f"second host {mesh}"]
    assert read == rows
    assert (direct, wrapped) == (one_process[:1], one_process)


def test_a_loader_built_before_spmd_sends_only_its_host_s_part(spmd):
    assert spmd["second_host_minibatch"] == [[4, 5, 6, 7], [12, 13, 14, 15]]


def test_rows_that_hosts_may_disagree_on_are_refused(spmd):
    assert ["must load the same rows" in m for m in spmd["second_host_refusals"]] == [True] * 2
