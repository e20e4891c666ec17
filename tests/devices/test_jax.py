"""JAX runs only in other processes: once it has started, workers are no longer forked."""

import numpy as np
import pytest
import torch

import xla_data as xd
from tests.support.fresh import run_python, run_reporting

# The rows of a global batch of eight that the first and the second host's devices hold.
FIRST, SECOND, ALL = [0, 1, 2, 3], [4, 5, 6, 7], list(range(8))
HELD = {
    "line": (FIRST, SECOND),
    "reversed": (SECOND, FIRST),
    "scattered": ([2, 3, 6, 7], [0, 1, 4, 5]),
    "grid": (FIRST, SECOND),
    "second axis": (ALL, ALL),
    "swapped axes": ([0, 1, 4, 5], [2, 3, 6, 7]),
    "replicated": (ALL, ALL),
    "dict": (FIRST, SECOND),
    "dict with None": (ALL, ALL),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_reporting("-m", "tests.devices.scripts.jax_hosts", tmp_path_factory.mktemp("jax"))


@pytest.fixture(params=[0, 1])
def host(job, request):
    return {"rank": request.param, **job[f"host {request.param}"]}


@pytest.fixture(scope="module")
def alone():
    return run_reporting("-m", "tests.devices.scripts.jax_alone")


@pytest.fixture(scope="module")
def batches():
    loader = xd.DataLoader(torch.arange(32), global_batch_size=8, shuffle=True, seed=5)
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("mesh", HELD)
def test_a_host_loads_only_its_rows_of_the_batches_of_one_process(host, batches, mesh):
    assert host[mesh]["batches"] == batches
    assert host[mesh]["read"] == sorted(np.array(batches)[:, HELD[mesh][host["rank"]]].flat)


def test_every_kind_of_source_fills_a_global_batch(host, batches):
    assert host["wrapped"] == host["foreign"] == batches
    assert host["iterable"] == host["records"] == np.arange(32).reshape(4, 8).tolist()
    assert host["own rows"][0] == [0, 2, 4, 6, 1, 3, 5, 7]
    assert host["padded"] == [[8, 9, 10], [True] * 3 + [False] * 5]


def test_without_a_device_each_jax_process_is_a_rank(host, batches):
    assert host["on host"] == np.array(batches)[:, HELD["line"][host["rank"]]].tolist()


def test_the_benchmark_feeds_global_batches_on_any_mesh(host):
    assert {len(set(batch)) for batch in host["benchmarked"]} == {8}


def test_what_hosts_cannot_join_is_refused(host):
    unsharded, replicas, total, uneven = host["refusals"]
    assert "global_batch_size" in unsharded
    assert "must load the same rows" in replicas
    assert "batch['total'] has shape ()" in total
    assert "multiple of 4" in uneven


@pytest.mark.parametrize("count", [1, 4])
def test_an_orbax_checkpoint_of_two_hosts_resumes_on_others(job, batches, count):
    for rank in range(count):
        resumed = job[f"resumed {rank} of {count}"]
        assert resumed["scattered"] == resumed["second axis"] == batches[1:]
        assert job["host 1"]["stream"] + resumed["stream"] == resumed["stream alone"]


def test_an_array_that_spans_hosts_is_saved_whole(job, batches):
    assert job["saved"] == batches[0]


def test_the_doctor_s_trial_passes_on_two_hosts(host):
    found = {key: value for part in host["doctor"] for key, value in part.items()}
    assert (len(found["devices"]), found["device_count"], found["resumed"]) == (2, 4, True)
    assert found["samples"] == {"written": 2048, "missing": 0, "repeated": 0, "damaged": 0}


def test_values_arrive_intact(alone):
    assert alone["values"] == {
        "half": ["bfloat16", [1.5, -2], 2],
        "double": ["float32", [0.5, np.inf], 2],
        "long": ["int32", [-(2**31), 2**31 - 1], 2],
        "strided": ["int16", [0, 2], 2],
        "scalar": ["bool", True, 2],
        "made by jax": ["bfloat16", [0, 1], 2],
    }
    assert alone["on_device"]
    assert alone["x64"] == alone["x64_here"] == [2**40]


def test_samples_may_hold_jax_arrays(alone):
    batch = [
        ["z", "torch.bfloat16", [[0, 1], [1, 2]]],
        ["host", "torch.bfloat16", [[0, 1], [0, 1]]],
        ["n", "torch.int32", [0, 1]],
    ]
    assert alone["collated"] == [batch, batch]


def test_jax_arrays_are_saved(alone):
    assert alone["saved"] == [
        ["bfloat16", [2], True],
        ["bfloat16", [2], True],
        ["bool", [], True],
        ["float32", [0, 2], True],
        ["float32", [2, 2], True],
    ]
    assert "jax.random.key_data" in alone["saved_key"]


def test_what_jax_cannot_hold_is_refused_by_name(alone):
    causes = [
        "batch['id'] holds 2147483648",
        "batch['id'] holds -2147483649",
        "batch['id'] holds 4294967296",
        "batch['x'] holds 1e+300",
        "batch['x'] has 3 rows",
        "pad or pack it",
        "no entry for batch['label']. The nearest name is 'lable'",
        "NamedSharding(mesh",
    ]
    for cause, message in zip(causes, alone["refusals"], strict=True):
        assert cause in message


def test_a_kept_batch_is_never_overwritten(alone):
    assert alone["refilled"] == [[[n] for n in range(12)]] * 2
    assert alone["pooled"] == list(range(256))


def test_workers_start_without_a_fork(alone):
    assert (alone["forks"], alone["warnings"]) == (0, [])
    doubled = [[0, 2, 4, 6], [8, 10, 12, 14]]
    assert alone["workers"] == [[FIRST, SECOND], doubled, [1, 3, 5, 7], [5]]
    assert alone["unpicklable"] == doubled


def test_workers_get_what_a_fork_would_give_them(alone):
    seen, shared, mapped = alone["held"]
    assert seen == [[5, 6, 3, ord("N")], [6, 7, 3, ord("N")]]
    assert (shared, mapped) == ([17, 16], [17, 16, 5, 4])


def test_a_batch_from_a_worker_leaves_its_class_unchanged(alone):
    assert alone["stage"] == "after"


def test_the_benchmark_sees_behind_a_jitted_step(alone):
    assert alone["fed"]["device_idle_fraction"] < 0.4 < alone["starved"]["device_idle_fraction"]
    assert alone["fed"]["recompiles"] == 0
    assert alone["ragged"]["recompiles"] >= 8
    assert list(alone["ragged"]["changing_fields"]) == ["batch"]


def test_torchax_gets_its_own_tensors(alone):
    if "torchax" not in alone:
        pytest.skip("torchax does not import with this torch")
    assert alone["torchax_saved"] == [[1, 1, 1]]
    assert alone["torchax"] == [[0, 3, 6, 9], [12, 15, 18, 21]]
    assert alone["torchax_sharded"] == [True, True]
    assert alone["torchax_device"].startswith("jax")


def test_the_example_learns(tmp_path):
    output = run_python("examples/train_jax.py", tmp_path, env={"JAX_NUM_CPU_DEVICES": "2"}).stdout
    assert float(output.split()[1]) >= 0.9
