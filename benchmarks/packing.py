"""How full packed rows are, how `pack` scales, and how fast it is beside Grain's first-fit packer.

Lengths are log-normal (median 400 tokens, sigma 1) and rows hold 2,048. The documents are
simulated: views of one array, made on demand, since a million real ones would take 2.5 GB. So the
first call's time leaves out reading. The second call finds the stored length index, and is what
each later run pays. Tokens are counted over the whole layout, and over a sample of real batches.

Beside Grain, both read the same list of int32 arrays in order on one thread, and give batches of 64
rows with segment ids and positions. The arrays are cut to the row's length, as Grain requires.
"""

import argparse
import pickle
import tempfile
import time
from functools import partial
from itertools import islice

import numpy as np

from benchmarks.harness import best_rates, print_table, verdict
from xla_data import DataLoader, pack
from xla_data._ops.tokens.documents import TokenSpec
from xla_data._ops.tokens.packer import Packer

LENGTH, BATCH, TARGET = 2048, 64, 0.98


class Documents:
    def __init__(self, count: int) -> None:
        lengths = np.random.default_rng(0).lognormal(np.log(400), 1.0, count)
        self.lengths = lengths.astype(np.int32) + 1
        self.tokens = np.ones(self.lengths.max(), np.int32)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict:
        return {"input_ids": self.tokens[: self.lengths[index]]}


def measure(count: int) -> tuple[list[object], float]:
    documents, seconds = Documents(count), []
    with tempfile.TemporaryDirectory() as index_dir:
        for _ in range(2):
            start = time.perf_counter()
            rows = pack(documents, LENGTH, index_dir=index_dir)
            seconds.append(time.perf_counter() - start)
    tokens = int(documents.lengths.sum(dtype=np.int64))
    chunks = np.array_split(np.arange(len(rows)), 64)
    lost = tokens - sum(int(rows._table.pieces(chunk).sizes.sum()) for chunk in chunks)
    loader = DataLoader(rows, BATCH, shuffle=True, seed=0, num_workers=0)
    start = time.perf_counter()
    delivered = sum(int(batch["input_ids"].numpy().sum()) for batch in islice(loader, 200))
    rate = delivered / (time.perf_counter() - start)
    loader.close()
    fill = tokens / (len(rows) * LENGTH)
    megabytes = len(pickle.dumps(rows._table, protocol=5)) / 1e6
    figures = [f"{count:,}", f"{fill:.2%}", lost, *(f"{each:.1f}" for each in seconds)]
    return [*figures, f"{megabytes:.0f}", f"{rate / 1e6:.0f}"], fill


def beside_grain() -> None:
    import grain

    tokens = np.ones(LENGTH, np.int32)
    documents = [{"input_ids": tokens[:length].copy()} for length in Documents(20_000).lengths]
    total, rows_made = sum(len(each["input_ids"]) for each in documents), {}
    packer = Packer(TokenSpec.parse("input_ids", (), 0, None, None), LENGTH, "split")
    dataset = pack(documents, LENGTH)

    def chunks():
        for first in range(0, len(documents), 1000):
            columns = packer.spec.read(documents[first : first + 1000], str)
            lengths = packer.spec.lengths(columns).astype(np.uint32)
            table = packer.row_table(lengths, np.array([len(lengths)]))
            rows = packer.fill(columns, table.pieces(np.arange(table.group_rows.sum())))
            for row in range(0, len(rows["input_ids"]), BATCH):
                yield packer.batch({key: array[row : row + BATCH] for key, array in rows.items()})

    def first_fit():
        source = grain.MapDataset.source(documents).to_iter_dataset(grain.ReadOptions(0, 0))
        settings = {"length_struct": {"input_ids": LENGTH}, "num_packing_bins": 128}
        return grain.experimental.FirstFitPackIterDataset(source, **settings).batch(BATCH)

    def drain(name, batches) -> int:
        rows_made[name] = sum(len(batch["input_ids"]) for batch in batches())
        return total

    packers = {
        "Grain's first-fit packer": first_fit,
        "Our packer, on chunks of 1,000 documents": chunks,
        "`pack` of a dataset, through the loader": partial(
            DataLoader, dataset, BATCH, num_workers=0
        ),
    }
    rates = best_rates({name: partial(drain, name, each) for name, each in packers.items()})
    peer, table = next(iter(rates.values())), []
    for name, rate in rates.items():
        fill = total / (rows_made[name] * LENGTH)
        goals = [verdict(rate / peer, at_least=10), verdict(fill, at_least=0.97)]
        figures = [f"{fill:.1%}", f"{rate / 1e6:.0f}", f"{rate / peer:.1f}x"]
        table.append([name, *figures, *(goals if table else ["", ""])])
    header = ["Packer", "Full", "M tokens/s", "Ratio", "Target 10x", "Target 97%"]
    print_table("Packing tokens that are already made", header, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=1_000_000)
    most = parser.parse_args().documents
    rows, fills = zip(*(measure(most // part) for part in (100, 1)), strict=True)
    header = ["Documents", "Full", "Tokens lost", "First call, s", "Later calls, s", "Plan, MB"]
    print_table("Packing simulated documents", [*header, "M tokens/s, one core"], rows)
    print(f"\nTarget of {TARGET:.0%} full: {verdict(min(fills), at_least=TARGET)}")
    beside_grain()


if __name__ == "__main__":
    main()
