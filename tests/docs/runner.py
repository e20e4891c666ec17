"""Runs the samples of each page that is named on a line of its input, and answers in a line.

It imports the slow libraries once, and forks for a page's Python and for each of its commands. So
each gets an XLA runtime of its own, and can neither see nor spoil what another did.
"""

import contextlib
import doctest
import functools
import io
import json
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401  (every optimizer imports it)

import xla_data as xd
from tests.docs import reader
from tests.docs.samples import PAGES, commands_of, needs_xla, samples_of
from xla_data._cli.main import main as xla_data_main


def run_python(page):
    samples = [sample for sample in samples_of(page) if sample.language.startswith("py")]
    warnings.simplefilter("error", xd.XlaDataWarning)
    xd.benchmark = functools.partial(xd.benchmark, steps=2)
    if page == "README":
        run_sample(page, samples.pop(0), {})  # The first screen must work when it is pasted.
    if page == "start":
        return run_script(*samples)
    with reader.surroundings(page, needs_xla(page)) as names:
        for sample in samples:
            run_sample(page, sample, names)
            if "load_state" in sample.text and page != "README":
                run_sample(page, sample, names)  # Now there is a checkpoint to resume from.


def run_script(sample):
    import torch_xla

    # Spawning would import everything twice more; tests/devices launches for real.
    torch_xla.launch = functools.partial(torch_xla.launch, debug_single_process=True)
    exec(sample.text, {"__name__": "__main__"})


def run_sample(page, sample, names):
    code, before = sample.text.replace('"/mnt/', '"mnt/'), names.get("loader")
    if sample.language == "pycon":
        test = doctest.DocTestParser().get_doctest(code, names, page, page, sample.line)
        assert doctest.DocTestRunner().run(test).failed == 0
    else:
        exec(compile("\n" * sample.line + code, PAGES[page], "exec"), names)
    if (loader := names.get("loader")) is not before:
        next(iter(loader))  # Most mistakes in building one show only now.


def run_command(words, shown):
    assert words[0] == "xla-data", f"{words} is neither ours nor listed in CANNOT_RUN"
    words, target = (words[:-2], words[-1]) if words[-2] == ">" else (words, None)
    if words[1] == "bench":  # Short, and indifferent to how busy this machine is.
        words = [*words, "--steps", "2", "--tolerance", "1"]
    sys.argv, output = words, io.StringIO()
    with contextlib.redirect_stdout(output), pytest.raises(SystemExit) as ended:
        xla_data_main()
    assert not ended.value.code, f"{words} failed:\n{output.getvalue()}"
    assert shown in (None, output.getvalue()), f"{words} prints:\n{output.getvalue()}"
    if target:
        Path(target).write_text(output.getvalue())


def in_a_fork(folder, function, *arguments):
    """Whether it succeeded. What it prints goes to the folder's log."""

    def run():
        os.chdir(folder / "work")
        os.environ["XLA_DATA_CACHE"] = str(folder / "cache")
        log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2)
        function(*arguments)

    child = multiprocessing.Process(target=run)
    child.start()
    child.join()
    return child.exitcode == 0


def serve():
    multiprocessing.set_start_method("fork")
    passed = set()  # A command that several pages give is run once.
    for line in sys.stdin:
        page, folder = json.loads(line)
        if needs_xla(page):
            import torch_xla  # noqa: F401
        commands = [each for each in commands_of(page) if repr(each) not in passed]
        jobs = [(run_python, page), *((run_command, *each) for each in commands)]
        if sound := all(in_a_fork(Path(folder), *job) for job in jobs):
            passed.update(map(repr, commands))
        print("passed" if sound else "failed", flush=True)


if __name__ == "__main__":
    serve()
