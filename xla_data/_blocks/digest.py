"""Digests of a dataset's bytes, by which a loader state refuses other data.

Loader states store them, so a change here needs a new version of the state.
"""

import hashlib
import zlib

from xla_data._blocks.indexes import REQUESTS_AT_ONCE, Indexes
from xla_data._parallel import in_parallel

_FILES = 32
_BYTES = 256


def sampled_digest(indexes: Indexes) -> str:
    """Of the start, middle and end of files spread over the dataset. A copy has the same."""
    files, copies = indexes.files, indexes.copies
    numbers = {step * (len(files) - 1) // (_FILES - 1) for step in range(_FILES) if files}
    places = [
        (number, start)
        for number in sorted(numbers)
        if not (file := files[number]).gzip_encoded
        for start in (0, file.size // 2, max(file.size - _BYTES, 0))
    ]

    def read(place: tuple[int, int]) -> bytes:
        number, start = place
        file, facts = files[number], indexes.facts.get(number)
        plain = not (facts and facts.compressed)
        if plain and copies.is_remote(file) and (pin := copies.find(file)):
            with pin, open(pin.path, "rb") as stream:
                stream.seek(start)
                return stream.read(_BYTES)
        return copies.storage.read_confirmed(file, start, start + _BYTES)

    remote = any(copies.is_remote(files[number]) for number in numbers)
    parts = in_parallel(read, places, REQUESTS_AT_ONCE if remote else 1)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def checksum(indexes: Indexes) -> str:
    """Of every byte."""
    crc = 0
    for file in indexes.files:
        for chunk in indexes.copies.storage.chunks(file):
            crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"
