"""Takes over a cache whose key says too little: one of release 0.1, or of torch_xla.

Such a cache is compared with the source once. The source's key is then recorded, so that from there
on the cache serves that source alone, as any other does.
"""

import contextlib
import hashlib
import time
from collections.abc import Iterator

import numpy as np

from xla_data._cache import checks
from xla_data._cache.folders import Opened
from xla_data._cache.manifest import Manifest
from xla_data._cache.source import Source
from xla_data._cache.torch_xla_store import TorchXlaStore
from xla_data._errors import StorageError
from xla_data._fingerprint.keys import Survey
from xla_data._order.order import Indices
from xla_data._order.permutation import permute
from xla_data._progress import progress
from xla_data._storage.file_cache import cache_root
from xla_data._storage.files import join
from xla_data._storage.store import Storage

_COMPARED = 400
"""A change to one sample in a hundred escapes so many once in fifty times."""
_SECONDS = 60.0
_CHUNK = 16


def adopt(storage: Storage, old: Opened, source: Source, found: Survey, wanted: Manifest) -> bool:
    """Whether `old` holds the samples of this source."""
    facts = old.manifest
    # A source that needs a version now had none then.
    versions = (wanted.version, None) if found.unknown else (wanted.version,)
    if facts.key_version != 1 or facts.length != wanted.length or facts.version not in versions:
        return False
    # A folder that is read-only, or torch_xla's, is left as it is.
    name = hashlib.sha256(f"{old.folder} {facts.id} {old.created}".encode()).hexdigest()[:32]
    records = [join(old.folder, "adopted"), join(str(cache_root()), "adopted", name)]
    records = records[isinstance(old.store, TorchXlaStore) :]
    if record := next(filter(None, map(storage.find, records)), None):
        return storage.read(record).decode(errors="replace").strip() == wanted.key
    if facts.fingerprint != found.digest and not _agrees(old, source, found, wanted):
        return False
    for url in records:
        with contextlib.suppress(OSError, StorageError):
            with storage.writer(url) as file:
                file.write(f"{wanted.key}\n".encode())
            break
    return True


def _agrees(old: Opened, source: Source, found: Survey, wanted: Manifest) -> bool:
    """Compares `_COMPARED` samples, and where there is a sign of change all that time allows."""
    same_code = old.manifest.fingerprint == (found.code_digest if source.is_ours else None)
    files_changed = found.modified > old.created
    if wanted.random:  # Frozen samples cannot be computed again.
        return same_code and not files_changed and old.manifest.random is not False
    stored = np.flatnonzero(old.store.stored())
    if not len(stored):
        return same_code
    thorough = files_changed or not same_code or not source.dataset._runs_python
    count = len(stored) if thorough else min(len(stored), _COMPARED)
    deadline, done = time.monotonic() + _SECONDS, 0

    def chunks() -> Iterator[Indices]:
        nonlocal done
        yield stored[checks.spread(len(stored), min(count, 4 * _CHUNK))]  # Finds changed runs.
        while done < count and (done < _COMPARED or time.monotonic() < deadline):
            chunk = stored[permute(np.arange(done, min(done + _CHUNK, count)), len(stored))]
            yield chunk
            done += len(chunk)
            advance(len(chunk))

    with progress("Comparing the cache with its source", count) as advance:
        changed = checks.first_change(source, found, old.store, chunks(), old.manifest.threads)
    return changed is None and (done == count or not files_changed)
