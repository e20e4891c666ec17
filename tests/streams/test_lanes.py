"""`dataset.stream()`: its order, its operations, and what ranks and workers leave unchanged."""

import functools
import itertools
import json
import multiprocessing
import pickle
import random
import threading
from collections import Counter

import numpy as np
import pytest
import torch

import xla_data as xd
from tests.streams.corpus import (
    LENGTH,
    documents_in,
    job,
    kept,
    loader,
    packed,
    take,
    texts,
    tokenize,
    tokens,
)
from tests.support import gcs
from tests.support.tokenizer import small_tokenizer

TEXTS = texts(3000)


def numbers(count):
    return xd.as_dataset(range(count)).stream()


def flat(batches):
    return list(itertools.chain(*batches))


def test_an_unshuffled_stream_gives_the_dataset_in_order_again_and_again():
    assert flat(take(loader(numbers(48), shuffle=False), 9)) == [*range(48)] * 3
    assert list(itertools.islice(numbers(5), 12)) == [0, 1, 2, 3, 4] * 2 + [0, 1]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("count", [1, 3, 16, 101])
def test_no_sample_is_favoured_over_many_epochs(count, shuffle):
    visits = Counter(flat(take(loader(numbers(count), shuffle=shuffle), 4 * count)))
    assert sorted(visits) == list(range(count))
    assert set(visits.values()) <= {63, 64, 65}


def test_each_epoch_and_each_seed_has_its_own_shuffle():
    first, second = np.reshape(take(loader(numbers(64)), 8), (2, 64)).tolist()
    assert sorted(first) == sorted(second) == list(range(64))
    assert first != second
    assert first != flat(take(loader(numbers(64), seed=2), 4))


@pytest.mark.parametrize("keep", [lambda n: n % 2 == 0, lambda n: n < 1000])
def test_a_regular_filter_leaves_no_unshuffled_lane_empty(keep):
    seen = flat(take(loader(numbers(2000).filter(keep), shuffle=False), 40))
    assert all(map(keep, seen))
    assert len(set(seen)) == len(seen)


def test_a_batched_filter_keeps_what_a_plain_one_does():
    plain, batched = (numbers(500).filter(lambda n: n % 3 == 0, batched=b) for b in (False, True))
    assert take(loader(plain), 20) == take(loader(batched), 20)


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_holds_every_document_once_and_the_next_packs_them_afresh(shuffle):
    def with_epoch(document, rng):
        return {**document, "draw": [int(rng.integers(2**30))] * len(document["input_ids"])}

    stream = xd.pack(tokens(TEXTS).map(with_epoch, random=True), LENGTH, extra_keys=["draw"])
    batches = list(itertools.islice(loader(stream, shuffle=shuffle), 105))
    rows = torch.cat([batch["input_ids"] for batch in batches]).tolist()
    draws = documents_in(torch.cat([batch["draw"] for batch in batches]).tolist())
    assert len(set(draws)) == len(draws)
    found = documents_in(rows)
    assert dict(found) == kept(TEXTS)
    assert set(Counter(found).values()) <= {2, 3}
    crowded = [tuple(row) for row in rows if len(set(row)) > 3]
    assert len(set(crowded)) > 0.99 * len(crowded)


@pytest.mark.parametrize(("median", "length"), [(400, 2048), (400, 512), (30, 128)])
def test_rows_are_nearly_full_and_shuffled(median, length):
    sizes = np.random.default_rng(0).lognormal(np.log(median), 1, 20_000).astype(int) + 1
    ones = np.ones(sizes.max(), np.int32)
    stream = xd.pack(xd.as_dataset([ones[:size] for size in sizes]).stream(), length)
    segments = torch.tensor(take(loader(stream, global_batch_size=8), 100, "segment_ids"))
    assert segments.count_nonzero() / segments.numel() >= 0.97
    documents = segments[:40, 0].max(dim=1).values.float()
    assert abs(np.corrcoef(documents, np.arange(40))[0, 1]) < 0.6


def test_a_batch_joins_chunks_whose_types_and_strides_differ():
    documents = [np.ones(1, np.uint16)] * 300 + [np.full(600, 2**40)[::2]]
    rows = xd.pack(xd.as_dataset(documents).stream(), 300)
    (batch,) = itertools.islice(loader(rows, global_batch_size=9, shuffle=False), 1)
    assert set(batch["input_ids"].flatten().tolist()) == {0, 1, 2**40}
    assert xd.pack(documents, 300)[0]["segment_ids"].tolist() == [*range(1, 301)]


def mixture():
    code = xd.pack(xd.as_dataset([[9001] * 50, [9002] * 10] * 20).stream(), LENGTH)
    return xd.mix([packed(TEXTS), code], {0: [7, 3], 100: [4, 6]})


@functools.cache
def first_batches():
    return job(mixture(), 1, 30)[0]


@pytest.mark.parametrize("world_size", [3, 8])
def test_global_batches_do_not_depend_on_the_world_size(world_size):
    expected, _ = job(mixture(), 1, 8, global_batch_size=24)
    assert job(mixture(), world_size, 8, global_batch_size=24)[0] == expected


@pytest.mark.parametrize(
    "options",
    [
        {"executor": "thread", "num_workers": 3},
        {"executor": "process", "num_workers": 2},
        {"device": "cpu"},
        {"timeout": 100},
        {"collate_fn": torch.utils.data.default_collate},
    ],
)
def test_global_batches_do_not_depend_on_the_workers(options):
    before = set(threading.enumerate())
    assert job(mixture(), 1, 30, **options)[0] == first_batches()
    assert not multiprocessing.active_children()
    assert not [t for t in set(threading.enumerate()) - before if "worker" in t.name]


def test_a_filter_that_draws_from_a_global_generator_repeats_in_any_process():
    stream = numbers(1000).filter(lambda _: random.random() < 0.5)
    assert take(loader(stream), 10) == take(loader(stream, num_workers=2), 10)


def test_a_stream_pickles_with_its_lambdas():
    stream = xd.pack(numbers(50).map(lambda n: [n + 1] * 5).filter(lambda t: t[0] % 2), LENGTH)
    assert take(loader(pickle.loads(pickle.dumps(stream))), 3) == take(loader(stream), 3)


def test_operations_apply_to_packed_rows_and_to_mixtures():
    plain = take(loader(mixture()), 5)
    doubled = mixture().map(lambda batch: {"input_ids": 2 * batch["input_ids"]}, batched=True)
    assert take(loader(doubled), 5) == (2 * np.array(plain)).tolist()
    prose = mixture().filter(lambda row: row["input_ids"][0] < 9000)
    assert max(flat(flat(take(loader(prose), 5)))) < 9000


def test_each_rank_tokenises_only_its_share_and_little_before_its_first_batch():
    documents, seen = texts(40_000), [[], []]
    for rank, own in enumerate(seen):

        def spy(batch, own=own):
            own += [int(text.split()[0]) for text in batch["text"]]
            return tokenize(batch)

        take(loader(packed(documents, spy), rank, 2, global_batch_size=8), 1)
    assert len({*flat(seen)}) == len(flat(seen)) < 0.1 * len(documents)


def test_each_host_downloads_only_its_share(tmp_path):
    lines = [json.dumps({"id": n, "text": "x" * 4000}) for n in range(256)]
    with gcs.server() as server:
        for part in range(4):
            server.put(f"part-{part}.jsonl", "\n".join(lines[part::4]).encode())
        xd.JsonlDataset("gs://bucket/part-*", cache=xd.FileCache(tmp_path / "index"))
        seen, before = [], sum(server.sent.values())
        for rank in range(4):
            data = xd.JsonlDataset("gs://bucket/part-*", cache=xd.FileCache(tmp_path / f"{rank}"))
            with loader(data.stream(), rank, 4, global_batch_size=64) as own:
                seen += flat(take(own, 2, "id"))
        assert len(set(seen)) == 128
        assert sum(server.sent.values()) - before < 1.2 * sum(map(len, lines))


@pytest.mark.parametrize("form", ["BatchEncoding", "Encoding"])
def test_a_batched_map_takes_a_tokenizers_result_as_it_is(form):
    documents = [
        f"the {word} was here " * (n % 5 + 1) for n, word in enumerate(["cat", "dog"] * 50)
    ]
    tokenizer = small_tokenizer(documents)
    encode = tokenizer if form == "BatchEncoding" else tokenizer.backend_tokenizer.encode_batch
    stream = xd.as_dataset([{"text": text} for text in documents]).stream()
    rows = xd.pack(stream.map(lambda b: encode(b["text"]), batched=True), LENGTH, eos=0)
    batch = next(iter(loader(rows)))
    text = tokenizer.decode(batch["input_ids"][batch["segment_ids"] > 0])
    assert set(text.split(tokenizer.eos_token)[:-1]) <= set(documents)


@pytest.mark.parametrize(
    "stream",
    [
        numbers(100).filter(lambda _: False),
        xd.pack(numbers(100).filter(lambda _: False), LENGTH),
        xd.pack(numbers(100).map(lambda _: []), LENGTH),
        xd.pack(xd.mix([numbers(100), numbers(9)], [1, 1]).map(lambda _: []), LENGTH),
        xd.mix([numbers(100), numbers(10**12).filter(lambda n: n < 0, batched=True)], [1, 1]),
    ],
)
def test_a_stream_that_gives_nothing_is_an_error(stream):
    with pytest.raises(xd.XlaDataError, match=r"gave no row.*its filter"):
        next(iter(loader(stream, global_batch_size=2)))


@pytest.mark.parametrize("packs", [False, True])
def test_that_error_does_not_wait_for_every_lane_to_give_up(packs, monkeypatch):
    def nothing(batch):
        tried.append(len(batch))
        return np.zeros(len(batch), bool)

    monkeypatch.setattr("xla_data._ops.streams.endless._MOST_PATIENCE", 20_000)
    tried, stream = [], numbers(10**6).filter(nothing, batched=True)
    with pytest.raises(xd.XlaDataError, match="gave no row"):
        next(iter(loader(xd.pack(stream, LENGTH) if packs else stream)))
    assert sum(tried) < 3 * 20_000


def test_a_filter_may_keep_a_single_sample():
    stream = numbers(2000).filter(lambda batch: batch == 5, batched=True)
    assert take(loader(stream, global_batch_size=8), 3) == [[5] * 8] * 3


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_error_names_its_sample_and_is_not_skipped(num_workers):
    with loader(
        numbers(200).map(lambda n: 1 / (n - 150)), shuffle=False, num_workers=num_workers
    ) as own:
        batches = iter(own)
        with pytest.raises(ZeroDivisionError) as caught:
            list(batches)
        assert "sample 150" in "".join(caught.value.__notes__)
        with pytest.raises(ZeroDivisionError):
            next(batches)


def test_a_new_pass_goes_on_where_the_last_one_stopped():
    expected, own = take(loader(mixture()), 12), loader(mixture())
    seen = []
    for epoch in range(3):
        own.set_epoch(epoch)
        seen += take(own, 4)
    assert seen == expected
    counted = loader(mixture(), steps=6)
    assert len(counted) == 6
    assert take(counted, None) + take(counted, None) == expected


def test_one_ranks_look_at_a_batch_leaves_the_ranks_in_step():
    ranks = [loader(numbers(64), rank, 2) for rank in range(2)]
    next(iter(ranks[0]))
    for own in ranks:
        own.set_epoch(3)
    assert sorted(flat(flat(take(own, 4) for own in ranks))) == list(range(64))


def test_a_timeout_names_the_worker_that_is_stuck():
    stream = numbers(64).map(lambda _: threading.Event().wait())
    with pytest.raises(TimeoutError, match=r"in worker 0.*executor='thread'"):
        next(iter(loader(stream, num_workers=1, timeout=0.2)))


def test_torchs_workers_divide_a_stream():
    batches = torch.utils.data.DataLoader(numbers(40), 5, num_workers=2)
    assert sorted(flat(take(batches, 8))) == list(range(40))


def test_what_cannot_be_streamed_is_refused_with_the_remedy(tmp_path):
    with xd.TFRecordWriter(tmp_path / "records") as writer:
        writer.write({"input_ids": [1]})
    records = xd.TFRecordStream(tmp_path / "records")
    for make, remedy in [
        (lambda: numbers(0), "is empty"),
        (lambda: xd.bucket(numbers(3), [8]), r"Use pack\(\)"),
        (lambda: xd.bucket([[1], [2, 3]], [1, 2]).stream(), r"use pack\(\)"),
        (lambda: xd.concat([records]), "TFRecordDataset"),
        (lambda: xd.mix([records, numbers(3)], [1, 1]), r"TFRecordDataset.*stream\(\)"),
        (lambda: records.filter(bool), r"TFRecordDataset.*stream\(\)"),
        (lambda: xd.pack(records, 8), r"TFRecordDataset.*stream\(\)"),
    ]:
        with pytest.raises(xd.XlaDataError, match=remedy):
            make()
    with pytest.raises(TypeError, match="steps="):
        len(loader(numbers(3)))
