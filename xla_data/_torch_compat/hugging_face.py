"""What the loader must know of Hugging Face's `IterableDataset`, alone or inside a wrapper."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

_DEEPEST = 3
_WIDEST = 256


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, _stream_class() or ())


def streams_in(dataset: Any) -> list[Any]:
    """The Hugging Face streams that `dataset` is or holds."""
    return list({id(s): s for s in _find(dataset, 0)}.values()) if _stream_class() else []


def is_split_by_node(dataset: Any) -> bool:
    return any(s._distributed and s._distributed.world_size > 1 for s in streams_in(dataset))


def state_loses_rows(dataset: Any) -> bool:
    """Whether it holds one of the two cases that their `state_dict` documents as inexact."""
    steps = [step for stream in streams_in(dataset) for step in _steps(stream._ex_iterable)]
    return any(_is_shuffle(step) or _maps_tables(step) for step in steps)


def forget_loaded_state(dataset: Any) -> None:
    """A stream would start every later pass from that state too, unless its epoch is changed."""
    for stream in streams_in(dataset):
        stream.load_state_dict({})


class EpochNumbers:
    """Sets the epoch of a dataset's streams, which decides their shuffle and which state fits."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._last_set = 0

    def get(self) -> list[int]:
        return [stream.epoch for stream in streams_in(self._dataset)]

    def restore(self, saved: list[int], loader_epoch: int) -> None:
        for stream, epoch in zip(streams_in(self._dataset), saved, strict=False):
            stream.set_epoch(epoch)
        self._last_set = loader_epoch

    def follow(self, loader_epoch: int) -> None:
        """Leaves alone a stream that is not shuffled, or whose epoch the user sets."""
        for stream in streams_in(self._dataset):
            if stream.epoch == self._last_set and any(
                map(_is_shuffle, _steps(stream._ex_iterable))
            ):
                stream.set_epoch(loader_epoch)
        self._last_set = loader_epoch


def _stream_class() -> type | None:
    return getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", None)


def _find(thing: Any, depth: int) -> Iterator[Any]:
    if is_stream(thing):
        yield thing
    elif depth < _DEEPEST:
        held = thing if isinstance(thing, dict | list | tuple) else getattr(thing, "__dict__", ())
        if len(held) <= _WIDEST and not isinstance(thing, type | type(sys)):
            for item in list(held.values() if isinstance(held, Mapping) else held):
                yield from _find(item, depth + 1)


def _steps(last: Any) -> Iterator[Any]:
    yield last
    for each in getattr(last, "ex_iterables", None) or [getattr(last, "ex_iterable", None)]:
        if each is not None:
            yield from _steps(each)


def _is_shuffle(step: Any) -> bool:
    return type(step).__name__ == "BufferShuffledExamplesIterable"


def _maps_tables(step: Any) -> bool:
    formatting = getattr(step, "formatting", None)
    return bool(getattr(step, "batched", False) and formatting and formatting.is_table)
