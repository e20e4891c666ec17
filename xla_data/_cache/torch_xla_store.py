"""Reads the folders of torch_xla's `CachedDataset`: METADATA, and a `torch.save` file a sample."""

import io
import json
import pickle
import re
from dataclasses import dataclass

import numpy as np
import torch

from xla_data._cache.codec.encode import encode
from xla_data._cache.manifest import Manifest
from xla_data._cache.store import Damage, Found, Mask, Store
from xla_data._cache.torch_zip import as_zip
from xla_data._errors import CorruptRecordError, StorageError
from xla_data._order.order import Indices
from xla_data._storage.files import basename, join
from xla_data._storage.store import Storage
from xla_data._timing import count


@dataclass(frozen=True)
class TorchXlaStore(Store):
    """Never writes: a file for each sample is what makes that format slow."""

    storage: Storage
    folder: str
    length: int
    files_per_folder: int
    created: float

    @staticmethod
    def find(storage: Storage, folder: str) -> "TorchXlaStore | None":
        file = storage.find(join(folder, "METADATA"))
        if file is None:
            return None
        try:
            facts = json.loads(storage.read(file))
            length, base = int(facts["count"]), int(facts["max_files_per_folder"])
        except (ValueError, TypeError, KeyError):
            length = base = -1
        if length < 0 or base < 2:
            raise CorruptRecordError(
                f"{file.url} is not the METADATA of a torch_xla CachedDataset, a JSON object "
                'with "count" and "max_files_per_folder". Restore it, or choose another path.'
            )
        return TorchXlaStore(storage, folder, length, base, file.mtime)

    def manifest(self) -> Manifest:
        """As for the foreign dataset that filled the folder."""
        identity = {"kind": "foreign", "length": self.length}
        return Manifest(self.length, None, None, identity, "torch", id="torch_xla")

    def url_of(self, index: int) -> str:
        """The folders are the index's digits in that base but the last, as many as the count's."""
        digits: list[str] = []
        rest, span = index // self.files_per_folder, self.length // self.files_per_folder
        while span:
            rest, digit = divmod(rest, self.files_per_folder)
            digits.insert(0, str(digit))
            span //= self.files_per_folder
        return join(self.folder, *digits, f"{index}.pt")

    def stored(self) -> Mask:
        stored = np.zeros(self.length, bool)
        for file in self.storage.list(self.folder, recursive=True):
            name = re.fullmatch(r"([0-9]+)\.pt", basename(file.url))
            if name and int(name[1]) < self.length and file.url == self.url_of(int(name[1])):
                stored[int(name[1])] = True
        return stored

    def missing(self, indices: Indices, *, look: bool = False) -> Mask:
        return np.full(len(indices), look)  # Only `warmup` looks, at what `stored` left out.

    def read_each(self, indices: Indices) -> list[Found]:
        return [self._read(index) for index in indices.tolist()]

    def append(self, indices: Indices, payloads: list[bytes]) -> None:
        raise StorageError(
            f"it is in torch_xla's format, which is only read; `xla-data cache convert "
            f"{self.folder}` makes it writable"
        )

    def _read(self, index: int) -> Found:
        file = self.storage.find(self.url_of(index))
        if file is None:
            return None
        data = self.storage.read(file)
        count("bytes_read", len(data))
        try:
            sample = torch.load(io.BytesIO(as_zip(data)), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            if named:
                return Damage(
                    f"{file.url} needs {named[1]}, which weights_only loading refuses (if you "
                    "trust it, allow it with torch.serialization.add_safe_globals)"
                )
            return Damage(f"{file.url} is not a file that weights_only loading accepts")
        except Exception as error:  # Torch has no one type for a torn file.
            return Damage(f"{file.url} cannot be loaded ({type(error).__name__}: {error!s:.80})")
        return encode(index, sample)
