"""What `tfrecord.shards` still calls. The cache evicts by last use, and ignores forecasts."""

from collections.abc import Mapping

from xla_data._storage.file_cache import FileCache


class Forecast:
    def __init__(self, cache: FileCache) -> None: ...

    def update(self, due: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...
