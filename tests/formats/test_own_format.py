"""The format that the manual shows, just as it stands there."""

import itertools

import pytest
import torch

import xla_data as xd
from tests.docs.samples import samples_of


def test_the_manuals_format_resumes_from_a_bucket_and_names_a_bad_row(bucket):
    for shard in range(3):
        lines = "".join(f"{n},{n / 2}\n" for n in range(16 * shard, 16 * shard + 16))
        bucket.put(f"prices/{shard}.csv", f"id,price\n{lines}".encode())
    (code,) = (each.text for each in samples_of("reading") if "RecordFormat" in each.text)

    def loader():
        exec(code, names := {"xd": xd, "torch": torch, "__name__": __name__})
        return names["loader"]

    first, second = loader(), loader()
    batches = list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    batches += second
    ids, prices = (torch.cat([batch[name] for batch in batches]) for name in ("id", "price"))
    assert sorted(ids.tolist()) == list(range(48)) != ids.tolist()
    assert torch.equal(prices, ids / 2)

    bucket.put("prices/3.csv", b"id,price\n48,24\n49,free\n")
    with pytest.raises(ValueError, match=r"3\.csv, row 1"):
        list(loader())
