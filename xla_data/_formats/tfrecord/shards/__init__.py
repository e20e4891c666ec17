"""Random access to the records of many files, in place, through a cache or by ranges."""

from xla_data._formats.tfrecord.shards.set import ShardSet

__all__ = ["ShardSet"]
