"""The libraries that `benchmarks.speed` compares, and the processes and environment they run in."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache

from benchmarks.harness import REPOSITORY, data_folder

HERE = {"ours", "ours_jax", "tf_data", "tfrecord_package", "plain"}
"""The modules of `benchmarks.readers` that run in this environment. The rest have their own."""


@cache
def peers_python() -> str:
    """Sets up the environment of the peers whose pins conflict with ours."""
    wanted = REPOSITORY / "benchmarks" / "readers" / "requirements.txt"
    folder = data_folder("peers-environment")
    python, installed = folder / "bin" / "python", folder / wanted.name
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"Installing the peers in {folder}", file=sys.stderr)
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--python", python, "-r", wanted], check=True)
        shutil.copy(wanted, installed)
    return str(python)


@cache
def _offline() -> list[str]:
    """A prefix that leaves a command no network, since some peers look for updates."""
    prefix = ["unshare", "-rn"]
    return prefix if shutil.which("unshare") and not subprocess.call([*prefix, "true"]) else []


@contextlib.contextmanager
def running(module: str) -> Iterator[Callable]:
    """Gives a function that calls a method of `turns.Library` in a new process."""
    python = [sys.executable] if module in HERE else [*_offline(), peers_python()]
    with (
        open(data_folder("logs") / f"{module}-{os.getpid()}.log", "w") as log,
        subprocess.Popen(
            [*python, "-m", "benchmarks.turns", module],
            cwd=REPOSITORY,
            env={**os.environ, "LITDATA_DISABLE_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):

        def ask(*request):
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(request), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            return json.loads(answer or sys.exit(f"{module} failed at {request}: see {log.name}"))

        try:
            yield ask
        except BaseException:
            process.kill()
            raise
