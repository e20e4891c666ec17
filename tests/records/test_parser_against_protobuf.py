import contextlib
import random

import numpy as np
import pytest
import torch
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

import xla_data as xd
from tests.records import wire
from tests.support.simd import each_simd_level  # noqa: F401
from xla_data._formats.tfrecord.parser import Parser
from xla_data._native import _core

pytestmark = pytest.mark.usefixtures("each_simd_level")

SPECS = {"bytes_list": xd.Bytes, "float_list": xd.Float, "int64_list": xd.Int64}


@pytest.fixture(scope="module")
def protobuf():
    from tensorflow.core.example.example_pb2 import SequenceExample

    return SequenceExample.FromString


def values_of(feature):
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def expected_sample(message):
    context, lists = message.context.feature, message.feature_lists.feature_list
    sample = {name: values_of(it) for name, it in context.items() if it.WhichOneof("kind")}
    if lists:
        sample["feature_lists"] = {
            name: [values_of(step) for step in steps.feature] for name, steps in lists.items()
        }
    return sample


def parse(features, *payloads):
    return plain(Parser(features).samples(_core.Selection.of_payloads(payloads)))


@settings(max_examples=150)
@given(record=wire.records)
def test_any_spelling_reads_as_in_protobuf(protobuf, record):
    message = protobuf(record)
    assert parse(None, record) == [expected_sample(message)]

    for name, feature in message.context.feature.items():
        spec, values = SPECS.get(feature.WhichOneof("kind"), xd.Int64), values_of(feature)
        assert parse({name: spec((None,))}, record, record) == [{name: values}] * 2
        if len(values) == 1:
            assert parse({name: spec()}, record, record) == [{name: values[0]}] * 2
        else:
            with pytest.raises(_core.RecordError, match="schema"):
                parse({name: spec()}, record)

    for name, steps in message.feature_lists.feature_list.items():
        kinds = {step.WhichOneof("kind") for step in steps.feature} - {None}
        features = {name: xd.Sequence(SPECS[min(kinds, default="int64_list")]((None,)))}
        if len(kinds) > 1:
            with pytest.raises(_core.RecordError, match="schema"):
                parse(features, record)
        else:
            assert parse(features, record) == [{name: list(map(values_of, steps.feature))}]


@settings(max_examples=100)
@given(record=wire.records, zeros_first=st.booleans())
def test_fixed_shapes_in_any_spelling_stack_as_in_protobuf(protobuf, record, zeros_first):
    numbers = {
        name: feature
        for name, feature in protobuf(record).context.feature.items()
        if feature.WhichOneof("kind") in ("float_list", "int64_list") and values_of(feature)
    }
    values = {name: values_of(feature) for name, feature in numbers.items()} | {"last": [7]}
    zeros = {name: [type(row[0])()] * len(row) for name, row in values.items()}
    features = {n: SPECS[it.WhichOneof("kind")]((len(values[n]),)) for n, it in numbers.items()}
    # Entries that later ones replace must leave no trace, in their own row or in a neighbour's.
    record = wire.example(**zeros) * zeros_first + record + wire.example(last=[7])
    rows = _core.Selection.of_payloads([record, wire.example(**zeros), record])
    batch = Parser(features | {"last": xd.Int64((1,))}).batch(rows)
    assert plain(batch) == {name: [row, zeros[name], row] for name, row in values.items()}


def test_a_repeated_entry_does_not_stand_in_for_a_missing_one():
    with pytest.raises(_core.RecordError, match="'b' is missing"):
        parse({"a": xd.Int64(), "b": xd.Int64()}, wire.example(a=[1]) + wire.example(a=[2]))


@settings(max_examples=50)
@given(seed=st.integers(0, 2**32), widest=st.integers(1, 64), count=st.integers(0, 400))
def test_long_runs_of_varints_read_as_in_protobuf(protobuf, seed, widest, count):
    rng = random.Random(seed)
    numbers = [rng.getrandbits(rng.randint(1, widest)) for _ in range(count)]
    record = wire.example(x=numbers, after=[1] * 70)
    values = values_of(protobuf(record).context.feature["x"])
    assert len(values) == count
    assert parse({"x": xd.Int64((None,))}, record) == [{"x": values}]
    assert parse({"x": xd.Int64((max(count, 1),), default=0)}, record) == [{"x": values or [0]}]


def test_many_scalars_in_any_order_read_as_in_protobuf(protobuf):
    rng = random.Random(0)
    names = [f"{'column/' * (i % 5)}{i}/value" for i in range(200)]
    records = []
    for _ in range(20):
        rng.shuffle(names)
        row = {
            n: [rng.random() if len(n) % 2 else rng.getrandbits(rng.randint(1, 64))] for n in names
        }
        records.append(wire.example(**row))
    features = {name: xd.Float() if len(name) % 2 else xd.Int64() for name in names[:150]}
    assert parse(features, *records) == [
        {name: values_of(protobuf(record).context.feature[name])[0] for name in features}
        for record in records
    ]


def test_damaged_bytes_are_refused_when_protobuf_refuses_them(protobuf):
    sound = wire.example(a=[1, 300, -1], b=[0.5], c=[b"x", b""])
    sound += wire.sequence_example(s=[[1], [2**40, 3]])
    rng = np.random.default_rng(0)
    refused = 0
    for _ in range(3000):
        record = bytearray(sound)
        record[rng.integers(len(record))] = rng.integers(256)
        record = bytes(record[: rng.integers(len(record))] if rng.random() < 0.1 else record)
        try:
            protobuf(record)
        except DecodeError:
            refused += 1
            with pytest.raises(_core.RecordError, match="malformed"):
                parse(None, record)
    assert refused > 1000


@pytest.mark.parametrize("before", [0, 55, 60, 64])
def test_a_varint_of_eleven_bytes_is_refused(before):
    run = bytes(before) + b"\x80" * 10 + b"\x01"
    record = wire.sized(
        1, wire.sized(1, b"\x0a\x01x" + wire.sized(2, wire.sized(3, wire.sized(1, run))))
    )
    with pytest.raises(_core.RecordError, match="longer than ten bytes"):
        parse({"x": xd.Int64((None,))}, record)


def test_nesting_is_read_up_to_the_limit_and_refused_beyond():
    def nested(depth):
        return b"\x4b" * depth + b"\x4c" * depth + wire.example(x=[1])

    assert parse(None, nested(_core.MAX_NESTING)) == [{"x": [1]}]
    for depth in (_core.MAX_NESTING + 1, 1_000_000):
        with pytest.raises(_core.RecordError, match="too_deep"):
            parse(None, nested(depth))


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint32", "int16", "uint8", "int8", "bool"])
def test_a_scalar_is_exact_up_to_the_limit_of_its_dtype_and_refused_beyond(dtype):
    most = 1 if dtype == "bool" else np.iinfo(dtype).max
    numbers = [n for bits in range(64) for n in (2**bits - 1, 2**bits) if n <= most]
    for name in ("n" * size for size in (1, 3, 12, 13, 20, 46, 53, 54, 130)):
        features = {name: xd.Int64(dtype=getattr(torch, dtype))}
        records = [wire.example(**{name: [number]}) for number in numbers]
        assert parse(features, *records) == [{name: number} for number in numbers]
        if dtype != "int64":
            with pytest.raises(_core.RecordError, match="overflows"):
                parse(features, wire.example(**{name: [most + 1]}))


def test_a_damaged_scalar_is_never_read_as_another_value(protobuf):
    features = {"a": xd.Int64(), "a/name/that/spans/both/halves": xd.Int64(), "b": xd.Float()}
    sound = wire.example(**dict(zip(features, [[300], [2**40], [0.5]], strict=True)))
    parser, read = Parser(features), 0
    for bit in range(8 * len(sound)):
        record = bytearray(sound)
        record[bit // 8] ^= 1 << bit % 8
        with contextlib.suppress(_core.RecordError):
            batch = plain(parser.batch(_core.Selection.of_payloads([bytes(record)])))
            assert batch == expected_sample(protobuf(bytes(record)))
            read += 1
    assert read >= 32 + 7 * 8
