"""A cache with a key of version 2, made in a bucket, opens in every later release."""

import collections
import shutil
import sys

import pytest

import xla_data as xd
from tests.datasets.cached.sources import everything
from tests.frozen import recipes

FOLDER = recipes.V1.with_name("bucket-cache")
SAMPLES = [collections.UserDict(id=number, name=b"n" * number) for number in range(8)]


@pytest.mark.filterwarnings("error::xla_data.XlaDataWarning")
@pytest.mark.parametrize("source", [None, SAMPLES], ids=["alone", "with source"])
def test_a_frozen_bucket_cache_is_found_in_a_bucket_and_on_a_disk(tmp_path, source):
    if source and sys.version_info[:2] != (3, 11):
        pytest.skip("the key of an object holds bytecode, here that of Python 3.11")
    with recipes.bucket_of(FOLDER):
        for path in "gs://bucket/cache", shutil.copytree(FOLDER / "cache", tmp_path / "cache"):
            samples = everything(xd.CachedDataset(source, path))
            assert samples == SAMPLES
            assert type(samples[0]) is collections.UserDict
