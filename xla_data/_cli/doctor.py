"""`xla-data doctor`: checks that a machine is ready to train."""

import json
import textwrap
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from xla_data._arguments import one_of
from xla_data._cli.options import Json
from xla_data._devices.runtimes import RUNTIMES
from xla_data._doctor.checks import examine
from xla_data._errors import printable


def command(
    bucket: Annotated[
        str | None, Argument(help="A bucket or folder to try reading, such as gs://name/train.")
    ] = None,
    timeout: Annotated[float, Option(min=0, help="Seconds to wait for the device.")] = 120,
    runtime: Annotated[
        str | None, Option(help="xla, jax or torch. By default, the one that is installed.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a machine, and try the loader on its devices. Exits with 1 if a check fails."""
    if runtime is not None:
        one_of("--runtime", runtime, tuple(RUNTIMES))
    checks = []
    for check in examine(bucket, timeout, runtime):
        checks.append(check)
        if not as_json:
            _print(f"{check.status:<9}{check.name}", check.detail)
            if check.fix:
                _print("", f"Fix: {check.fix}")
    passed = all(check.status != "failed" for check in checks)
    if as_json:
        print(json.dumps({"ok": passed, "checks": [asdict(check) for check in checks]}, indent=2))
    if not passed:
        raise typer.Exit(1)


def _print(label: str, text: str) -> None:
    lines = textwrap.wrap(printable(text), 74, break_on_hyphens=False, break_long_words=False)
    print(label.ljust(26) + ("\n" + " " * 26).join(lines), flush=True)
