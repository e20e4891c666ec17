"""Samples that are computed once and then read from checksummed segments."""

from xla_data._cache.dataset import CachedDataset

__all__ = ["CachedDataset"]
