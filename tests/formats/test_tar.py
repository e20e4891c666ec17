"""Tar shards, against WebDataset."""

import bz2
import io
import lzma
import pickle
import random
import tarfile

import pytest
import webdataset

import xla_data as xd
from tests.formats.files import rows, tar
from xla_data._formats.tar import _any_files, _plain_files

LONG = "folder.v2/" + "é" * 120
MEMBERS = [
    ("a.jpg", b"\xff\xd8"),
    ("a.cls", b"7\n"),
    ("a.seg.png", b""),
    ("README", b"no sample"),
    ("._a.jpg", b"macOS"),
    (f"{LONG}.txt", "café".encode()),
    (f"{LONG}.json", b'{"size": [1, 2]}'),
    ("../../b.pkl", pickle.dumps(print)),
]
SAMPLES = [
    {"__key__": "a", "jpg": b"\xff\xd8", "cls": 7, "seg.png": b""},
    {"__key__": LONG, "txt": "café", "json": {"size": [1, 2]}},
    {"__key__": "../../b", "pkl": pickle.dumps(print)},
]


@pytest.mark.parametrize("compress", [bytes, bz2.compress, lzma.compress])
@pytest.mark.parametrize("flavour", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_files_that_share_a_key_are_one_sample(flavour, compress, save, tmp_path):
    path = save("deep/er/shard.tar", compress(tar(MEMBERS, format=flavour)))
    assert rows(xd.TarDataset(path)) == SAMPLES
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [path]


def test_archives_joined_with_cat_lose_nothing(save):
    assert rows(xd.TarDataset(save("joined.tar", tar(MEMBERS[:3]) + tar(MEMBERS[3:])))) == SAMPLES


@pytest.mark.parametrize("name", ["compressed.tar", "mpdata.tar"])
def test_other_peoples_files_group_as_in_webdataset(name, corpus):
    path = corpus / "formats/tar" / name
    expected = [
        {
            field: value
            for field, value in sample.items()
            if field not in ("__url__", "__local_path__")
        }
        for sample in webdataset.WebDataset(str(path), shardshuffle=False)
    ]
    assert expected
    assert rows(xd.TarDataset(path)) == expected


def test_no_cut_or_damaged_header_passes_for_the_end(save):
    data = tar([(f"{n}.txt", b"x" * 600) for n in range(3)])
    cuts = [data[:size] for size in range(256, 3 * 1536 + 1, 256)]
    flips = [data[:at] + b"\x01" + data[at + 1 :] for at in (1536, 1536 + 124, 3072 + 150)]
    for number, bad in enumerate(cuts + flips):
        with pytest.raises(xd.XlaDataError, match=f"bad-{number}.tar"):
            rows(xd.TarDataset(save(f"bad-{number}.tar", bad)))


def with_a_link():
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        link = tarfile.TarInfo("a.txt")
        link.type, link.linkname = tarfile.SYMTYPE, "/etc/passwd"
        archive.addfile(link)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tar([("a.jpg", b""), ("b.jpg", b""), ("a.cls", b"1")]), "a.cls lies apart"),
        (tar([("a.jpg", b""), ("a.jpg", b"")]), "a.jpg is there twice"),
        (tar([("a.cls", b"1"), ("b.cls", b"cat")]), "sample 1.*b.cls cannot be decoded"),
        (with_a_link(), "a.txt is a link"),
    ],
    ids=range(4),
)
def test_bad_samples_are_named(data, message, save):
    with pytest.raises(xd.XlaDataError, match=f"bad.tar.*{message}"):
        rows(xd.TarDataset(save("bad.tar", data)))


def test_the_quick_header_reader_agrees_with_tarfile_on_mutated_archives():
    rng, quick = random.Random(0), 0
    for _ in range(1500):
        info = tarfile.TarInfo(rng.choice(["a.jpg", "d/" * rng.randrange(70) + "b.txt", "é.cls"]))
        info.size, info.mtime = rng.choice([0, 1, 512, 700]), rng.choice([1, 1.5])
        flavour = rng.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
        data = bytearray(info.tobuf(flavour) + b"x" * info.size + bytes(-info.size % 512)) * 2
        for _ in range(rng.randrange(3)):
            data[rng.randrange(len(data))] = rng.choice(b"\0 07x/\xff")
        if (files := _plain_files(bytes(data))) is not None:
            quick += 1
            assert files == list(_any_files(0, bytes(data)))
    assert quick > 100
