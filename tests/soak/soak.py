"""A series of runs on one bucket and one crew, and the count of what happened in them."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

from tests.soak.crew import Crew
from tests.soak.faults import FaultyServer
from tests.soak.oracle import Violation, require
from tests.soak.run import VETERAN, Run
from tests.soak.scenario import draw
from tests.soak.text import TextRun


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    """Downloads and evictions are those seen between steps, so there may have been more."""
    kills: Counter = field(default_factory=Counter)
    world_sizes: Counter = field(default_factory=Counter)
    executors: Counter = field(default_factory=Counter)
    devices: Counter = field(default_factory=Counter)
    loader: Counter = field(default_factory=Counter)
    """From `stats()` in the jobs that reached the end."""


class Soak(contextlib.ExitStack):
    """The seed fixes the data, the settings and the plan of kills; timing is the machine's."""

    def __init__(self, folder, seed, fault_rate=0.05):
        super().__init__()
        self._folder, self._seed = folder, seed
        self.tally = Tally()
        with contextlib.ExitStack() as stack:
            self.server = stack.enter_context(FaultyServer(seed, fault_rate))
            self.crew = Crew(folder, self.server.endpoint)
            stack.callback(self.crew.close)
            self.push(stack.pop_all())
        self._veteran = self.crew.seat(VETERAN).growth

    def run(self, number):
        scenario = draw(self._seed, number)
        kind = TextRun if number % 4 == 3 else Run
        try:
            kind(scenario, self._folder, self.server, self.crew, self.tally).complete()
        except Violation as error:
            raise Violation(f"{error}\nIn {scenario}") from None

    def finish(self):
        self.crew.dismiss()
        require(not self.crew.output(), f"A process has printed:\n{self.crew.output()}")

    def summary(self):
        tally, readings = self.tally, self._veteran.readings
        tables = {
            "Totals": tally.counts,
            "Kills": tally.kills,
            "Jobs by world size": tally.world_sizes,
            "Ranks by executor": tally.executors,
            "Ranks by device": tally.devices,
            "Loaders that finished": tally.loader,
            "Requests": self.server.served,
            "Faults": self.server.faults,
        }
        if len(readings) > self._veteran.WARM_UP:
            tables["Oldest rank, warm"] = readings[self._veteran.WARM_UP - 1]
            tables["Oldest rank, last"] = readings[-1]
        return "\n".join(
            f"{title:<23}" + ", ".join(f"{name}: {n:,}" for name, n in sorted(table.items()))
            for title, table in tables.items()
        )
