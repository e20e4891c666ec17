"""Formats as a user would write them, over files of numbered rows."""

import itertools
import json
import zlib

import numpy as np

import xla_data as xd


class Lines(xd.RecordFormat):
    def index(self, file):
        return xd.RecordIndex([0, *itertools.accumulate(map(len, file))])

    def read(self, records):
        return [{"id": int(line)} for line in records]

    @staticmethod
    def file_of(numbers):
        return b"".join(b"%*d\n" % (number % 50, number) for number in numbers)


class Numbers(xd.RecordFormat):
    """Four bytes of header, and then int64s."""

    def index(self, file):
        return xd.RecordIndex(range(4, file.size + 1, 8))

    def read(self, records):
        return {"id": records.joined().view(np.int64)}

    @staticmethod
    def file_of(numbers):
        return b"NUMS" + np.array(numbers, np.int64).tobytes()


class Groups(xd.Format):
    """Deflated groups of 25 int64s, then a JSON footer, then its length."""

    def index(self, file):
        file.seek(-4, 2)
        file.seek(-4 - (length := int.from_bytes(file.read(), "little")), 2)
        groups = json.loads(file.read(length))
        return xd.BlockIndex([xd.BlockInfo(rows, [span], None, 8 * rows) for rows, span in groups])

    def decode(self, info, file):
        yield zlib.decompress(b"".join(super().decode(info, file)))

    def load(self, info, data):
        return np.frombuffer(data, np.int64)

    def read(self, blocks, which, rows):
        return {"id": [int(blocks[block][row]) for block, row in zip(which, rows, strict=True)]}

    @staticmethod
    def file_of(numbers):
        data, groups = b"G", []
        for first in range(0, len(numbers), 25):
            group = np.array(numbers[first : first + 25], np.int64)
            start, data = len(data), data + zlib.compress(group.tobytes())
            groups.append([len(group), [start, len(data)]])
        footer = json.dumps(groups).encode()
        return data + footer + len(footer).to_bytes(4, "little")


def files_of(format, counts, compress=bytes):
    edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return {
        f"part-{number}": compress(format.file_of(range(*rows)))
        for number, rows in enumerate(edges)
    }
