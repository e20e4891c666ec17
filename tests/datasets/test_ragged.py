import random

import pytest
import torch

import xla_data as xd

ROWS = [[random.Random(row).randrange(50) + at for at in range(row * 7 % 5)] for row in range(24)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("ragged") / "part"
    with xd.TFRecordWriter(path) as writer:
        for row, ids in enumerate(ROWS):
            writer.write(
                {"row": row, **({"ids": ids, "pairs": [0.5, row] * len(ids)} if ids else {})}
            )
    return path


def features(pad_to):
    pairs = xd.Ragged(xd.Float((2,), dtype=torch.bfloat16), pad_to=pad_to)
    return {"row": xd.Int64(), "ids": xd.Ragged(xd.Int64(), pad_to=pad_to), "pairs": pairs}


WAYS = {
    "records": lambda records: records,
    "map": lambda records: records.map(dict),
    "batched map, then map": lambda records: records.map(dict, batched=True).map(dict),
    "concat": lambda records: xd.concat([records.map(dict), records]),
    "mix": lambda records: xd.mix([records, records.select(range(9))], [1, 1]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("pad_to", [None, 40])
def test_a_batch_is_what_an_embedding_bag_takes(path, way, pad_to):
    dataset, table = WAYS[way](xd.TFRecordDataset(path, features(pad_to))), torch.rand(60, 3)
    for batch in xd.DataLoader(dataset, 8, shuffle=True, seed=0, num_workers=0):
        rows, ids = batch["row"].tolist(), batch["ids"]
        flat = [number for row in rows for number in ROWS[row]]
        assert ids.values.tolist() == flat + [0] * ((pad_to or len(flat)) - len(flat))
        sums = torch.nn.functional.embedding_bag(ids.values, table, ids.offsets, mode="sum")[:-1]
        assert torch.allclose(sums, torch.stack([table[ROWS[row]].sum(0) for row in rows]))
        pairs = [each.tolist() for each in batch["pairs"].unbind()]
        assert pairs == [[[0.5, row]] * len(ROWS[row]) for row in rows]


@pytest.mark.parametrize(
    "options",
    [
        {"executor": "process", "num_workers": 1},
        pytest.param({"device": "xla"}, marks=pytest.mark.xla),
    ],
)
@pytest.mark.parametrize("kind", ["TFRecordDataset", "TFRecordStream"])
def test_rows_reach_the_loop_from_workers_and_on_a_device(path, kind, options):
    found = {}
    for batch in xd.DataLoader(getattr(xd, kind)(path, features(40)), 8, **options):
        assert batch["ids"].values.device.type == options.get("device", "cpu")
        found.update(zip(batch["row"].tolist(), batch["ids"].unbind(), strict=True))
    assert [found[row].tolist() for row in range(24)] == ROWS


@pytest.mark.parametrize("way", ["records", "map"])
def test_a_batch_that_exceeds_pad_to_is_refused(path, way):
    dataset = WAYS[way](xd.TFRecordDataset(path, features(10)))
    assert len(dataset.read(range(5))["ids"].values) == 10
    with pytest.raises(xd.XlaDataError, match=r"has 12 values.*room for 10"):
        dataset.read(range(7))


@pytest.mark.parametrize("feature", [xd.Bytes(), xd.Int64((None,), pad_to=4), "int"])
def test_only_unpadded_numbers_can_be_ragged(feature):
    with pytest.raises(xd.XlaDataError, match="takes an Int64 or Float"):
        xd.Ragged(feature)
