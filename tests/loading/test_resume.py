import itertools
import json
import random
from datetime import timedelta

import pytest
import torch
from torch.utils import data

import xla_data as xd
from tests.frozen import loader_states
from tests.loading.samples import (
    Bookmarked,
    Counting,
    LazySampler,
    Noisy,
    Numbers,
    Ours,
    plain,
    roll,
    seed_everything,
    through_json,
)


def record(loader, epochs=1):
    """Each (state, what the rest of its pass gave), taken at every step and between passes."""
    records = []
    for _ in range(epochs):
        batches = iter(loader)
        states, seen = [loader.state_dict()], []
        for batch in batches:
            seen.append(plain(batch))
            states.append(loader.state_dict())
        records += [(through_json(state), seen[step:]) for step, state in enumerate(states)]
    return records


def resumed(build, state, seed=99):
    seed_everything(seed)
    loader = build()
    loader.load_state_dict(state)
    return loader


def assert_resumes_at_every_step(build, epochs=2, every=1):
    seed_everything(0)
    records = record(build(), epochs)
    assert len(records) > 3 * epochs
    for state, rest in records[::every]:
        loader = resumed(build, state)
        assert through_json(loader.state_dict()) == state
        assert [plain(batch) for batch in loader] == rest


class Cursor:
    """A sampler in the manner of torchdata's, which stays at its end until it is opened again."""

    def __init__(self, length):
        self.length, self.given, self.skip = length, 0, 0

    def __iter__(self):
        self.given, self.skip = self.skip, 0
        for index in range(self.given, self.length):
            self.given += 1
            yield self.length - 1 - index

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.skip = state["given"]


class EagerBatches:
    def __iter__(self):
        return iter(random.sample([[i, i + 1] for i in range(0, 10, 2)], 5))


BUILDS = {
    "ours": lambda: xd.DataLoader(Ours(14), 4, shuffle=True),
    "ours on a device": lambda: xd.DataLoader(Ours(14), 4, shuffle=True, device="cpu"),
    "ours padded": lambda: xd.DataLoader(Ours(14), 4, shuffle=True, pad_last=True),
    "ours by a sampler": lambda: xd.DataLoader(Ours(14), 4, sampler=data.RandomSampler(range(14))),
    "seeded": lambda: xd.DataLoader(Noisy(14), 4, shuffle=True, seed=1),
    "seeded sampler": lambda: xd.DataLoader(Noisy(14), 4, sampler=range(14), seed=1),
    "shuffle": lambda: xd.DataLoader(Numbers(14), 4, shuffle=True),
    "shuffle padded": lambda: xd.DataLoader(Numbers(14), 4, shuffle=True, pad_last=True),
    "shuffle on a device": lambda: xd.DataLoader(Numbers(14), 2, shuffle=True, device="cpu"),
    "unbatched": lambda: xd.DataLoader(Numbers(5), None, shuffle=True),
    "generator": lambda: xd.DataLoader(
        Numbers(14), 4, shuffle=True, generator=torch.Generator().manual_seed(random.randrange(99))
    ),
    "stateful sampler": lambda: xd.DataLoader(
        Numbers(14), 4, sampler=Cursor(14), executor="thread"
    ),
    "iterable": lambda: xd.DataLoader(Counting(14), 4),
    "stateful iterable": lambda: xd.DataLoader(Bookmarked(14), 4, device="cpu"),
}


@pytest.mark.parametrize("name", BUILDS)
def test_resume_continues_with_the_next_batch(name):
    assert_resumes_at_every_step(BUILDS[name])


@pytest.mark.parametrize(
    "build",
    [
        lambda: xd.DataLoader(Noisy(14), 4, shuffle=True, seed=1, num_workers=2),
        lambda: xd.DataLoader(Numbers(14), 4, shuffle=True, num_workers=2),
        lambda: xd.DataLoader(Numbers(10), batch_sampler=EagerBatches(), num_workers=1),
        lambda: xd.DataLoader(Counting(19), 3, num_workers=2),
        lambda: xd.DataLoader(Bookmarked(19), 3, num_workers=2),
    ],
)
def test_resume_continues_with_workers(build):
    assert_resumes_at_every_step(build, epochs=1)


@pytest.mark.parametrize(
    "name", ["ours", "seeded", "shuffle", "generator", "stateful sampler", "iterable"]
)
@pytest.mark.parametrize("stop", [2, 4, None])
def test_the_epochs_after_a_resumed_one_are_the_same_too(name, stop):
    seed_everything(0)
    loader = BUILDS[name]()
    batches = iter(loader)
    list(itertools.islice(batches, stop))
    state = through_json(loader.state_dict())
    expected = ([] if stop is None else [list(batches)]) + [list(loader), list(loader)]
    twin = resumed(BUILDS[name], state)
    assert plain([list(twin) for _ in expected]) == plain(expected)


@pytest.mark.parametrize("name", ["ours on a device", "seeded", "generator", "stateful iterable"])
@pytest.mark.parametrize("stop", [3, 4, 5, 8])
def test_a_state_from_around_an_epochs_end_suits_both_kinds_of_loop(name, stop):
    def forever(loader):
        while True:
            yield from map(plain, loader)

    def by_epoch(loader, set_epoch):
        for epoch in range(state["epoch"], 3):
            if set_epoch:
                loader.set_epoch(epoch)
            yield from map(plain, loader)

    seed_everything(0)
    loader = BUILDS[name]()
    batches = forever(loader)
    list(itertools.islice(batches, stop))
    state = through_json(loader.state_dict())
    rest = list(itertools.islice(batches, 12 - stop))
    assert list(itertools.islice(forever(resumed(BUILDS[name], state)), 12 - stop)) == rest
    for set_epoch in (False, True):
        assert list(by_epoch(resumed(BUILDS[name], state), set_epoch)) == rest


@pytest.mark.parametrize("options", [{"executor": "thread"}, {"timeout": 60}])
def test_random_numbers_that_a_seed_cannot_reach_on_threads_cause_a_warning(options, recwarn):
    list(xd.DataLoader(Numbers(4), seed=0, **options))
    assert not recwarn
    with pytest.warns(UserWarning, match="Noisy draws .* torch and numpy and python.*'process'"):
        list(xd.DataLoader(Noisy(4), seed=0, **options))


@pytest.mark.parametrize("make", [Ours, Noisy, Counting])
def test_a_state_moves_to_another_world_size(make, monkeypatch):
    monkeypatch.setattr("xla_data._torch_compat.rank_agreement._ARRIVAL", timedelta())

    def build(rank, world_size):
        options = {"shuffle": make is not Counting, "drop_last": True, "seed": 4}
        place = {"rank": rank, "world_size": world_size}
        return xd.DataLoader(make(40), global_batch_size=12, collate_fn=list, **place, **options)

    whole = [plain(batch) for batch in build(0, 1)]
    for state, _ in record(build(1, 2)):
        loaders = [resumed(lambda rank=rank: build(rank, 3), state) for rank in range(3)]
        found = [plain([*a, *b, *c]) for a, b, c in zip(*loaders, strict=True)]
        assert found == whole[state["step"] :]


@pytest.mark.parametrize("name", ["ours", "shuffle", "stateful sampler", "stateful iterable"])
def test_skipped_samples_are_not_read(name):
    state, _ = record(BUILDS[name]())[2]
    loader = resumed(BUILDS[name], state)
    list(loader)
    assert len(loader.dataset.read) == 14 - 8


def test_resuming_leaves_the_global_generators_alone():
    state, _ = record(BUILDS["shuffle"]())[2]
    list(resumed(BUILDS["shuffle"], state, seed=7))
    after = roll()
    seed_everything(7)
    assert after == roll()


def test_a_loaded_state_survives_its_own_set_epoch_and_an_unused_iterator():
    state, rest = record(BUILDS["ours"](), epochs=2)[7]
    loader = resumed(BUILDS["ours"], state)
    iter(loader)
    loader.set_epoch(1)
    assert [plain(batch) for batch in loader] == rest
    loader.load_state_dict(state)
    loader.set_epoch(2)
    assert len(list(loader)) == len(loader)


def test_one_ranks_state_resumes_every_rank_of_a_distributed_sampler():
    def build(rank, replicas=2):
        sampler = data.DistributedSampler(range(16), replicas, rank)
        return xd.DataLoader(Numbers(16), 2, sampler=sampler)

    loaders = [build(0), build(1)]
    for loader in loaders:
        loader.sampler.set_epoch(3)
    state, _ = record(loaders[0])[1]
    assert plain(list(resumed(lambda: build(1), state))) == plain(list(loaders[1])[1:])
    moved_on = resumed(lambda: build(1), state)
    moved_on.sampler.set_epoch(4)
    assert len(list(moved_on)) == 4
    with pytest.raises(xd.XlaDataError, match="num_replicas was 2 and is now 4"):
        build(0, 4).load_state_dict(state)


def test_a_sampler_that_cannot_repeat_itself_is_refused():
    def build():
        return xd.DataLoader(Numbers(50), 5, sampler=LazySampler(50))

    loader = build()
    for _ in itertools.islice(loader, 3):
        roll()
    with pytest.raises(xd.XlaDataError, match="LazySampler does not repeat"):
        list(resumed(build, loader.state_dict()))


def test_replaying_an_iterable_that_uses_the_global_generators_is_exact():
    class Drifting(data.IterableDataset):
        def __iter__(self):
            return iter(random.sample(range(9), 9))

    loader = xd.DataLoader(Drifting())
    batches = iter(loader)
    next(batches)
    assert list(resumed(lambda: xd.DataLoader(Drifting()), loader.state_dict())) == list(batches)
    assert_resumes_at_every_step(lambda: xd.DataLoader(Drifting(), 2, seed=0))


def test_a_batch_that_failed_is_not_counted():
    loader = xd.DataLoader(Numbers(9, lambda i: 1 / (i - 4)), 2, seed=0, executor="thread")
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert loader.state_dict()["step"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": Ours(15)}, "length was 14 and is now 15"),
        ({"dataset": Ours(14, name="other")}, "name was 'ours' and is now 'other'"),
        ({"batch_size": 2}, "batch_size was 4 and is now 2"),
        ({"shuffle": False}, "shuffle was True and is now False"),
        ({"drop_last": True}, "drop_last was False and is now True"),
        ({"seed": 2}, "seed was 1 and is now 2"),
        ({"dataset": Counting(14), "shuffle": False}, "kind was 'plan' and is now 'iterable'"),
    ],
)
def test_a_state_from_other_data_or_settings_is_refused(change, message):
    options = {"dataset": Ours(14), "batch_size": 4, "shuffle": True, "seed": 1}
    state, _ = record(xd.DataLoader(**options))[2]
    other = xd.DataLoader(**options | change)
    before = other.state_dict()
    with pytest.raises(xd.XlaDataError, match=message):
        other.load_state_dict(state)
    assert other.state_dict() == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: {**state, "version": 3}, "version 3.*Upgrade"),
        (lambda state: {**state, "step": -1}, "damaged"),
        (lambda state: {**state, "step": 5}, "step 5 of 4"),
        (lambda state: {"version": 1}, "damaged"),
        (lambda state: {"data": state}, "not the state"),
        (lambda state: None, "not the state"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(edit, message):
    loader = BUILDS["ours"]()
    with pytest.raises(xd.XlaDataError, match=message):
        loader.load_state_dict(edit(loader.state_dict()))


@pytest.mark.parametrize(("options", "most"), [({}, 5000), ({"seed": 0}, 500)])
def test_a_state_is_small(options, most):
    loader = xd.DataLoader(Numbers(10**6), 4, shuffle=True, **options)
    next(iter(loader))
    assert len(json.dumps(loader.state_dict())) < most


def seeded_generator():
    return torch.Generator().manual_seed(random.randrange(99))


class Shuffled:
    def __iter__(self):
        return iter(random.sample(range(14), 14))

    def __len__(self):
        return 14


def stateful_distributed():
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return {"sampler": StatefulDistributedSampler(range(14), 2, 1)}


def stateful_random():
    from torchdata.stateful_dataloader.sampler import RandomSampler

    return {"sampler": RandomSampler(range(14), generator=seeded_generator())}


SAMPLERS = {
    "shuffle": lambda: {"shuffle": True},
    "Python's generator": lambda: {"sampler": Shuffled()},
    "generator": lambda: {"shuffle": True, "generator": seeded_generator()},
    "own generator": lambda: {
        "sampler": data.RandomSampler(range(14), generator=seeded_generator())
    },
    "weighted": lambda: {
        "sampler": data.WeightedRandomSampler([1] * 14, 8, generator=seeded_generator())
    },
    "distributed": lambda: {"sampler": data.DistributedSampler(range(14), 2, 1)},
    "torchdata's distributed": stateful_distributed,
    "torchdata's random": stateful_random,
    "cursor": lambda: {"sampler": Cursor(14)},
}


def assert_resumes_at_the_end_of_an_epoch(build):
    def passes(loader, epochs):
        return [loader.set_epoch(epoch) or [plain(batch) for batch in loader] for epoch in epochs]

    seed_everything(0)
    loader = build()
    for _ in loader:
        inside = through_json(loader.state_dict())
    after = through_json(loader.state_dict())
    expected = passes(loader, [1, 2])
    assert all(expected)
    assert passes(resumed(build, after), [1, 2]) == expected
    assert passes(resumed(build, inside), [0, 1, 2]) == [[], *expected]
    assert passes(resumed(build, inside), [1, 2]) == expected


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize(
    "options",
    [{}, {"drop_last": True, "num_workers": 1}, {"num_workers": 1, "persistent_workers": True}],
)
def test_resume_is_exact_at_an_epochs_end(name, options):
    assert_resumes_at_the_end_of_an_epoch(
        lambda: xd.DataLoader(Numbers(14), 4, **SAMPLERS[name](), **options)
    )


@pytest.mark.parametrize(("name", "persistent"), [("distributed", False), ("generator", True)])
def test_workers_random_numbers_are_exact_after_an_epochs_end(name, persistent):
    options = {"num_workers": 2, "persistent_workers": persistent}
    assert_resumes_at_the_end_of_an_epoch(
        lambda: xd.DataLoader(Noisy(14), 3, **SAMPLERS[name](), **options)
    )


@pytest.mark.parametrize("reseeds", [False, True])
def test_a_loop_that_restores_or_seeds_the_global_generator_stays_in_charge_of_it(reseeds):
    def passes(loader, epochs):
        for epoch in epochs:
            if reseeds:
                torch.manual_seed(epoch)
            yield [(batch.tolist(), torch.rand(()).item()) for batch in loader]

    loader = BUILDS["shuffle"]()
    list(passes(loader, [0]))
    state, generator = loader.state_dict(), torch.get_rng_state()
    expected = list(passes(loader, [1, 2]))
    twin = resumed(BUILDS["shuffle"], state)
    if not reseeds:
        torch.set_rng_state(generator)
    assert list(passes(twin, [1, 2])) == expected


class Curriculum(Numbers):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return index, self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda dataset: dataset, {}),
        (lambda dataset: data.Subset(dataset, range(6)), {"device": "cpu", "seed": 0}),
        (xd.as_dataset, {"executor": "thread"}),
        (lambda dataset: dataset, {"num_workers": 2}),
        (lambda dataset: dataset, {"num_workers": 2, "persistent_workers": True}),
    ],
)
def test_a_map_style_datasets_own_state_counts(wrap, options):
    def build():
        return xd.DataLoader(wrap(Curriculum(6)), 2, **options)

    assert_resumes_at_every_step(build, every=3 if "num_workers" in options else 1)
    assert_resumes_at_the_end_of_an_epoch(build)


@pytest.mark.parametrize("options", [{}, {"seed": 0}])
@pytest.mark.parametrize(
    "make",
    [
        list,
        lambda order: data.TensorDataset(torch.tensor(order)),
        lambda order: data.Subset(Numbers(50), order),
        lambda order: data.Subset(xd.as_dataset(range(50)), order),
        lambda order: xd.as_dataset(order).map(abs),
    ],
)
def test_a_state_resumes_on_a_copy_of_the_data_and_not_on_other_data(make, options):
    def build(order):
        return xd.DataLoader(make(order), 5, shuffle=True, num_workers=0, **options)

    state, rest = record(build([*range(50)]))[4]
    assert [plain(batch) for batch in resumed(lambda: build([*range(50)]), state)] == rest
    with pytest.raises(xd.XlaDataError, match="belongs to other data"):
        build([*range(50)][::-1]).load_state_dict(state)
    del state["content"]
    build([*range(50)][::-1]).load_state_dict(state)


class Scored(data.Dataset):
    def __init__(self, labels):
        self.labels, self.losses = labels, torch.zeros(len(labels))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.labels[index]


def test_what_the_loop_notes_on_a_dataset_is_not_its_data():
    trained = Scored([0, 1, 2])
    trained.losses[1] = 0.5
    state = xd.DataLoader(trained).state_dict()
    xd.DataLoader(Scored([0, 1, 2])).load_state_dict(state)
    with pytest.raises(xd.XlaDataError, match="belongs to other data"):
        xd.DataLoader(Scored([0, 2, 1])).load_state_dict(state)


def labelled_records(labels, folder):
    with xd.TFRecordWriter(folder / "labels") as writer:
        for label in labels:
            writer.write({"y": label})
    return xd.TFRecordDataset(folder / "labels", {"y": xd.Int64()}).select(slice(10, None))


@pytest.mark.parametrize("make", [labelled_records, lambda labels, _: [{"y": y} for y in labels]])
def test_one_relabelled_row_is_other_data(make, tmp_path):
    labels = [0] * 3000
    state = xd.DataLoader(make(labels, tmp_path), 5, seed=0).state_dict()
    xd.DataLoader(make(labels, tmp_path), 5, seed=0).load_state_dict(state)
    labels[777] = 1
    with pytest.raises(xd.XlaDataError, match="belongs to other data"):
        xd.DataLoader(make(labels, tmp_path), 5, seed=0).load_state_dict(state)


def join_job(monkeypatch, rank, world_size=2):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "RANK": rank, "WORLD_SIZE": world_size}.items():
        monkeypatch.setenv(name, str(value))


def test_a_list_of_all_ranks_states_resumes_a_plan_on_any_world_size():
    def build(rank=0, world_size=1):
        place = {"rank": rank, "world_size": world_size}
        return xd.DataLoader(Ours(24), global_batch_size=6, shuffle=True, **place)

    ranks = [record(build(rank, 2)) for rank in range(2)]
    loader = resumed(build, [ranks[0][2][0], ranks[1][2][0]])
    assert [plain(batch) for batch in loader] == record(build())[2][1]
    with pytest.raises(xd.XlaDataError, match="not saved together"):
        build().load_state_dict([ranks[0][2][0], ranks[1][3][0]])


def test_ranks_that_were_seeded_apart_each_need_their_own_state(monkeypatch):
    def build(rank):
        join_job(monkeypatch, rank)
        generator = torch.Generator().manual_seed(rank)
        return xd.DataLoader(Numbers(12), 3, shuffle=True, generator=generator)

    states, rests = zip(*(record(build(rank))[2] for rank in range(2)), strict=True)
    assert [plain(batch) for batch in resumed(lambda: build(1), states)] == rests[1]
    with pytest.raises(xd.XlaDataError, match=r"state of rank 0.*list of all ranks"):
        build(1).load_state_dict(states[0])


def test_a_loader_built_and_restored_before_the_job_starts_finds_its_rank(monkeypatch):
    def build(**place):
        return xd.DataLoader(Ours(24), global_batch_size=6, shuffle=True, **place)

    state, rest = record(build(rank=1, world_size=2))[2]
    loader = resumed(build, state)
    assert len(loader) == 4
    join_job(monkeypatch, 1)
    assert [plain(batch) for batch in loader] == rest
    assert loader.batch_size == loader.batch_sampler.batch_size == 3


@pytest.mark.parametrize(
    ("version", "name"), [(v, name) for v, names in loader_states.LOADERS.items() for name in names]
)
def test_a_frozen_state_resumes_exactly(version, name):
    frozen = json.loads(loader_states.FILE.read_text())[name]
    assert frozen["state"]["version"] == version
    build = loader_states.LOADERS[version][name]
    loader = resumed(build, resumed(build, frozen["state"]).state_dict())
    assert [loader_states.ids(loader) for _ in range(2)] == frozen["passes"]
