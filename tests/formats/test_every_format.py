"""What TFRecords have, every format has."""

import itertools
import pickle

import pytest

import xla_data as xd
from tests.formats.files import KINDS, ids, upload, write_numbered
from tests.support import shards

every_kind = pytest.mark.parametrize("kind", KINDS)


def opened(kind, paths, **options):
    return KINDS[kind][2](paths, **options)


@every_kind
@pytest.mark.parametrize("remote", [False, True], ids=["disk", "bucket"])
def test_a_shuffled_epoch_resumes_exactly_on_another_world_size(kind, remote, tmp_path, bucket):
    paths = write_numbered(kind, tmp_path / "data")
    paths = upload(bucket, paths) if remote else paths

    def loader(**options):
        dataset = opened(kind, paths, cache=xd.FileCache(tmp_path / "cache"))
        return xd.DataLoader(dataset, global_batch_size=12, shuffle=True, seed=1, **options)

    whole = [ids(kind, [batch]) for batch in loader()]
    order = list(itertools.chain(*whole))
    assert sorted(order) == list(range(96)) != order
    first = loader(rank=1, world_size=2)
    assert ids(kind, itertools.islice(first, 3)) == [n for batch in whole[:3] for n in batch[6:]]
    ranks = [loader(rank=rank, world_size=3) for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict(first.state_dict())
    assert [ids(kind, step) for step in zip(*ranks, strict=True)] == whole[3:]


@every_kind
def test_processes_and_pickles_give_the_rows_of_threads(kind, tmp_path):
    dataset = opened(kind, write_numbered(kind, tmp_path))
    for each, executor in (dataset, "thread"), (pickle.loads(pickle.dumps(dataset)), "process"):
        assert ids(kind, xd.DataLoader(each, 10, num_workers=2, executor=executor)) == list(
            range(96)
        )
    assert ids(kind, [dataset[-1], dataset[30]]) == [95, 30]


@every_kind
def test_a_second_job_downloads_nothing(kind, tmp_path, bucket):
    paths = upload(bucket, write_numbered(kind, tmp_path / "data"))
    sent = []
    for _ in range(2):
        dataset = opened(kind, paths, cache=xd.FileCache(tmp_path / "cache"))
        assert ids(kind, xd.DataLoader(dataset, 16)) == list(range(96))
        sent.append(bucket.bytes_sent)
    assert sent[1] == sent[0] > 0


@every_kind
def test_operations_apply(kind, tmp_path):
    dataset, field = opened(kind, write_numbered(kind, tmp_path / "data")), KINDS[kind][3]
    odd = dataset.filter(lambda sample: int(sample[field]) % 2, num_workers=0)
    cached = xd.CachedDataset(xd.concat([odd, dataset.select(range(4))]), tmp_path / "cached")
    for _ in range(2):
        assert ids(kind, xd.DataLoader(cached, 8)) == [*range(1, 96, 2), 0, 1, 2, 3]


@every_kind
def test_a_cut_file_is_an_error_that_names_it(kind, tmp_path):
    file = next(write_numbered(kind, tmp_path).glob("part-2*"))
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2 + 3])
    with pytest.raises(xd.XlaDataError, match=f"{file.name}.*(cut short|truncated)"):
        list(xd.DataLoader(opened(kind, tmp_path), 8))


@every_kind
def test_an_error_in_a_transform_names_the_file_and_row(kind, tmp_path):
    def fails(sample):
        return 1 // (int(sample[KINDS[kind][3]]) - 33)

    with pytest.raises(ZeroDivisionError) as caught:
        opened(kind, write_numbered(kind, tmp_path)).map(fails)[33]
    assert any(
        "part-2" in note and ("line 3" in note or " 2" in note) for note in caught.value.__notes__
    )


@pytest.mark.parametrize("kind", [*KINDS, "tfrecord"])
def test_the_wrong_reader_names_the_right_one(kind, tmp_path):
    if kind == "tfrecord":
        right, folder = xd.TFRecordDataset, shards.write(tmp_path, shards.shards([5]))
    else:
        right, folder = KINDS[kind][2], write_numbered(kind, tmp_path, [5])
    (file,) = folder.glob("[!.]*")
    for reader in {xd.TFRecordDataset, *(each[2] for each in KINDS.values())} - {right}:
        with pytest.raises(xd.XlaDataError, match=right.__name__):
            reader(file)[0]


def test_bare_tokens_are_not_called_corrupt(save):
    with pytest.raises(xd.XlaDataError, match="TokenDataset"):
        xd.TFRecordDataset(save("train.bin", bytes(range(256)) * 8))[0]


@every_kind
def test_a_missing_shard_of_a_set_is_named(kind, tmp_path):
    for shard, file in enumerate(sorted(write_numbered(kind, tmp_path).glob("part-*"))):
        file.rename(tmp_path / f"train-{shard + (shard > 1):05}-of-00005{KINDS[kind][0]}")
    with pytest.raises(FileNotFoundError, match="train-00002-of-00005"):
        opened(kind, tmp_path)
