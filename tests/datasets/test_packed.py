import os
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xla_data as xd
from xla_data._errors import XlaDataWarning
from xla_data._order.packing import pack_whole


def documents(lengths):
    """Every token is distinct, and none is 0."""
    edges = np.cumsum([1, *lengths]).tolist()
    return [{"input_ids": list(range(a, a + n))} for a, n in zip(edges, lengths, strict=False)]


def segments(rows, length):
    found = []
    for row in rows.__getitems__(range(len(rows))):
        assert [(v.shape, v.dtype) for v in row.values()] == [((length,), torch.int64)] * 3
        ids = row["segment_ids"]
        assert ids[0] == 1
        assert not row["input_ids"][ids == 0].any()
        for segment in range(1, ids.max() + 1):
            found.append(row["input_ids"][ids == segment].tolist())
            assert row["positions"][ids == segment].tolist() == list(range(len(found[-1])))
    return found


LENGTHS = st.lists(st.integers(0, 40), min_size=1, max_size=30).filter(any)


@given(LENGTHS, st.integers(1, 24), st.sampled_from(["split", "truncate"]))
def test_documents_stay_whole_unless_longer_than_a_row(lengths, length, mode):
    texts = [document["input_ids"] for document in documents(lengths)]
    if mode == "truncate":
        texts = [text[:length] for text in texts]
    expected = [text[at : at + length] for text in texts for at in range(0, len(text), length)]
    assert sorted(segments(xd.pack(documents(lengths), length, mode=mode), length)) == expected


@given(LENGTHS, st.integers(1, 24))
def test_concatenation_cuts_the_joined_documents(lengths, length):
    rows = xd.pack(documents(lengths), length, mode="concatenate")
    pieces = segments(rows, length)
    assert len(rows) == -(-sum(lengths) // length)
    assert [token for piece in pieces for token in piece] == list(range(1, sum(lengths) + 1))
    starts = {d["input_ids"][0] for d in documents(lengths) if d["input_ids"]}
    assert {piece[0] for piece in pieces} == starts | set(range(1, sum(lengths) + 1, length))


@pytest.mark.parametrize("shards", [1, 7, 3000])
@pytest.mark.parametrize(("median", "sigma"), [(40, 1), (400, 0.5), (400, 1), (1500, 1.5)])
def test_log_normal_lengths_fill_98_percent_even_when_sorted(median, sigma, shards):
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, 21000).astype(np.uint32)
    if shards == 1:
        lengths.sort()
    layout = pack_whole(lengths, 2048, np.full(shards, 21000 // shards), truncate=False)
    rows = layout.group_rows.sum()
    pieces = layout.pieces(np.arange(rows))
    assert np.array_equal(np.bincount(pieces.documents, pieces.sizes, len(lengths)), lengths)
    assert np.bincount(pieces.rows, pieces.sizes).max() <= 2048
    assert lengths.sum() / (rows * 2048) >= 0.98


@pytest.mark.parametrize("length", [128, 2048])
@pytest.mark.parametrize(("share", "sigma"), [(0.03, 1), (0.2, 0.25), (0.4, 0.5), (1, 1), (2, 1)])
def test_a_few_thousand_documents_fill_98_percent_too(share, sigma, length):
    lengths = np.random.default_rng(0).lognormal(np.log(share * length), sigma, 3000)
    lengths = lengths.astype(np.uint32)
    rows = pack_whole(lengths, length, np.array([3000]), truncate=False).group_rows.sum()
    assert lengths.sum() / (rows * length) >= 0.98


def test_extra_keys_travel_with_their_tokens():
    source = [
        {"ids": np.array(ids, np.uint16), "weight": [i / 2 for i in ids], "title": "x"}
        for ids in ([50000, 2], [4, 6, 8])
    ]
    (row,) = xd.pack(source, 6, key="ids", extra_keys=["weight"], pad_value=9)
    assert {key: value.tolist() for key, value in row.items()} == {
        "ids": [50000, 2, 4, 6, 8, 9],
        "weight": [25000, 1, 2, 3, 4, 0],
        "segment_ids": [1, 1, 2, 2, 2, 0],
        "positions": [0, 1, 0, 1, 2, 0],
    }


def test_labels_are_padded_with_minus_100_and_each_key_may_have_its_own_value():
    source = [{"input_ids": [5, 6], "labels": [-100, 6], "weight": [0, 2], "type": [1, 1]}]
    options = {"extra_keys": ["labels", "type"], "pad_value": {"input_ids": 9, "weight": 0.5}}
    expected = {
        "input_ids": [5, 6, 3, 9],
        "labels": [-100, 6, 3, -100],
        "weight": [0, 2, 2, 0.5],
        "type": [1, 1, 1, 0],
    }
    for (row,) in xd.pack(source, 4, eos=3, **options), xd.bucket(source, [2, 4], eos=3, **options):
        assert {key: row[key].tolist() for key in expected} == expected
    (row,) = xd.bucket(source, [3], extra_keys=["labels"], pad_value=9)
    assert (row["input_ids"].tolist(), row["labels"].tolist()) == ([5, 6, 9], [-100, 6, -100])


@settings(max_examples=30)
@given(LENGTHS, st.integers(1, 24), st.sampled_from(["split", "truncate", "concatenate"]))
def test_eos_packs_as_if_each_document_ended_in_it(lengths, length, mode):
    ended = [[*each["input_ids"], 70000] for each in documents(lengths)]
    narrow = [np.array(each["input_ids"], np.uint16) for each in documents(lengths)]
    found = xd.pack(narrow, length, mode=mode, eos=70000)
    assert segments(found, length) == segments(xd.pack(ended, length, mode=mode), length)


def test_tokens_of_any_integer_type_and_stride_keep_their_values():
    source = [torch.arange(6)[::2], np.array([7, 8], ">u2"), [2**40], (np.int8(-3),), []]
    (row,) = xd.pack(source, 7)
    assert row["input_ids"].tolist() == [0, 2, 4, 7, 8, 2**40, -3]


def write(path, lengths):
    with xd.TFRecordWriter(path) as writer:
        for document in documents(lengths):
            writer.write(document)
    return xd.TFRecordDataset(path, {"input_ids": xd.Int64((None,))})


def test_lengths_are_measured_once_and_again_after_a_change_or_damage(tmp_path):
    reads = []

    def logged(sample):
        reads.append(1)
        return sample

    def reads_to_pack(records):
        reads.clear()
        xd.pack(records.map(logged), 8, index_dir=tmp_path / "index")
        return len(reads)

    records = write(tmp_path / "a", [3, 5, 2])
    assert [reads_to_pack(records), reads_to_pack(records)] == [3, 0]
    (stored,) = (tmp_path / "index").glob("*.lengths")
    stored.write_bytes(stored.read_bytes()[:-1] + b"\1")
    assert [reads_to_pack(records), reads_to_pack(records)] == [3, 0]
    assert reads_to_pack(write(tmp_path / "a", [3, 5, 4])) == 3


def test_a_document_that_changed_after_it_was_measured_is_an_error_not_a_loss(tmp_path):
    source = documents([2])
    rows = xd.pack(source, 4, index_dir=tmp_path)
    source[0]["input_ids"].append(3)
    with pytest.raises(xd.XlaDataError, match=r"3 tokens, but had 2.*delete .*\.lengths"):
        rows[0]


def test_an_index_that_cannot_be_stored_is_only_a_warning():
    with pytest.warns(XlaDataWarning, match="cannot be stored"):
        assert len(xd.pack(documents([3]), 4, index_dir=f"{os.devnull}/index")) == 1


def test_the_layout_that_saved_states_rely_on_does_not_change():
    lengths = (np.arange(20000) ** 2 % 701 + 90).astype(np.uint32)
    layout = pack_whole(lengths, 512, np.array([1000, 19000]), truncate=False)
    pieces = layout.pieces(np.arange(layout.group_rows.sum()))
    assert zlib.crc32(np.stack(pieces).astype("<i8").tobytes()) == 2510843961


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([[1]], {"length": 0}, "length is 0. Pass an integer of at least 1"),
        ([[1]], {"mode": "drop"}, "mode is .drop.. Pass one of"),
        ([], {}, "empty"),
        ([[], []], {}, "nothing to pack"),
        ([{"text": "a"}], {}, r"sample 0 has no 'input_ids', only \['text'\]"),
        ([[1], "words"], {}, "sample 1 is not a flat sequence of integers"),
        ([[0.5]], {}, "integers"),
        ([[[1], [2, 3]]], {}, "flat"),
        ([{"input_ids": [1], "y": [1, 2]}], {"extra_keys": ["y"]}, "one per token"),
        ([[1]], {"extra_keys": ["positions"]}, "itself"),
        ([[1]], {"eos": "</s>"}, "eos is '</s>'. Pass an integer"),
        ([[1]], {"layout": "hf"}, "layout is 'hf'"),
        ([[1]], {"pad_value": {"labels": 0}, "layout": "transformers"}, "padding a target"),
        ([{"input_ids": [1]}], {"pad_value": {"lables": -100}}, "has no 'lables'"),
    ],
)
def test_misuse_is_explained(source, options, message):
    with pytest.raises(xd.XlaDataError, match=message):
        xd.pack(source, **{"length": 4, **options})[0]
