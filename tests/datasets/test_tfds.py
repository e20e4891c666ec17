"""Against a folder that tensorflow-datasets wrote and read back: see frozen/make_tfds.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import xla_data as xd
from xla_data._formats.tfds.schema import features_of

ROOT = Path(__file__).parents[1] / "frozen" / "tfds"
FOLDER = ROOT / "toy" / "1.0.0"
EXPECTED = json.loads((ROOT / "expected.json").read_text())


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(FOLDER, tmp_path / "toy" / "1.0.0"))


def described(value):
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return {"dtype": dtype, "shape": list(value.shape), "values": value.flatten().tolist()}
    array = np.array(value, object)
    values = [item.hex() for item in array.ravel()]
    return {"dtype": "string", "shape": list(array.shape), "values": values}


@pytest.mark.parametrize("folder", ["toy", "array_record", "parquet"])
def test_every_feature_is_what_tensorflow_datasets_parses(folder):
    pytest.importorskip("array_record" if folder == "array_record" else "pyarrow")
    dataset = xd.from_tfds(ROOT / folder, "train")
    assert isinstance(dataset, xd.TFRecordDataset) == (folder == "toy")
    sliced = xd.from_tfds(ROOT / folder, "train[3:9]", features={"id": xd.Int64()})
    assert next(iter(xd.DataLoader(sliced, 8)))["id"].tolist() == EXPECTED["ids"]["train[3:9]"]
    assert len(dataset) == len(EXPECTED["train"])
    for index, expected in enumerate(EXPECTED["train"]):
        sample = dataset[index]
        flat = sample.pop("nested/ragged_flat_values")
        rows = flat.split(sample.pop("nested/ragged_row_lengths_0").tolist())
        found = {name: described(value) for name, value in sample.items()}
        assert {**found, "nested": {"rows": [row.tolist() for row in rows]}} == expected


@pytest.mark.parametrize("split", EXPECTED["ids"])
def test_splits_and_slices_hold_the_records_that_tensorflow_datasets_gives(split):
    dataset = xd.from_tfds(FOLDER, split, features={"id": xd.Int64()})
    ids = [
        value for batch in xd.DataLoader(dataset, batch_size=3) for value in batch["id"].tolist()
    ]
    assert ids == EXPECTED["ids"][split]
    assert int(dataset[-1]["id"]) == ids[-1]


def test_slices_are_told_apart_by_caches_and_saved_states():
    first, second = (xd.from_tfds(FOLDER, split) for split in ("train[:2]", "train[1:3]"))
    assert first._fingerprint() != second._fingerprint()
    assert first._identity() != second._identity()


def test_the_length_needs_no_record(copy):
    for shard in copy.glob("*.tfrecord-*"):
        shard.write_bytes(b"\xfe" * 100)
    dataset = xd.from_tfds(copy, "train")
    assert len(dataset) == 11
    with pytest.raises(xd.XlaDataError, match="toy-train"):
        dataset[0]


def test_a_shard_that_disagrees_with_its_count_is_an_error(copy):
    shutil.copy(
        copy / "toy-test.tfrecord-00000-of-00003", copy / "toy-train.tfrecord-00000-of-00003"
    )
    with pytest.raises(xd.XlaDataError, match=r"toy-train\.tfrecord-00000"):
        xd.from_tfds(copy, "train")[0]


@pytest.mark.parametrize(("split", "length"), [("train", 11), ("train[1:]", 10)])
def test_a_missing_shard_is_an_error_at_the_first_read_of_any(copy, split, length):
    (copy / "toy-train.tfrecord-00001-of-00003").unlink()
    dataset = xd.from_tfds(copy, split, on_damage="skip")
    assert len(dataset) == length
    for read in lambda: dataset[0], lambda: next(iter(xd.DataLoader(dataset, 2, shuffle=True))):
        with pytest.raises(xd.XlaDataError, match=r"00001-of-00003 is missing \(1 of"):
            read()
    assert xd.from_tfds(copy, "train[:1shard]")[0]["id"] == EXPECTED["ids"]["train"][0]


def test_the_json_files_alone_give_the_length(corpus):
    dataset = xd.from_tfds(corpus / "public/tfds-bridge/bridge_dataset/1.0.0", "train")
    assert isinstance(dataset, xd.TFRecordDataset)
    assert (len(dataset), len(xd.DataLoader(dataset, 4))) == (25, 7)
    with pytest.raises(FileNotFoundError, match=r"train\.tfrecord-00000-of-00001 is missing"):
        dataset[0]


def test_a_real_robotics_folder(corpus, tmp_path):
    folder = tmp_path / "bridge"
    folder.mkdir()
    for file in (corpus / "public/tfds-bridge/bridge_dataset/1.0.0").iterdir():
        (folder / file.name).symlink_to(file)
    with xd.TFRecordWriter(folder / "bridge_dataset-val.tfrecord-00000-of-00001") as writer:
        for episode in range(25):
            steps = {
                "action": np.full((3, 7), episode, np.float32),
                "observation/state": np.zeros((3, 7)),
                "language_embedding": np.zeros((3, 512)),
                "language_instruction": ["wipe"] * 3,
                **dict.fromkeys(["is_first", "is_last", "is_terminal"], (False, False, True)),
                **dict.fromkeys(["reward", "discount"], (0.0, 0.0, 1.0)),
                **{f"observation/image_{n}": [b"jpeg"] * 3 for n in range(4)},
            }
            facts = {"episode_id": episode, "file_path": "a", "has_language": True}
            facts |= {f"has_image_{n}": False for n in range(4)}
            record = {f"steps/{name}": value for name, value in steps.items()}
            record |= {f"episode_metadata/{name}": value for name, value in facts.items()}
            writer.write(record)
    dataset = xd.from_tfds(folder, "val")
    sample = dataset[24]
    assert len(dataset) == 25
    assert sample.keys() == record.keys()
    assert torch.equal(sample["steps/action"], torch.full((3, 7), 24.0))
    assert sample["steps/is_last"].dtype == torch.bool
    assert sample["steps/observation/image_0"] == [b"jpeg"] * 3
    assert sample["episode_metadata/episode_id"].dtype == torch.int32


def test_the_only_version_below_a_folder_is_found(copy):
    assert len(xd.from_tfds(copy.parent, "test")) == len(xd.from_tfds(ROOT, "test")) == 3
    shutil.copytree(copy, copy.with_name("2.0.0"))
    with pytest.raises(xd.XlaDataError, match=r"1\.0\.0 or .*2\.0\.0"):
        xd.from_tfds(copy.parent, "test")


def test_the_older_spelling_of_features_json():
    def node(name, content, **more):
        return {"type": f"tensorflow_datasets.core.features.x.{name}", "content": content, **more}

    tensor = node("Tensor", {"shape": [None, 2], "dtype": "int32"})
    tree = {
        "label": node("ClassLabel", {"num_classes": 2}),
        "image": node("Image", '{"dtype": "uint8"}', proto_cls="ImageFeature"),
        "points": tensor,
        "objects": node("Sequence", {"feature": node("BBoxFeature", {}), "length": None}),
    }
    assert features_of(node("FeaturesDict", tree), "f") == {
        "label": xd.Int64(),
        "image": xd.Bytes(),
        "points": xd.Int64((None, 2), dtype=torch.int32),
        "objects": xd.Float((None, 4)),
    }


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        ("validation", "no split 'validation'. Choose from: train, test"),
        ("train[:12]", "has 11 records"),
        ("train[5]", "needs a colon"),
        ("train[5:5]", "no records"),
        ("train[a:b]", "Cannot read"),
        (None, "must be a string"),
    ],
)
def test_a_bad_split_is_explained(split, cause):
    with pytest.raises(xd.XlaDataError, match=cause):
        xd.from_tfds(FOLDER, split)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("dataset_info.json", '"tfrecord"', '"riegeli"', "riegeli files"),
        ("dataset_info.json", "{", "", "dataset_info.json is not as"),
        ("features.json", '"classLabel"', '"custom"', "'label'.*Pass features="),
        ("features.json", '"int16"', '"complex64"', "'complex64'"),
        ("dataset_info.json", None, None, "has no dataset_info.json"),
        ("features.json", None, None, "no .*features.json"),
    ],
)
def test_a_bad_folder_is_explained(copy, name, old, new, cause):
    if old is None:
        (copy / name).unlink()
    else:
        (copy / name).write_text((copy / name).read_text().replace(old, new))
    with pytest.raises(xd.XlaDataError, match=cause):
        xd.from_tfds(copy, "train")
