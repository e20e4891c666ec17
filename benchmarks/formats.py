"""Each format beside its usual reader, shuffled: `python -m benchmarks.formats [WORKLOAD...]`.

Ours runs at its defaults, from a fresh cache and no index. Its first pass includes indexing and
decoding, and later ones reuse both. A peer gets its best setting, and is timed once it is running;
`datasets` gets the better of its stream and its converted copy, with the conversion left out.
Readers take turns, and each has its best of three.
"""

import functools
import io
import itertools
import json
import os
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import xla_data as xd
from benchmarks.harness import CORES, built, in_new_process, peak_memory, print_table, verdict, warm
from benchmarks.workloads import IMAGES, TOKENS, WIDE
from tests.support.loopback import stay_on_loopback
from xla_data import vision

ROUNDS, PEER_SECONDS = 3, 0.7
TEXTS, TEXT_BYTES = 64_000, 2000
Epoch = Callable[[], Iterable]


def _numeric(folder: Path, copies: int = 1, group_rows: int = 32_768) -> None:
    table = pa.concat_tables(map(pa.table, WIDE.parts()))
    for shard in range(4 * copies):
        pq.write_table(table, folder / f"part-{shard}.parquet", row_group_size=group_rows)


def _text_shards() -> Iterator[tuple[int, list[str]]]:
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("etaoinshrdlu"), size)) for size in rng.integers(2, 9, 20_000)]
    for shard in range(4):
        ranks = rng.zipf(1.2, (TEXTS // 4, TEXT_BYTES // 6)) % len(words)
        yield shard, [" ".join(map(words.__getitem__, row)) for row in ranks.tolist()]


def _text_parquet(folder: Path) -> None:
    for shard, texts in _text_shards():
        pq.write_table(pa.table({"text": texts}), folder / f"part-{shard}.parquet", 1000)


def _text_lines(folder: Path) -> None:
    for shard, texts in _text_shards():
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"part-{shard}.jsonl").write_text("".join(lines))


def _tars(folder: Path) -> None:
    for shard in range(8):
        with tarfile.open(folder / f"part-{shard}.tar", "w") as archive:
            for path in IMAGES.jpegs()[shard::8]:
                for field, data in ("cls", b"%d" % shard), ("jpg", path.read_bytes()):
                    info = tarfile.TarInfo(f"{path.stem}.{field}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))


def _class_folders(folder: Path) -> None:
    for number, path in enumerate(IMAGES.jpegs()):
        (place := folder / str(number % 8)).mkdir(exist_ok=True)
        os.link(path, place / path.name)


def _array_records(folder: Path) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    for shard, path in enumerate(WIDE.files()):
        writer = ArrayRecordWriter(
            str(folder / f"{shard}.array_record"), "group_size:1,uncompressed"
        )
        for record in xd.read_records(path):
            writer.write(record)
        writer.close()


def _tokens(folder: Path) -> None:
    with open(folder / "train.bin", "wb") as file:
        for part in TOKENS.parts():
            part["input_ids"].astype(np.uint16).tofile(file)


def _files(folder: Path) -> list[str]:
    return sorted(map(str, folder.iterdir()))


def _hugging_face(builder: str, form: str | None, folder: Path, batch: int) -> dict[str, Epoch]:
    import datasets

    datasets.disable_progress_bars()
    load = datasets.Dataset.from_parquet if builder == "parquet" else datasets.Dataset.from_json
    copy = load(_files(folder), cache_dir=str(built(f"{folder.name}-converted", lambda _: None)))
    stream = load(_files(folder), streaming=True).shuffle(seed=0, buffer_size=10_000)
    return {
        "copy": lambda: copy.shuffle(keep_in_memory=True).with_format(form).iter(batch),
        "stream": lambda: stream.with_format(form).iter(batch),
    }


def _torchvision_crop() -> Callable:
    from torchvision.transforms import v2

    return v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()])


def _webdataset(folder: Path, batch: int) -> dict[str, Epoch]:
    import webdataset

    samples = webdataset.WebDataset(_files(folder), shardshuffle=8).shuffle(256).decode("pil")
    batches = samples.to_tuple("jpg", "cls").map_tuple(_torchvision_crop(), int).batched(batch)
    return {"workers": lambda: torch.utils.data.DataLoader(batches, None, num_workers=CORES)}


def _torchvision(folder: Path, batch: int) -> dict[str, Epoch]:
    import torchvision

    images = torchvision.datasets.ImageFolder(folder, _torchvision_crop())
    return {"workers": lambda: torch.utils.data.DataLoader(images, batch, True, num_workers=CORES)}


def _grain(folder: Path, batch: int) -> dict[str, Epoch]:
    """With TensorFlow's parser on whole batches, which is far faster than protobuf on each."""
    import grain
    import tensorflow as tf
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    source = grain.sources.ArrayRecordDataSource(_files(folder))
    parse = tf.function(functools.partial(tf.io.parse_example, features=WIDE.tensorflow_features()))
    indices = grain.MapDataset.range(len(source)).seed(0).shuffle().batch(batch, batch_fn=list)
    batches = indices.map(source.__getitems__).map(lambda records: parse(tf.constant(records)))
    return {
        f"{threads} threads": functools.partial(
            batches.to_iter_dataset, grain.ReadOptions(threads, 2 * threads)
        )
        for threads in (0, CORES)
    }


def _memmap(folder: Path, batch: int) -> dict[str, Epoch]:
    windows = np.memmap(folder / "train.bin", np.uint16, "r").reshape(-1, 2048).view(np.ndarray)

    def epoch() -> Iterator[list[np.ndarray]]:
        for indices in np.random.permutation(len(windows)).reshape(-1, batch):
            yield [windows[indices].astype(np.int64)]

    return {"int64": epoch}


@dataclass(frozen=True)
class Workload:
    title: str
    write: Callable[[Path], None]
    batch: int
    ours: Callable[..., xd.Dataset]
    peer: str
    settings: Callable[[Path, int], dict[str, Epoch]]
    target: float
    aim: float


def _cropped(reader: type, key: str) -> Callable[..., xd.Dataset]:
    crop = vision.RandomResizedCrop(224, key)
    return lambda *paths, **options: reader(*paths, **options).map(crop, random=True)


_TEXT = functools.partial(_hugging_face, "parquet", None)
WORKLOADS = {
    "parquet-numeric": Workload(
        "Parquet, numeric",
        _numeric,
        1024,
        xd.ParquetDataset,
        "`datasets`",
        functools.partial(_hugging_face, "parquet", "numpy"),
        15,
        30,
    ),
    "parquet-text": Workload(
        "Parquet, text", _text_parquet, 256, xd.ParquetDataset, "`datasets`", _TEXT, 3, 8
    ),
    "jsonl": Workload(
        "JSON Lines",
        _text_lines,
        256,
        xd.JsonlDataset,
        "`datasets`",
        functools.partial(_hugging_face, "json", None),
        3,
        8,
    ),
    "tar": Workload(
        "tar of JPEGs, cropped",
        _tars,
        64,
        _cropped(xd.TarDataset, "jpg"),
        "WebDataset",
        _webdataset,
        4,
        6,
    ),
    "folder": Workload(
        "Folders of JPEGs, cropped",
        _class_folders,
        64,
        _cropped(vision.ImageFolder, "image"),
        "torchvision",
        _torchvision,
        4,
        6,
    ),
    "array-record": Workload(
        "ArrayRecord of Examples",
        _array_records,
        1024,
        functools.partial(xd.ArrayRecordDataset, features=WIDE.features()),
        "Grain",
        _grain,
        5,
        10,
    ),
    "tokens": Workload(
        "Token file",
        _tokens,
        64,
        functools.partial(xd.TokenDataset, length=2048, dtype="uint16"),
        "memmap gather",
        _memmap,
        0.8,
        1,
    ),
}


def _rows(batch: dict | list) -> int:
    return len(next(iter(batch.values())) if isinstance(batch, dict) else batch[0])


def _peer_rate(epoch: Epoch) -> float:
    batches = iter(epoch())
    for _ in itertools.islice(batches, 2 * CORES):
        pass
    rows, start = 0, time.perf_counter()
    for batch in batches:
        rows += _rows(batch)
        if time.perf_counter() - start > PEER_SECONDS and rows >= 16 * _rows(batch):
            break
    return rows / (time.perf_counter() - start)


def _passes(workload: Workload, folder: Path, count: int) -> list[float]:
    """The rate of each pass. The first starts from the paths alone."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XLA_DATA_CACHE"] = scratch
        rates, start = [], time.perf_counter()
        dataset = workload.ours(folder, cache=xd.FileCache(f"{scratch}/files"))
        loader = xd.DataLoader(dataset, workload.batch, shuffle=True)
        for _ in range(count):
            if (rows := sum(map(_rows, loader))) != len(dataset):
                raise ValueError(f"a pass gave {rows} rows of {len(dataset)}")
            rates.append(rows / (time.perf_counter() - start))
            start = time.perf_counter()
        loader.close()
    return rates


def compare(name: str) -> list[str]:
    workload = WORKLOADS[name]
    warm([folder := built(f"formats-{name}", workload.write)])
    settings = workload.settings(folder, workload.batch)
    best = max(settings.values(), key=_peer_rate)
    first = later = peer = 0.0
    for _ in range(ROUNDS):
        rates = _passes(workload, folder, 3)
        first, later = max(first, rates[0]), max(later, *rates[1:])
        peer = max(peer, _peer_rate(best))
    ratio = later / peer
    return [
        workload.title,
        workload.peer,
        f"{peer:,.0f}",
        f"{later:,.0f}",
        f"**{ratio:.1f}x**",
        f"{first / peer:.1f}x",
        f"{workload.target}x, {verdict(ratio, at_least=workload.target)}",
        f"{workload.aim}x",
    ]


def _cost(name: str, folder: Path) -> tuple[float, int]:
    start = time.perf_counter()
    (peak,) = peak_memory(lambda: _passes(WORKLOADS[name], folder, 1), "RssAnon")
    return time.perf_counter() - start, peak


def growth(name: str) -> list[str]:
    """Over ten links to each file, or to each class folder."""
    small = built(f"formats-{name}", WORKLOADS[name].write)

    def link(folder: Path) -> None:
        for copy, path in itertools.product(range(10), small.iterdir()):
            (folder / f"{copy}-{path.name}").symlink_to(path)

    large = built(f"formats-{name}-x10", link)
    (seconds, peak), (more_seconds, more_peak) = (
        in_new_process(_cost, name, each) for each in (small, large)
    )
    slower, larger = more_seconds / seconds, more_peak / peak
    return [
        WORKLOADS[name].title,
        f"{slower:.1f}x",
        f"{peak / 1e6:.0f} and {more_peak / 1e6:.0f}",
        f"12.5x, {verdict(slower, at_most=12.5)}",
        f"1.15x, {verdict(larger, at_most=1.15)}",
    ]


def main() -> None:
    stay_on_loopback()
    os.environ["HF_HUB_OFFLINE"] = "1"
    names = sys.argv[1:] or list(WORKLOADS)
    header = ["Format", "Peer", "Its samples/s", "Ours", "Ratio", "First pass", "Target", "Aim"]
    print_table("Shuffled batches", header, [in_new_process(compare, name) for name in names])
    header = ["Format", "Time", "Anonymous memory, MB", "Target for time", "Target for memory"]
    print_table("A first pass over ten times the data", header, list(map(growth, names)))


if __name__ == "__main__":
    main()
