import numpy as np

import xla_data as xd
from xla_data._ops.collate import collate


def test_a_feature_of_two_kinds_keeps_its_values_exactly(tmp_path):
    with xd.TFRecordWriter(tmp_path / "a") as writer:
        writer.write({"x": [2**40 + 1], "y": [1]})
        writer.write({"x": [0.5], "y": [2]})
    [batch] = xd.DataLoader(xd.TFRecordDataset(tmp_path / "a"), batch_size=2)
    assert [row.item() for row in batch["x"]] == [2**40 + 1, 0.5]
    assert batch["y"].tolist() == [[1], [2]]


def test_arrays_of_text_stay_rows():
    rows = [np.array(["a", "b"]), np.array(["c", "d"])]
    assert [row.tolist() for row in collate(rows)] == [["a", "b"], ["c", "d"]]
