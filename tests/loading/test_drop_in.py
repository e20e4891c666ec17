"""Given a foreign dataset and torch's arguments, the batches are those of torch's loader."""

import copy
import inspect
import itertools
import pickle
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

import xla_data as xd
from tests.loading.samples import (
    Bulk,
    Curious,
    Flow,
    LazySampler,
    Noisy,
    Numbers,
    Ours,
    mark_dataset,
    noisy_collate,
    plain,
    roll,
    seed_everything,
)


def story(kind, build, stops=(None, None), **extra):
    """All that a loop sees which itself uses the global generators, and may break off epochs."""
    seed_everything(5)
    loader = kind(**build(), **extra)
    events = []
    for stop in stops:
        batches = iter(loader)
        events.append(roll())
        events += [(plain(batch), roll()) for batch in itertools.islice(batches, stop)]
        del batches
    return [*events, roll()]


def assert_same_story(build, stops=(None, None), **extra):
    assert story(xd.DataLoader, build, stops, **extra) == story(data.DataLoader, build, stops)


def tensors(length):
    return data.TensorDataset(torch.arange(length), torch.rand(length, 2))


ORDERS = {
    "sequential": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "lazy": lambda n: {"sampler": LazySampler(n)},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), n + 2)},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "list": lambda n: {"sampler": [n - 1, 0, 0]},
}


@st.composite
def builds(draw, workers):
    make = draw(st.sampled_from([Curious, Flow, Noisy, Bulk, tensors]))
    length = draw(st.integers(1, 14))
    order = "sequential" if make is Flow else draw(st.sampled_from(sorted(ORDERS)))
    options = {"batch_size": draw(st.sampled_from([3, 1, 4, None])), "num_workers": draw(workers)}
    options["drop_last"] = options["batch_size"] is not None and draw(st.booleans())
    options["collate_fn"] = draw(st.sampled_from([None, None, noisy_collate]))
    if options["num_workers"]:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        options["worker_init_fn"] = draw(st.sampled_from([None, mark_dataset]))
    return lambda: {"dataset": make(length), **ORDERS[order](length), **options}


STOPS = st.lists(st.sampled_from([None, 2, 0]), min_size=2, max_size=3)


@settings(max_examples=150)
@given(builds(st.just(0)), STOPS)
def test_batches_equal_torchs_without_workers(build, stops):
    assert_same_story(build, stops)


@settings(max_examples=20)
@given(builds(st.sampled_from([2, 1, 3])), STOPS)
def test_batches_equal_torchs_with_workers(build, stops):
    assert_same_story(build, stops)


@pytest.mark.parametrize("make", [Curious, Flow])
def test_persistent_workers_carry_their_generators_over_a_break(make):
    options = {"batch_size": 2, "num_workers": 2, "persistent_workers": True}
    assert_same_story(lambda: {"dataset": make(30), **options}, (1, None, 3, None))


def test_spawned_workers_give_what_torchs_forked_ones_do():
    def build():
        options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": mark_dataset}
        return {"dataset": Curious(7), "batch_size": 3, "shuffle": True, **options}

    assert_same_story(build, multiprocessing_context="spawn")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [Noisy, Numbers, tensors, Flow])
def test_loading_ahead_for_a_device_never_races_for_the_global_generators(make, workers):
    def build():
        options = {"batch_size": 3, "num_workers": workers, "shuffle": make is not Flow}
        return {"dataset": make(20), **options}

    assert_same_story(build, device="cpu")


def test_a_dataset_that_needs_no_random_numbers_is_read_ahead_for_a_device():
    ahead = threading.Event()
    batches = iter(xd.DataLoader(Numbers(9, lambda i: i == 2 and ahead.set()), device="cpu"))
    assert next(batches).item() == 0
    assert ahead.wait(60)


@pytest.mark.xla
@pytest.mark.parametrize("make", [Noisy, Flow])
def test_on_xla_a_random_dataset_is_read_ahead_unless_the_loop_draws_too(make):
    def epochs(kind, **extra):
        seed_everything(5)
        loader = kind(make(20), 3, shuffle=make is Noisy, collate_fn=repr, **extra)
        return loader, [list(loader), list(loader), roll()]

    loader, found = epochs(xd.DataLoader, device="xla")
    assert found == epochs(data.DataLoader)[1]
    assert loader.stats()["executor"] == "thread"
    assert_same_story(lambda: {"dataset": make(20), "collate_fn": repr}, (4, None), device="xla")


def test_inside_a_device_loader_a_seeded_one_leaves_the_loops_generators_alone():
    def hold(index):
        if index:
            reading.release()
            assert drawn.acquire(timeout=60)

    reading, drawn, found = threading.Semaphore(0), threading.Semaphore(0), []
    seed_everything(5)
    expected = [roll() for _ in range(4)]
    seed_everything(5)
    batches = iter(xd.MpDeviceLoader(xd.DataLoader(Numbers(5, hold), seed=0), "cpu"))
    for _ in range(4):
        assert reading.acquire(timeout=60)
        found.append(roll())  # While the dataset is being read.
        drawn.release()
    assert found == expected
    assert len(list(batches)) == 5


def test_without_workers_or_device_nothing_is_read_ahead_or_elsewhere():
    threads = set()
    dataset = Numbers(9, lambda _: threads.add(threading.current_thread()))
    for step, _ in enumerate(xd.DataLoader(dataset, 3)):
        assert dataset.read == list(range(3 * step + 3))
    assert threads == {threading.current_thread()}


class Refilling:
    def __iter__(self):
        indices = []
        for first in (4, 0, 2):
            indices[:] = [first, first + 1]
            yield indices


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"executor": "thread"}])
def test_a_batch_sampler_decides_the_batches(options):
    loader = xd.DataLoader(Numbers(6), batch_sampler=Refilling(), **options)
    assert [batch.tolist() for batch in loader] == [[4, 5], [0, 1], [2, 3]]


def test_keys_need_not_be_integers():
    table = {"a": 1, "b": 2, "c": 3}
    assert_same_story(lambda: {"dataset": table, "sampler": "cab", "batch_size": 2})


@pytest.mark.parametrize("workers", [0, 2])
def test_data_pipes_are_sharded_and_seeded(workers):
    def build():
        pipe = IterableWrapper(range(12)).shuffle().sharding_filter()
        return {"dataset": pipe, "batch_size": 2, "num_workers": workers, "shuffle": True}

    assert_same_story(build)


def test_workers_see_a_dataset_that_was_edited_between_epochs():
    dataset = [1, 2]
    loader = xd.DataLoader(dataset, 4, num_workers=1)
    assert next(iter(loader)).tolist() == [1, 2]
    dataset.append(3)
    assert [batch.tolist() for batch in loader] == [[1, 2, 3]]


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return [2 * value for value in super().__getitem__(index)]


def odd_tensors():
    grid = torch.rand(10, 3, 4)
    columns = [grid.bfloat16(), grid.transpose(1, 2), grid > 0.5, grid[:, 0, 0], torch.empty(10, 0)]
    return data.TensorDataset(*columns)


@pytest.mark.parametrize(
    ("make", "gathered"),
    [
        (odd_tensors, True),
        (lambda: data.random_split(odd_tensors(), [7, 3])[0], True),
        (lambda: data.Subset(data.Subset(tensors(9), torch.arange(8, 0, -1)), [-1, 0, 3]), True),
        (lambda: data.Subset(tensors(9), range(2, 7)), True),
        (lambda: Doubled(torch.arange(9)), False),
        (lambda: data.TensorDataset(torch.rand(9, requires_grad=True)), False),
    ],
)
def test_tensor_datasets_are_gathered_only_where_that_changes_nothing(make, gathered):
    assert_same_story(lambda: {"dataset": make(), "batch_size": 4, "shuffle": True})
    loader = xd.DataLoader(make(), 4)
    next(iter(loader))
    assert (loader.stats()["stage_seconds"]["collate"] == 0) == gathered


Point = namedtuple("Point", "x y")


def strange_batch(_):
    image = torch.arange(2 * 3 * 128 * 128.0).reshape(2, 3, 128, 128)
    return Point(
        [image.contiguous(memory_format=torch.channels_last), image[:, 1, ::2], torch.tensor(3)],
        {
            "types": [torch.ones(3, dtype=t) for t in (torch.bfloat16, torch.bool, torch.uint16)],
            "empty": torch.empty(0, 4),
            "array": np.arange(50_000).reshape(100, 500).T,
            "text": [b"x" * 100_000, "y", None],
        },
    )


def test_batches_cross_from_workers_unchanged():
    (batch,) = xd.DataLoader([0], num_workers=1, collate_fn=strange_batch)
    assert plain(batch) == plain(strange_batch(None))
    assert batch.x[0].is_contiguous(memory_format=torch.channels_last)
    batch.x[0].add_(1)
    batch.y["array"] += 1


def test_large_batches_that_are_kept_stay_intact():
    dataset = [torch.full((50_000 + 9_000 * i,), i) for i in range(12)] * 5
    kept = list(xd.DataLoader(dataset, None, num_workers=1))
    assert all(torch.equal(found, wanted) for found, wanted in zip(kept, dataset, strict=True))


def test_every_argument_of_torchs_is_taken_in_its_place():
    theirs = inspect.signature(data.DataLoader).parameters
    ours = inspect.signature(xd.DataLoader).parameters
    assert list(ours)[: len(theirs)] == list(theirs)
    for name in theirs.keys() - {"num_workers"}:
        assert (ours[name].kind, ours[name].default) == (theirs[name].kind, theirs[name].default)


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": None}, {"batch_size": 4, "shuffle": True, "num_workers": 2, "timeout": 9}],
)
def test_attributes_equal_torchs(options):
    dataset = Numbers(10)
    theirs, ours = data.DataLoader(dataset, **options), xd.DataLoader(dataset, **options)
    assert isinstance(ours, data.DataLoader)
    assert len(ours) == len(theirs) == len(iter(ours))
    for name in inspect.signature(data.DataLoader).parameters.keys() - {"shuffle"}:
        describe = type if "sampler" in name else lambda value: value
        assert describe(getattr(ours, name)) == describe(getattr(theirs, name))
    with pytest.raises(ValueError, match="should not be set"):
        ours.batch_size = 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True, "sampler": [0]}, "mutually exclusive"),
        ({"prefetch_factor": 2}, "prefetch_factor"),
        ({"batch_size": 0}, "batch_size"),
        ({"num_workers": -1}, "num_workers"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_what_torch_refuses_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        data.DataLoader(Numbers(3), **options)
    with pytest.raises(xd.XlaDataError, match=message) as caught:
        xd.DataLoader(Numbers(3), **options)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"device": "cpu", "seed": 0}])
def test_two_iterators_are_independent(options):
    loader = xd.DataLoader(Numbers(5), **options)
    pairs = [(a.item(), b.item()) for a, b in zip(loader, loader, strict=True)]
    assert pairs == [(i, i) for i in range(5)]
    assert loader.state_dict()["epoch"] == 2


def test_a_loader_pickles_with_its_position():
    loader = xd.DataLoader(Numbers(8), 2, shuffle=True, seed=0, device="cpu")
    batches = iter(loader)
    next(batches)
    assert plain(list(pickle.loads(pickle.dumps(loader)))) == plain(list(batches))


def test_the_class_takes_a_type_argument():
    class Typed(xd.DataLoader[torch.Tensor]):
        pass

    assert plain(list(Typed([1, 2], 2))) == plain([torch.tensor([1, 2])])


class Labelled(xd.DataLoader):
    def __init__(self, dataset, label, **options):
        self.device = "elsewhere"
        super().__init__(dataset, **options)
        self.label, self.seed, self.steps = label, "own", "own"


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("options", [{}, {"seed": 0, "shuffle": True}])
def test_a_copy_keeps_attributes_and_has_a_position_of_its_own(clone, options):
    loader = Labelled(Numbers(8), "train", batch_size=2, **options)
    loader.timeout = 9
    first = list(loader)
    twin = clone(loader)
    assert (type(twin), twin.label, twin.device, twin.timeout) == (
        Labelled,
        "train",
        "elsewhere",
        9,
    )
    second = list(twin)
    if options:
        twin.sampler.set_epoch(0)
        assert plain(list(twin)) == plain(first) != plain(second)
    assert plain(list(loader)) == plain(second)


class Repeat:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from iter(self.sampler)


def repeating(kind):
    """As YOLO's InfiniteDataLoader and timm's MultiEpochsDataLoader."""

    class Repeating(kind):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self._DataLoader__initialized = False
            self.batch_sampler = Repeat(self.batch_sampler)
            self._DataLoader__initialized = True
            self.iterator = self._get_iterator()

        def __len__(self):
            return len(self.batch_sampler.sampler)

        def __iter__(self):
            for _ in range(len(self)):
                yield next(self.iterator)

    return Repeating


@pytest.mark.parametrize("workers", [0, 2])
def test_a_subclass_may_repeat_its_sampler_for_ever(workers):
    def build():
        return {"dataset": Noisy(7), "batch_size": 3, "shuffle": True, "num_workers": workers}

    assert story(repeating(xd.DataLoader), build) == story(repeating(data.DataLoader), build)


def test_a_repeated_sampler_of_ours_goes_through_the_epochs():
    options = {"global_batch_size": 4, "shuffle": True, "rank": 1, "world_size": 2}
    loaders = [kind(Ours(12), **options) for kind in (xd.DataLoader, repeating(xd.DataLoader))]
    usual, repeated = (plain([list(loader) for _ in range(3)]) for loader in loaders)
    assert repeated == usual
    loaders[1].iterator = loaders[1]._get_iterator()  # YOLO's reset()
    assert plain(list(loaders[1])) == plain(list(loaders[0]))


@pytest.mark.parametrize("make", [Numbers, Ours])
@pytest.mark.parametrize("whole", [False, True])
def test_a_replaced_sampler_decides_the_samples(make, whole):
    seen = []
    for rank in range(2):
        loader = xd.DataLoader(make(12), 3, shuffle=True, collate_fn=list, executor="thread")
        list(loader)
        sampler = data.DistributedSampler(range(12), 2, rank)
        if whole:
            object.__setattr__(loader, "batch_sampler", data.BatchSampler(sampler, 3, False))
        else:
            loader.batch_sampler.sampler = sampler
        assert len(loader) == 2
        seen += [row["index"] if make is Ours else row for batch in loader for row in batch]
    assert sorted(seen) == list(range(12))


class Unsharded(data.IterableDataset):
    def __iter__(self):
        return iter(range(6))

    def __len__(self):
        return 6


def test_an_iterable_that_exceeds_its_length_causes_a_warning(recwarn):
    for workers, warnings in ((1, 0), (2, 1)):
        loader = xd.DataLoader(Unsharded(), num_workers=workers)
        assert (len(loader), len(list(loader))) == (6, 6 * workers)
        assert sum("was reported to be 6" in str(each.message) for each in recwarn) == warnings


def test_a_borrowed_sampler_shuffles_anew_in_each_epoch():
    owner = xd.DataLoader(range(20), 20, shuffle=True, seed=0)
    borrower = torch.utils.data.DataLoader(range(20), batch_sampler=owner.batch_sampler)
    first, second = ([batch.tolist() for batch in borrower] for _ in range(2))
    assert first != second
    assert [[batch.tolist() for batch in owner] for _ in range(2)] == [first, second]
