"""Feeds known records to the devices, reads them back, and times a step with and without a loader.

It runs in a process of its own, since a broken runtime may abort or hang. Every host writes the
same records for itself, and the amount of work is fixed, so that hosts stay in step.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any

import numpy as np

from xla_data._devices.runtimes import RUNTIMES, Array, Runtime
from xla_data._formats.tfrecord.dataset import TFRecordDataset
from xla_data._formats.tfrecord.features import Float, Int64
from xla_data._formats.tfrecord.writer import TFRecordWriter
from xla_data._loader.loader import DataLoader

PRODUCT_SUM = 8.0**3
RESUME_AT = 5
_ROWS_PER_DEVICE, _STEPS, _TIMED_STEPS, _COLUMNS = 32, 16, 48, 128
# The width and depth of a step that takes some milliseconds.
_CPU_MODEL, _ACCELERATOR_MODEL = (512, 12), (8192, 32)
_MARK = "xla_data trial: "

Table = dict[str, Array]


def run_trial(runtime: str, timeout: float) -> dict[str, Any]:
    """As much as `findings` found, and an "error" if it stopped."""
    with tempfile.TemporaryDirectory(prefix="xla_data-doctor-") as folder:
        code = f"import sys, {__name__} as trial; trial.report(*sys.argv[1:])"
        command = [sys.executable, "-c", code, runtime, folder]
        try:
            done = subprocess.run(command, capture_output=True, timeout=timeout, check=False)
            output, lines = done.stdout, done.stderr.decode(errors="replace").strip().splitlines()
            error = done.returncode and (lines[-1] if lines else f"exit code {done.returncode}")
        except subprocess.TimeoutExpired as expired:
            output, error = expired.stdout or b"", f"no answer within {timeout:g} s"
    found: dict[str, Any] = {"error": error[:300]} if error else {}
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(_MARK):
            found |= json.loads(line.removeprefix(_MARK))
    return found


def report(runtime: str, folder: str) -> None:
    try:
        for found in findings(RUNTIMES[runtime](), folder):
            print(f"\n{_MARK}{json.dumps(found)}", flush=True)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        print(f"\n{_MARK}{json.dumps({'error': f'{type(error).__name__}: {first_line}'[:300]})}")


def findings(runtime: Runtime, folder: str) -> Iterator[dict[str, Any]]:
    yield {"devices": runtime.local_devices, "device_count": runtime.device_count}
    ones = runtime.replicate(np.ones((8, 8), np.float32))
    yield {"sum": float(runtime.compile(lambda x: (x @ x).sum())(ones))}

    size = _ROWS_PER_DEVICE * runtime.device_count
    table, dataset = _write_records(folder, size * _STEPS)
    step = _step(runtime)

    def loader() -> DataLoader:
        return DataLoader(dataset, global_batch_size=size, shuffle=True, **runtime.placement)

    def read_back(batches: list[Any]) -> Table:
        return {name: np.concatenate([runtime.gather(b[name]) for b in batches]) for name in table}

    # Batches are read back only at the end, so one that was overwritten meanwhile shows.
    with loader() as first:
        kept, states = [], []
        for batch in first:
            step(batch)
            kept.append(batch)
            states.append(json.dumps(first.state_dict()))
        got = read_back(kept)
    yield {"samples": _compare(got, table)}

    with loader() as second:
        second.load_state_dict(json.loads(states[RESUME_AT - 1]))
        rest = read_back(list(second))
        yield {"resumed": all(np.array_equal(rest[n], got[n][RESUME_AT * size :]) for n in table)}

        epochs = itertools.chain.from_iterable(itertools.repeat(second))
        sources = {"alone": itertools.repeat(kept[0]), "fed": epochs}
        times = [{n: _seconds(runtime, step, s) for n, s in sources.items()} for _ in range(2)]
    yield {"step_seconds": {name: min(each[name] for each in times) for name in sources}}


def _write_records(folder: str, rows: int) -> tuple[Table, TFRecordDataset]:
    rng = np.random.default_rng(0)
    table: Table = {
        "id": np.arange(rows),
        "tokens": rng.integers(2**31, size=(rows, _COLUMNS)),
        "values": rng.random((rows, _COLUMNS), np.float32),
    }
    path = f"{folder}/trial.tfrecord"
    with TFRecordWriter(path) as writer:
        for row in range(rows):
            writer.write({name: column[row] for name, column in table.items()})
    features = {"id": Int64(), "tokens": Int64((_COLUMNS,)), "values": Float((_COLUMNS,))}
    return table, TFRecordDataset(path, features, index_dir=folder)


def _compare(got: Table, table: Table) -> dict[str, int]:
    ids, rows = got["id"], len(table["id"])
    known = np.clip(ids, 0, rows - 1)
    intact = [(got[n] == table[n][known]).reshape(len(ids), -1).all(axis=1) for n in table]
    visits = np.bincount(known[ids == known], minlength=rows)
    return {
        "written": rows,
        "missing": int((visits == 0).sum()),
        "repeated": int((visits > 1).sum()),
        "damaged": int((~np.all(intact, axis=0)).sum()),
    }


def _step(runtime: Runtime) -> Callable[[Any], Any]:
    on_cpu = runtime.local_devices[0].startswith("CPU")
    width, depth = _CPU_MODEL if on_cpu else _ACCELERATOR_MODEL
    # Each layer takes the mean, so that values stay finite.
    weights = [
        runtime.replicate(np.full((rows, width), 1 / rows, np.float32))
        for rows in (_COLUMNS, width)
    ]

    def forward(values: Any, first: Any, hidden: Any) -> Any:
        values = values @ first
        for _ in range(depth):
            values = values @ hidden
        return values.sum(1)

    compiled = runtime.compile(forward)
    return lambda batch: compiled(batch["values"], *weights)


def _seconds(runtime: Runtime, step: Callable[[Any], Any], batches: Iterable[Any]) -> float:
    """For one step, until the device has finished the last."""
    start = monotonic()
    results = [step(batch) for batch in itertools.islice(batches, _TIMED_STEPS)]
    runtime.gather(results[-1])
    return (monotonic() - start) / _TIMED_STEPS
