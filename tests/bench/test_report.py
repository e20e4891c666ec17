import json
import re
import time
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path

import pytest

import xla_data as xd
from tests.bench import planted
from xla_data._bench import compare, tune
from xla_data._bench.loaders.recognise import open_adapter
from xla_data._bench.measuring.measure import Options
from xla_data._errors import UsageError

FROZEN = Path(__file__).parents[1] / "frozen" / "v1" / "report.json"


@pytest.fixture(scope="module")
def report():
    loader = xd.DataLoader(planted.Numbers(200, planted.SLOW), planted.BATCH, num_workers=2)
    return xd.benchmark(loader, step_ms=2, steps=6, isolate=True)


def test_the_summary_fits_a_screen_and_says_that_it_is_simulated(report):
    lines = str(report).splitlines()
    assert len(lines) <= 36
    assert max(map(len, lines)) <= 100
    for words in ("samples/s", "device idle", "SIMULATED", "cores", "MB/s read", "num_workers="):
        assert words in str(report)


def test_the_dict_is_strict_json_with_every_key_of_the_first_format(report):
    data = report.to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert set(compare.load_report(str(FROZEN))) <= set(data)


def test_stages_are_timed_in_isolation(report):
    stages = report.to_dict()["stages"]
    assert stages["read"]["isolated_ms"] >= 1e3 * planted.SLOW
    assert stages["transform"]["isolated_ms"] == 0


def test_the_trace_has_named_tracks_of_events_that_do_not_overlap(report):
    events = report.to_trace()["traceEvents"]
    tracks = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    assert set(tracks) >= {"worker 0", "worker 1", "training loop", "device"}
    for tid in tracks.values():
        spans = sorted((e["ts"], e["dur"]) for e in events if e["ph"] == "X" and e["tid"] == tid)
        assert spans[0][0] >= 0
        assert all(start + length <= after for (start, length), (after, _) in pairwise(spans))
    executions = [e["dur"] for e in events if e["name"] == "execute"]
    assert executions == pytest.approx([2000] * 6, abs=2)


def test_the_page_is_self_contained_and_escapes_the_users_text():
    name = '<img src="x">&\x1b[2J'
    loader = type(name, (list,), {})([1, 2])
    report = xd.benchmark(loader, step_ms=1, steps=3)
    tags, text = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed(report.to_html())
    assert '<img src="x">&' in "".join(text)
    assert not any(tag in ("img", "script") or {"src", "href"} & set(has) for tag, has in tags)
    assert re.search(r"<body>\s*<header.*Bottleneck", report.to_html())
    assert "execute: 1.00 ms" in text
    assert "\x1b" not in str(report)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "cannot be read"),
        ("[]", "not a benchmark report"),
        ('{"format": 2}', "Upgrade xla_data"),
        ('{"format": 1, "samples_per_second": 0}', "samples_per_second as 0"),
    ],
)
def test_a_bad_baseline_is_refused(tmp_path, content, message):
    (tmp_path / "old.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        compare.load_report(str(tmp_path / "old.json"))


def test_tuning_finds_the_fewest_workers_that_are_fast_enough(monkeypatch):
    def rate(adapter, options):
        next(adapter.epoch())
        settings = adapter.settings()
        return min(settings["workers"] or 0.9, 2) * (
            1 if settings["executor"] == "process" else 0.6
        )

    monkeypatch.setattr(tune, "joint_rate", rate)
    with open_adapter(xd.DataLoader(planted.Numbers(), 2)) as adapter:
        result = tune.tune(adapter, Options())
    assert result["best"] == {"num_workers": 2, "executor": "process", "prefetch_factor": 2}
    depths = {trial["arguments"].get("prefetch_factor") for trial in result["trials"]}
    assert depths >= {1, 2, 4, 8}


def test_tuning_leaves_a_loader_to_tune_itself_unless_a_setting_clearly_wins(monkeypatch, tmp_path):
    def best(fixed_rate):
        def rate(adapter, options):
            return 1 if adapter.settings()["tunes_workers"] else fixed_rate

        monkeypatch.setattr(tune, "joint_rate", rate)
        return tune.tune(adapter, Options())["best"]["num_workers"]

    with open_adapter(xd.DataLoader(planted.wide_records(tmp_path, 2))) as adapter:
        assert (best(1.08), best(1.5)) == (None, 0)


class Spinner(planted.Numbers):
    def __getitem__(self, index):
        until = time.process_time() + 0.02
        while time.process_time() < until:
            pass
        return index


def test_the_cpu_time_of_worker_processes_counts_towards_the_cores_needed():
    loader = xd.DataLoader(Spinner(), num_workers=1, prefetch_factor=1)
    data = xd.benchmark(loader, step_ms=2, steps=12).to_dict()
    assert data["host_needs"]["cores"] > 5  # 20 ms of CPU for each 2 ms step is 10
