"""Installs xla_data as users do, in fresh environments outside the checkout: `make test-install`.

Its name keeps this file out of the usual run, since it compiles the core three times.
"""

import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.conftest import HAS_XLA_WHEEL
from tests.support.fresh import ROOT

pytestmark = pytest.mark.timeout(1800)

UV = Path(sys.executable).with_name("uv")
USER_CODE = """
import xla_data as xd
from xla_data.vision import CenterCrop

records = xd.TFRecordDataset("train-*", {"label": xd.Int64()})
loader = xd.DataLoader(records.map(CenterCrop(224)), batch_size=8)
loader.set_epoch("one")
"""


def run(*command, cwd, code=0):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def install(folder, *requirements):
    run(UV, "venv", "--python", sys.executable, "venv", cwd=folder)
    run(UV, "pip", "install", "--python", "venv/bin/python", *requirements, cwd=folder)
    return folder / "venv" / "bin"


def tracked(folder="."):
    return set(run("git", "ls-files", "-z", folder, cwd=ROOT).split("\0")[:-1])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT, cwd=folder)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return {"sdist": sdist, "wheel": wheel}


def test_the_sdist_holds_the_tracked_files_and_no_others(built):
    with tarfile.open(built["sdist"]) as sdist:
        names = {member.name.partition("/")[2] for member in sdist if not member.isdir()}
    assert names == tracked() | {"PKG-INFO"}


def test_the_wheel_holds_the_package_its_types_and_one_core(built):
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names = {name for name in wheel.namelist() if not name.endswith("/")}
        for name in names:
            for path in ROOT, Path(sys.base_prefix, "include"), Path.home() / ".cache":
                assert bytes(path) not in wheel.read(name), f"{name} mentions {path}"
    (core,) = (name for name in names if name.endswith(".so"))
    assert core.startswith("xla_data/_native/_core.")
    assert ("abi3" in core) == ("-cp312-abi3-" in built["wheel"].name)
    assert {"xla_data/py.typed", "xla_data/_native/_core.pyi"} <= names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    sources = tracked("xla_data") - tracked("xla_data/_native/src")
    assert {name for name in names if ".dist-info/" not in name} == sources | {core}


@pytest.mark.parametrize(
    ("source", "extras"), [("wheel", "[xla]"), ("sdist", ""), ("git", "[xla]")]
)
def test_it_installs_and_runs_the_main_job(request, tmp_path, source, extras):
    is_git = source == "git"
    url = f"git+{ROOT.as_uri()}" if is_git else request.getfixturevalue("built")[source].as_uri()
    programs = install(tmp_path, f"xla-data{extras} @ {url}")
    where = run(
        programs / "python", "-c", "import xla_data; print(xla_data.__file__)", cwd=tmp_path
    )
    assert Path(where).is_relative_to(tmp_path)
    report = json.loads(run(programs / "xla-data", "bench", "--json", cwd=tmp_path))
    assert report["samples_per_second"] > 0
    assert report["device"].startswith("xla") == bool(extras and HAS_XLA_WHEEL)


def test_mypy_checks_a_users_code_against_our_types(built, tmp_path):
    programs = install(tmp_path, f"xla-data[vision] @ {built['wheel'].as_uri()}", "mypy")
    (tmp_path / "train.py").write_text(USER_CODE)
    output = run(programs / "mypy", "--strict", "train.py", cwd=tmp_path, code=1)
    (error,) = (line for line in output.splitlines() if ": error:" in line)
    assert '"set_epoch"' in error
    assert 'expected "int"' in error
