import numpy as np
import pytest
from PIL import Image

from xla_data._native import _core


def resized_at_each_level(*arguments, shape):
    before, results = _core.simd_level(), []
    try:
        for level in _core.simd_levels():
            _core.set_simd_level(level)
            results.append(np.zeros((3, *shape), np.uint8))
            _core.resize(*arguments, results[-1])
    finally:
        _core.set_simd_level(before)
    return results


def test_every_code_path_gives_the_same_bytes_and_they_are_close_to_pillows():
    rng = np.random.default_rng(0)
    for case in range(300):
        sides, shape, flip = rng.integers(1, 120, 2), rng.integers(1, 70, 2), bool(case % 2)
        noise = rng.integers(0, 256, (*sides, 3), np.uint8)
        height, width = extent = rng.integers(1, sides + 1)
        top, left = rng.integers(0, sides - extent + 1)
        first, *others = resized_at_each_level(noise, top, left, height, width, flip, shape=shape)
        assert all(np.array_equal(first, other) for other in others)
        crop = Image.fromarray(noise[top : top + height, left : left + width])
        expected = np.asarray(crop.resize(tuple(shape[::-1]), Image.Resampling.BILINEAR), int)
        errors = np.abs(first.transpose(1, 2, 0) - (expected[:, ::-1] if flip else expected))
        assert errors.max() <= 8
        assert errors.mean() < 2


@pytest.mark.parametrize("level", [0, 255])
def test_black_and_white_survive_any_ratio(level):
    flat = np.full((3, 3000, 3), level, np.uint8)
    for result in resized_at_each_level(flat, 0.5, 0.25, 2.5, 2999.75, False, shape=(40, 9)):
        assert (result == level).all()


@pytest.mark.parametrize("box", [(-1, 0, 2, 2), (0, 4, 2, 0.5), (0, 0, 9, 2), (0, 0, np.nan, 2)])
def test_a_box_outside_the_image_is_refused(box):
    with pytest.raises(ValueError, match="outside"):
        _core.resize(np.zeros((4, 4, 3), np.uint8), *box, False, np.zeros((3, 2, 2), np.uint8))
