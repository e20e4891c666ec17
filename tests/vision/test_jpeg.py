"""The core's JPEG decoder, against libjpeg-turbo."""

import io
import random

import numpy as np
import pytest
import simplejpeg
from PIL import Image

import xla_data as xd
from benchmarks.photos import photo_jpegs
from tests.support.simd import each_simd_level  # noqa: F401
from xla_data._native import _core
from xla_data.vision import RandomResizedCrop
from xla_data.vision._jpeg import Area, read_header

WHOLE = Area(0, 0, 65535, 65535)


@pytest.fixture(scope="module")
def photo():
    return Image.open(io.BytesIO(next(photo_jpegs(1))))


def encoded(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def decoded(data, area):
    pixels, _, top, left = read_header(data).decode_area(area)
    return pixels[area.top - top : area.bottom - top, area.left - left : area.right - left]


def random_jpeg(rng, photo):
    size = rng.randint(1, 150), rng.randint(1, 150)
    noise = Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))
    image = rng.choice([photo.resize(size), photo.crop((0, 0, *size)), noise])
    quality, tuned = rng.choice([5, 50, 75, 95, 100]), rng.random() < 0.5
    if rng.random() < 0.2:
        return encoded(image.convert("L"), quality=quality, optimize=tuned, subsampling=2)
    if rng.random() < 0.2:
        return simplejpeg.encode_jpeg(np.array(image), quality, colorsubsampling="440")
    return encoded(image, quality=quality, optimize=tuned, subsampling=rng.randrange(3))


@pytest.mark.usefixtures("each_simd_level")
def test_any_area_of_a_baseline_image_has_libjpegs_pixels(photo):
    rng = random.Random(0)
    for _ in range(200):
        data = random_jpeg(rng, photo)
        expected = simplejpeg.decode_jpeg(data, fastupsample=True).astype(int)
        (top, bottom), (left, right) = (
            sorted(rng.sample(range(side + 1), 2)) for side in expected.shape[:2]
        )
        errors = decoded(data, Area(top, left, bottom, right)) - expected[top:bottom, left:right]
        assert np.abs(errors).max() <= 3  # a level in each of Y and Cb, of which blue takes 1.8
        assert np.abs(errors).sum() <= 0.4 * errors.size + 20


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("ibm-anki/test.record", "image/encoded"),
        ("tensor2robot/pose_env_test_data.tfrecord", "state/image"),
    ],
)
def test_other_peoples_images_have_pillows_pixels(corpus, name, key):
    samples = list(xd.TFRecordStream(corpus / "public" / name, {key: xd.Bytes()}))
    assert samples
    for sample in samples:
        expected = np.array(Image.open(io.BytesIO(sample[key])).convert("RGB"))
        height, width, _ = expected.shape
        ratio = (width / height, width / height)
        whole = RandomResizedCrop((height, width), key, scale=(1, 1), ratio=ratio, flip=False)
        ours = whole(sample, np.random.default_rng(0))[key].permute(1, 2, 0).numpy().astype(int)
        assert np.abs(ours - expected).mean() < 3


def test_every_code_path_gives_the_same_bytes(photo):
    data, before, results = encoded(photo, quality=90), _core.simd_level(), set()
    try:
        for level in _core.simd_levels():
            _core.set_simd_level(level)
            results.add(decoded(data, WHOLE).tobytes())
    finally:
        _core.set_simd_level(before)
    assert len(results) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda photo: encoded(photo, progressive=True),
        lambda photo: encoded(photo, restart_marker_rows=1),
        lambda photo: encoded(photo, keep_rgb=True),
        lambda photo: encoded(photo.convert("CMYK")),
        lambda photo: encoded(photo, qtables=[[300] * 64]),
        lambda photo: simplejpeg.encode_jpeg(np.array(photo), colorsubsampling="411"),
    ],
)
def test_other_kinds_are_left_to_libjpeg(photo, make):
    data = make(photo)
    assert _core.decode_jpeg_part(data, *WHOLE) is None
    whole = RandomResizedCrop((375, 500), 0, scale=(1, 1), ratio=(4 / 3, 4 / 3), flip=False)
    ours = whole([data], np.random.default_rng(0))[0].permute(1, 2, 0).numpy().astype(int)
    assert np.abs(ours - np.array(Image.open(io.BytesIO(data)).convert("RGB"))).mean() < 3


def test_an_image_that_ends_before_the_crop_does_is_an_error(photo):
    data = encoded(photo)
    whole = RandomResizedCrop(300, 0, scale=(1, 1), ratio=(4 / 3, 4 / 3))
    for short in data[:-4], data[:-500], data[:9000] + b"\xff\xd9":
        with pytest.raises(xd.XlaDataError, match="cut short"):
            whole([short], np.random.default_rng(0))


def test_a_damaged_scan_is_declined_or_read_as_libjpeg_reads_it(photo):
    sound, rng = encoded(photo.resize((64, 48))), random.Random(0)
    declined = compared = 0
    for _ in range(500):
        data = bytearray(sound)
        data[rng.randrange(sound.index(b"\xff\xda") + 14, len(data) - 2)] ^= 1 << rng.randrange(8)
        if _core.decode_jpeg_part(data, *WHOLE) is None:
            declined += 1
            continue
        try:
            expected = simplejpeg.decode_jpeg(data, fastupsample=True).astype(int)
        except ValueError as error:
            assert "extraneous bytes" in str(error)  # noqa: PT017
            continue
        compared += 1
        assert np.median(np.abs(decoded(bytes(data), Area(0, 0, 48, 64)) - expected)) <= 1
    assert declined > 10
    assert compared > 100
