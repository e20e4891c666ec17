"""Each pass is a new epoch, which sees the dataset as it is now. `steps` counts across epochs."""

import itertools
import multiprocessing
import os
import sys
import threading
import time

import pytest
import torch
from torch.utils import data

import xla_data as xd
from tests.loading.samples import Counting, Numbers, Ours, helpers, plain, through_json


def ids(batches):
    return [(batch["index"] if isinstance(batch, dict) else batch).tolist() for batch in batches]


def take(loader, count):
    return ids(itertools.islice(loader, count))


def shuffled(dataset=None, **options):
    options = {"global_batch_size": 4, "shuffle": True, "seed": 0, "num_workers": 0} | options
    return xd.DataLoader(Ours(20) if dataset is None else dataset, **options)


def epochs(loader, count):
    return [ids(loader) for _ in range(count)]


def joined(loader, count):
    return [batch for epoch in epochs(loader, count) for batch in epoch]


@pytest.mark.parametrize("make", [Ours, Numbers])
@pytest.mark.parametrize(("world_size", "stop"), [(1, 1), (1, 3), (2, 2), (2, 5)])
def test_a_pass_after_a_break_is_the_next_epoch(make, world_size, stop):
    loader, whole = (shuffled(make(20), rank=0, world_size=world_size) for _ in range(2))
    assert [take(loader, stop) for _ in range(4)] == [e[:stop] for e in epochs(whole, 4)]


def test_a_state_saved_after_a_break_resumes_at_the_next_batch():
    loader, twin, (_, second, third) = shuffled(), shuffled(), epochs(shuffled(), 3)
    take(loader, 2), take(loader, 2)
    twin.load_state_dict(through_json(loader.state_dict()))
    assert epochs(twin, 2) == [second[2:], third]


@pytest.mark.parametrize("steps", [None, 7])
def test_a_look_at_one_batch_leaves_a_rank_in_step_with_the_others(steps):
    curious, other = (shuffled(rank=0, world_size=2, steps=steps) for _ in range(2))
    take(other, 2)
    for loader in (curious, other):
        loader.load_state_dict(other.state_dict())
    for _ in range(5):
        kept = iter(curious)
        next(kept), next(iter(curious))
        assert ids(curious) == ids(other)
    during = [(batch, next(iter(curious)))[0] for batch in curious]
    assert [ids(during), ids(curious)] == epochs(other, 2)


@pytest.mark.parametrize("steps", [None, 12])
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_look_at_one_batch_from_inside_the_loop_leaves_its_state(steps, world_size):
    curious, other = (shuffled(rank=0, world_size=world_size, steps=steps) for _ in range(2))
    for seen, expected in zip(curious, other, strict=True):
        next(iter(curious))
        assert ids([seen]) == ids([expected])
        assert curious.state_dict() == other.state_dict()


def test_ranks_that_take_one_batch_from_each_pass_do_not_repeat_it_for_ever():
    loader = shuffled(Ours(10_000), rank=0, world_size=2)
    assert len({tuple(take(loader, 1)[0]) for _ in range(20)}) >= 16


def test_two_iterators_at_once_give_two_epochs():
    loader = shuffled()
    pairs = list(zip(loader, loader, strict=True))
    assert [*map(ids, zip(*pairs, strict=True)), ids(loader)] == epochs(shuffled(), 3)


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (3, {"batch_size": 4, "drop_last": True}, "3 samples.*batch of 4.*pad_last"),
        (3, {"batch_size": 4, "drop_last": True, "sampler": range(3)}, "3 samples.*batch of 4"),
        (7, {"global_batch_size": 8, "drop_last": True, "rank": 1, "world_size": 2}, "batch of 8"),
        (0, {}, "no samples"),
    ],
)
def test_a_dataset_of_ours_without_one_batch_is_an_error(length, options, message):
    with pytest.raises(xd.XlaDataError, match=message):
        list(xd.DataLoader(Ours(length), **options))


def test_a_foreign_dataset_without_one_batch_gives_none_as_under_torch_unless_steps_are_due():
    assert list(xd.DataLoader(Numbers(3), 4, drop_last=True)) == []
    with pytest.raises(xd.XlaDataError, match="do not fill one batch"):
        list(xd.DataLoader(Numbers(3), 4, drop_last=True, steps=5))


def test_set_epoch_reaches_a_foreign_dataset_inside_torchs_wrappers():
    dataset, heard = Numbers(4), []
    dataset.set_epoch = heard.append
    xd.DataLoader(data.Subset(dataset + Numbers(2), [0])).set_epoch(3)
    assert heard == [3]


# Changes between epochs

FACTOR = 1


class Scale:
    shared = 1

    def __init__(self, path):
        self.own, self.weight, self.path, self.loaded = 1, torch.ones(()), path, None

    def __call__(self, sample):
        self.loaded = self.loaded or int(self.path.read_text())
        outside = FACTOR * int(os.environ["SCALE"]) * self.loaded
        return sample * self.own * self.shared * int(self.weight) * outside


CHANGES = {
    "attribute": lambda scale, patch: patch.setattr(scale, "own", 2),
    "class": lambda scale, patch: patch.setattr(Scale, "shared", 2),
    "global": lambda scale, patch: patch.setattr(sys.modules[__name__], "FACTOR", 2),
    "tensor": lambda scale, patch: scale.weight.mul_(2),
    "environment": lambda scale, patch: patch.setenv("SCALE", "2"),
    "file": lambda scale, patch: (scale.path.write_text("2"), os.utime(scale.path, (1, 1))),
}


def slowly(loader):
    """As a loop that computes, which makes the loader read on into the next epoch."""
    return [time.sleep(0.002) or batch for batch in loader]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_change_to_a_transform_reaches_the_workers(tmp_path, persistent):
    (tmp_path / "factor").write_text("1")
    scale = Scale(tmp_path / "factor")
    dataset = xd.as_dataset(range(6)).map(lambda sample: scale(sample))
    with xd.DataLoader(dataset, num_workers=1, persistent_workers=persistent) as loader:
        for name, change in CHANGES.items():
            with pytest.MonkeyPatch.context() as patch:
                scale.weight.fill_(1)
                patch.setenv("SCALE", "1")
                assert torch.cat(slowly(loader)).tolist() == [0, 1, 2, 3, 4, 5], name
                change(scale, patch)
                assert torch.cat(slowly(loader)).tolist() == [0, 2, 4, 6, 8, 10], name


def test_a_transform_that_reads_shared_memory_is_not_run_ahead_of_its_epoch():
    factor = multiprocessing.Value("i", 1)
    with xd.DataLoader(xd.as_dataset(range(6)).map(lambda x: x * factor.value)) as loader:
        slowly(loader)
        factor.value = 2
        assert torch.cat(slowly(loader)).tolist() == [0, 2, 4, 6, 8, 10]


def test_an_edit_to_a_subset_of_ours_counts_from_the_next_pass():
    subset = data.Subset(Ours(9), [1, 2])
    loader = xd.DataLoader(subset, 4)
    assert ids(loader) == [[1, 2]]
    subset.indices[:] = [5, 7]
    assert ids(loader) == [[5, 7]]
    subset.indices = [3, 4, 8]
    assert ids(loader) == [[3, 4, 8]]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_next_epoch_is_read_while_a_slow_loop_ends_this_one(device):
    before, again = helpers(), threading.Event()
    dataset = Ours(24, on_read=lambda _: len(dataset.read) >= 24 and again.set())
    loader = shuffled(dataset, num_workers=1, device=device)
    expected = [plain(list(whole)) for whole in [shuffled(Ours(24))] for _ in range(4)]
    assert plain(slowly(loader)) == expected[0]
    assert again.wait(60)
    assert plain(list(loader)) == expected[1]
    assert sorted(dataset.read[:48]) == sorted([*range(24)] * 2), "a batch was read twice"
    slowly(loader)
    loader.set_epoch(1)
    assert plain(slowly(loader)) == expected[1]
    del loader
    assert helpers() <= before


# steps=N

COUNTED = {
    "ours": lambda **more: shuffled(**more),
    "ours on threads": lambda **more: shuffled(num_workers=2, device="cpu", **more),
    "a rank": lambda **more: shuffled(rank=1, world_size=2, **more),
    "generator": lambda **more: xd.DataLoader(
        Numbers(18), 4, shuffle=True, generator=torch.Generator().manual_seed(0), **more
    ),
    "iterable": lambda **more: xd.DataLoader(Counting(18), 4, **more),
}


@pytest.mark.parametrize("name", COUNTED)
def test_steps_runs_across_epochs_and_resumes_with_the_rest(name):
    expected = joined(COUNTED[name](), 3)[:12]
    loader = COUNTED[name](steps=12)
    states, found = [loader.state_dict()], []
    for batch in loader:
        found += ids([batch])
        states.append(loader.state_dict())
    assert found == expected
    for done, state in [*enumerate(states), (12, loader.state_dict())]:
        twin = COUNTED[name](steps=12)
        twin.load_state_dict(through_json(state))
        assert len(twin) == 12
        assert ids(twin) == expected[done:]


def test_passes_of_steps_follow_each_other_through_the_data():
    expected = joined(shuffled(), 5)
    loader, numbered = shuffled(steps=7), shuffled(steps=7)
    for number in range(3):
        numbered.set_epoch(number)
        assert ids(loader) == ids(numbered) == expected[7 * number : 7 * number + 7]
    numbered.set_epoch(1)
    assert ids(numbered) == expected[7:14]


def test_a_run_can_be_given_more_steps_or_steps_for_the_first_time():
    expected = joined(shuffled(), 3)
    counted, plain_loader = shuffled(steps=7), shuffled()
    list(counted), list(plain_loader), take(plain_loader, 2)
    for loader in (counted, plain_loader):
        longer = shuffled(steps=11)
        longer.load_state_dict(loader.state_dict())
        assert ids(longer) == expected[7:11]


def test_steps_tells_a_sampler_of_each_epoch():
    def build(**options):
        return xd.DataLoader(
            Numbers(8), 4, sampler=data.DistributedSampler(range(8), 1, 0), **options
        )

    by_hand = build()
    expected = [batch for epoch in range(3) for batch in by_hand.set_epoch(epoch) or ids(by_hand)]
    loader, twin = build(steps=6), build(steps=6)
    assert take(loader, 3) == expected[:3]
    twin.load_state_dict(loader.state_dict())
    assert ids(twin) == expected[3:]


@pytest.mark.parametrize("steps", [0, -1, 2.5])
def test_steps_must_be_a_count(steps):
    with pytest.raises(xd.XlaDataError, match="steps"):
        shuffled(steps=steps)
