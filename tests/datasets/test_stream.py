import gzip
import json
import os
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xla_data as xd
from tests.support import gcs
from tests.support.framed import flipped, framed, numbered
from tests.support.fresh import run_python
from xla_data._formats.tfrecord.stream.shares import Part, share_of
from xla_data._ops.rng import RngKey
from xla_data._ops.streams.groups import StreamRequest
from xla_data._storage.store import Storage

FEATURES = {"x": xd.Int64()}
COUNTS = [13, 0, 30, 7, 1, 22]
ALL = list(range(sum(COUNTS)))


def write(folder, counts, compress=lambda number: number % 2):
    first = 0
    for number, count in enumerate(counts):
        data = framed(map(numbered, range(first, first + count)))
        (folder / f"part-{number:02}").write_bytes(
            gzip.compress(data, mtime=0) if compress(number) else data
        )
        first += count
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("shards"), COUNTS)


def values(samples):
    return [int(sample["x"]) for sample in samples]


def groups(stream, batch_size=4, epoch=0, **request):
    return list(stream._groups(StreamRequest(RngKey(0, epoch), batch_size, **request)))


def rows(group):
    return group.batch()["x"][: group.size].tolist()


def flat(batches):
    return [value for batch in batches for value in batch]


def stream_threads():
    return [thread for thread in threading.enumerate() if thread.name == "xla_data-io"]


@given(st.integers(0, 9), st.integers(1, 7), st.integers(1, 5))
def test_shares_are_equal_and_cover_each_record_once(files, ranks, workers):
    records = np.arange(ranks * workers * 2)
    seen = np.zeros((files, len(records)), int)
    for rank in range(ranks):
        share = share_of([Part(file) for file in range(files)], rank, ranks)
        assert sum(part.owns(records).sum() for part in share) * ranks == seen.size
        assert sum(bool(part.strides) for part in share) <= 2
        for worker in range(workers):
            for part in share_of(share, worker, workers):
                seen[part.file] += part.owns(records)
    assert (seen == 1).all()


def test_without_a_shuffle_records_come_in_order_without_disk(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("XLA_DATA_CACHE", str(tmp_path))
    stream = pickle.loads(pickle.dumps(xd.TFRecordStream(folder, FEATURES)))
    assert values(stream) == ALL
    assert flat(batch["x"].tolist() for batch in xd.DataLoader(stream, batch_size=8)) == ALL
    assert os.listdir(tmp_path) == []
    assert len(os.listdir(folder)) == len(COUNTS)


def test_interleaved_batches_draw_evenly_from_the_open_files(tmp_path):
    stream = xd.TFRecordStream(write(tmp_path, [4, 4, 2]), FEATURES, interleave=2)
    assert list(map(rows, groups(stream))) == [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9]]


def test_the_shuffle_follows_seed_and_epoch(folder):
    def order(seed, epoch):
        stream = xd.TFRecordStream(folder, FEATURES, shuffle=True, seed=seed)
        stream.set_epoch(epoch)
        return values(stream)

    assert order(1, 0) == order(1, 0)
    assert sorted(order(1, 0)) == ALL
    assert len({tuple(order(seed, epoch)) for seed in (1, 2) for epoch in (0, 1)}) == 4
    assert np.mean(np.diff(order(1, 0)) == 1) < 0.2


def test_the_shuffle_buffer_bounds_how_far_a_record_moves(tmp_path):
    stream = xd.TFRecordStream(write(tmp_path, [120]), FEATURES, shuffle_buffer=20)
    order = np.array(flat(map(rows, groups(stream, shuffle=True))))
    assert 10 <= np.abs(order - np.arange(120)).max() < 20


def test_the_default_buffer_is_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("xla_data._formats.tfrecord.stream.windows._DEFAULT_BYTES", 30 * 12)
    stream = xd.TFRecordStream(write(tmp_path, [24]), FEATURES)
    order = flat(map(rows, groups(stream, shuffle=True)))
    assert sorted(order[:12]) == list(range(12)) != order[:12]


@pytest.mark.parametrize("counts", [[41], [20, 21], COUNTS])
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_record_comes_once_over_ranks_and_torch_workers(tmp_path, counts, shuffle):
    write(tmp_path, counts)
    seen = []
    for rank, workers in enumerate([2, 0, 3]):
        stream = xd.TFRecordStream(tmp_path, FEATURES, shuffle=shuffle, rank=rank, world_size=3)
        loader = torch.utils.data.DataLoader(stream, batch_size=5, num_workers=workers)
        seen += flat(batch["x"].tolist() for batch in loader)
    assert sorted(seen) == list(range(sum(counts)))


@pytest.mark.parametrize("world", [2, 5, 16])
@pytest.mark.parametrize("split", ["files", "records"])
def test_each_record_comes_once_over_the_ranks_of_our_loader(folder, world, split):
    stream = xd.TFRecordStream(folder, FEATURES, split=split, shuffle_buffer=10)
    seen, steps = [], set()
    for rank in range(world):
        options = {"rank": rank, "world_size": world, "shuffle": True, "seed": 3, "pad_last": True}
        batches = list(xd.DataLoader(stream, global_batch_size=2 * world, **options))
        assert all(batch["x"].shape == (2,) for batch, _ in batches)
        seen += flat(batch["x"][mask].tolist() for batch, mask in batches)
        steps.add(len(batches))
    assert sorted(seen) == ALL
    assert split == "files" or steps == {-(-len(ALL) // (2 * world))}


def test_split_by_records_gives_the_same_global_batches_and_state_at_any_world_size(folder):
    stream = xd.TFRecordStream(folder, FEATURES, split="records", shuffle_buffer=16)
    options = {"shuffle": True, "drop_last": True}
    whole = groups(stream, 8, **options)
    parts = [
        groups(stream, 2, rank=rank, world_size=4, state=whole[2].state, **options)
        for rank in range(4)
    ]
    assert [flat(map(rows, step)) for step in zip(*parts, strict=True)] == list(
        map(rows, whole[3:])
    )


@pytest.mark.parametrize("shuffle", [False, True])
def test_steps_per_epoch_repeats_a_short_share_only_after_all_of_it(folder, shuffle):
    natural = xd.TFRecordStream(folder, FEATURES, split="files", shuffle_buffer=8)
    fixed = xd.TFRecordStream(folder, FEATURES, steps_per_epoch=9, shuffle_buffer=8)
    for rank in range(3):
        options = {"rank": rank, "world_size": 3, "shuffle": shuffle}
        share = flat(map(rows, groups(natural, **options)))
        batches = list(map(rows, groups(fixed, **options)))
        assert [len(batch) for batch in batches] == [4] * 9
        assert flat(batches)[: len(share)] == share[:36]
        assert set(flat(batches)) <= set(share)


def test_steps_per_epoch_with_pad_last_masks_rather_than_repeats(tmp_path):
    stream = xd.TFRecordStream(write(tmp_path, [7, 0, 1, 2]), FEATURES, steps_per_epoch=4)
    seen = []
    for rank in range(4):
        loader = xd.DataLoader(stream, global_batch_size=8, rank=rank, world_size=4, pad_last=True)
        batches = list(loader)
        assert [batch["x"].shape for batch, _ in batches] == [(2,)] * 4
        seen += flat(batch["x"][mask].tolist() for batch, mask in batches)
    assert sorted(seen) == list(range(10))
    with pytest.warns(UserWarning, match="records left after steps_per_epoch=4"):
        groups(stream, 2, pad_last=True)
    with pytest.raises(xd.XlaDataError, match="share of the stream has no records"):
        groups(stream, rank=1, world_size=4)


def sharded(stream, rank, world_size=4, **options):
    options = {"shuffle": True, "seed": 3, "rank": rank, "world_size": world_size, **options}
    return xd.DataLoader(stream, global_batch_size=8, **options)


def test_ranks_take_equal_steps_by_default(folder):
    stream = xd.TFRecordStream(folder, FEATURES)
    ranks = [[b["x"].tolist() for b in sharded(stream, rank, drop_last=True)] for rank in range(4)]
    assert [len(batches) for batches in ranks] == [len(ALL) // 8] * 4
    assert len(set(flat(flat(ranks)))) == len(ALL) // 8 * 8


def test_a_default_stream_resumes_on_another_world_size(folder):
    stream = xd.TFRecordStream(folder, FEATURES)
    one = sharded(stream, 0, 1, drop_last=True)
    batches = iter(one)
    next(batches)
    ranks = [sharded(stream, rank, 2, drop_last=True) for rank in range(2)]
    for loader in ranks:
        loader.load_state_dict(one.state_dict())
    steps = [flat(batch["x"].tolist() for batch in step) for step in zip(*ranks, strict=True)]
    assert steps == [batch["x"].tolist() for batch in batches]


def test_ranks_that_could_fall_out_of_step_are_refused(folder):
    with pytest.raises(xd.XlaDataError, match="drop_last=True or pad_last=True"):
        next(iter(sharded(xd.TFRecordStream(folder), 0)))
    with pytest.raises(xd.XlaDataError, match=r"only under xla_data\.DataLoader"):
        iter(xd.TFRecordStream(folder, rank=0, world_size=2, steps_per_epoch=3))


def test_steps_per_epoch_gives_the_loader_a_length(folder):
    loader = sharded(xd.TFRecordStream(folder, FEATURES, steps_per_epoch=5).map(dict), 1)
    assert len(loader) == len(list(loader)) == 5


def test_a_state_is_refused_on_other_records_but_not_on_a_copy(tmp_path):
    def loader(name, numbers):
        (tmp_path / name).mkdir()
        (tmp_path / name / "f").write_bytes(framed(map(numbered, numbers)))
        return xd.DataLoader(xd.TFRecordStream(tmp_path / name, FEATURES), 2)

    state = loader("first", range(8)).state_dict()
    loader("copy", range(8)).load_state_dict(state)
    with pytest.raises(xd.XlaDataError, match="other data"):
        loader("other", range(7, -1, -1)).load_state_dict(state)


def noisy(folder, **options):
    stream = xd.TFRecordStream(folder, FEATURES, shuffle=True, **options)
    return stream.map(lambda sample, rng: (sample["x"], rng.random()), random=True)


def pairs(loader):
    return [(int(x), float(noise)) for batch in loader for x, noise in zip(*batch, strict=True)]


def assert_renewed(first, second):
    assert sorted(x for x, _ in first) == sorted(x for x, _ in second) == ALL
    assert [x for x, _ in first] != [x for x, _ in second]
    assert not set(first) & set(second)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_torchs_loader_gets_a_new_shuffle_and_new_numbers_in_each_epoch(folder, seed, workers):
    loader = torch.utils.data.DataLoader(noisy(folder, seed=seed), 8, **workers)
    assert_renewed(pairs(loader), pairs(loader))


def test_ranks_that_are_seeded_apart_still_divide_the_records(folder):
    loaders = [
        torch.utils.data.DataLoader(noisy(folder, rank=rank, world_size=2), 8) for rank in range(2)
    ]
    assert_renewed(flat(map(pairs, loaders)), flat(map(pairs, loaders)))


def test_set_epoch_reaches_persistent_workers(folder):
    stream = noisy(folder)
    loader = torch.utils.data.DataLoader(stream, 8, num_workers=2, persistent_workers=True)
    epochs = []
    for epoch in (0, 1, 0):
        stream.set_epoch(epoch)
        epochs.append(pairs(loader))
    assert_renewed(epochs[0], epochs[1])
    assert epochs[0] == epochs[2]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_misspelt_feature_is_an_error(folder, executor):
    stream = xd.TFRecordStream(folder, {"xx": xd.Int64((None,))})
    with pytest.raises(xd.XlaDataError, match=r"'xx' is missing.*'x'"):
        list(xd.DataLoader(stream, 4, executor=executor))


@pytest.mark.parametrize("remote", [False, True])
def test_a_file_overwritten_mid_run_delivers_no_new_record(tmp_path, remote):
    with gcs.server() as server:

        def put(number, first):
            data = framed(map(numbered, range(first, first + 8)))
            if remote:
                server.put(f"part-{number}", data)
            else:
                (tmp_path / f"part-{number}").write_bytes(data)

        for number in range(8):
            put(number, 8 * number)
        samples = iter(xd.TFRecordStream("gs://bucket/part-*" if remote else tmp_path, FEATURES))
        seen = [next(samples)]
        put(7, 100)
        with pytest.raises(xd.XlaDataError, match="part-7"):
            seen.extend(samples)
    assert values(seen) == list(range(len(seen)))


@pytest.mark.parametrize(
    ("options", "request_"),
    [
        ({}, {}),
        ({"interleave": 3}, {"drop_last": True}),
        ({"shuffle_buffer": 10, "interleave": 2}, {"shuffle": True}),
        ({}, {"shuffle": True, "pad_last": True}),
        ({"split": "files", "shuffle_buffer": 6}, {"shuffle": True, "rank": 1, "world_size": 4}),
        ({"steps_per_epoch": 25, "shuffle_buffer": 12}, {"shuffle": True, "world_size": 2}),
        ({"steps_per_epoch": 14}, {"pad_last": True, "rank": 1, "world_size": 2}),
    ],
)
def test_resume_continues_with_the_next_batch_at_every_step(folder, options, request_):
    stream = xd.TFRecordStream(folder, FEATURES, **options)
    whole = groups(stream, **request_)
    assert len(whole) > 1
    for stop, group in enumerate(whole):
        rest = groups(stream, state=json.loads(json.dumps(group.state)), **request_)
        assert [(rows(g), g.state) for g in rest] == [(rows(g), g.state) for g in whole[stop + 1 :]]


def test_our_loader_resumes_a_stream_into_the_next_epoch(folder):
    def loader():
        stream = xd.TFRecordStream(folder, FEATURES, shuffle_buffer=16)
        return xd.DataLoader(stream, batch_size=8, shuffle=True, seed=5)

    def one_pass(source):
        return [batch["x"].tolist() for batch in source]

    reference, stopped, resumed = loader(), loader(), loader()
    epochs = [one_pass(reference), one_pass(reference)]
    batches = iter(stopped)
    head = [next(batches)["x"].tolist() for _ in range(3)]
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    stopped.close()
    assert [head + one_pass(resumed), one_pass(resumed)] == epochs
    assert epochs[0] != epochs[1]


@pytest.mark.filterwarnings("ignore:Rank 1 was given")
@pytest.mark.parametrize(("split", "world"), [("files", 2), ("records", 4)])
def test_our_loader_resumes_every_rank_from_the_state_of_one(folder, split, world):
    def loader(rank, world_size):
        stream = xd.TFRecordStream(folder, FEATURES, split=split, shuffle_buffer=16)
        options = {"shuffle": True, "seed": 1, "drop_last": True, "global_batch_size": 8}
        return xd.DataLoader(stream, rank=rank, world_size=world_size, **options)

    stopped, resumed = loader(0, 2), loader(1, world)
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    stopped.close()
    expected = [batch["x"].tolist() for batch in loader(1, world)]
    assert [batch["x"].tolist() for batch in resumed] == expected[1:] != []


@pytest.fixture
def opened(monkeypatch):
    """The (name, start) of each sequential read."""
    reads, chunks = [], Storage.chunks

    def spy(self, file, start=0, stop=None):
        reads.append((Path(file.url).name, start))
        return chunks(self, file, start, stop)

    monkeypatch.setattr(Storage, "chunks", spy)
    return reads


def test_resume_skips_finished_files_and_seeks_in_plain_ones(tmp_path, opened):
    stream = xd.TFRecordStream(write(tmp_path, [8] * 4, lambda _: False), FEATURES)
    whole = groups(stream)
    for stop, expected in [(3, ("part-02", 0)), (4, ("part-02", 120))]:
        opened.clear()
        groups(stream, state=whole[stop].state)
        assert sorted(opened) == [expected, ("part-03", 0)]


def test_shuffled_resume_skips_the_files_finished_before_its_buffer(tmp_path, opened):
    stream = xd.TFRecordStream(write(tmp_path, [8] * 12), FEATURES, shuffle_buffer=8, interleave=2)
    whole = groups(stream, shuffle=True)
    opened.clear()
    rest = flat(map(rows, groups(stream, shuffle=True, state=whole[12].state)))
    assert {name for name, _ in opened} == {f"part-{value // 8:02}" for value in rest}
    assert len(opened) == 6


def test_the_first_batch_needs_only_the_first_files(tmp_path, opened):
    batches = xd.TFRecordStream(write(tmp_path, [8] * 40))._groups(StreamRequest(RngKey(), 4))
    assert opened == []
    assert next(batches).batch()["x"].tolist() == [[0], [1], [2], [3]]
    batches.close()
    assert len(opened) <= 3


def test_another_ranks_state_still_resumes_exactly(folder):
    stream = xd.TFRecordStream(folder, FEATURES, steps_per_epoch=8)
    options = {"world_size": 2, "shuffle": True}
    state = groups(stream, rank=0, **options)[2].state
    with pytest.warns(UserWarning, match="state of rank 0"):
        rest = groups(stream, rank=1, state=state, **options)
    assert list(map(rows, rest)) == list(map(rows, groups(stream, rank=1, **options)[3:]))


def test_a_state_from_other_settings_or_a_newer_version_is_refused(folder):
    stream = xd.TFRecordStream(folder, FEATURES, split="files")
    state = groups(stream)[0].state
    with pytest.raises(xd.XlaDataError, match="world_size=1, but it is 2"):
        groups(stream, state=state, world_size=2)
    with pytest.raises(xd.XlaDataError, match="interleave=1, but it is 2"):
        groups(xd.TFRecordStream(folder, interleave=2), state=state)
    with pytest.raises(xd.XlaDataError, match="version 2"):
        groups(stream, state={**state, "version": 2})


@pytest.fixture
def damaged(tmp_path):
    ten = framed(map(numbered, range(10)))
    (tmp_path / "a").write_bytes(flipped(ten, 140, 182)[:-1])
    (tmp_path / "b").write_bytes(framed([numbered(10), b"\x0a\xff", numbered(11), numbered(12)]))
    return tmp_path


def test_damage_is_raised_after_the_batches_before_it(damaged):
    batches = iter(xd.DataLoader(xd.TFRecordStream(damaged, FEATURES), batch_size=2))
    assert [next(batches)["x"].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(xd.XlaDataError, match="a, record 4 at byte 120"):
        next(batches)


def test_damage_is_skipped_counted_and_announced_on_request(damaged):
    loader = xd.DataLoader(xd.TFRecordStream(damaged, FEATURES, on_damage="skip"), batch_size=4)
    with pytest.warns(UserWarning, match="Skipped") as caught:
        batches = [batch["x"].tolist() for batch in loader]
    assert batches == [[0, 1, 2, 3], [5, 7, 8, 10], [11, 12]]
    assert (len(caught), loader.stats()["counts"]["skipped_records"]) == (2, 4)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_damage_after_the_last_batch_is_counted(tmp_path):
    (tmp_path / "a").write_bytes(framed(map(numbered, range(4))))
    (tmp_path / "b").write_bytes(gzip.compress(framed([numbered(4)]))[:14])
    stream = xd.TFRecordStream(tmp_path, FEATURES, on_damage="skip")
    assert [group.skipped for group in groups(stream)] == [1]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_skipping_keeps_steps_equal_and_resume_exact(damaged):
    stream = xd.TFRecordStream(damaged, FEATURES, on_damage="skip", split="records")
    ranks = [groups(stream, 2, rank=rank, world_size=2, pad_last=True) for rank in range(2)]
    assert list(map(len, ranks)) == [3, 3]
    whole = groups(stream, 1)
    for stop, group in enumerate(whole):
        rest = groups(stream, 1, state=group.state)
        assert [(rows(g), g.skipped) for g in rest] == [
            (rows(g), g.skipped) for g in whole[stop + 1 :]
        ]


def test_skipping_hides_no_schema_mismatch(folder):
    with pytest.raises(xd.XlaDataError, match=r"part-00, record 0 at byte 0: .*'y'"):
        list(xd.TFRecordStream(folder, {"y": xd.Int64()}, on_damage="skip"))


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_random_maps_repeat_on_any_executor(folder, executor):
    def jitter(sample, rng):
        return {"x": sample["x"], "noise": rng.random()}

    def noise(**options):
        stream = xd.TFRecordStream(folder, FEATURES).map(jitter, random=True)
        loader = xd.DataLoader(stream, seed=1, **options)
        batches = list(loader)
        loader.close()
        return {int(x): float(n) for b in batches for x, n in zip(*b.values(), strict=True)}

    shuffled = noise(batch_size=8, shuffle=True, executor=executor, num_workers=2)
    assert shuffled == noise(batch_size=5, num_workers=0)
    assert len(set(shuffled.values())) == len(ALL)


def test_a_group_pickles_its_own_records_alone(tmp_path):
    (tmp_path / "f").write_bytes(framed(numbered(number, filler=1000) for number in range(500)))
    group = groups(xd.TFRecordStream(tmp_path, FEATURES), shuffle=True)[3]
    pickled = pickle.dumps(group)
    assert len(pickled) < 8000
    assert rows(pickle.loads(pickled)) == rows(group)
    assert pickle.loads(pickled)._origin(1) == f"{tmp_path}/f, record {rows(group)[1]}"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    for number in range(3):
        (folder / str(number)).write_bytes(gzip.compress(framed([numbered(1, 1 << 16)]) * 400, 1))
    return folder


@pytest.mark.parametrize("shuffle", [False, True])
def test_breaking_early_leaves_no_thread(large, shuffle):
    samples = iter(xd.TFRecordStream(large, FEATURES, shuffle=shuffle, shuffle_buffer=32))
    next(samples)
    started = stream_threads()
    assert started
    del samples
    for thread in started:
        thread.join(60)
    assert not any(thread.is_alive() for thread in started)


def test_a_program_can_exit_in_the_middle_of_a_stream(large):
    stream = f"xd.TFRecordStream({str(large)!r}, shuffle=True, shuffle_buffer=32)"
    result = run_python("-c", f"import xla_data as xd; samples = iter({stream}); next(samples)")
    assert "Exception" not in result.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"split": "rows"},
        {"on_damage": "ignore"},
        {"rank": 1},
        {"rank": 2, "world_size": 2},
        {"shuffle_buffer": 0},
        {"interleave": 1.5},
        {"steps_per_epoch": -1},
    ],
)
def test_a_bad_argument_is_named(folder, options):
    with pytest.raises(xd.XlaDataError, match=next(iter(options))):
        xd.TFRecordStream(folder, **options)


def test_a_streams_own_rank_serves_an_unsharded_loader_and_must_match_a_sharded_one(folder):
    streams = [
        xd.TFRecordStream(folder, FEATURES, rank=rank, world_size=2, split="files")
        for rank in range(2)
    ]
    loaders = [xd.DataLoader(s, batch_size=4, shuffle=True, seed=n) for n, s in enumerate(streams)]
    assert sorted(flat(batch["x"].tolist() for loader in loaders for batch in loader)) == ALL
    with pytest.raises(xd.XlaDataError, match="rank 0 of 2, but its loader is rank 1 of 2"):
        groups(streams[0], rank=1, world_size=2)
