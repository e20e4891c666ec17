import numpy as np
import pytest
import torch

import xla_data as xd
from tests.support.fresh import run_reporting


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    seen = run_reporting("-m", "tests.devices.scripts.device_mesh", tmp_path_factory.mktemp("mesh"))
    return [seen[str(rank)] for rank in range(4)]


@pytest.mark.parametrize(
    ("mesh", "parts"),
    [
        ("whole mesh", [0, 0, 1, 1]),
        ("data axis", [0, 0, 1, 1]),
        ("second axis", [0, 1, 0, 1]),
        ("two data axes", [0, 1, 2, 3]),
    ],
)
def test_tensor_parallel_peers_get_the_same_rows(ranks, mesh, parts):
    alone = xd.DataLoader(torch.arange(32), global_batch_size=8, shuffle=True, seed=5)
    cut = np.split(torch.stack(list(alone)).numpy(), max(parts) + 1, axis=1)
    assert [seen[mesh] for seen in ranks] == [cut[part].tolist() for part in parts]


def test_a_mesh_that_does_not_name_its_data_axis_is_refused(ranks):
    assert all("mesh['dp']" in seen["refusal"] for seen in ranks)


@pytest.mark.parametrize("data", ["dataset", "stream", "stream by files"])
def test_a_distributed_checkpoint_resumes_every_rank(ranks, data):
    runs = [seen[data] for seen in ranks]
    assert [run["resumed"] for run in runs] == [run["after"] for run in runs]
    assert (runs[0], runs[2]) == (runs[1], runs[3])
    assert sorted(np.ravel([run["before"] + run["resumed"] for run in runs[::2]])) == [*range(32)]


def test_save_gathers_a_distributed_tensor(ranks):
    assert [seen["saved"] for seen in ranks] == [list(range(8))] * 4


def test_the_doctor_s_trial_gathers_every_rank(ranks):
    counts = {"written": 2048, "missing": 0, "repeated": 0, "damaged": 0}
    assert [seen["doctor"]["samples"] for seen in ranks] == [counts] * 4
