"""Loader states that were saved in the second epoch, each with the batches that followed it.

`python tests/frozen/loader_states.py` adds those of the installed version to loader-states.json.
"""

import itertools
import json
from pathlib import Path

import torch
from torch.utils.data import Subset

import xla_data as xd

FOLDER = Path(__file__).parent
FILE = FOLDER / "loader-states.json"


class Counted:
    calls = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.calls += 1
        return {"id": 100 * self.calls + index}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def subset():
    return Subset(xd.mix([[{"id": number} for number in range(30)]], [1]), range(29, 5, -2))


def generator():
    return torch.Generator().manual_seed(3)


LOADERS = {
    1: {
        "subset by sampler": lambda: xd.DataLoader(subset(), 2, True, generator=generator()),
        "subset by plan": lambda: xd.DataLoader(subset(), 2, True, seed=1),
    },
    2: {
        "steps": lambda: xd.DataLoader(
            [{"id": number} for number in range(12)], 2, True, seed=1, steps=6
        ),
        "workers": lambda: xd.DataLoader(
            Counted(), 2, True, generator=generator(), num_workers=2, persistent_workers=True
        ),
    },
}


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


if __name__ == "__main__":
    frozen = json.loads(FILE.read_text()) if FILE.exists() else {}
    for name, build in LOADERS[xd.DataLoader([0]).state_dict()["version"]].items():
        loader = build()
        list(loader)
        batches = iter(loader)
        list(itertools.islice(batches, 3))
        frozen[name] = {"state": loader.state_dict(), "passes": [ids(batches), ids(loader)]}
    FILE.write_text(json.dumps(frozen) + "\n")
