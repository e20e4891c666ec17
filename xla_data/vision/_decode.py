"""Opens whatever a sample holds as its image, and checks the size before decoding any of it."""

import io
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from xla_data.vision._jpeg import Area, BadImageError, Jpeg, Part, Pixels, read_header

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")

# Below this width, two of libjpeg's scales can round to one size, and it might pick the other.
_LEAST_WIDTH_TO_SHRINK = 32


class NotAnImageError(Exception):
    """The value is of a kind that no image has."""


class Picture(NamedTuple):
    height: int
    width: int
    decode: Callable[[Area, int], Part]
    """Takes the area needed and the shrink allowed."""


def open_picture(value: Any, quick: bool) -> Picture:
    if isinstance(value, list) and len(value) == 1:  # A Bytes feature read without a spec.
        value = value[0]
    if isinstance(value, Mapping) and "bytes" in value:  # As Hugging Face stores an image.
        if value["bytes"] is None:
            raise NotAnImageError(f"only the path {value.get('path')!r}, without the image's bytes")
        value = value["bytes"]
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray):
        if value.dtype == np.uint8 and value.ndim == 3 and len(value) in (1, 3) and value.size:
            return _from_planes(value)
        if value.ndim != 1 or value.dtype not in (np.uint8, np.int8):
            raise NotAnImageError(f"a {value.dtype} array of shape {value.shape}")
        value = value.tobytes()
    if isinstance(value, Image.Image):
        return _from_pillow(value)
    if not isinstance(value, bytes | bytearray | memoryview):
        raise NotAnImageError(f"a {type(value).__name__}")
    data = bytes(value)
    jpeg = read_header(data)
    return _from_pillow(_open_with_pillow(data)) if jpeg is None else _from_jpeg(jpeg, quick)


def _from_planes(planes: np.ndarray) -> Picture:
    _, height, width = planes.shape

    def decode(area: Area, shrink: int) -> Part:
        rows = planes[:, : area.bottom]
        return Part(np.stack([rows[channel % len(rows)] for channel in range(3)], -1))

    return Picture(height, width, decode)


def _from_jpeg(jpeg: Jpeg, quick: bool) -> Picture:
    _check_size(jpeg.height, jpeg.width)

    def decode(area: Area, shrink: int) -> Part:
        if jpeg.width < _LEAST_WIDTH_TO_SHRINK:
            shrink = 1
        if quick and shrink == 1 and (part := jpeg.decode_area(area)) is not None:
            return part
        # The last rows of a shortened JPEG lack the colour of those below, so ask for a few more.
        pixels = jpeg.decode(area.bottom + 3 * shrink, shrink, quick)
        return Part(_rgb(_open_with_pillow(jpeg.data))) if pixels is None else Part(pixels, shrink)

    return Picture(jpeg.height, jpeg.width, decode)


def _from_pillow(image: Image.Image) -> Picture:
    _check_size(image.height, image.width)
    return Picture(image.height, image.width, lambda area, shrink: Part(_rgb(image)))


def _open_with_pillow(data: bytes) -> Image.Image:
    with _pillow_errors(data):
        return Image.open(io.BytesIO(data), formats=_FORMATS)


def _rgb(image: Image.Image) -> Pixels:
    with _pillow_errors():
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to 0-255.
            image = Image.fromarray(_eight_bit(np.asarray(image)))
        elif image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # Going straight to RGB makes Pillow warn.
        return np.asarray(image.convert("RGB"))


def _eight_bit(grey: np.ndarray) -> np.ndarray:
    """Deep grey files do not say which value is white: 8 to 14 bits often come stored in 16."""
    values = np.nan_to_num(grey.astype(np.float64), posinf=0, neginf=0)
    values -= min(values.min(), 0)
    peak = values.max()
    if grey.dtype.kind == "f" and (peak <= 1 or (values != values.round()).any()):
        white = 1 if 1 / 16 <= peak <= 1 or not peak else peak
        return (values * (255 / white)).round().astype(np.uint8)
    bits = max(8, int(peak).bit_length())
    return (values / 2.0 ** (bits + bits % 2 - 8)).astype(np.uint8)


@contextmanager
def _pillow_errors(data: bytes = b"") -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise BadImageError(
            f"is in no known format ({len(data)} bytes, starting with {data[:12]!r})"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BadImageError(f"is too large ({error})") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadImageError(f"is damaged or cut short ({error})") from error


def most_pixels() -> int:
    limit = Image.MAX_IMAGE_PIXELS
    return sys.maxsize if limit is None else int(min(limit, sys.maxsize))


def _check_size(height: int, width: int) -> None:
    if height * width > (limit := most_pixels()):
        raise BadImageError(
            f"is too large ({width}x{height} pixels; PIL.Image.MAX_IMAGE_PIXELS allows {limit:,})"
        )
