"""The caches under a path, and the store that suits each."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from xla_data._cache import manifest
from xla_data._cache.local import LocalStore
from xla_data._cache.manifest import Manifest
from xla_data._cache.remote import RemoteStore, shard_samples
from xla_data._cache.store import Store
from xla_data._cache.torch_xla_store import TorchXlaStore
from xla_data._errors import StorageError
from xla_data._storage.file_cache import FileCache, default_cache
from xla_data._storage.files import StoredFile, is_local, join
from xla_data._storage.store import Storage


@dataclass(frozen=True)
class Opened:
    folder: str
    manifest: Manifest
    store: Store
    created: float = 0.0
    unwritable: Exception | None = None


@dataclass(frozen=True)
class CachePath:
    """A cache's path, and the means to reach it."""

    path: str
    storage: Storage
    file_cache: FileCache | None = None

    def manifests(self) -> dict[str, StoredFile]:
        return manifest.find_all(self.storage, self.path)

    def open(self, folder: str, file: StoredFile) -> Opened:
        facts = manifest.read(self.storage, file)
        return Opened(folder, facts, self.store(folder, facts), file.mtime)

    def find(self, folder: str) -> Opened | None:
        file = self.storage.find(join(folder, manifest.NAME))
        return None if file is None else self.open(folder, file)

    def open_all(self) -> list[Opened]:
        return [self.open(*found) for found in self.manifests().items()]

    def open_torch_xla(self) -> Opened | None:
        store = TorchXlaStore.find(self.storage, self.path)
        return None if store is None else Opened(self.path, store.manifest(), store, store.created)

    def create(self, facts: Manifest, sample_bytes: Callable[[], int]) -> Opened:
        folder, unwritable = facts.folder_under(self.path), None
        if not is_local(folder):
            facts = dataclasses.replace(facts, shard_samples=shard_samples(sample_bytes()))
        try:
            facts = manifest.establish(self.storage, folder, facts)
        except (OSError, StorageError) as error:
            unwritable = error
        return Opened(folder, facts, self.store(folder, facts), unwritable=unwritable)

    def store(self, folder: str, facts: Manifest) -> Store:
        if is_local(folder):
            return LocalStore(folder, facts.length)
        cache = self.file_cache or default_cache()
        return RemoteStore(self.storage, cache, folder, facts)
