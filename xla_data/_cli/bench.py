"""`xla-data bench`: measures a loader against a step, and says what to change."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from xla_data._bench import compare as comparing
from xla_data._bench import tune as tuning
from xla_data._bench.jobs.function import function_job, names_a_function
from xla_data._bench.jobs.job import Setup
from xla_data._bench.jobs.sample import sample_job
from xla_data._bench.loaders.recognise import open_adapter
from xla_data._bench.measuring.measure import Options
from xla_data._bench.run import report_on
from xla_data._cli.bench_files import files_job
from xla_data._cli.options import Columns, Dtype, Json, Length
from xla_data._errors import StorageError, UsageError

SLOWER = 3
"""The exit code of a failed comparison. Errors exit with 1, and bad options with 2."""


def command(
    targets: Annotated[
        list[str] | None,
        Argument(
            metavar="PATH | MODULE:FUNCTION",
            help="Files of any format, local or remote; or a function that returns a loader or "
            "(loader, step). With neither, generated sample data.",
            show_default=False,
        ),
    ] = None,
    steps: Annotated[int | None, Option(min=1, help="Steps in each run.")] = None,
    step_ms: Annotated[
        float | None, Option(help="Simulate a device whose step takes this long.")
    ] = None,
    eager: Annotated[bool, Option("--eager", help="Run the step without XLA's fusion.")] = False,
    isolate: Annotated[bool, Option("--isolate", help="Also time each stage by itself.")] = False,
    tune: Annotated[bool, Option("--tune", help="Search for the best worker arguments.")] = False,
    compare: Annotated[
        str | None,
        Option(
            metavar="stock|REPORT.json",
            help="Compare with torch's and torch_xla's loaders, or with a saved report. Exits "
            f"with {SLOWER} if slower.",
        ),
    ] = None,
    tolerance: Annotated[
        float, Option(min=0, max=1, help="The slowdown that --compare lets pass.")
    ] = 0.1,
    as_json: Json = False,
    html: Annotated[Path | None, Option(dir_okay=False, help="Write a page here.")] = None,
    trace: Annotated[
        Path | None, Option(dir_okay=False, help="Write a Perfetto trace here.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="For files; 256 at most if unset.")
    ] = None,
    num_workers: Annotated[int | None, Option(min=0, help="For files.")] = None,
    device: Annotated[str | None, Option(help="For files; xla if torch_xla is there.")] = None,
    no_cache: Annotated[
        bool, Option("--no-cache", help="Read TFRecords without a CachedDataset.")
    ] = False,
    no_decode: Annotated[
        bool, Option("--no-decode", help="Leave the images in the files encoded.")
    ] = False,
    columns: Columns = None,
    length: Length = None,
    dtype: Dtype = None,
) -> None:
    """Find out whether the accelerator waits for data, why, and what to change.

    It really runs the training step.
    """
    targets = targets or []
    if (columns or length or dtype or no_decode) and (not targets or names_a_function(targets)):
        raise UsageError("--column, --length, --dtype and --no-decode apply to files. Name some.")
    if step_ms is not None:
        Options(step_ms=step_ms, eager=eager)  # refuses bad values before the slow part
    for path in filter(None, (html, trace)):
        if not path.absolute().parent.is_dir():
            raise UsageError(f"{path} cannot be written: its folder does not exist. Create it.")
    baseline = None if compare is None or compare == "stock" else comparing.load_report(compare)

    with ExitStack() as stack:
        if as_json:
            stack.enter_context(_stdout_to_stderr())
        if names_a_function(targets):
            if batch_size or device or no_cache or num_workers is not None:
                raise UsageError(
                    "--batch-size, --num-workers, --device and --no-cache apply to files, but "
                    f"{targets[0]} builds its own loader. Set them there."
                )
            job = function_job(targets[0])
        else:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="xla-data-bench-"))
            setup = Setup(
                Path(scratch), device, batch_size, num_workers, not no_cache, not no_decode
            )
            choices = {"columns": columns, "length": length, "dtype": dtype}
            job = files_job(targets, setup, **choices) if targets else sample_job(setup)
            stack.callback(job.loader.close)
        options = Options(job.step if step_ms is None else None, steps, step_ms, eager)
        adapter = stack.enter_context(open_adapter(job.loader))
        stock = comparing.stock_pair(adapter) if compare == "stock" else None
        if tune:
            tuning.check_tunable(adapter)

        report = report_on(adapter, options, isolate=isolate)
        data = report._data
        data["data"] = job.data
        data["notes"] = job.notes + data["notes"]
        if tune:
            data["tuning"] = tuning.tune(adapter, options)
        if stock is not None:
            baseline, compare = comparing.measure_stock(stock, options), "the stock loaders"
        if baseline is not None:
            data["comparison"] = comparing.compare(data, baseline, str(compare), tolerance)
            if differences := data["comparison"]["differs_in"]:
                data["notes"].append(f"The baseline differs in {', '.join(differences)}.")

    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    if html is not None:
        _write(html, report.to_html())
    if trace is not None:
        _write(trace, json.dumps(report.to_trace()))
    if baseline is not None and not data["comparison"]["passed"]:
        raise typer.Exit(SLOWER)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keeps what the user's step, its workers and native code print out of the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise StorageError(
            f"{path} cannot be written: {error.strerror}. Choose another."
        ) from error
