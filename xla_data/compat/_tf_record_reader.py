"""`TfRecordReader`, which torch_xla had until version 2.0."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch

from xla_data._errors import UsageError
from xla_data._formats.tfrecord.framing import Block
from xla_data._formats.tfrecord.reader import blocks
from xla_data._native import _core
from xla_data._storage.store import Storage


class TfRecordReader:
    """Reads one TFRecord file, local or remote, a record at a time.

    `transforms` maps a feature's name to a function of its value, or to "STR" to decode it.
    Compression is found from the content and reads are sized by the storage, so `compression`
    and `buffer_size` change nothing.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        compression: str = "",
        buffer_size: int = 16 * 1024 * 1024,
        transforms: Mapping[str, Callable[[Any], Any] | Literal["STR"]] | None = None,
    ) -> None:
        if str(compression or "").upper() not in ("", "ZLIB", "GZIP"):
            raise UsageError(f"compression must be '', 'ZLIB' or 'GZIP', not {compression!r}.")
        self._transforms = dict(transforms or {})
        for name, transform in self._transforms.items():
            if not callable(transform) and transform != "STR":
                raise UsageError(
                    f"The transform of {name!r} is {transform!r}. Give a function or 'STR'."
                )
        storage = Storage()
        self._blocks = blocks(storage, storage.stat(os.fspath(path)))
        self._block: Block | None = None
        self._row = 0
        self._failure: Exception | None = None

    def read_record(self) -> bytes | None:
        """The next record, or None at the end."""
        block = self._advance()
        return None if block is None else _core.payloads(self._current(block))[0]

    def read_example(self) -> dict[str, Any] | None:
        """The next `Example`, or None at the end.

        Numbers are 1-D int64 or float32 tensors. One bytes value is a 1-D int8 tensor, and any
        other count of them a list of such tensors.
        """
        block = self._advance()
        if block is None:
            return None
        try:
            ((features, _),) = _core.decode(self._current(block))
            return {
                name: self._convert(name, values)
                for name, values in features.items()
                if values is not None
            }
        except _core.RecordError as error:
            raise block.explain(error, self._row) from None

    def _advance(self) -> Block | None:
        # A generator that has raised looks finished, and None would pass for the end of the file.
        if self._failure is not None:
            raise self._failure
        self._row += 1
        if self._block is None or self._row >= len(self._block):
            try:
                self._block, self._row = next(self._blocks, None), 0
            except Exception as error:
                self._failure = error
                raise
            except BaseException:
                self._failure = UsageError("This reader was interrupted. Make a new one.")
                raise
        return self._block

    def _current(self, block: Block) -> _core.Selection:
        return block.selection(self._row, self._row + 1)

    def _convert(self, name: str, values: Any) -> Any:
        transform = self._transforms.get(name)
        if isinstance(values, np.ndarray):
            if transform == "STR":
                raise UsageError(f"Feature {name!r} holds numbers, so 'STR' cannot decode it.")
            value: Any = torch.from_numpy(values)
        else:
            value = [_text(name, item) if transform == "STR" else _int8(item) for item in values]
            value = value[0] if len(value) == 1 else value
        return transform(value) if callable(transform) else value


def _text(name: str, data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        cause = f"feature {name!r} is not UTF-8 text. Take its 'STR' out of the transforms"
        raise _core.RecordError(0, "schema", cause) from None


def _int8(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.int8).copy())
