"""Feature specs: what to take from each record, and in which shape and dtype."""

import dataclasses
import math
import operator
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from xla_data._errors import UsageError

Shape = tuple[int | None, ...]

_MOST_VALUES = 2**31 - 1
_INTEGER_DTYPES = (
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8, torch.bool),
)
_FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class _Spec:
    def __repr__(self) -> str:
        """Code that makes an equal spec, without the arguments that are at their defaults."""
        arguments = []
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if field.default is dataclasses.MISSING:
                arguments.append(repr(value))
            elif value != field.default:
                arguments.append(f"{field.name}={_as_code(value)}")
        return f"xd.{type(self).__name__}({', '.join(arguments)})"


def _as_code(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_as_code, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


@dataclass(frozen=True, repr=False)
class Feature(_Spec):
    """What `Int64`, `Float` and `Bytes` share."""

    shape: Shape = ()
    default: Any = None
    _: KW_ONLY
    pad_to: int | None = None
    pad_value: Any = 0
    truncate: bool = False

    _kind: ClassVar[int]
    """The field of tf.train.Feature that holds such values."""

    def __post_init__(self) -> None:
        settle = object.__setattr__
        settle(self, "shape", _checked_shape(self.shape))
        settle(self, "pad_to", _checked_pad_to(self.pad_to, self.truncate))
        settle(self, "pad_value", self._checked_value(self.pad_value, "pad_value"))
        if self.pad_to is not None and not self._ragged:
            raise UsageError(f"pad_to needs a ragged shape such as (None,), not {self.shape}.")
        if self._unit * (self.pad_to or 1) > _MOST_VALUES:
            raise UsageError(f"{self!r} asks for more values than a record can hold.")
        if self.default is not None:
            settle(self, "default", self._checked_default())

    @property
    def _ragged(self) -> bool:
        return self.shape[:1] == (None,)

    @property
    def _inner(self) -> tuple[int, ...]:
        """The fixed dimensions."""
        return tuple(size for size in self.shape if size is not None)

    @property
    def _unit(self) -> int:
        return math.prod(self._inner)

    def _checked_value(self, value: Any, role: str) -> Any:
        raise NotImplementedError

    def _checked_default(self) -> Any:
        """One value, which fills the shape, or a flat tuple of all of them."""
        given = self.default.tolist() if hasattr(self.default, "tolist") else self.default
        if not isinstance(given, list | tuple):
            return self._checked_value(given, "default")
        flat = np.array(given, dtype=object).ravel()
        if len(flat) % self._unit if self._ragged else len(flat) != self._unit:
            raise UsageError(f"a default of {len(flat)} values does not fit shape {self.shape}.")
        return tuple(self._checked_value(value, "default") for value in flat)


def _checked_shape(shape: Any) -> Shape:
    try:
        given = tuple(shape) if np.iterable(shape) else (shape,)
        sizes = tuple(None if size in (None, -1) else operator.index(size) for size in given)
    except TypeError:
        raise UsageError(f"shape must be a tuple of sizes, not {shape!r}.") from None
    inner = sizes[1:] if sizes[:1] == (None,) else sizes
    if any(size is None or size < 1 for size in inner):
        raise UsageError(f"shape {shape!r}: sizes are positive, and only the first may be None.")
    return sizes


def _checked_pad_to(pad_to: Any, truncate: bool) -> int | None:
    if pad_to is None:
        if truncate:
            raise UsageError("truncate=True needs pad_to, the length to cut to.")
        return None
    if not isinstance(pad_to, int | np.integer) or pad_to < 1:
        raise UsageError(f"pad_to must be a positive integer, not {pad_to!r}.")
    return int(pad_to)


def _check_dtype(spec: "Int64 | Float", allowed: tuple[torch.dtype, ...]) -> None:
    if spec.dtype not in allowed:
        raise UsageError(
            f"{type(spec).__name__} cannot give dtype {spec.dtype!r}. "
            f"Choose one of {', '.join(map(str, allowed))}."
        )


@dataclass(frozen=True, repr=False)
class Int64(Feature):
    """An int64 feature, as a tensor. A value that does not fit `dtype` is an error.

    A leading `None` in `shape` makes it ragged: a batch then holds a list of tensors, unless
    `pad_to` fixes that dimension, filling it with `pad_value`. A longer row is an error unless
    `truncate` is set. `default` stands in for a feature that is absent, or that is empty although
    its shape is fixed. An absent ragged feature without a default is empty.
    """

    dtype: torch.dtype = torch.int64

    _kind = 3

    def __post_init__(self) -> None:
        _check_dtype(self, _INTEGER_DTYPES)
        super().__post_init__()

    def _checked_value(self, value: Any, role: str) -> int:
        if not isinstance(value, int | np.integer | np.bool_):
            raise UsageError(f"the {role} of an Int64 must be an integer, not {value!r}.")
        limits = None if self.dtype == torch.bool else torch.iinfo(self.dtype)
        if not (limits.min <= int(value) <= limits.max if limits else value in (0, 1)):
            raise UsageError(f"the {role} {value} overflows {self.dtype}. Ask for a wider dtype.")
        return int(value)


@dataclass(frozen=True, repr=False)
class Float(Feature):
    """A float feature, as a tensor. The arguments are those of `Int64`.

    A narrower `dtype` rounds to the nearest; a finite value that would become infinite is an error.
    """

    dtype: torch.dtype = torch.float32

    _kind = 2

    def __post_init__(self) -> None:
        _check_dtype(self, _FLOAT_DTYPES)
        super().__post_init__()

    def _checked_value(self, value: Any, role: str) -> float:
        if not isinstance(value, int | float | np.integer | np.floating):
            raise UsageError(f"the {role} of a Float must be a number, not {value!r}.")
        if math.isfinite(value) and math.fabs(value) > torch.finfo(self.dtype).max:
            raise UsageError(f"the {role} {value} overflows {self.dtype}. Ask for a wider dtype.")
        return float(value)


@dataclass(frozen=True, repr=False)
class Bytes(Feature):
    """A bytes feature: `bytes`, or nested lists of them for a shape. Otherwise as `Int64`."""

    _: KW_ONLY
    pad_value: Any = b""

    _kind = 1

    def _checked_value(self, value: Any, role: str) -> bytes:
        if not isinstance(value, bytes | bytearray | str):
            raise UsageError(f"the {role} of a Bytes must be bytes or str, not {value!r}.")
        return value.encode() if isinstance(value, str) else bytes(value)


@dataclass(frozen=True, repr=False)
class Sequence(_Spec):
    """A feature list of a SequenceExample, each of whose steps is a `feature`.

    Steps of one shape stack into a tensor, and a batch holds a list of those, unless `pad_to`
    fixes the number of steps, adding steps of the feature's `pad_value`. An absent list has none.
    """

    feature: Feature
    _: KW_ONLY
    pad_to: int | None = None
    truncate: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.feature, Feature):
            raise UsageError(f"Sequence takes an Int64, Float or Bytes, not {self.feature!r}.")
        object.__setattr__(self, "pad_to", _checked_pad_to(self.pad_to, self.truncate))
        if self.pad_to and self.feature._ragged and self.feature.pad_to is None:
            raise UsageError("a padded Sequence of ragged steps needs pad_to on its feature too.")


@dataclass(frozen=True, repr=False)
class Ragged(_Spec):
    """Any number of `feature`s in each record, which a batch holds as `values` and `offsets`.

    `pad_to` fixes the length of a whole batch's `values`, as XLA needs, by adding zeros after the
    last row. A batch that has more is an error. An absent feature has no values, or its `default`.
    """

    feature: Int64 | Float
    _: KW_ONLY
    pad_to: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.feature, Int64 | Float) or self.feature.pad_to is not None:
            raise UsageError(
                f"Ragged takes an Int64 or Float that has no pad_to of its own, not "
                f"{self.feature!r}. Write, for example, Ragged(Int64(), pad_to=65536)."
            )
        object.__setattr__(self, "pad_to", _checked_pad_to(self.pad_to, False))
        if self.feature._unit * (self.pad_to or 1) > _MOST_VALUES:
            raise UsageError(f"{self!r} asks for more than {_MOST_VALUES:,} values. Lower pad_to.")


Features = Mapping[str, Feature | Sequence | Ragged | str]
"""By name. The strings are the `tfrecord` package's: "int", "float" and "byte"."""
