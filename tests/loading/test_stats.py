import itertools

import pytest
import torch

import xla_data as xd
from tests.loading.samples import Bookmarked, Noisy, Numbers, Ours, plain, through_json
from xla_data._bench.loaders.variant import variant_of
from xla_data._timing import count, stage


def transform(_):
    with stage("transform"):
        count("cache_hits", 2)


@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"device": "cpu"}, {"executor": "process"}]
)
def test_stats_count_what_was_handed_over(options):
    with xd.DataLoader(Ours(50, on_read=transform), 4, **options) as loader:
        assert through_json(loader.stats())["batches"] == 0
        list(itertools.islice(loader, 3))
        stats = through_json(loader.stats())
    assert (stats["batches"], stats["samples"], stats["bytes"]) == (3, 12, 12 * 3 * 8)
    assert stats["counts"] == {"cache_hits": 24}
    busy = {name for name, seconds in stats["stage_seconds"].items() if seconds > 0}
    assert busy == {"read", "transform", "collate", *(["upload"] if "device" in options else [])}
    assert 0 < stats["wait_seconds"] <= stats["seconds"]


def test_bytes_cover_text_and_nested_fields():
    batch = {"a": [b"abc", b"de"], "b": (torch.zeros(2), {"c": torch.zeros(3, dtype=torch.uint8)})}
    loader = xd.DataLoader([0], collate_fn=lambda _: batch)
    list(loader)
    assert loader.stats()["bytes"] == 5 + 8 + 3


class Writer(list):
    def add_scalar(self, tag, value, step):
        self.append((tag, value, step))


def test_stats_go_to_a_summary_writer_every_so_many_batches():
    loader, writer = xd.DataLoader(Ours(7, on_read=transform)), Writer()
    loader.log_stats(writer, every=3)
    list(loader)
    assert [row[1:] for row in writer if row[0] == "data/cache_hits"] == [(6, 3), (6, 6)]
    assert {"data/samples_per_second", "data/wait_fraction", "data/read_ms"} <= {
        r[0] for r in writer
    }
    loader.log_stats(None)
    list(loader)
    assert writer[-1][2] == 6
    with pytest.raises(xd.XlaDataError, match="add_scalar"):
        loader.log_stats("runs/")


@pytest.mark.parametrize("make", [Numbers, Noisy])
def test_steps_end_once_a_group_of_batches_and_nothing_waits_for_the_device(make, monkeypatch):
    events = []
    loader = xd.DataLoader(make(5), device="cpu", batches_per_execution=2)
    monkeypatch.setattr(loader._backend, "end_step", lambda: events.append("|"))
    monkeypatch.setattr(loader._backend, "wait", lambda: events.append("wait"))
    for _ in loader:
        events.append(str(loader.stats()["batches"]))
    assert "".join(events) == "|12|34|5|"


@pytest.mark.parametrize("make", [Numbers, Noisy])
def test_a_change_of_shape_warns_once(make):
    loader = xd.DataLoader(make(5), 2, device="meta")
    with pytest.warns(UserWarning, match=r"batch.* changed from shape \(2,\)") as caught:
        assert len([*loader, *loader]) == 6
    assert len(caught) == 1


def test_an_observer_hears_of_each_batch():
    loader, heard = xd.DataLoader(Ours(5), 2, device="cpu"), []
    loader._stats.observer = heard.append
    list(loader)
    assert [handover.samples for handover in heard] == [2, 2, 1]
    for handover in heard:
        assert handover.spans[-1][0] == "upload"
        assert handover.asked <= handover.delivered >= handover.spans[-1][2]


@pytest.mark.parametrize(
    "build",
    [
        lambda: xd.DataLoader(Ours(9), 2, shuffle=True, num_workers=2, prefetch_factor=3),
        lambda: xd.DataLoader(Numbers(9), 2, shuffle=True, generator=torch.Generator()),
        lambda: xd.DataLoader(Bookmarked(9), 2),
    ],
)
def test_a_variant_starts_here_and_leaves_the_original_as_it_was(build):
    loader, twin = build(), build()
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    variant = variant_of(loader, num_workers=0, device="cpu")
    rest, following = list(variant), list(variant)
    assert loader.state_dict() == state
    twin.load_state_dict(state)
    assert plain(list(batches)) == plain(rest) == plain(list(twin))
    assert plain(list(loader)) == plain(following)
