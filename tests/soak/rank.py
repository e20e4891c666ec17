"""What a rank runs: a user's training script. No other part of the soak imports xla_data.

The driver is the ranks' collective. Each step, a rank reports its rows and its gradient, and gets
back the sum of all the gradients.
"""

import contextlib
import ctypes
import functools
import gc
import os
import traceback
import zlib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import xla_data as xd
from tests.soak.scenario import GLOBAL_BATCH, INPUTS, LEARNING_RATE, MOMENTUM, PIXELS
from tests.soak.text_rank import train_on_text

FEATURES = {"id": xd.Int64(), "label": xd.Int64(), "encoded": xd.Bytes()}
OPTIONS = {"stall_timeout": 0.5}


class Stopped(Exception):
    """Another rank was lost, so this one must leave its loop."""


def decode(record):
    content = zlib.decompress(record["encoded"])
    pixels = torch.frombuffer(bytearray(content[:PIXELS]), dtype=torch.uint8)
    return {
        "id": record["id"],
        "label": record["label"],
        "pixels": pixels,
        "rest": content[PIXELS:],
    }


def augment(sample, rng):
    draw = int(rng.integers(2**31))
    return {**sample, "draw": draw, "pixels": sample["pixels"].roll(draw % PIXELS) ^ draw % 251}


def new_model(device):
    model = torch.nn.Linear(INPUTS, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model.to(device)
    return model, torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)


def serve(driver):
    """Runs one job after another, until the driver hangs up."""
    while True:
        while not driver.poll(3):
            gc.collect()  # A request that outlived its job leaves its garbage only now.
        job = driver.recv()
        os.environ.update(
            XLA_DATA_CACHE=str(job.host / "default"),
            TORCHELASTIC_RUN_ID="soak",
            RANK=str(job.rank),
            WORLD_SIZE=str(job.world_size),
        )
        try:
            with simulated_disk(job.host / "files", job.disk):
                if job.text:
                    report = train_on_text(job, functools.partial(exchange, driver), OPTIONS)
                else:
                    report = (reopen if job.reopen else train)(job, driver)
        except Stopped:
            report = ("stopped",)
        except Exception:
            report = "failed", traceback.format_exc()
        # The driver now measures this process, and what is merely not yet freed is no leak.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        driver.send(report)


def simulated_disk(folder, size):
    """Has the system say that `folder` is alone on a disk of this size."""

    def statvfs(_):
        used = 0
        for path in folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                used += path.stat().st_size
        return SimpleNamespace(f_blocks=size, f_bavail=max(size - used, 0), f_frsize=1)

    return mock.patch("os.statvfs", statvfs) if size else contextlib.nullcontext()


def exchange(driver, *report):
    driver.send(report)
    if (reply := driver.recv()) is None:
        raise Stopped
    return reply


def open_caches(job):
    files = xd.FileCache(job.host / "files", "auto" if job.disk else job.limit)
    records = xd.TFRecordDataset(
        job.records, FEATURES, cache=files, index_dir=job.index_dir, storage_options=OPTIONS
    )
    if not (job.decoded_once or job.reopen):
        return files, records.map(decode)
    cached = xd.CachedDataset(
        records.map(decode), job.cache, compress=job.compress, cache=files, storage_options=OPTIONS
    )
    if job.warmup:
        cached.warmup(executor=job.executor, num_workers=job.workers)
    return files, cached


def train(job, driver):
    loader = xd.DataLoader(
        open_caches(job)[1].map(augment, random=True),
        global_batch_size=GLOBAL_BATCH,
        shuffle=True,
        seed=job.seed,
        pad_last=True,
        executor=job.executor,
        num_workers=job.workers,
        device=job.device,
    )
    model, optimizer = new_model(job.device or "cpu")
    parts = {"model": model, "optimizer": optimizer, "data": loader}

    def save(path):
        if path is not None:
            state = {name: part.state_dict() for name, part in parts.items()}
            xd.save(state, path, storage_options=OPTIONS)

    with loader:
        if job.checkpoint is not None:
            for name, state in xd.load(job.checkpoint, storage_options=OPTIONS).items():
                parts[name].load_state_dict(state)
        for _ in range(loader.state_dict()["epoch"], job.epochs):
            for batch, mask in loader:
                inputs = batch["pixels"][:, :INPUTS] / 255
                errors = (model(inputs)[:, 0] - batch["label"]) * mask
                optimizer.zero_grad()
                (errors.square().sum() / GLOBAL_BATCH).backward()
                gradient = model.weight.grad
                total, path = exchange(driver, "step", rows_of(batch, mask), gradient.cpu().numpy())
                model.weight.grad = torch.from_numpy(total).to(gradient.device)
                optimizer.step()
                save(path)
            save(exchange(driver, "epoch", model.weight.detach().cpu().numpy()[0])[1])
        return "done", loader.stats()["counts"]


def rows_of(batch, mask):
    """(id, label, draw, CRC-32 of all the bytes) of each real row, and None for padding."""
    ids, labels, draws, real = (
        c.tolist() for c in (*map(batch.get, ("id", "label", "draw")), mask)
    )
    checksums = map(checksum, batch["pixels"].cpu().numpy(), batch["rest"])
    rows = zip(ids, labels, draws, checksums, strict=True)
    return [row if is_real else None for row, is_real in zip(rows, real, strict=True)]


def checksum(pixels, rest):
    return zlib.crc32(rest, zlib.crc32(np.ascontiguousarray(pixels)))


def reopen(job, driver):
    """What later jobs do: fill up the cache, open it again, and read it without its source."""
    open_caches(job)
    files, _ = open_caches(replace(job, warmup=False))
    alone = xd.CachedDataset(None, job.cache, cache=files, storage_options=OPTIONS)
    found = []
    with xd.DataLoader(alone, batch_size=64, num_workers=job.workers) as loader:
        for batch in loader:
            found += map(checksum, batch["pixels"].numpy(), batch["rest"])
    return "stored", found
