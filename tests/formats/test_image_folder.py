from pathlib import Path

import pytest
import torchvision
from PIL import Image

import xla_data as xd
from tests.formats.files import upload
from xla_data import vision

NAMES = [
    "dog/b.JPG",
    "dog/a/z.png",
    "dog/10.jpeg",
    "dog/2.jpg",
    "dog-2/x.ppm",
    "Cat/c.png",
    "é/1.bmp",
]


@pytest.fixture
def root(tmp_path):
    for number, name in enumerate(NAMES):
        (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), (number * 30,) * 3).save(path)
    (tmp_path / "root/dog/notes.txt").write_text("no image")
    (tmp_path / "root/stray.png").write_bytes(b"in no class")
    return tmp_path / "root"


def test_classes_and_order_are_torchvisions(root, bucket):
    theirs = torchvision.datasets.ImageFolder(root)
    expected = [
        {"image": Path(path).read_bytes(), "label": label} for path, label in theirs.samples
    ]
    for place in root, f"{root}/", upload(bucket, root):
        ours = vision.ImageFolder(place)
        assert [ours[index] for index in range(len(ours))] == expected
        assert (ours.class_to_idx, ours.targets) == (theirs.class_to_idx, theirs.targets)
        (batch,) = xd.DataLoader(ours.map(vision.CenterCrop(8)), 8)
        assert batch["label"].tolist() == theirs.targets
        assert batch["image"][:, 0, 4, 4].tolist() == [
            image.getpixel((9, 9))[0] for image, _ in theirs
        ]


def test_linked_folders_are_followed(root, tmp_path):
    (tmp_path / "subset").mkdir()
    (tmp_path / "subset/dog").symlink_to(root / "dog")
    assert len(vision.ImageFolder(tmp_path / "subset")) == 4


def test_a_bad_image_is_named(root):
    (root / "dog/2.jpg").write_bytes(b"<html>")
    with pytest.raises(xd.XlaDataError, match=r"dog/2\.jpg"):
        list(xd.DataLoader(vision.ImageFolder(root).map(vision.CenterCrop(8)), 8))


def test_an_empty_class_and_a_folder_without_classes_are_errors(root):
    with pytest.raises(xd.XlaDataError, match="no class folders"):
        vision.ImageFolder(root / "Cat")
    (root / "bird").mkdir()
    with pytest.raises(xd.XlaDataError, match="no image: bird"):
        vision.ImageFolder(root)
