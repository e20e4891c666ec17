"""A warning that is given once, however many workers have cause to give it."""

import errno
import os
import secrets
import socket
import warnings
import weakref
from typing import Any

from xla_data._errors import XlaDataWarning


class WarnOnce:
    """Uses no file, since a full disk is what it most often reports.

    Threads and forked workers race for the one byte in a pipe. Copies that were pickled cannot,
    so they race to bind a name in Linux's abstract namespace, which ends with its process.
    """

    def __init__(self, name: str | None = None, given: bool = False) -> None:
        self._name = name or f"\0xla_data-{secrets.token_hex(8)}"
        self._given = given
        self._token, inlet = os.pipe()
        os.write(inlet, b"!")
        os.close(inlet)
        os.set_blocking(self._token, False)
        weakref.finalize(self, os.close, self._token).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return WarnOnce, (self._name, self._given)

    def warn(self, message: str) -> None:
        if not self._given:
            self._given = True
            if self._won():
                warnings.warn(message, XlaDataWarning, stacklevel=2)

    def _won(self) -> bool:
        try:
            if not os.read(self._token, 1):
                return False
            claim = socket.socket(socket.AF_UNIX)
            weakref.finalize(self, claim.close)
            claim.bind(self._name)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EADDRINUSE)
        return True
