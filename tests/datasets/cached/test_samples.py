"""Samples come back as they went in, and batches are those that the source would give."""

import collections
import dataclasses
import enum
import io
import pickle
import sys
import types
import typing
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torch.utils.data import default_collate

import xla_data as xd
from tests.datasets.cached.sources import Rows, assert_same, batch_of, everything, segments
from xla_data._cache.codec import classes, stack
from xla_data._cache.codec.decode import decode, inflate
from xla_data._cache.codec.encode import deflate, encode
from xla_data._native import _core
from xla_data._ops.collate import collate
from xla_data._ops.rng import NO_EPOCH


class Pair(typing.NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: object


@dataclasses.dataclass
class Doubling:
    value: int

    def __post_init__(self):
        self.value *= 2


class Colour(enum.IntEnum):
    RED = 1


class Marked(torch.Tensor):
    pass


def every_dtype():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    noise = torch.arange(96, dtype=torch.uint8)
    plain = sorted((d for d in dtypes if not str(d).startswith("torch.q")), key=str)
    return {str(d): (noise % 2 if d is torch.bool else noise).view(d).reshape(2, -1) for d in plain}


def photo(mode):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def assorted():
    values = torch.arange(12.0).reshape(3, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dtypes = every_dtype()
        quantized = [
            torch.quantize_per_tensor(values, 0.5, 1, torch.qint8),
            torch.quantize_per_channel(
                values, torch.ones(3), torch.zeros(3).long(), 0, torch.quint8
            ),
        ]
    return [
        dtypes,
        quantized,
        [values.T, values[:, 1], values.bfloat16()[:1, 2], values[:0], torch.tensor(2.5)],
        [torch.tensor(1.5).bfloat16(), torch.tensor([1j]).conj(), values.as_subclass(Marked)],
        [np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">u2"), np.array(["a", "bc"])],
        [np.zeros(2, [("a", "<i4", (2,)), ("b", "S3")]), np.array("2020-01-01", "M8[D]")],
        [np.float16(1.5), np.bool_(True), np.str_("é"), np.str_(""), np.empty((0, 3))],
        [b"", b"a\0", bytearray(b"x"), "", "\ud800é", None, True, -0.0, float("nan"), 1 + 2j],
        [[1, 2**70, -(2**63)], [1.5, 2.5], [True, False], [1, True], [], (), {}, torch.Size([2])],
        {1: "int", (2, "b"): None, None: 0, "k": collections.OrderedDict(b=1, a=2)},
        {True: "bool", (2, "b"): None, None: 0, "k": collections.OrderedDict(b=1, a=2)},
        Pair(Box([Pair(1, b"x")]), Doubling(4)),
        [photo(mode) for mode in ("RGB", "L", "P", "RGBA", "1", "F", "I", "CMYK")],
        None,
    ]


@pytest.mark.parametrize("compress", [False, True])
def test_samples_come_back_as_they_went_in(tmp_path, compress):
    samples = assorted()
    assert_same(everything(xd.CachedDataset(samples, tmp_path, compress=compress)), samples)
    assert_same(everything(xd.CachedDataset(None, tmp_path)), samples)


def test_a_tokenizers_output_and_other_mappings_are_stored(tmp_path):
    encoding = pytest.importorskip("transformers").BatchEncoding
    samples = [encoding({"input_ids": torch.tensor([index, 1])}) for index in range(4)]
    cached = xd.CachedDataset(samples, tmp_path / "tokens")
    for _ in "miss", "hit":
        batch = next(iter(xd.DataLoader(cached, 4)))
        assert type(batch) is type(cached[0]) is encoding
        assert torch.equal(batch.to("cpu").input_ids, default_collate(samples).input_ids)
    others = [collections.defaultdict(int, a=1), types.MappingProxyType({"a": 1})]
    assert_same(everything(xd.CachedDataset(others, tmp_path / "others")), [{"a": 1}] * 2)


def test_an_opened_image_file_comes_back_as_its_pixels(tmp_path):
    file = io.BytesIO()
    photo("P").save(file, "PNG", transparency=3)
    xd.CachedDataset([Image.open(file)], tmp_path).warmup()
    got = xd.CachedDataset(None, tmp_path)[0]
    assert got.convert("RGBA").tobytes() == Image.open(file).convert("RGBA").tobytes()


leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.builds(Box, inner)
        | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=120)
@given(trees)
def test_any_tree_survives_the_codec(sample):
    assert_same(decode(inflate(deflate(encode(7, sample)))), sample)


@pytest.mark.parametrize(
    ("sample", "named"),
    [
        ({"meta": [1, {"tags": {1}}]}, r"sample\['meta'\]\[1\]\['tags'\] at index 0: it is a set"),
        (Pair(0, Box(object())), r"sample\.right\.content .* object"),
        ({"label": Colour.RED}, r"\['label'\] .*Colour"),
        ((np.array([{}]),), r"\[0\] .*dtype object"),
        ({"s": torch.eye(2).to_sparse()}, r"\['s'\] .*sparse"),
    ],
)
def test_an_unsupported_type_is_an_error_that_names_the_field(tmp_path, sample, named):
    with pytest.raises(xd.XlaDataError, match=named):
        xd.CachedDataset([sample], tmp_path)


def test_editing_a_sample_or_a_batch_changes_neither_cache_nor_source(tmp_path):
    def make():
        return [{"t": torch.ones(3), "a": np.ones(3), "l": [1, 2]} for _ in range(2)]

    source = make()
    cached = xd.CachedDataset(source, tmp_path)
    for _ in "miss", "hit", "gather":
        for value in cached[0], batch_of(cached, [1, 0]):
            value["t"] += 1
            value["a"] += 1
            value["l"].clear()
    assert_same(everything(cached), make())
    assert_same(source, make())


def test_a_source_that_reuses_its_buffer_is_cached_value_by_value(tmp_path):
    class Reusing(Rows):
        buffer = torch.zeros(2)

        def sample(self, index):
            return self.buffer.fill_(index)

    assert batch_of(xd.CachedDataset(Reusing(3), tmp_path), [0, 1, 2])[:, 0].tolist() == [0, 1, 2]


def test_opening_a_cache_imports_nothing_that_it_names(tmp_path, monkeypatch):
    code = "import collections, dataclasses\nP = collections.namedtuple('P', 'a b')\n"
    code += "@dataclasses.dataclass\nclass D:\n    p: P\n"
    (tmp_path / "named_by_cache.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    module = sys.modules["named_by_cache"] = types.ModuleType("named_by_cache")
    exec(code, vars(module))
    xd.CachedDataset([module.D(module.P(1, "x"))], tmp_path / "cache").warmup()
    monkeypatch.setattr(classes, "_seen", {})
    assert type(xd.CachedDataset(None, tmp_path / "cache")[0]) is module.D

    del sys.modules["named_by_cache"]
    sample = pickle.loads(pickle.dumps(xd.CachedDataset(None, tmp_path / "cache")[0]))
    assert "named_by_cache" not in sys.modules
    assert dataclasses.is_dataclass(sample)
    assert (type(sample).__name__, sample.p.a, sample.p.b) == ("D", 1, "x")


def test_compression_shrinks_the_segments_and_is_remembered(tmp_path):
    source = [torch.full((4000,), index) for index in range(10)]
    xd.CachedDataset(source, tmp_path / "packed", compress=True)
    for name in "plain", "packed":
        xd.CachedDataset(source, tmp_path / name).warmup()
    plain, packed = (segments(tmp_path / name)[0].stat().st_size for name in ("plain", "packed"))
    assert packed * 10 < plain


SHAPES = {
    "tensor": lambda i: torch.full((2, 3), i, dtype=torch.bfloat16),
    "pair": lambda i: (np.full(3, i, np.uint16), i),
    "numbers": lambda i: {"f": i / 3, "b": i % 2 == 0, "s": np.float32(i), "h": np.float16(i)},
    "scalars": lambda i: (np.int32(i), np.float64(i), np.bool_(i), np.uint8(i), np.array(i)),
    "strings": lambda i: ("n" * i, {"raw": b"\0" * (9 - i), "t": torch.tensor(i)}, "é" * i),
    "lists": lambda i: {"ids": [i, i + 1], "mixed": [torch.tensor([i]), "a" * i], "none": []},
    "ids": lambda i: {"ids": [i, i + 1], "empty": torch.zeros(0, 2), 3: ()},
    "named": lambda i: Pair(collections.OrderedDict(a=i), Pair("s", 1.0 * i)),
}


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_batch_is_the_sources_whether_missed_or_hit(tmp_path, shape, ours, compress):
    samples = [SHAPES[shape](index) for index in range(8)]
    cached = xd.CachedDataset(
        xd.as_dataset(samples) if ours else samples, tmp_path, compress=compress
    )
    for indices in [3, 1], [3, 1], [1, 5, 5, 0], [2], [7, 6, 4], [0, 7, 7]:
        want = (collate if ours else default_collate)([samples[index] for index in indices])
        assert_same(batch_of(cached, indices), want)
    alone = xd.CachedDataset(None, tmp_path)
    for _ in range(2):
        assert_same(batch_of(alone, indices), want)
    groups = [np.array(each) for each in ([5, 0], indices, [1])]
    assert_same(alone._batches(groups, NO_EPOCH), [batch_of(alone, each) for each in groups])


def test_samples_of_equal_size_but_other_layouts_are_not_mixed_up(tmp_path):
    samples = [torch.ones(2, 3), torch.ones(2, 3), torch.ones(3, 2), torch.ones(1), None]
    cached = xd.CachedDataset(samples, tmp_path)
    cached.warmup()
    for indices in [0, 2], [2, 2], [0, 3], [1, 4]:
        batch_of(cached, [0, 1])
        assert_same(batch_of(cached, indices), collate([samples[index] for index in indices]))


def test_a_warm_batch_is_one_gather_and_no_python_for_each_sample(tmp_path, monkeypatch):
    cached = xd.CachedDataset(Rows(512), tmp_path)
    cached.warmup()
    batch_of(cached, [0])
    gathers = []
    gather = _core.gather
    monkeypatch.setattr(stack._core, "gather", lambda *a: gathers.append(1) or gather(*a))

    def python_calls(size):
        events = []
        indices = list(range(size))
        sys.setprofile(lambda *_: events.append(1))
        try:
            batch_of(cached, indices)
        finally:
            sys.setprofile(None)
        return len(events)

    assert python_calls(512) <= python_calls(4)
    assert len(gathers) == 2


SOURCES = {
    "records": lambda records: records,
    "mapped": lambda records: records.map(lambda s: (s["ids"].sum(), s["name"])),
    "batched": lambda records: records.map(lambda b: {"y": b["y"] * 2}, batched=True),
    "mixed": lambda records: xd.mix([records.map(lambda s: s["y"]), torch.arange(7)], [1, 2]),
    "packed": lambda records: xd.pack(records, 5, key="ids"),
    "foreign": lambda _: Rows(10),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_loader_gives_the_same_epochs_with_and_without_the_cache(tmp_path, kind):
    with xd.TFRecordWriter(tmp_path / "data.tfrecord") as writer:
        for y in range(10):
            writer.write({"y": y, "ids": [y] * (2 + (y == 9)), "name": b"n" * y})
    features = {"y": xd.Int64(), "ids": xd.Int64((None,)), "name": xd.Bytes()}
    source = SOURCES[kind](xd.TFRecordDataset(tmp_path / "data.tfrecord", features))

    def epochs(dataset):
        with xd.DataLoader(dataset, 3, shuffle=True, seed=2, executor="thread") as loader:
            return [list(loader) for _ in range(2)]

    assert_same(epochs(xd.CachedDataset(source, tmp_path / "cache")), epochs(source))


@pytest.mark.parametrize("shape", [(2,), (None,)])
def test_native_batches_are_stored_whole_as_their_samples_would_be(tmp_path, monkeypatch, shape):
    with xd.TFRecordWriter(tmp_path / "data.tfrecord") as writer:
        for y in range(12):
            writer.write({"y": y, "f": [y / 2, 1.0]})
    features = {"y": xd.Int64(dtype=torch.int32), "f": xd.Float(shape, dtype=torch.bfloat16)}
    source = xd.TFRecordDataset(tmp_path / "data.tfrecord", features)
    expected = everything(source)
    cached = xd.CachedDataset(source, tmp_path / "cache")
    batch_of(cached, [0, 1])
    if shape == (2,):
        monkeypatch.setattr(source, "_samples", None)
    for indices in [11, 2, 2, 5], [3], [4, 6, 7, 8, 9, 10], [5, 0]:
        assert_same(batch_of(cached, indices), batch_of(source, indices))
    assert cached._store.read_each(np.arange(12)) == list(map(encode, range(12), expected))


def test_nesting_and_size_stop_at_the_stated_limits(tmp_path, monkeypatch):
    sample = 1
    for _ in range(100):
        sample = {"a": sample}
    xd.CachedDataset([sample], tmp_path / "deep").warmup()
    assert xd.CachedDataset(None, tmp_path / "deep")[0] == sample
    with pytest.raises(xd.XlaDataError, match="more than 100 deep"):
        xd.CachedDataset([{"a": sample}], tmp_path / "deeper")
    monkeypatch.setattr("xla_data._native._core.MAX_RECORD_BYTES", 1000)
    with pytest.raises(xd.XlaDataError, match="limit of 1,000"):
        xd.CachedDataset([bytes(1000)], tmp_path / "large")
