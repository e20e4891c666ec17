"""Finds the fields that hold images, and crops them as a training job would."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xla_data._ops.transform import Rows
from xla_data.vision import RandomResizedCrop
from xla_data.vision._decode import NotAnImageError, open_picture
from xla_data.vision._jpeg import BadImageError

_SIZE = 224


def crops_for(samples: list[Any]) -> Iterator[RandomResizedCrop]:
    """One for each field whose values in these samples are all encoded images, or absent."""
    rows = [sample for sample in samples if isinstance(sample, Mapping)]
    for key in dict.fromkeys(key for row in rows for key in row):
        values = [value for row in rows if not _is_absent(value := row.get(key))]
        if not values or not all(isinstance(value, bytes | list | dict) for value in values):
            continue
        try:
            pictures = [open_picture(value, quick=True) for value in values]
        except (BadImageError, NotAnImageError):
            continue
        side = max(min(picture.height, picture.width) for picture in pictures)
        yield _FillingCrop(min(_SIZE, side), key, values[0])


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, bytes | list) and not value)


class _FillingCrop(RandomResizedCrop):
    """Decodes `substitute` for a row that has no image."""

    def __init__(self, size: int, key: str, substitute: Any) -> None:
        super().__init__(size, key)
        self._substitute = substitute

    def _image(self, holder: Any) -> Any:
        return holder.get(self._key)

    def _map_batches(self, rows: Rows, batches: list[Any], sizes: list[int]) -> list[Any]:
        filled = [{self._key: [None] * n, **batch} for batch, n in zip(batches, sizes, strict=True)]
        return super()._map_batches(rows, filled, sizes)

    def _render_rows(self, images: list[Any], rows: Rows, sizes: list[int]) -> list[np.ndarray]:
        images = [self._substitute if _is_absent(image) else image for image in images]
        return super()._render_rows(images, rows, sizes)
