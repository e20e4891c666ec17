import hashlib
import io
import struct
import zlib

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

import xla_data as xd
from benchmarks.photos import photo_jpegs
from xla_data._ops.mapped import rows_of
from xla_data._ops.rng import RngKey
from xla_data.vision import CenterCrop, RandomResizedCrop
from xla_data.vision._jpeg import read_header


@pytest.fixture(scope="module")
def jpegs():
    return list(photo_jpegs(2))


@pytest.fixture(scope="module")
def photo(jpegs):
    return opened(jpegs[0])


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def difference(ours, image):
    assert ours.dtype == torch.uint8
    return (ours.float() - functional.pil_to_tensor(image).float()).abs().mean().item()


def torchvision_centre(data, size=224):
    return functional.center_crop(functional.resize(opened(data), round(size / 0.875)), size)


@pytest.mark.parametrize("size", [224, 96, 40, 20])
def test_random_crops_have_torchvisions_pixels(jpegs, size):
    crop = RandomResizedCrop(size)
    for seed in range(24):
        data = jpegs[seed % 2]
        *box, flip = crop._box(375, 500, np.random.default_rng(seed).random(23).tolist())
        expected = functional.resized_crop(opened(data), *box, [size, size])
        ours = crop({"image": data}, np.random.default_rng(seed))["image"]
        assert difference(ours, functional.hflip(expected) if flip else expected) < 3


@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (40, 900), (900, 40)])
def test_crop_statistics_are_torchvisions(shape):
    crop, count = RandomResizedCrop(224), 2000
    draws = rows_of(xd.as_dataset([]), np.arange(count), RngKey()).uniforms(23)
    ours = np.array([crop._box(*shape, uniforms) for uniforms in draws], float)
    torch.manual_seed(0)
    image, params = torch.empty(3, *shape), transforms.RandomResizedCrop.get_params
    theirs = np.array([params(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(count)])
    for a, b in zip(ours.T[:4], theirs.T, strict=True):
        points = np.union1d(a, b)
        gap = np.abs((a[:, None] <= points).mean(0) - (b[:, None] <= points).mean(0)).max()
        assert gap < 0.062  # Kolmogorov-Smirnov at p = 0.001
    assert 0.45 < ours[:, 4].mean() < 0.55
    assert not any(RandomResizedCrop(8, flip=False)._box(*shape, u).flip for u in draws[:20])


def test_a_crops_random_numbers_are_those_of_shake_128():
    keys, key = [0, 7, -1, 2**63 - 1] * 80, RngKey(2**63, 5)
    draws = rows_of(xd.as_dataset([]), np.array(keys), key).uniforms(23)
    digests = [hashlib.shake_128(f"{2**63},5,0,{each}".encode()).digest(92) for each in keys]
    assert (draws.ravel() * 2**32 == np.frombuffer(b"".join(digests), "<u4")).all()


KINDS = {
    "baseline": lambda image: encoded(image),
    "full chroma": lambda image: encoded(image, subsampling=0),
    "grey": lambda image: encoded(image.convert("L")),
    "cmyk": lambda image: encoded(image.convert("CMYK")),
    "progressive": lambda image: encoded(image, progressive=True),
    "restart markers": lambda image: encoded(image, restart_marker_rows=1),
    "junk in the header": lambda image: encoded(image).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "junk at the end": lambda image: encoded(image) + b"junk",
    "junk before the end": lambda image: encoded(image)[:-2] + b"junk" * 9 + b"\xff\xd9",
    "png": lambda image: encoded(image, "PNG"),
    "png with alpha": lambda image: encoded(image.convert("RGBA"), "PNG"),
    "png with a palette": lambda image: encoded(image.convert("P"), "PNG"),
    "portrait": lambda image: encoded(image.transpose(Image.Transpose.ROTATE_90)),
    "large": lambda image: encoded(image.resize((2001, 1503))),
    "small": lambda image: encoded(image.resize((31, 17))),
    "one pixel": lambda image: encoded(image.resize((1, 1))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_image_matches_torchvision(photo, kind):
    data = KINDS[kind](photo)
    assert difference(CenterCrop(224)({"image": data})["image"], torchvision_centre(data)) < 3
    random = RandomResizedCrop((20, 30))({"image": data}, np.random.default_rng(0))["image"]
    assert random.shape == (3, 20, 30)


def test_a_batch_of_every_kind_has_the_pixels_of_images_cropped_one_by_one(photo):
    images, crop = [make(photo) for make in KINDS.values()] * 2, RandomResizedCrop((90, 120), key=0)
    # Only `bytes` take the core's path for a whole batch.
    batched, singly = (
        next(iter(xd.DataLoader(xd.as_dataset(rows).map(crop, random=True), 32, seed=0)))[0]
        for rows in ([(data,) for data in images], [(bytearray(data),) for data in images])
    )
    assert torch.equal(batched, singly)
    crops = xd.as_dataset([(data,) for data in images]).map(crop, random=True)
    together = crops._batches(np.split(np.arange(32), [3, 20]), RngKey())
    assert torch.equal(torch.cat([batch[0] for batch in together]), singly)


@pytest.mark.filterwarnings("error")
def test_a_palette_with_transparency_gives_no_warning(photo):
    plain, clear = (encoded(photo.convert("P"), "PNG", transparency=t) for t in (None, b"\0\x80"))
    crop = CenterCrop(8, key=0)
    assert torch.equal(crop([clear])[0], crop([plain])[0])


def test_sixteen_bit_grey_is_scaled_not_clipped():
    data = encoded(Image.fromarray(np.full((9, 9), 0x8000, np.uint16)), "PNG")
    assert CenterCrop(4)({"image": data})["image"].unique().tolist() == [128]


@pytest.mark.parametrize(
    ("dtype", "form", "low", "high"),
    [
        ("u2", "PNG", 0, 255),
        ("u2", "PNG", 0, 1023),
        ("u2", "TIFF", 0, 4095),
        ("u2", "PNG", 0, 65535),
        ("i4", "TIFF", 0, 255),
        ("i4", "TIFF", -1024, 3071),
        ("i4", "TIFF", 0, 2**24 - 1),
        ("f4", "TIFF", 0, 1),
        ("f4", "TIFF", -1, 1),
        ("f4", "TIFF", 0, 1.02),
        ("f4", "TIFF", 0, 0.001),
        ("f4", "TIFF", 0, 255),
    ],
)
def test_a_deep_grey_ramp_runs_from_black_to_white(dtype, form, low, high):
    ramp = np.tile(np.linspace(low, high, 256), (256, 1))
    image = Image.fromarray((ramp if dtype == "f4" else ramp.round()).astype(dtype))
    for value in image, encoded(image, form):
        row = CenterCrop(256, fraction=1)({"image": value})["image"][0, 0]
        assert (row - torch.arange(256)).abs().max() <= 1


@pytest.mark.parametrize("shrink", [1, 2, 4, 8])
def test_a_partial_decode_stops_early_with_the_pixels_of_a_full_one(jpegs, shrink):
    full = simplejpeg.decode_jpeg(jpegs[0], min_width=-(-500 // shrink))
    for rows in 25, 160, 161, 374:
        part = read_header(jpegs[0]).decode(rows, shrink)
        assert len(part) == -(-rows // shrink)
        np.testing.assert_array_equal(part[:-2], full[: len(part) - 2])


def test_shrinking_does_not_alias():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (600, 300)))
    for size in 290, 170, 61:
        result = CenterCrop(size, fraction=1)({"image": encoded(stripes, "PNG")})["image"]
        assert result[:, :, 2:-2].float().std() < 12


def test_decoded_images_and_tuples_are_taken_too(jpegs, photo):
    crop = CenterCrop(224, key=0)
    expected = crop((jpegs[0], 7))[0]
    as_int8 = torch.frombuffer(bytearray(jpegs[0]), dtype=torch.int8)
    for image in photo, functional.pil_to_tensor(photo), [jpegs[0]], as_int8:
        images, labels = next(iter(xd.DataLoader(xd.as_dataset([(image, 7)] * 2).map(crop), 2)))
        assert (images[1].int() - expected).abs().max() <= 1
        assert labels.tolist() == [7, 7]


def write(path, images):
    with xd.TFRecordWriter(path) as writer:
        for label, image in enumerate(images):
            writer.write({"image": image, "label": label})
    return {"image": xd.Bytes(), "label": xd.Int64()}


def test_batches_run_on_threads_and_equal_the_samples(tmp_path, jpegs):
    features = write(tmp_path / "a", jpegs * 3)
    dataset = xd.TFRecordDataset(tmp_path / "a", features).map(RandomResizedCrop(32), random=True)
    loader = xd.DataLoader(dataset, batch_size=6, seed=0, num_workers=2)
    (first,), (second,) = loader, loader
    assert loader.stats()["executor"] == "thread"
    dataset.set_epoch(0)
    assert torch.equal(first["image"], torch.stack([dataset[i]["image"] for i in range(6)]))
    assert first["label"].tolist() == list(range(6))
    assert not torch.equal(first["image"], second["image"])
    assert not torch.equal(first["image"][0], first["image"][2])


def huge_jpeg(data):
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", 60000, 60000) + data[at + 4 :]


def huge_png(_):
    data = encoded(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("source", ["TFRecordDataset", "TFRecordStream"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "no known format"),
        (lambda data: b"<html>404</html>", "no known format"),
        (lambda data: data[:300], "cut short|no known format"),
        (lambda data: data[:-500], "cut short"),
        (lambda data: data[:9000] + b"\xff\xd9", "cut short"),
        (lambda data: encoded(opened(data), "PNG")[:-5000], "cut short"),
        (huge_jpeg, "too large"),
        (huge_png, "too large"),
    ],
)
def test_a_bad_image_is_an_error_that_names_its_record(tmp_path, jpegs, damage, cause, source):
    features = write(tmp_path / "shard", [jpegs[0], jpegs[1], damage(jpegs[0])])
    dataset = getattr(xd, source)(tmp_path / "shard", features).map(CenterCrop(32))
    with pytest.raises(xd.XlaDataError, match=rf"shard, record 2\b.*({cause})"):
        list(xd.DataLoader(dataset, batch_size=3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xd.as_dataset([{}]).map(RandomResizedCrop(8)), "random=True"),
        (lambda: RandomResizedCrop(0), "size"),
        (lambda: RandomResizedCrop(8, scale=(1, 0.5)), "scale"),
        (lambda: CenterCrop(8, fraction=2), "fraction"),
        (lambda: CenterCrop(8)({"jpeg": b""}), r"no 'image'.*\['jpeg'\]"),
        (lambda: CenterCrop(8)({"image": "cat.jpg"}), "is a str"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(xd.XlaDataError, match=message):
        call()
