"""A cache of release 0.1 serves the source that made it, and no other."""

import itertools
import os
import shutil
import warnings

import pytest

import xla_data as xd
from tests.datasets.cached.sources import everything
from tests.frozen import edited
from tests.frozen.recipes import V1


@pytest.fixture(autouse=True)
def _beside_the_data(tmp_path, monkeypatch):
    shutil.copytree(V1.with_name("edited-caches"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    edited.write_labels(edited.LABELS)
    os.utime("labels.txt", (0, 0))


def adopts(name, source, **options):
    before = len(os.listdir(name))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xd.XlaDataWarning)
        cached = xd.CachedDataset(source, name, **options)
    assert everything(cached) == [source[index] for index in range(len(source))]
    return len(os.listdir(name)) == before


def changed(indices):
    return [label + (index in indices) for index, label in enumerate(edited.LABELS)]


@pytest.mark.parametrize("name", edited.SOURCES)
def test_an_unchanged_source_adopts_its_cache_and_a_later_edit_does_not(name):
    assert adopts(name, edited.SOURCES[name](edited.LABELS))
    assert adopts(name, edited.SOURCES[name](edited.LABELS))
    edited.write_labels(changed({777}))
    assert not adopts(name, edited.SOURCES[name](changed({777})))


def test_a_source_that_now_needs_a_version_keeps_its_cache_under_the_first():
    ones = (1 for _ in itertools.count())
    source = xd.as_dataset(edited.LABELS).map(lambda label: label * next(ones))
    assert adopts("list", source, version=1)
    assert not adopts("list", source, version=2)


def test_adopting_reads_part_of_the_source_and_only_once():
    for most in 500, 16:
        xd.CachedDataset(source := edited.Labels(edited.LABELS), "attribute")
        assert 0 < len(source.calls) <= most


@pytest.mark.parametrize("spot_check", [True, False])
@pytest.mark.parametrize(
    ("name", "indices"),
    [("list", {777}), ("file", {777}), ("map", {777}), ("attribute", range(3, 1200, 50))],
)
def test_a_source_that_was_edited_before_the_upgrade_starts_afresh(name, indices, spot_check):
    edited.write_labels(changed(indices))
    assert not adopts(name, edited.SOURCES[name](changed(indices)), spot_check=spot_check)
