"""Decodes no more of a JPEG than a crop needs, with the native core or libjpeg-turbo."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from xla_data._native import _core

Pixels = NDArray[np.uint8]
"""Height x width x RGB."""

_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_PROGRESSIVE_FRAME = 0xC2
_RESTART_INTERVAL = 0xDD
_START_OF_SCAN = 0xDA

_UNREAD_TAIL = "extraneous bytes before marker 0xd9"
_LOST_PIXELS = ("premature end", "bad huffman code", "instead of rst")


class BadImageError(Exception):
    """Says what is wrong with an image. The transform adds which sample it is."""


class Area(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int


class Part(NamedTuple):
    """Pixels that start at `top` and `left` of an image, at 1/`shrink` of its size."""

    pixels: Pixels
    shrink: int = 1
    top: int = 0
    left: int = 0


@dataclass(frozen=True)
class Jpeg:
    data: bytes
    height: int
    width: int
    height_offset: int | None
    """Where the header stores the height, if decoding can stop early."""

    def decode_area(self, area: Area) -> Part | None:
        """Faster than `decode`, with the colour of its `quick`. None leaves the image to that."""
        decoded = _core.decode_jpeg_part(self.data, *area)
        if decoded is None:
            return None
        pixels, top, left, width = decoded
        return Part(pixels.reshape(-1, width, 3), 1, top, left)

    def decode(self, rows: int, shrink: int, quick: bool = False) -> Pixels | None:
        """At least the first `rows` rows, at 1/`shrink` of the size. None leaves it to Pillow.

        `quick` takes libjpeg's faster inverse DCT and colour upsampling, for a level or two of 255.
        """
        data, height = self.data, self.height
        if self.height_offset is not None and rows < height:
            # simplejpeg cannot crop, but a header that claims fewer rows makes it stop there.
            height, at, view = rows, self.height_offset, memoryview(data)
            data = b"".join((view[:at], height.to_bytes(2, "big"), view[at + 2 :]))
        pixels = np.empty((-(-height // shrink), -(-self.width // shrink), 3), np.uint8)
        least_height, least_width = pixels.shape[:2] if shrink > 1 else (0, 0)
        try:
            simplejpeg.decode_jpeg(
                data,
                fastdct=quick,
                fastupsample=quick,
                min_height=least_height,
                min_width=least_width,
                buffer=pixels,
            )
        except ValueError as error:
            # Only libjpeg's first complaint is reported, and this one follows the last pixel.
            if _UNREAD_TAIL in str(error):
                return pixels
            if any(sign in str(error).lower() for sign in _LOST_PIXELS):
                raise BadImageError(f"is damaged or cut short ({error})") from None
            return None
        return pixels


def read_header(data: bytes) -> Jpeg | None:
    """None for all but 8-bit grey and three-channel JPEGs with a tidy header."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, frame, restarts = 2, None, False
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker in _SEQUENTIAL_FRAMES or marker == _PROGRESSIVE_FRAME:
            frame = at
        elif marker == _RESTART_INTERVAL:
            restarts = True
        elif marker == _START_OF_SCAN and frame is not None:
            bits, height, width, channels = struct.unpack_from(">BHHB", data, frame + 4)
            if bits != 8 or channels not in (1, 3) or not height or not width:
                return None
            one_scan = data[frame + 1] in _SEQUENTIAL_FRAMES and data[at + 4] == channels
            return Jpeg(data, height, width, frame + 5 if one_scan and not restarts else None)
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None
