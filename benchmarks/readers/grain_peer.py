"""Grain on uncompressed ArrayRecord with groups of one, as it advises for random access.

Its records hold raw values, so it parses no Examples. Integers are stored in 32 bits.
"""

from functools import partial

import grain
import numpy as np
from absl import flags
from array_record.python.array_record_module import ArrayRecordWriter

from benchmarks.harness import CORES, built
from benchmarks.readers.cropping import crop_with_opencv
from benchmarks.workloads import SHARDS, Arrays, Photos

PACKAGES = ["grain", "array-record", "opencv-python-headless"]
flags.FLAGS.mark_as_parsed()


def _source(workload, records):
    def write(folder):
        writer = ArrayRecordWriter(str(folder / "all.array_record"), "group_size:1,uncompressed")
        for record in records:
            writer.write(record)
        writer.close()

    folder = built(f"{workload.name}-{workload.records}-grain", write)
    return grain.sources.ArrayRecordDataSource([str(folder / "all.array_record")])


def _photos(workload):
    def decode(records, rng):
        images = [crop_with_opencv(memoryview(each)[8:], rng, workload.size) for each in records]
        labels = np.frombuffer(b"".join(each[:8] for each in records), np.int64)
        return {"image": np.stack(images), "label": labels}

    jpegs = enumerate(workload.jpegs())
    return (np.int64(label).tobytes() + path.read_bytes() for label, path in jpegs), decode


def _arrays(workload):
    dtype, shape = workload.dtype, workload.shape

    def decode(records, _):
        return np.frombuffer(b"".join(records), dtype).reshape(-1, *shape)

    return (row.tobytes() for row in workload.rows()), decode


def _table(workload, widen):
    kinds = {name: (row.dtype, row.shape) for name, row in workload.one_row().items()}
    layout = np.dtype([(name, f"{kind.kind}4", shape) for name, (kind, shape) in kinds.items()])

    def encode():
        for part in workload.parts():
            rows = np.empty(workload.records // SHARDS, layout)
            for name, column in part.items():
                rows[name] = column
            yield from (row.tobytes() for row in rows)

    def decode(records, _):
        rows = np.frombuffer(b"".join(records), layout)
        return {
            name: rows[name].astype(kind if widen else layout[name].base)
            for name, (kind, _) in kinds.items()
        }

    return encode(), decode


def _epochs(source, decode, batch_size, to_device, at_once, threads, processes):
    if at_once:
        indices = grain.MapDataset.range(len(source)).seed(0).shuffle().repeat()
        records = indices.batch(batch_size, batch_fn=list).map(source.__getitems__)
    else:
        records = grain.MapDataset.source(source).seed(0).shuffle().repeat()
        records = records.batch(batch_size, batch_fn=list)
    batches = records.random_map(decode).to_iter_dataset(grain.ReadOptions(threads, 2 * threads))
    if processes:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(processes, 2))
    iterator = iter(to_device(batches) if to_device else batches)
    try:
        yield from iterator
    finally:
        iterator.close()


def readers(workload, to_device=None):
    table = partial(_table, widen=to_device is None)  # JAX wants 32 bits.
    records, decode = {Photos: _photos, Arrays: _arrays}.get(type(workload), table)(workload)
    epochs = partial(_epochs, _source(workload, records), decode, workload.batch_size, to_device)
    workers = {"no workers": (0, 0), f"{CORES} threads": (CORES, 0)}
    workers[f"{CORES} processes"] = 0, CORES
    return {
        "Grain": {
            f"{name}, a read for each {'batch' if at_once else 'record'}": partial(
                epochs, at_once, *counts
            )
            for name, counts in workers.items()
            for at_once in (False, True)
        }
    }
