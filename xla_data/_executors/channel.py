"""Carries tasks and batches between two processes, without any named shared memory.

A small message goes through the socket. A large one is written to a slab: an anonymous file that
both sides map, and that the kernel frees with its last user, however they end. The slab's first
byte says whether it is in use, so the sender fills it again once the receiver has let go. Large
tensors are views of their slab, which makes the sender's copy the only one.
"""

import io
import mmap
import os
import pickle
import select
import socket
import struct
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch

_HEADER = struct.Struct("<qq")  # the slab's number or -1, and the payload's size
_ALIGNMENT = 64
_THROUGH_SOCKET = 32 * 1024
# Smaller parts are copied out, so that keeping a batch's labels does not keep its images' slab.
_LEND_FROM = 128 * 1024
# Each slab holds a descriptor. Someone who keeps more batches than this is given copies.
_MAX_LENT = 32

_lent: set[object] = set()


def anonymous_file(size: int) -> int:
    """The descriptor of a file of zeros that has no name."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("xla_data")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def write_file(parts: Sequence[memoryview]) -> int:
    """The descriptor of an anonymous file that holds `parts`."""
    parts, size = _with_table(parts)
    descriptor = anonymous_file(size)
    with mmap.mmap(descriptor, 0) as memory:
        _lay_out(memory, 0, parts)
    return descriptor


def read_file(descriptor: int) -> list[memoryview]:
    """The parts of such a file. A process that writes to one changes only its own copy."""
    return list(_split(memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))))


class Channel:
    """One end of a socket pair. One thread may send while another receives."""

    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)
        self._socket = end
        self._outgoing: list[mmap.mmap] = []
        self._incoming: dict[int, mmap.mmap] = {}
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)

    def send(self, parts: Sequence[memoryview]) -> None:
        """Sends what `encode` made. Raises OSError if the other side has gone."""
        parts, size = _with_table(parts)
        if size <= _THROUGH_SOCKET:
            message = bytearray(_HEADER.pack(-1, size)) + bytes(size)
            _lay_out(message, _HEADER.size, parts)
            self._socket.sendall(message)
            return
        number, descriptors = self._free_slab(_ALIGNMENT + size)
        try:
            slab = self._outgoing[number]
            slab[0] = 1
            _lay_out(slab, _ALIGNMENT, parts)
            if descriptors:
                socket.send_fds(self._socket, [_HEADER.pack(number, size)], descriptors)
            else:
                self._socket.sendall(_HEADER.pack(number, size))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def ready(self, seconds: float) -> bool:
        """Waits until `receive` has something to say."""
        return bool(self._poll.poll(seconds * 1000))

    def receive(self) -> list[Any]:
        """The next message, for `decode`. Raises EOFError or OSError if the other side has gone."""
        header, descriptors, flags, _ = socket.recv_fds(self._socket, _HEADER.size, 1)
        if flags & socket.MSG_CTRUNC:
            raise OSError("too many files are open; raise the limit with `ulimit -n`")
        number, size = _HEADER.unpack(header + self._read(_HEADER.size - len(header)))
        if number < 0:
            return [bytearray(part) for part in _split(memoryview(self._read(size)))]
        for descriptor in descriptors:
            try:
                self._incoming[number] = mmap.mmap(descriptor, 0)
            finally:
                os.close(descriptor)
        return _borrow(self._incoming[number], size)

    def hang_up(self) -> None:
        """Tells the other side, and wakes whichever thread waits on this one."""
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            return  # Already closed.

    def close(self) -> None:
        self._socket.close()
        self._outgoing = []
        self._incoming = {}

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (received := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[received:]
        return data

    def _free_slab(self, size: int) -> tuple[int, list[int]]:
        """A slab's number and, if it is new, its descriptor."""
        free = [number for number, slab in enumerate(self._outgoing) if not slab[0]]
        for number in free:
            if len(self._outgoing[number]) >= size:
                return number, []
        # Pages cost nothing until they are written, so leave room for batches that vary.
        descriptor = anonymous_file(2 * size)
        number = free[0] if free else len(self._outgoing)
        self._outgoing[number : number + 1] = [mmap.mmap(descriptor, 0)]
        return number, [descriptor]


def encode(message: Any, pickler: type[pickle.Pickler] | None = None) -> list[memoryview]:
    """A pickle, followed by the memory of its tensors and arrays."""
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    (pickler or _Pickler)(file, protocol=5, buffer_callback=buffers.append).dump(message)
    return [file.getbuffer(), *(buffer.raw() for buffer in buffers)]


def decode(parts: Sequence[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def reduce_tensor(value: Any) -> Any:
    """A `reducer_override` that sends a tensor's own memory, rather than its whole storage."""
    if type(value) is not torch.Tensor or not is_plain(value):
        return NotImplemented
    # A clone has no gaps and keeps a memory format such as channels_last.
    dense = value if value.is_contiguous() else value.clone()
    memory: Any = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return _tensor, (pickle.PickleBuffer(memory), dense.dtype, dense.shape[:], dense.stride())


class _Pickler(pickle.Pickler):
    reducer_override = staticmethod(reduce_tensor)


class ByValuePickler(cloudpickle.Pickler):
    """Sends the classes that the user's script defines, where only one side has run it."""

    def reducer_override(self, value: Any) -> Any:
        reduced = reduce_tensor(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def is_plain(tensor: torch.Tensor) -> bool:
    unusual = (
        tensor.requires_grad
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.is_conj()
        or tensor.is_neg()
        or vars(tensor)
    )
    return not unusual and tensor.is_cpu and tensor.layout == torch.strided and tensor.numel() > 0


def _tensor(
    memory: Any, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def _with_table(parts: Sequence[memoryview]) -> tuple[list[memoryview], int]:
    """`parts` behind a table of their sizes, and the room that all of them take."""
    table = struct.pack(f"<{len(parts) + 1}q", len(parts), *(part.nbytes for part in parts))
    parts = [memoryview(table), *parts]
    return parts, sum(_aligned(part.nbytes) for part in parts)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _lay_out(target: bytearray | mmap.mmap, start: int, parts: Sequence[memoryview]) -> None:
    for part in parts:
        target[start : start + part.nbytes] = part
        start += _aligned(part.nbytes)


def _split(payload: Any) -> list[Any]:
    (count,) = struct.unpack_from("<q", payload)
    start = _aligned(8 * (count + 1))
    parts = []
    for size in struct.unpack_from(f"<{count}q", payload, 8):
        parts.append(payload[start : start + size])
        start += _aligned(size)
    return parts


def _borrow(slab: mmap.mmap, size: int) -> list[Any]:
    lease = np.frombuffer(slab, np.uint8, size, _ALIGNMENT)  # Every slice keeps this array alive.
    may_lend = len(_lent) < _MAX_LENT
    token = object()
    _lent.add(token)
    weakref.finalize(lease, _give_back, slab, token, os.getpid()).atexit = False
    return [part if may_lend and len(part) >= _LEND_FROM else part.copy() for part in _split(lease)]


def _give_back(slab: mmap.mmap, token: object, pid: int) -> None:
    _lent.discard(token)
    if os.getpid() == pid:  # A forked child drops only its own view of the batch.
        slab[0] = 0
