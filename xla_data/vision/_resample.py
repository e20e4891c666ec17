"""Turns a box of a picture into channel planes of another size."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xla_data._native import _core
from xla_data.vision._decode import Picture
from xla_data.vision._jpeg import Area


class Box(NamedTuple):
    """In pixels of the full image. The edges may fall inside a pixel."""

    top: float
    left: float
    height: float
    width: float
    flip: bool = False


def render(picture: Picture, box: Box, out: NDArray[np.uint8]) -> None:
    """Fills `out`, which is 3 x height x width."""
    top, left, height, width, flip = box
    step = min(height / out.shape[1], width / out.shape[2])
    # libjpeg shrinks by plain averaging, so the last factor of 1.5 is left to a better filter.
    shrink = 8 if step >= 12 else 4 if step >= 6 else 2 if step >= 3 else 1
    area = Area(int(top), int(left), math.ceil(top + height), math.ceil(left + width))
    pixels, shrink, first_row, first_column = picture.decode(area, shrink)
    top, left = top - first_row, left - first_column
    _core.resize(pixels, top / shrink, left / shrink, height / shrink, width / shrink, flip, out)
