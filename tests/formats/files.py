"""Numbered rows in every format, each written by the format's own library or by its layout."""

import gzip
import io
import json
import struct
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import zstandard

import xla_data as xd
from tests.support.shards import record


def parquet(table, **options):
    pq.write_table(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


def arrow(table, rows=None, new=pa.ipc.new_stream, **options):
    with new(sink := io.BytesIO(), table.schema, **options) as writer:
        writer.write_table(table, rows)
    return sink.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def tar(members, **options):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w", **options) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def array_record(payloads, scratch):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path := scratch / ".written"), "group_size:4")
    for payload in payloads:
        writer.write(payload)
    writer.close()
    return path.read_bytes()


def npy(array):
    np.save(sink := io.BytesIO(), array, allow_pickle=True)
    return sink.getvalue()


def megatron(documents, dtype="<u2", code=8):
    """The .bin and the .idx. A document is a list of sequences."""
    sequences = [np.array(each, dtype) for document in documents for each in document]
    firsts = np.cumsum([0, *map(len, documents)])
    index = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(sequences), len(firsts))
    index += np.array(list(map(len, sequences)), "<i4").tobytes()
    index += np.cumsum([0, *(each.nbytes for each in sequences)])[:-1].astype("<i8").tobytes()
    return b"".join(each.tobytes() for each in sequences), index + firsts.astype("<i8").tobytes()


def _table(ids):
    return pa.table({"id": ids, "text": [f"row {n}" for n in ids]})


def _lines(ids):
    return jsonl({"id": n, "text": f"row {n}"} for n in ids)


def _tar(ids):
    fields = [(n, field) for n in ids for field in ("cls", "txt")]
    return tar((f"{n:05}.{field}", str(n).encode()) for n, field in fields)


# For each kind: the files' ending, their bytes for some ids, the dataset, and the field of the id.
KINDS = {
    "parquet": (
        ".parquet",
        lambda ids, _: parquet(_table(ids), row_group_size=7),
        xd.ParquetDataset,
        "id",
    ),
    "arrow": (
        ".arrow",
        lambda ids, _: arrow(_table(ids), 7, pa.ipc.new_file),
        xd.ArrowDataset,
        "id",
    ),
    "arrow stream": (".arrow", lambda ids, _: arrow(_table(ids), 7), xd.ArrowDataset, "id"),
    "jsonl": (".jsonl", lambda ids, _: _lines(ids), xd.JsonlDataset, "id"),
    "json.gz": (".json.gz", lambda ids, _: gzip.compress(_lines(ids)), xd.JsonlDataset, "id"),
    "jsonl.zst": (
        ".jsonl.zst",
        lambda ids, _: zstandard.compress(_lines(ids)),
        xd.JsonlDataset,
        "id",
    ),
    "tar": (".tar", lambda ids, _: _tar(ids), xd.TarDataset, "cls"),
    "tar.gz": (".tar.gz", lambda ids, _: gzip.compress(_tar(ids)), xd.TarDataset, "cls"),
    "tokens": (
        ".npy",
        lambda ids, _: npy(np.array(ids, "u2")[:, None]),
        xd.TokenDataset,
        "input_ids",
    ),
}
if sys.version_info >= (3, 11):
    KINDS["array_record"] = (
        ".array_record",
        lambda ids, scratch: array_record([record(n)[12:-4] for n in ids], scratch),
        xd.ArrayRecordDataset,
        "id",
    )


def write_numbered(kind, folder, counts=(30, 1, 41, 24)):
    ending, encode, _, _ = KINDS[kind]
    folder.mkdir(parents=True, exist_ok=True)
    for shard, count in enumerate(counts):
        first = sum(counts[:shard])
        (folder / f"part-{shard}{ending}").write_bytes(
            encode(list(range(first, first + count)), folder)
        )
    return folder


def upload(server, folder, name="data"):
    for file in folder.rglob("[!.]*"):
        if file.is_file():
            server.put(f"{name}/{file.relative_to(folder)}", file.read_bytes())
    return f"gs://bucket/{name}"


def ids(kind, batches):
    return [
        n for batch in batches for n in torch.as_tensor(batch[KINDS[kind][3]]).flatten().tolist()
    ]


def plain(value):
    """With lists and Python numbers in place of tensors."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def rows(dataset):
    return plain(dataset.__getitems__(range(len(dataset))))
