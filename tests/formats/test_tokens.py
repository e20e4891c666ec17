"""Token files, against the arrays that were written."""

import contextlib

import numpy as np
import pytest
import torch

import xla_data as xd
from tests.formats.files import megatron, npy, rows, upload

TOKENS = np.arange(65_000, 65_023)
DOCUMENTS = [[[1, 2], [3]], [[65_535]], [], [[4, 5, 6, 7]]]


def llmc(magic, dtype):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, len(TOKENS)
    return header.tobytes() + TOKENS.astype(dtype).tobytes()


def tokens(dataset):
    return [row["input_ids"] for row in rows(dataset)]


@pytest.mark.parametrize(
    ("name", "data", "dtype"),
    [
        ("nanogpt.bin", TOKENS.astype("u2").tobytes(), "uint16"),
        ("olmo.npy", TOKENS.astype("u4").tobytes(), np.uint32),
        ("bare.bin", TOKENS.astype("i4").tobytes(), torch.int32),
        ("real.npy", npy(TOKENS.astype(">u4")), None),
        ("gpt2.bin", llmc(20240520, "<u2"), None),
        ("llama.bin", llmc(20240801, "<u4"), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_windows(name, data, dtype, save):
    dataset = xd.TokenDataset(save(name, data), 5, dtype=dtype)
    (batch,) = xd.DataLoader(dataset, 8)
    assert batch["input_ids"].dtype == torch.int64
    assert batch["input_ids"].tolist() == tokens(dataset) == TOKENS[:20].reshape(4, 5).tolist()


def test_bare_tokens_may_start_like_any_other_file(save):
    for number, start in enumerate([b"\x1f\x8b\x08\x00", b"\xff\xff\xff\xff", b"\x78\x9c\0\0"]):
        dataset = xd.TokenDataset(save(f"{number}.bin", start + bytes(4)), 4, dtype="u2")
        assert tokens(dataset) == [np.frombuffer(start + bytes(4), "u2").tolist()]


def test_megatron_by_any_of_its_names(save, bucket):
    data, index = megatron(DOCUMENTS)
    save("text.idx", index)
    path = save("text.bin", data)
    remote = upload(bucket, path.parent) + "/text.bin"
    for name in path, path.with_suffix(".idx"), path.with_suffix(""), path.parent, remote:
        assert tokens(xd.TokenDataset(name)) == [[1, 2, 3], [65_535], [], [4, 5, 6, 7]]
    assert tokens(xd.TokenDataset(path, 3)) == [[1, 2, 3], [65_535, 4, 5]]
    packed = tokens(xd.pack(xd.TokenDataset(path), 8))
    assert [sorted(row) for row in packed] == [[1, 2, 3, 4, 5, 6, 7, 65_535]]


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("odd.bin", bytes(7), {"dtype": "u2"}, "7 bytes.*uint16"),
        ("bare.bin", bytes(8), {}, "dtype="),
        ("bare.bin", bytes(8), {"dtype": "u2", "length": None}, "Pass length"),
        ("cut.bin", llmc(20240520, "<u2")[:-2], {}, "cut short"),
        ("gpt2.bin", llmc(20240520, "<u2"), {"dtype": "u4"}, "uint16, not uint32"),
        ("floats.npy", npy(np.zeros(4)), {}, "must be integers"),
        ("pickled.npy", npy(np.array([print])), {}, "must be integers"),
    ],
    ids=range(7),
)
def test_bad_input_is_named(name, data, options, message, save):
    with pytest.raises(xd.XlaDataError, match=f"{name}.*{message}"):
        rows(xd.TokenDataset(save(name, data), **{"length": 1, **options}))


def test_a_mutated_header_gives_our_error_or_the_files_own_tokens(save):
    data, index = megatron(DOCUMENTS)
    rng = np.random.default_rng(0)
    outcomes = set()
    for number in range(300):
        bad = bytearray(index[: rng.integers(len(index) * 4)])
        for at in rng.integers(len(index), size=rng.integers(1, 3)):
            bad[at : at + 1] = rng.choice([b"\0", b"\xff", b"\x80", rng.bytes(1)]) or b"\0"
        save(f"{number}.idx", bad)
        read = None
        with contextlib.suppress(xd.XlaDataError):
            read = tokens(xd.TokenDataset(save(f"{number}.bin", data)))
            assert [token % 65_536 for row in read for token in row] == [
                1,
                2,
                3,
                65_535,
                4,
                5,
                6,
                7,
            ]
        outcomes.add(read is None)
    assert outcomes == {True, False}
