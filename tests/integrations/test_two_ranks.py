"""Accelerate, Lightning and the Transformers Trainer on two real processes."""

import pytest

from tests.support.fresh import run_reporting

ALL = list(range(40))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Gives each case whose name has a prefix, with its result on each rank."""
    settings = {"HF_HUB_OFFLINE": "1", "USE_TORCH_XLA": "0", "OMP_NUM_THREADS": "1"}
    folder = tmp_path_factory.mktemp("ranks")
    reported = run_reporting("-m", "tests.integrations.two_ranks", folder, env=settings)

    def select(prefix):
        chosen = {name: ranks for name, ranks in reported.items() if name.startswith(prefix)}
        if prefix.startswith("trainer") and not any(
            name.startswith("trainer") for name in reported
        ):
            pytest.skip("Transformers 5.27 needs Python 3.11")
        assert chosen
        return chosen.items()

    return select


def samples(*runs):
    return sorted(sample for run in runs for batch in run for sample in batch)


@pytest.mark.parametrize("cases", ["accelerate trace", "lightning as stock"])
def test_a_loop_sees_what_it_sees_with_torchs_loader(results, cases):
    for name, ranks in results(cases):
        assert ranks[0]["stock"] != ranks[1]["stock"], name
        for result in ranks:
            assert result["ours"] == result["stock"], name


@pytest.mark.parametrize("framework", ["accelerate", "lightning", "trainer"])
def test_resume_continues_with_the_next_batch_and_replays_no_stream(results, framework):
    for name, ranks in results(f"{framework} resume"):
        assert ranks[0][0] != ranks[1][0], name
        for whole, *resumed in ranks:
            assert len(whole) == 10, name
            assert resumed == [whole[stop:] for stop in [2, 5, 7, 5][: len(resumed)]], name


def test_gather_for_metrics_gives_each_sample_once(results):
    [(_, ranks)] = results("accelerate gathered")
    lengths = {
        "no seed": 37,
        "global": 40,
        "records": 37,
        "distributed sampler": 40,
        "pad_last": 37,
    }
    assert ranks == 2 * [{name: ALL[:length] for name, length in lengths.items()}]


def test_skipped_batches_are_not_read(results):
    [(_, ranks)] = results("accelerate skipping")
    for rank, runs in enumerate(ranks):
        rest = [n for n in ALL[24:] if n // 4 % 2 == rank]
        assert runs == 3 * [[rest, rest, len(rest)]]


def test_the_main_process_may_save_alone(results):
    [(_, ranks)] = results("accelerate alone")
    for rest, resumed in ranks:
        assert len(rest) == 4
        assert resumed == rest


@pytest.mark.parametrize("cases", ["lightning once", "lightning fabric"])
def test_lightning_gives_each_sample_once_an_epoch(results, cases):
    for name, ranks in results(cases):
        for first, second in zip(*ranks, strict=True):
            assert samples(first[:5], second[:5]) == samples(first[5:], second[5:]) == ALL, name
            if not name.endswith(("iterable", "own half")):
                assert first[:5] != first[5:], name


def test_lightnings_ranks_end_on_equal_batches(results):
    [(_, ranks)] = results("lightning short")
    assert [run[-1] for run in ranks] == [[32, 33, 34], [35, 36, 0]]


def test_lightning_predicts_each_sample_once_and_tells_its_index(results):
    [(_, ranks)] = results("lightning predict")
    for length, first, second in zip([37, 33, 37], *ranks, strict=True):
        assert samples(first[0], second[0]) == ALL[:length]
        assert (first[1], second[1]) == (first[0], second[0])


def test_a_loader_that_cannot_be_sharded_is_refused(results):
    [(_, ranks)] = results("lightning wrapped")
    assert all("All 2 ranks would read the same samples" in message for message in ranks)


def test_the_trainer_counts_each_sample_once(results):
    for name, ranks in results("trainer evaluate"):
        for runs, predictions in ranks:
            assert runs == 2 * [[pytest.approx(18), ALL[:37]]], name
            in_order = not name.endswith(("shuffle", "sampler"))
            assert (predictions if in_order else sorted(predictions)) == ALL[:37], name


def test_the_trainer_evaluates_by_batch_and_on_several_loaders(results):
    [(_, ranks)] = results("trainer other ways")
    assert ranks == 2 * [{"calls": [[ALL[:8], False], [[8], True]], "losses": [4, 7]}]


def test_a_datasets_error_stops_the_evaluation_on_every_rank(results):
    [(_, (first, second))] = results("trainer errors")
    assert all("Rank 1 could not load" in message for message in first[:2])
    assert all("bad record" in message for message in second[:2])
    assert "needs a train_loader" in first[2]
    assert "got torch's DataLoader" in first[3]
