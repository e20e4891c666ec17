"""Real runs of Accelerate, the Transformers Trainer and Lightning on the XLA CPU device."""

import pickle
import sys

import pytest
from torch.utils.data import DataLoader

import xla_data as xd
from tests.support.fresh import run_reporting
from xla_data.integrations.lightning import LightningLoader

needs_trainer = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="Transformers 5.27 needs Python 3.11"
)
FRAMEWORKS = [
    "accelerate",
    pytest.param("transformers", marks=needs_trainer),
    pytest.param("transformers_uploading", marks=needs_trainer),
    "lightning",
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    # Lightning asks torch_xla for the TPU's type at start-up, and cannot do without an answer.
    settings = {"HF_HUB_OFFLINE": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}
    return run_reporting("-m", "tests.integrations.runs", folder, env=settings)


@pytest.mark.xla
@pytest.mark.parametrize("framework", FRAMEWORKS)
class TestFramework:
    def test_it_trains_on_the_loaders_order_of_each_epoch(self, runs, framework):
        assert runs[framework]["whole"]["seen"] == runs["order"]
        assert runs["order"][:4] != runs["order"][4:8]

    @pytest.mark.parametrize("step", [6, 8], ids=["mid-epoch", "at the end of an epoch"])
    def test_resuming_gives_the_same_batches_and_weights(self, runs, framework, step):
        resumed, rest = runs[framework][str(step)], runs["order"][step:]
        assert resumed["seen"] == rest
        assert resumed["read"] == sorted(row for batch in rest for row in batch)
        assert resumed["weights"] == pytest.approx(runs[framework]["whole"]["weights"], abs=1e-6)

    def test_a_data_error_surfaces_in_its_turn(self, runs, framework):
        failed = runs[framework]["bad"]
        assert failed["seen"] == runs["order"][:2]
        assert f"row {runs['order'][2][0]} is damaged" in failed["error"]


@pytest.mark.xla
def test_lightnings_default_checkpoint_resumes_at_the_next_epoch(runs):
    assert runs["lightning_closed_epoch"]["seen"] == runs["order"][8:]


@pytest.mark.xla
def test_lightning_resumes_a_stream_although_it_reads_ahead(runs):
    whole, *resumed = runs["lightning_stream"]
    assert sorted(row for batch in whole for row in batch) == sorted(3 * list(range(8)))
    assert resumed == [whole[2:], whole[6:], whole[8:]]


@pytest.mark.xla
def test_lightnings_multi_device_strategy_accepts_the_loader_unwrapped(runs):
    assert runs["left_alone"]


@pytest.mark.xla
@needs_trainer
def test_the_trainers_fsdp_accepts_the_loader_unwrapped(runs):
    assert runs["fsdp"] == ["fsdp", None]


@pytest.mark.xla
@needs_trainer
def test_the_trainer_resumes_a_checkpoint_of_the_first_release(runs):
    assert runs["released_checkpoint"] == runs["order"][6:]


@pytest.mark.xla
@needs_trainer
def test_a_checkpoint_without_the_loaders_state_is_refused(runs):
    assert "ignore_data_skip" in runs["no_state"]


@pytest.mark.xla
def test_transformers_without_the_hook_for_resuming_is_refused(runs):
    assert "Upgrade it to 5.27" in runs["too_old"]


@pytest.mark.xla
def test_accelerate_uploads_and_skips_batches_on_xla(runs):
    assert runs["skipping"] == runs["order"][2:4]


@pytest.mark.xla
def test_lightnings_adapter_ends_each_step_of_a_loader_without_a_device(runs):
    assert runs["steps_ended"] == 4


@pytest.mark.xla
@needs_trainer
def test_evaluation_on_xla_leaves_out_the_padding_and_raises_a_datasets_error(runs):
    whole, *evaluated = runs["losses"]
    assert evaluated == 2 * [pytest.approx(whole, rel=1e-5)]
    assert "row 5 is damaged" in runs["evaluation_error"]


def test_the_batch_sampler_follows_the_epoch_that_a_stock_trainer_gives_it():
    loader = xd.DataLoader(range(16), 4, shuffle=True, seed=0)
    _, second = ([batch.tolist() for batch in loader] for _ in range(2))
    loader.batch_sampler.set_epoch(1)
    assert list(loader.batch_sampler) == second


def test_a_loader_that_cannot_resume_is_refused():
    with pytest.raises(xd.XlaDataError, match="has no state_dict"):
        LightningLoader(DataLoader(range(4)))


def test_the_adapter_pickles_for_spawned_ranks():
    copy = pickle.loads(pickle.dumps(LightningLoader(xd.DataLoader(range(4), 2))))
    assert type(copy) is LightningLoader
    assert [batch.tolist() for batch in copy] == [[0, 1], [2, 3]]
