"""Documents whose every token names its document, so that any row shows where it came from."""

import itertools
import json

import numpy as np

import xla_data as xd

LENGTH = 64


def texts(count, first=0, median=12):
    """Document n is its own number, a log-normal number of times."""
    sizes = np.random.default_rng(first).lognormal(np.log(median), 0.8, count).clip(1, LENGTH)
    return [{"text": f"{n} " * int(size)} for n, size in enumerate(sizes, first)]


def tokenize(batch):
    return {"input_ids": [[int(word) + 1 for word in text.split()] for text in batch["text"]]}


def long_enough(document):
    return len(document["input_ids"]) >= 4


def tokens(documents, tokenizer=tokenize, keep=long_enough):
    return xd.as_dataset(documents).stream().map(tokenizer, batched=True).filter(keep)


def packed(documents, *functions, **options):
    return xd.pack(tokens(documents, *functions), LENGTH, **options)


def kept(documents):
    """The number and length of each document that passes the filter."""
    words = [document["text"].split() for document in documents]
    return {int(each[0]): len(each) for each in words if len(each) >= 4}


def documents_in(rows):
    """The number and length of each document in rows of tokens."""
    runs = [(token, len(list(run))) for row in rows for token, run in itertools.groupby(row)]
    return [(token - 1, length) for token, length in runs if token]


def loader(stream, rank=0, world_size=1, **options):
    options = {"global_batch_size": 16, "shuffle": True, "seed": 1, "num_workers": 0, **options}
    return xd.DataLoader(stream, rank=rank, world_size=world_size, **options)


def take(source, steps, key="input_ids"):
    batches = itertools.islice(source, steps)
    return [(batch[key] if isinstance(batch, dict) else batch).tolist() for batch in batches]


def job(stream, world_size, steps, state=None, /, **options):
    """The global batches of all ranks, and their states afterwards."""
    parts, states = [], []
    for rank in range(world_size):
        with loader(stream, rank, world_size, **options) as own:
            if state is not None:
                own.load_state_dict(state)
            parts.append(take(own, steps))
            states.append(json.loads(json.dumps(own.state_dict())))
    return [list(itertools.chain(*step)) for step in zip(*parts, strict=True)], states
