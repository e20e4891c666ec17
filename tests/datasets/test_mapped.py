import pickle
import traceback
from collections import namedtuple

import pytest
import torch

import xla_data as xd

Pair = namedtuple("Pair", "x y")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mapped")
    for shard in range(2):
        with xd.TFRecordWriter(folder / f"part-{shard}") as writer:
            for x in range(6 * shard, 6 * shard + 6):
                writer.write({"x": x})
    return folder


@pytest.fixture(params=["TFRecordDataset", "TFRecordStream"])
def source(request, path):
    return getattr(xd, request.param)(path, {"x": xd.Int64()})


def noisy(sample, rng):
    return {**sample, "noise": rng.random()}


def noise(loader):
    return {x: n for b in loader for x, n in zip(b["x"].tolist(), b["noise"].tolist(), strict=True)}


def test_maps_chain_per_sample_and_per_batch(source):
    mapped = source.map(lambda s: {"x": s["x"] + 1}).map(lambda b: {"x": b["x"] * 2}, batched=True)
    expected = [2 * (x + 1) for x in range(12)]
    assert sorted(int(sample["x"]) for sample in pickle.loads(pickle.dumps(mapped))) == expected
    assert sorted(torch.cat([b["x"] for b in xd.DataLoader(mapped, 5)]).tolist()) == expected


def test_random_numbers_depend_on_seed_epoch_and_sample_alone(source):
    mapped = source.map(noisy, random=True)
    loader = xd.DataLoader(mapped, 4, seed=1, num_workers=0)
    first, second = noise(loader), noise(loader)
    other_seed = noise(xd.DataLoader(mapped, 4, seed=2, num_workers=0))
    assert len({*first.values(), *second.values(), *other_seed.values()}) == 36
    for executor in "thread", "process":
        loader = xd.DataLoader(mapped, 3, shuffle=True, seed=1, num_workers=2, executor=executor)
        assert noise(loader) == first
        loader.close()


def test_set_epoch_gives_plain_iteration_the_numbers_of_a_loader_of_seed_0(source):
    mapped = source.map(noisy, random=True)
    expected = noise(xd.DataLoader(mapped, 4, seed=0, num_workers=0))
    mapped.set_epoch(0)
    assert {int(sample["x"]): sample["noise"] for sample in mapped} == expected


def test_two_random_maps_draw_different_numbers():
    twice = xd.as_dataset([()]).map(lambda s, rng: (*s, rng.random()), random=True)
    first, second = twice.map(lambda s, rng: (*s, rng.random()), random=True)[0]
    assert first != second


def test_set_epoch_renews_the_numbers_seen_by_indexing():
    mapped = xd.as_dataset([{}]).map(noisy, random=True)
    assert mapped[0] != mapped[0]
    mapped.set_epoch(0)
    before = mapped[0]
    assert mapped[0] == before
    mapped.set_epoch(1)
    assert mapped[0] != before


def test_a_batched_function_is_called_once_with_one_generator():
    sizes = []

    def shift(batch, rng):
        sizes.append(len(batch))
        return batch + rng.random()

    mapped = xd.as_dataset([0.0] * 8).map(shift, random=True, batched=True)
    first, second = xd.DataLoader(mapped, 4, num_workers=0)
    assert sizes == [4, 4]
    assert len(first.unique()) == 1
    assert first[0] != second[0]


@pytest.mark.parametrize(
    "drop",
    [lambda x: x[1:], lambda x: {"x": x[1:]}, lambda x: (x[1:], x[1:]), lambda x: [b"text"] * 3],
)
def test_a_batched_function_that_drops_rows_is_refused(drop):
    with pytest.raises(xd.XlaDataError, match="3 rows for a batch of 4"):
        list(xd.DataLoader(xd.as_dataset(range(8)).map(drop, batched=True), 4, num_workers=0))


def test_a_batched_function_may_describe_the_whole_batch():
    mapped = xd.as_dataset(range(4)).map(lambda x: {"ends": x[[0, -1]], "x": x}, batched=True)
    (batch,) = xd.DataLoader(mapped, 4, num_workers=0)
    assert batch["ends"].tolist() == [0, 3]


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda i: (torch.tensor([i, i]), torch.tensor(i)),
        lambda i: Pair(torch.tensor(i), b"text"),
        lambda i: {"pair": (torch.tensor(i), torch.tensor(i + 10))},
        lambda i: (torch.tensor(i), (torch.tensor(i), str(i), torch.tensor(-i))),
        lambda i: {"ragged": torch.arange(i + 1), "inner": {"name": str(i)}},
    ],
)
def test_a_batched_result_splits_back_into_its_samples(make, count):
    samples = [make(i) for i in range(count)]
    mapped = xd.as_dataset(samples).map(lambda batch: batch, batched=True)
    assert repr(mapped.__getitems__(range(count))) == repr(samples)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_an_exception_keeps_its_type_and_names_the_record(source, executor):
    def fussy(sample):
        return {"x": 1 // (int(sample["x"]) - 8)}

    with pytest.raises(ZeroDivisionError) as caught:
        list(xd.DataLoader(source.map(fussy), 4, num_workers=1, executor=executor))
    printed = "".join(traceback.format_exception(caught.value))
    assert "map(fussy)" in printed
    assert "part-1, record 2" in printed


def test_a_function_may_assign_to_a_sample_of_a_list():
    def increment(sample):
        sample["x"] += 1
        return sample

    mapped = xd.as_dataset([{"x": 0}]).map(increment)
    assert [mapped[0], mapped[0]] == [{"x": 1}] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xd.as_dataset([1]).map("decode"), "needs a function"),
        (lambda: xd.as_dataset([1]).map(lambda sample: None)[0], "returned None for sample 0"),
        (
            lambda: xd.as_dataset([1]).map(lambda b: b.repeat(2), batched=True)[0],
            "2 rows for a batch of 1",
        ),
        (lambda: xd.as_dataset(iter([1])), "no random access"),
        (lambda: xd.as_dataset("train-*"), "no random access"),
        (lambda: xd.as_dataset({"train": [1]}), "no random access"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(xd.XlaDataError, match=message):
        call()


@pytest.mark.parametrize("method", ["__getitem__", "__getitems__"])
def test_a_subclass_whose_reading_would_be_passed_over_is_refused(method):
    with pytest.raises(xd.XlaDataError, match=rf"Mine overrides {method},.*dataset\.map"):
        type("Mine", (xd.TFRecordDataset,), {method: lambda self, index: 0})
    assert issubclass(type("Mine", (xd.TFRecordDataset,), {"classes": 10}), xd.TFRecordDataset)


def test_a_native_random_transform_is_seeded_from_torch_like_any_other(source):
    vision = pytest.importorskip("xla_data.vision")
    crops = source.map(vision.RandomResizedCrop(8), random=True)

    def seed_after(number):
        torch.manual_seed(number)
        return xd.DataLoader(crops).state_dict()["seed"]

    assert seed_after(1) == seed_after(1) != seed_after(2)
