"""What `Storage` needs from each kind of place. URLs here are normalized, and always literal."""

from contextlib import AbstractContextManager
from typing import BinaryIO, Protocol, TypeAlias

from xla_data._errors import StorageError
from xla_data._storage.files import StoredFile

Listing: TypeAlias = tuple[list[StoredFile], list[str]]
"""Files, and the URLs of folders."""


class Backend(Protocol):
    def stat(self, url: str) -> StoredFile | None:
        """The file of exactly this name; None for a folder or for nothing."""

    def scan(self, folder: str, prefix: str, recursive: bool) -> Listing:
        """The files in `folder` whose names start with `prefix`, and such subfolders' URLs.

        A recursive scan gives files at any depth, and need not give folders.
        """

    def read(self, file: StoredFile, start: int, stop: int) -> bytes:
        """Exactly the stored bytes [start, stop) of that version; the range is not empty."""

    def writer(self, url: str) -> AbstractContextManager[BinaryIO]:
        """A file that appears when the block ends without an error, and else never."""

    def remove(self, url: str) -> None:
        """Deletes a file. One that is already gone is no error."""


class AccessError(StorageError):
    """The credentials do not allow this. Without the right to list, a missing file gives it too."""


class ChangedError(StorageError):
    """The file is no longer the version that was listed."""


class TranscodedError(StorageError):
    """A gzip-encoded object came inflated, as where a proxy drops Accept-Encoding.

    Such a reply ignores Range, so the one for the first range holds all the `contents`.
    """

    contents: bytes | None = None


def changed(file: StoredFile, how: str = "was overwritten or deleted") -> ChangedError:
    return ChangedError(
        f"{file.url} {how} after it was listed. Keep files unchanged while they are read, "
        "and create the dataset again to read the new contents."
    )
