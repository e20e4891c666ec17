"""What a rank runs in a run on raw text."""

import numpy as np

import xla_data as xd
from tests.soak.scenario import GLOBAL_BATCH, TEXT_LENGTH, TEXT_SHORTEST, TEXT_STEPS


def with_draw(document, rng):
    return f"{document['text']}#{rng.integers(2**31)}"


def tokenize(texts):
    return {"input_ids": [list(text.encode()) for text in texts]}


def packed(job, source, options):
    dataset = xd.JsonlDataset(
        job.records.replace("*", f"{source}-*"),
        cache=xd.FileCache(job.host / "files", job.limit),
        index_dir=job.index_dir,
        storage_options=options,
    )
    documents = dataset.stream().filter(lambda document: len(document["text"]) >= TEXT_SHORTEST)
    tokens = documents.map(with_draw, random=True).map(tokenize, batched=True)
    return xd.pack(tokens, TEXT_LENGTH, eos=ord("\n"))


def train_on_text(job, exchange, options):
    """The driver also stands in for the collective that gathers all ranks' states."""
    sources = [packed(job, source, options) for source in range(2)]
    loader = xd.DataLoader(
        xd.mix(sources, {0: [3, 1], TEXT_STEPS // 2 * GLOBAL_BATCH + 7: [1, 3]}),
        global_batch_size=GLOBAL_BATCH,
        shuffle=True,
        seed=job.seed,
        steps=TEXT_STEPS,
        executor=job.executor,
        num_workers=job.workers,
        device=job.device,
    )
    with loader:
        if job.checkpoint is not None:
            states = xd.load(job.checkpoint, storage_options=options)["data"]
            # Now and then from one rank's state, by replay.
            loader.load_state_dict(states[-1] if job.workers == 1 else states)
        for batch in loader:
            rows = list(map(bytes, batch["input_ids"].cpu().numpy().astype(np.uint8)))
            states, path = exchange("step", rows, [loader.state_dict()])
            if path is not None:
                xd.save({"data": states}, path, storage_options=options)
        return "done", loader.stats()["counts"]
