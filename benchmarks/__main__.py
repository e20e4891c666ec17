"""Reruns benchmarks and writes their main tables into docs/performance.md.

With no argument it runs `speed`, which also draws the chart. Each section of the page lies between
the comments `<!-- NAME -->` and `<!-- /NAME -->`. The machine should be otherwise idle.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import CORES, PAGE_VARIABLE, REPOSITORY

PAGE = REPOSITORY / "docs" / "performance.md"
SECTION = re.compile(r"<!-- (\w+) -->\n(.*?)<!-- /\1 -->", re.DOTALL)
ARGUMENTS = {"speed": ["--chart", "docs/speed.png"]}


def machine() -> str:
    fields = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    processor = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        processor += f" (family {fields['cpu family']}, model {fields['model']})"
    virtual = "virtual " * ("hypervisor" in fields.get("flags", ""))
    return (
        f"{CORES} {virtual}cores of {processor}, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"Python {platform.python_version()}, torch {importlib.metadata.version('torch')}"
    )


def refresh(name: str) -> bool:
    """Whether the benchmark ran to its end. If not, its section stays as it was."""
    start = time.monotonic()
    command = [sys.executable, "-m", f"benchmarks.{name}", *ARGUMENTS.get(name, [])]
    with tempfile.NamedTemporaryFile("r") as file:
        result = subprocess.run(
            command, cwd=REPOSITORY, env=os.environ | {PAGE_VARIABLE: file.name}
        )
        tables = file.read().strip()
    print(f"\n{name} took {time.monotonic() - start:.0f} s", flush=True)
    if result.returncode:
        return False
    source = f"<sub>`python -m benchmarks {name}` on {machine()}.</sub>"
    section = f"<!-- {name} -->\n\n{tables}\n\n{source}\n\n<!-- /{name} -->"
    page = SECTION.sub(lambda old: section if old[1] == name else old[0], PAGE.read_text())
    PAGE.write_text(page)
    return True


def main() -> None:
    sections = [name for name, _ in SECTION.findall(PAGE.read_text())]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"`all`, or some of {', '.join(sections)}")
    names = parser.parse_args().names or ["speed"]
    if unknown := set(names) - {"all", *sections}:
        parser.error(f"no such section: {', '.join(unknown)}")
    if failed := [name for name in (sections if "all" in names else names) if not refresh(name)]:
        sys.exit(f"These failed, and their sections are unchanged: {', '.join(failed)}")


if __name__ == "__main__":
    main()
