"""Resuming an endless stream, on any number of ranks, and mixtures whose weights change."""

import copy
import json
import zlib
from collections import Counter
from pathlib import Path

import pytest

import xla_data as xd
from tests.streams.corpus import (
    LENGTH,
    documents_in,
    job,
    loader,
    packed,
    take,
    texts,
    tokenize,
    tokens,
)

WEB, CODE, MATH = texts(600), texts(90, first=1000), texts(200, first=2000)
SCHEDULE = {0: [3, 1], 200: [1, 3]}
STREAMS = {
    "filtered": lambda: tokens(WEB).map(lambda document: document["input_ids"][0]),
    "packed": lambda: packed(WEB),
    "mixed rows": lambda: xd.mix([packed(WEB), packed(CODE)], SCHEDULE),
    "mixed documents": lambda: xd.pack(xd.mix([tokens(WEB), tokens(CODE)], SCHEDULE), LENGTH),
    "nested": lambda: xd.mix([xd.mix([packed(WEB), packed(CODE)], [1, 1]), packed(MATH)], SCHEDULE),
}
FROZEN = Path(__file__).parents[1] / "frozen" / "stream-states.json"


@pytest.mark.parametrize("kind", STREAMS)
def test_resume_continues_with_the_next_batch(kind):
    stream, steps = STREAMS[kind](), 60
    whole = loader(stream, global_batch_size=4)
    states, expected = [whole.state_dict()], []
    for batch in take_with_states(whole, steps + 2, states):
        expected.append(batch)
    for stop in range(0, steps, 11):
        resumed = loader(stream, global_batch_size=4)
        resumed.load_state_dict(json.loads(json.dumps(states[stop])))
        assert take(resumed, 2) == expected[stop : stop + 2]
        assert resumed.state_dict() == states[stop + 2]


def take_with_states(source, steps, states):
    batches = iter(source)
    for _ in range(steps):
        yield from take(batches, 1)
        states.append(source.state_dict())


@pytest.mark.parametrize("kind", STREAMS)
def test_all_ranks_states_resume_on_other_world_sizes(kind):
    seen, states = [], None
    stream = STREAMS[kind]()
    for world_size in (4, 2, 1):
        batches, states = job(stream, world_size, 6, states, global_batch_size=4)
        seen += batches
    assert seen == job(stream, 1, 18, global_batch_size=4)[0]


@pytest.mark.parametrize("kind", STREAMS)
def test_one_ranks_state_resumes_by_replay(kind):
    stream = STREAMS[kind]()
    _, states = job(stream, 4, 70, global_batch_size=4)
    with pytest.warns(xd.XlaDataWarning, match=r"replayed.*all_ranks=True"):
        rest, _ = job(stream, 2, 3, states[1], global_batch_size=4)
    assert rest == job(stream, 1, 73, global_batch_size=4)[0][70:]


def test_a_resume_redoes_one_chunk_of_each_lane():
    read = []

    def spy(batch):
        read.extend(batch["text"])
        return tokenize(batch)

    stream = packed(texts(20_000), spy)
    _, states = job(stream, 2, 300, global_batch_size=8)
    so_far = len(read)
    read.clear()
    job(stream, 4, 1, states, global_batch_size=8)
    assert len(read) < so_far / 4


def test_steps_count_from_the_start_of_training():
    _, states = job(packed(WEB), 2, 4, steps=10)
    assert job(packed(WEB), 1, None, states, steps=10)[0] == job(packed(WEB), 1, 10)[0][4:]


def shorter(batch):
    return {"input_ids": [ids[:20] for ids in tokenize(batch)["input_ids"]]}


@pytest.mark.filterwarnings("ignore:The state has no position")
@pytest.mark.parametrize("every_rank", [True, False])
@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda: packed(WEB, shorter), "other rows"),
        (lambda: packed(WEB, tokenize, lambda d: len(d["input_ids"]) >= 7), "other rows"),
        (lambda: packed(WEB, eos=0), "eos"),
        (lambda: tokens(WEB), "pack"),
        (lambda: packed(WEB[::-1]), "content"),
        (lambda: xd.as_dataset(WEB[:32]), "kind"),
    ],
)
def test_a_change_that_would_shift_the_rows_is_refused(changed, message, every_rank):
    _, states = job(packed(WEB), 2, 10)
    with pytest.raises(xd.XlaDataError, match=message):
        job(changed(), 2, 1, states if every_rank else states[1])


def test_an_edit_that_keeps_the_rows_is_accepted():
    _, states = job(packed(WEB), 2, 10)
    edited = packed(copy.deepcopy(WEB), lambda b: tokenize(b), lambda d: len(d["input_ids"]) > 3)
    assert job(edited, 1, 2, states)[0] == job(packed(WEB), 1, 12)[0][10:]


def test_damaged_and_mismatched_states_are_refused():
    (_, early), (_, late) = job(packed(WEB), 2, 3), job(packed(WEB), 2, 4)
    damaged, newer = (
        {**early[0], "cursor": early[0]["cursor"].replace(f'"{key}":', f'"{key}":1')}
        for key in ("taken", "version")
    )
    for state, message in [
        ([early[0], late[1]], "together"),
        (damaged, "damaged"),
        (newer, "Upgrade"),
    ]:
        with pytest.raises(xd.XlaDataError, match=message):
            loader(packed(WEB)).load_state_dict(state)


def sources_of(batches):
    return Counter(documents_in([row])[0][0] // 1000 for batch in batches for row in batch)


def named(schedule):
    sources = {"web": packed(WEB), "code": packed(CODE), "math": packed(MATH)}
    return xd.mix({name: sources[name] for name in schedule[max(schedule)]}, schedule)


def test_weights_follow_the_schedule_and_stats_count_each_source():
    own = loader(named({0: {"web": 3, "code": 1}, 160: {"web": 1, "code": 3}}))
    batches = take(own, 20)
    assert sources_of(batches[:10]) == {0: 120, 1: 40}
    assert sources_of(batches[10:]) == {0: 40, 1: 120}
    stats = own.stats()["sources"]
    assert {name: each["samples"] for name, each in stats.items()} == {"web": 160, "code": 160}
    drawn = Counter()
    for number, length in documents_in(row for batch in batches for row in batch):
        drawn[number // 1000] += length
    for number, (name, documents) in enumerate({"web": WEB, "code": CODE}.items()):
        total = sum(len(document["text"].split()) for document in documents)
        assert stats[name]["passes"] == pytest.approx(drawn[number] / total, rel=0.1)


@pytest.mark.parametrize("used", [range(16), xd.as_dataset(range(16)).stream()])
def test_stats_list_a_source_without_weight(used):
    own = loader(xd.mix({"off": range(4), "on": used}, [0, 1]))
    take(own, 1)
    stats = own.stats()["sources"]
    assert (stats["off"], stats["on"]["samples"]) == ({"samples": 0, "passes": 0}, 16)


def test_weights_can_change_and_sources_join_at_a_restart():
    past = {0: {"web": 3, "code": 1}}
    _, states = job(named({**past, 800: {"web": 1, "code": 0}}), 2, 5)
    new = {**past, 80: {"web": 1, "code": 1, "math": 2}}
    rest, _ = job(named(new), 4, 5, states)
    assert rest == job(named(new), 1, 10)[0][5:]
    assert dict(sources_of(rest)) == pytest.approx({0: 20, 1: 20, 2: 40}, abs=3)
    with pytest.raises(xd.XlaDataError, match="start at 80 or later"):
        loader(named({**past, 64: {"web": 1, "code": 1}})).load_state_dict(states)


def test_a_later_source_leaves_the_earlier_batches_as_they_were():
    sources = [xd.as_dataset(range(size)).stream() for size in (100, 10**6)]
    plain, later = (xd.mix(sources, {0: [1, 0], **rest}) for rest in ({}, {48: [0, 1]}))
    assert take(loader(plain), 3) == take(loader(later), 3)


def test_each_source_goes_on_from_where_it_was():
    sources = [xd.as_dataset(range(800)).stream(), range(1000, 1800)]
    batches = take(loader(xd.mix(sources, {0: [1, 0], 320: [0, 1], 640: [1, 1]})), 100)
    assert sorted(n for batch in batches for n in batch) == [*range(800), *range(1000, 1800)]


@pytest.mark.parametrize("kind", STREAMS)
def test_frozen_states_resume(kind):
    frozen = json.loads(FROZEN.read_text())[kind]
    rest, _ = job(STREAMS[kind](), 1, 2, frozen["states"], global_batch_size=4)
    assert zlib.crc32(json.dumps(rest).encode()) == frozen["crc32 of the next two batches"]
