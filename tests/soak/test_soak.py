"""The soak, as far as it takes to meet every kind of event. `python -m tests.soak` runs longer."""

import pytest

from tests.soak.oracle import Violation
from tests.soak.run import Run
from tests.soak.soak import Soak


def test_every_sample_comes_once_per_epoch_through_faults_and_kills(tmp_path, monkeypatch):
    def missing():
        tally = soak.tally
        events = {
            "a cache on disk and one in the bucket": tally.counts["runs"] >= 2,
            "a small disk": tally.counts["small_disks"],
            "every epoch from blocks": tally.counts["without_a_cached_dataset"],
            "a kill while training on raw text": tally.counts["killed_text_runs"],
            "every world size": len(tally.world_sizes) == 4,
            "both executors": len(tally.executors) == 2,
            "a killed rank": tally.kills["rank"],
            "a killed worker": tally.kills["worker"],
            "a resume": tally.counts["resumes"],
            "a replay": tally.counts["replayed_steps"],
            "an eviction": tally.counts["evictions"],
            "a flipped byte": soak.server.faults["flip"],
            "ten kinds of fault": len(soak.server.faults) >= 10,
        }
        return [event for event, happened in events.items() if not happened]

    with Soak(tmp_path, seed=0) as soak:
        for number in range(10):
            soak.run(number)
            if not missing():
                break
        assert not missing(), soak.summary()

        # The same ranks, to spare their imports, show that their reports do reach the oracle.
        monkeypatch.setattr(Run, "_hear", lambda *given, hear=Run._hear: altered(hear(*given)))
        with pytest.raises(Violation, match="is altered"):
            soak.run(4 * (number + 1))
        soak.finish()


def altered(report):
    if report[0] == "step":
        *rest, checksum = report[1][0]
        report[1][0] = *rest, checksum ^ 1
    return report
