"""The two crops: which box each takes, and how they meet samples and batches."""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from xla_data._errors import CorruptRecordError, SchemaError, UsageError
from xla_data._native import _core
from xla_data._ops.transform import NativeTransform, Rows
from xla_data._timing import stage
from xla_data.vision._decode import NotAnImageError, Picture, most_pixels, open_picture
from xla_data.vision._jpeg import BadImageError
from xla_data.vision._resample import Box, render

# A flip, a position, and ten attempts at an area and a ratio.
_UNIFORMS = 3 + 2 * 10


class _Crop(NativeTransform):
    _decodes_quickly = False

    def __init__(self, size: int | Sequence[int], key: str | int) -> None:
        sides = tuple(size) if isinstance(size, Sequence) else (size, size)
        if len(sides) != 2 or not all(isinstance(side, Integral) and side > 0 for side in sides):
            raise UsageError(f"size must be a positive integer or (height, width), not {size!r}.")
        self._size = int(sides[0]), int(sides[1])
        self._key = key

    @abstractmethod
    def _box(self, height: int, width: int, uniforms: list[float]) -> Box: ...

    @abstractmethod
    def _settings(self) -> tuple[Any, ...]: ...

    def _fingerprint(self) -> tuple[Any, ...]:
        """Spelt out, so that a cache of crops outlives our private names and the Python version."""
        return self._size, self._key, *self._settings()

    def __call__(self, sample: Any, rng: np.random.Generator | None = None) -> Any:
        """Transforms one sample, for use inside a function of your own."""
        if rng is None and self._needs_rng:
            raise UsageError(f"{type(self).__name__} needs a generator: call crop(sample, rng).")
        uniforms = [] if rng is None else rng.random(_UNIFORMS).tolist()
        out = np.empty((3, *self._size), np.uint8)
        try:
            render(*self._plan(self._image(sample), uniforms), out)
        except (BadImageError, NotAnImageError) as problem:
            raise self._explained(problem, "the sample") from problem.__cause__
        return self._replaced(sample, torch.from_numpy(out))

    def _map_samples(self, rows: Rows) -> list[Any]:
        samples = rows.samples()
        # Each has a storage of its own: saving or sharing a view would carry the whole batch.
        crops = self._render_rows(list(map(self._image, samples)), rows, [1] * len(samples))
        return [
            self._replaced(sample, torch.from_numpy(crop[0]))
            for sample, crop in zip(samples, crops, strict=True)
        ]

    def _map_batches(self, rows: Rows, batches: list[Any], sizes: list[int]) -> list[Any]:
        images = [image for batch in batches for image in _rows_of(self._image(batch))]
        crops = map(torch.from_numpy, self._render_rows(images, rows, sizes))
        return list(map(self._replaced, batches, crops))

    def _render_rows(self, images: list[Any], rows: Rows, sizes: list[int]) -> list[np.ndarray]:
        """An array of crops for each of `sizes`, which add up to the number of images."""
        shapes = [(size, 3, *self._size) for size in sizes]
        # The pool rounds sizes up, which would waste memory in samples that a user keeps.
        outs = [
            np.empty(shape, np.uint8)
            if shape[0] == 1
            else _core.empty(math.prod(shape)).reshape(shape)
            for shape in shapes
        ]
        with stage("transform"):
            uniforms = rows.uniforms(_UNIFORMS) if self._needs_rng else np.empty((len(images), 0))
            remaining = self._render_natively(images, uniforms, outs)
            planes = [crop for out in outs for crop in out] if remaining else []
            # All the Python comes first: between two decodes it would run from cold caches.
            jobs: deque[tuple[Picture, Box]] = deque()
            try:
                for row in remaining:
                    jobs.append(self._plan(images[row], uniforms[row].tolist()))
                for row in remaining:
                    render(*jobs.popleft(), planes[row])  # Pillow's pictures keep their pixels.
            except (BadImageError, NotAnImageError) as problem:
                raise self._explained(problem, rows.name(row)) from problem.__cause__
        return outs

    def _render_natively(
        self, images: list[Any], uniforms: np.ndarray, outs: list[np.ndarray]
    ) -> Sequence[int]:
        """Does what it can in one call of the core, and returns the remaining rows."""
        return range(len(images))

    def _plan(self, image: Any, uniforms: list[float]) -> tuple[Picture, Box]:
        picture = open_picture(image, self._decodes_quickly)
        return picture, self._box(picture.height, picture.width, uniforms)

    def _image(self, holder: Any) -> Any:
        if isinstance(holder, Mapping):
            if self._key in holder:
                return holder[self._key]
            advice = f"They have {list(holder)}; pass the right one as key=."
        elif isinstance(holder, list | tuple) and self._key in range(len(holder)):
            return holder[int(self._key)]
        else:
            advice = "Give it dicts, or tuples together with the image's position as key=."
        raise SchemaError(f"{type(self).__name__} finds no {self._key!r} in the samples. {advice}")

    def _replaced(self, holder: Any, image: torch.Tensor) -> Any:
        if isinstance(holder, Mapping):
            return {**holder, self._key: image}
        fields = [image if at == self._key else field for at, field in enumerate(holder)]
        return getattr(holder, "_make", type(holder))(fields)

    def _explained(self, problem: Exception, where: str) -> Exception:
        if isinstance(problem, NotAnImageError):
            return SchemaError(
                f"{self._key!r} of {where} is {problem}. {type(self).__name__} takes encoded "
                "bytes, a uint8 CHW tensor or a PIL image."
            )
        return CorruptRecordError(
            f"The image under {self._key!r} in {where} {problem}. Replace or remove that sample."
        )


class RandomResizedCrop(_Crop):
    """Resizes a random part of the image under `key` to a uint8 tensor of 3 x `size`.

    Use it as `dataset.map(RandomResizedCrop(224), random=True)`. `scale` bounds the part's share
    of the area and `ratio` its width over its height, as in torchvision. With `flip`, half of the
    results are mirrored.
    """

    _needs_rng = True
    _decodes_quickly = True

    def __init__(
        self,
        size: int | Sequence[int],
        key: str | int = "image",
        *,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = True,
    ) -> None:
        super().__init__(size, key)
        for name, bounds in ("scale", scale), ("ratio", ratio):
            if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1] < math.inf:
                raise UsageError(f"{name} must be (low, high) with 0 < low <= high, not {bounds}.")
        self._scale, self._ratio, self._flip = tuple(scale), tuple(ratio), flip

    def _settings(self) -> tuple[Any, ...]:
        return "RandomResizedCrop", self._scale, self._ratio, self._flip

    def _box(self, height: int, width: int, uniforms: list[float]) -> Box:
        return Box(*self._native().box(height, width, uniforms))

    def _render_natively(
        self, images: list[Any], uniforms: np.ndarray, outs: list[np.ndarray]
    ) -> Sequence[int]:
        return self._native().render(tuple(images), uniforms, most_pixels(), outs)

    def _native(self) -> _core.RandomCrop:
        return _core.RandomCrop(self._scale, self._ratio, bool(self._flip))


class CenterCrop(_Crop):
    """Resizes the middle of the image under `key` to a uint8 tensor of 3 x `size`.

    The crop spans `fraction` of the shorter side, so `CenterCrop(224)` is torchvision's
    `Resize(256)` followed by `CenterCrop(224)`.
    """

    def __init__(
        self, size: int | Sequence[int], key: str | int = "image", *, fraction: float = 0.875
    ) -> None:
        super().__init__(size, key)
        if not 0 < fraction <= 1:
            raise UsageError(f"fraction must be above 0 and at most 1, not {fraction}.")
        self._fraction = fraction

    def _settings(self) -> tuple[Any, ...]:
        return "CenterCrop", self._fraction

    def _box(self, height: int, width: int, uniforms: list[float]) -> Box:
        rows, columns = self._size
        zoom = max(round(rows / self._fraction) / height, round(columns / self._fraction) / width)
        top, box_height = _middle(height, zoom, rows)
        left, box_width = _middle(width, zoom, columns)
        return Box(top, left, box_height, box_width)


def _rows_of(column: Any) -> Any:
    if isinstance(column, Mapping):  # Hugging Face's image structs, collated.
        return [dict(zip(column, row, strict=True)) for row in zip(*column.values(), strict=True)]
    return column


def _middle(side: int, zoom: float, kept: int) -> tuple[float, float]:
    """Start and extent along one side, rounded as a resize and then a crop would round them."""
    resized = int(side * zoom + 1e-6)
    return round((resized - kept) / 2) * side / resized, kept * side / resized
