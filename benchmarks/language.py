"""From Parquet text to packed rows, beside the bare tokenizer, Grain and `datasets` streaming.

The text is simulated: words from a Zipf distribution, in documents of log-normal length (median
2 kB), with 1,000 to a row group. The tokenizer is Hugging Face's byte-level BPE, trained on it.
Every contender calls `encode_batch_fast`, may use all cores, and delivers batches of 16 rows of
2,048 tokens. Rates count real tokens from the first batch on, and the median of five rounds counts.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import ByteLevelBPETokenizer, Tokenizer

import xla_data as xd
from benchmarks.harness import CORES, built, median_ratios, print_table, verdict, warm

LENGTH, BATCH, EOS = 2048, 16, 0
FILES, DOCUMENTS_IN_FILE, GROUP = 8, 8000, 1000
SECONDS, TURNS = 3, 5
TARGET, AIM, PACKING_TARGET = 0.85, 0.95, 10


def write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfwypvbgk"))
    words = np.array(
        ["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(50_000)], object
    )
    for number in range(FILES):
        sizes = rng.lognormal(np.log(330), 0.8, DOCUMENTS_IN_FILE).astype(int) + 1
        drawn = words[rng.zipf(1.15, sizes.sum()) % len(words)]
        texts = [" ".join(each) for each in np.split(drawn, sizes.cumsum()[:-1])]
        pq.write_table(pa.table({"text": texts}), folder / f"{number}.parquet", GROUP)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 32_000, special_tokens=["<eos>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


class Corpus:
    def __init__(self) -> None:
        self.folder = built("language", write)
        self.files = sorted(map(str, self.folder.glob("*.parquet")))
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.texts = pq.read_table(self.files[0])["text"].to_pylist()
        warm(self.files)

    def tokenize(self, batch: dict) -> dict:
        encodings = self.tokenizer.encode_batch_fast(list(batch["text"]))
        return {"input_ids": [each.ids for each in encodings]}

    def rows(self, files: list[str]):
        documents = xd.ParquetDataset(files, columns=["text"]).stream()
        return xd.pack(documents.map(self.tokenize, batched=True), LENGTH, eos=EOS)


def bare(corpus: Corpus) -> Iterator[int]:
    for start in itertools.cycle(range(0, len(corpus.texts), 500)):
        yield sum(map(len, corpus.tokenizer.encode_batch_fast(corpus.texts[start : start + 500])))


def with_ids(corpus: Corpus) -> Iterator[int]:
    """Every reader needs the ids, which the tokenizer gives only as Python lists."""
    for start in itertools.cycle(range(0, len(corpus.texts), 500)):
        ids = corpus.tokenize({"text": corpus.texts[start : start + 500]})["input_ids"]
        yield sum(map(len, ids))


def delivered(rows, batch_size: int = BATCH) -> Iterator[int]:
    with xd.DataLoader(rows, batch_size, shuffle=True, seed=0) as loader:
        for batch in loader:
            yield np.count_nonzero(batch["segment_ids"].numpy())


def first_fit(documents, batch_size: int = BATCH) -> Iterator[int]:
    import grain

    rows = grain.experimental.FirstFitPackIterDataset(
        documents, length_struct={"input_ids": LENGTH}, num_packing_bins=128
    )
    for batch in rows.batch(batch_size):
        yield np.count_nonzero(batch["input_ids_segment_ids"])


def with_grain(corpus: Corpus) -> Iterator[int]:
    import grain

    class Tokenize(grain.experimental.FlatMapTransform):
        max_fan_out = 100 * GROUP

        def flat_map(self, batch: dict) -> list[dict]:
            documents = (np.array([*ids, EOS]) for ids in corpus.tokenize(batch)["input_ids"])
            # Its packer refuses what is longer than a row.
            return [
                {"input_ids": d[at : at + LENGTH]}
                for d in documents
                for at in range(0, len(d), LENGTH)
            ]

    files = list(map(grain.experimental.ParquetIterDataset, corpus.files))
    texts = grain.experimental.InterleaveIterDataset(files, cycle_length=2)
    batches = texts.batch(500, batch_fn=lambda rows: {"text": [row["text"] for row in rows]})
    documents = grain.experimental.FlatMapIterDataset(batches, Tokenize())
    return first_fit(
        grain.experimental.ThreadPrefetchIterDataset(documents, prefetch_buffer_size=2000)
    )


def with_datasets(corpus: Corpus) -> Iterator[int]:
    """It has no packer, so this joins documents and cuts them, as its examples do."""
    import datasets
    import torch

    def rows(batch: dict) -> dict:
        tokens = np.concatenate([[*ids, EOS] for ids in corpus.tokenize(batch)["input_ids"]])
        return {"input_ids": list(tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    stream = datasets.IterableDataset.from_parquet(corpus.files).shuffle(seed=0)
    stream = stream.map(rows, batched=True, batch_size=500, remove_columns=["text"])
    for batch in torch.utils.data.DataLoader(stream, BATCH, num_workers=CORES):
        yield batch["input_ids"].numel()


def rate(counts: Iterable[int], seconds: float) -> float:
    counts = iter(counts)
    next(counts)
    start, total = time.perf_counter(), 0
    for count in counts:
        total += count
        if (elapsed := time.perf_counter() - start) >= seconds:
            break
    return total / elapsed


def compare(contenders: dict[str, Callable[[], Iterable[int]]], seconds: float) -> dict[str, float]:
    turns = [[rate(run(), seconds) for run in contenders.values()] for _ in range(TURNS)]
    rates = np.median(turns, axis=0)[0] * np.array(median_ratios(turns))
    return dict(zip(contenders, rates, strict=True))


def start_up(corpus: Corpus, copies: int) -> list[str]:
    """The corpus grows by links to its files. The time includes opening and indexing them."""

    def link(folder: Path) -> None:
        for number, file in enumerate(corpus.files * copies):
            os.link(file, folder / f"{number}.parquet")

    files = sorted(map(str, built(f"language-{copies}", link).iterdir()))
    start = time.perf_counter()
    batches = delivered(corpus.rows(files))
    next(batches)
    seconds = time.perf_counter() - start
    sum(itertools.islice(batches, 100))
    workers = sum(child.memory_full_info().uss for child in psutil.Process().children())
    batches.close()
    return [f"{len(files) * DOCUMENTS_IN_FILE:,}", f"{seconds:.1f}", f"{workers / 1e6:.0f}"]


def main() -> None:
    import grain

    corpus = Corpus()
    starts = [start_up(corpus, copies) for copies in (12, 96)]
    rates = compare(
        {
            "The tokenizer alone": lambda: bare(corpus),
            "The same, giving its ids": lambda: with_ids(corpus),
            "xla_data": lambda: delivered(corpus.rows(corpus.files)),
            "Grain": lambda: with_grain(corpus),
            "`datasets` streaming": lambda: with_datasets(corpus),
        },
        SECONDS,
    )
    shares = {name: each / rates["The tokenizer alone"] for name, each in rates.items()}
    goals = {"xla_data": [verdict(shares["xla_data"], at_least=goal) for goal in (TARGET, AIM)]}
    print_table(
        "From Parquet text to packed rows",
        [
            "Reader",
            "M tokens/s",
            "Of the tokenizer's rate",
            f"Target {TARGET:.0%}",
            f"Aim {AIM:.0%}",
        ],
        [
            [name, f"{rates[name] / 1e6:.2f}", f"{shares[name]:.0%}", *goals.get(name, ["", ""])]
            for name in rates
        ],
    )
    print_table("Start-up", ["Documents", "First batch, s", "Workers' own memory, MB"], starts)

    tokens = corpus.tokenize({"text": corpus.texts})["input_ids"]
    made = [{"input_ids": np.array(ids[:LENGTH], np.int32)} for ids in tokens]
    unthreaded = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    source = grain.MapDataset.source(made).shuffle(0).repeat().to_iter_dataset(unthreaded)
    stream = xd.pack(xd.as_dataset(made).stream(), LENGTH)
    ours, peer = compare(
        {"ours": lambda: delivered(stream, 256), "Grain": lambda: first_fit(source, 256)}, 2
    ).values()
    print_table(
        "From tokens in memory to shuffled batches of 256 packed rows, M tokens/s",
        ["xla_data", "Grain's first-fit packer", "Ratio", f"Target {PACKING_TARGET}x"],
        [
            [
                f"{ours / 1e6:.0f}",
                f"{peer / 1e6:.1f}",
                f"{ours / peer:.1f}x",
                verdict(ours / peer, at_least=PACKING_TARGET),
            ]
        ],
    )


if __name__ == "__main__":
    main()
