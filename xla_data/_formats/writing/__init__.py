"""`write`: any dataset as TFRecord shards."""

from xla_data._formats.writing.shards import write

__all__ = ["write"]
