import copy
import pickle

import numpy as np
import pytest
import torch

import xla_data as xd
from tests.records.wire import example, sequence_example
from xla_data._formats.tfrecord.parser import Parser
from xla_data._formats.tfrecord.survey import Survey
from xla_data._native import _core


def column(spec, *records):
    return Parser({"x": spec}).batch(_core.Selection.of_payloads(records))["x"]


def refusal(spec, *records):
    with pytest.raises(_core.RecordError) as caught:
        column(spec, *records)
    row, code, detail = caught.value.args
    assert code == "schema"
    assert "'x'" in detail
    return row, detail


def test_fixed_shapes_and_defaults_match_tensorflow():
    import tensorflow as tf

    records = [example(x=[1, 2, 3, 4, 5, 6], y=[0.5], z=[b"a", b"\0"]), example(other=[1])]
    default = [[9, 8, 7], [6, 5, 4]]
    theirs = tf.io.parse_example(
        records,
        {
            "x": tf.io.FixedLenFeature((2, 3), tf.int64, default),
            "y": tf.io.FixedLenFeature((), tf.float32, -1.5),
            "z": tf.io.FixedLenFeature((2,), tf.string, [b"?", b"?"]),
        },
    )
    parser = Parser(
        {"x": xd.Int64((2, 3), default), "y": xd.Float(default=-1.5), "z": xd.Bytes((2,), "?")}
    )
    ours = pickle.loads(pickle.dumps(parser)).batch(_core.Selection.of_payloads(records))
    assert ours["x"].tolist() == theirs["x"].numpy().tolist()
    assert ours["y"].tolist() == theirs["y"].numpy().tolist()
    assert ours["z"] == theirs["z"].numpy().tolist()


def test_a_ragged_column_is_a_list_even_when_its_rows_agree():
    rows = column(xd.Int64((None, 2)), example(x=[1, 2, 3, 4]), example(x=[]), example())
    assert [row.shape for row in rows] == [(2, 2), (0, 2), (0, 2)]
    assert isinstance(column(xd.Int64((None,)), example(x=[1]), example(x=[2])), list)
    assert "multiple of 2" in refusal(xd.Int64((None, 2)), example(x=[1]))[1]


def test_a_ragged_default_replaces_an_absent_feature_but_not_an_empty_one():
    rows = column(xd.Int64((None,), default=[7, 8]), example(), example(x=[]))
    assert [row.tolist() for row in rows] == [[7, 8], []]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.int8])
def test_padding_gives_one_shape_and_cuts_only_when_asked(dtype):
    records = example(x=[1]), example(), example(x=[1, 2, 3, 4])
    spec = xd.Int64((None,), dtype=dtype, pad_to=3, pad_value=-2, truncate=True)
    assert column(spec, *records).tolist() == [[1, -2, -2], [-2, -2, -2], [1, 2, 3]]
    row, detail = refusal(xd.Int64((None,), dtype=dtype, pad_to=3), *records)
    assert row == 2
    assert "truncate=True" in detail


def test_bytes_pad_too():
    assert column(xd.Bytes((None,), pad_to=2), example(x=[b"a"])) == [[b"a", b""]]


@pytest.mark.parametrize("shape", [(), (1,), (None,)])
@pytest.mark.parametrize("name", ["int32", "int16", "int8", "uint32", "uint16", "uint8", "bool"])
def test_narrow_integers_keep_their_extremes_and_refuse_one_more(name, shape):
    low, high = (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
    spec = xd.Int64(shape, dtype=getattr(torch, name))
    rows = column(spec, example(x=[low]), example(x=[high]))
    assert [(row.item(), row.dtype) for row in rows] == [(low, spec.dtype), (high, spec.dtype)]
    for value in (low - 1, high + 1):
        row, detail = refusal(spec, example(x=[0]), example(x=[value]))
        assert row == 1
        assert f"holds {value}, which overflows {name}" in detail


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_floats_round_as_in_torch(dtype):
    bits = np.random.default_rng(0).integers(2**32, size=60_000, dtype=np.uint32)
    bits[::3] &= 0xFFFFF000  # ties
    values = torch.from_numpy(bits.view(np.float32))
    values = values[values.to(dtype).isfinite() | ~values.isfinite()]
    values = torch.cat([values, torch.tensor([torch.inf, -torch.inf, -0.0, 65519.0])])
    [ours] = column(xd.Float((None,), dtype=dtype), example(x=values.tolist()))
    torch.testing.assert_close(ours, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize(
    "name",
    [
        *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8", "bool"),
        *("float64", "float32", "float16", "bfloat16"),
    ],
)
def test_a_batch_of_any_dtype_is_an_ordinary_tensor(name, rows):
    kind, values = (xd.Float, [1.0, 0.0]) if "float" in name else (xd.Int64, [1, 0])
    spec = kind((1, 2), dtype=getattr(torch, name))
    ours = column(spec, *[example(x=values)] * rows)
    expected = torch.tensor([[values]] * 3, dtype=spec.dtype)[:rows]
    for tensor in ours, copy.deepcopy(ours):
        assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
        assert tensor.stride() == expected.stride()
        assert tensor.tolist() == expected.tolist()


def test_a_float_that_would_become_infinite_is_refused():
    assert "overflows float16" in refusal(xd.Float(dtype=torch.float16), example(x=[65520.0]))[1]


@pytest.mark.parametrize(
    ("spec", "record", "cause"),
    [
        (xd.Int64(), example(y=[1]), "is missing and has no default"),
        (xd.Int64(), example(x=[]), "is empty and has no default"),
        (xd.Int64(), example(x=[1, 2]), "has 2 values, but its shape needs 1"),
        (xd.Int64((2**30,)), example(x=[1]), "has 1 value, but"),
        (xd.Float(default=0), example(x=[1]), "holds int64 values, not float"),
        ("int", example(y=[1]), "is missing"),
        (xd.Sequence(xd.Int64(), pad_to=1), sequence_example(x=[[1], [2]]), "has 2 steps"),
        (xd.Sequence(xd.Int64()), example(x=[1, 2]), "is no feature list"),
        (xd.Int64((None,)), sequence_example(x=[[1], [2]]), "is a feature list"),
    ],
)
def test_a_mismatch_names_its_cause(spec, record, cause):
    assert cause in refusal(spec, record)[1]


def test_sequences_stack_their_steps_and_pad():
    records = sequence_example(x=[[1, 2], [3, 4]]), sequence_example()
    rows = column(xd.Sequence(xd.Int64((2,))), *records)
    assert [row.shape for row in rows] == [(2, 2), (0, 2)]
    padded = column(xd.Sequence(xd.Int64((2,), pad_value=-1), pad_to=3), *records)
    assert padded.tolist() == [[[1, 2], [3, 4], [-1, -1]], [[-1, -1]] * 3]
    words = sequence_example(x=[[b"a\0"], [b"b"]])
    assert column(xd.Sequence(xd.Bytes()), words) == [[b"a\0", b"b"]]
    assert column(xd.Sequence(xd.Bytes(), pad_to=3), words) == [[b"a\0", b"b", b""]]
    assert column(xd.Sequence(xd.Bytes(), pad_to=1, truncate=True), words) == [[b"a\0"]]


def test_the_tfrecord_packages_spelling_stacks_when_it_can():
    assert column("int", example(x=[1, 2]), example(x=[3, 4])).tolist() == [[1, 2], [3, 4]]
    assert [len(row) for row in column("float", example(x=[1.0]), example(x=[1.0, 2.0]))] == [1, 2]
    assert column("byte", example(x=[b"a"])) == [b"a"]


def test_inferred_features_allow_a_name_that_is_sometimes_a_feature_list():
    selection = _core.Selection.of_payloads([example(x=[1, 2]), sequence_example(x=[[3]])])
    survey = Survey()
    survey.add(selection)
    assert [row.tolist() for row in Parser(survey.features()).batch(selection)["x"]] == [[1, 2], []]


def test_a_sample_pickles_without_the_rest_of_its_batch():
    records = _core.Selection.of_payloads([example(x=list(range(100)))] * 100)
    assert len(pickle.dumps(Parser({"x": xd.Int64((100,))}).samples(records)[0])) < 2000


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: xd.Int64((3, None)), "only the first"),
        (lambda: xd.Int64("wide"), "tuple of sizes"),
        (lambda: xd.Int64(pad_to=4), "ragged shape"),
        (lambda: xd.Int64((None,), truncate=True), "needs pad_to"),
        (lambda: xd.Int64(default=0.5), "must be an integer"),
        (lambda: xd.Int64(default=256, dtype=torch.uint8), "overflows"),
        (lambda: xd.Int64((3,), default=[1, 2]), "does not fit"),
        (lambda: xd.Float(dtype=torch.int32), "cannot give dtype"),
        (lambda: xd.Sequence("int"), "Sequence takes"),
        (lambda: Parser({"x": xd.Int64}), "Describe it with"),
        (lambda: Parser(["x"]), "must map names"),
    ],
)
def test_a_bad_spec_is_refused_when_made(make, cause):
    with pytest.raises(xd.XlaDataError, match=cause):
        make()


def test_a_spec_prints_as_code():
    spec = xd.Sequence(xd.Float((None, 2), [float("inf"), 1], torch.float16, pad_to=3), pad_to=2)
    assert eval(repr(spec)) == spec


def test_inferred_features_read_every_record_and_print_as_code():
    records = [
        example(one=[1], pair=[1.0, 2.0], some=[b"a"], many=[1], mixed=[1]),
        example(one=[2], pair=[3.0, 4.0], many=[1, 2], mixed=[1.0]) + sequence_example(s=[[1]]),
    ]
    survey = Survey()
    for record in records:
        survey.add(_core.Selection.of_payloads([record]))
    assert survey.features() == {
        "one": xd.Int64(),
        "pair": xd.Float((2,)),
        "some": xd.Bytes(default=b""),
        "many": xd.Int64((None,)),
        "s": xd.Sequence(xd.Int64()),
    }
    scope = {"xd": xd}
    exec(survey.as_code(), scope)
    assert scope["features"] == survey.features()
    assert '"mixed" is left out: it holds float and int64 values' in survey.as_code()
    assert len(Parser(survey.features()).samples(_core.Selection.of_payloads(records))) == 2
